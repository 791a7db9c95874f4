"""Finds written-out attention with sinks, as DeepSeek-V4 and GPT-OSS have it, and makes it one operator."""

from typing import Any

import torch
from torch import fx

from ruda_compile.ir.graph import add_node, may_need_gradient
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.ops.sinks import sink_attention

aten = torch.ops.aten


class _NoMatchError(Exception):
    pass


def fold_sink_attention(step: Step) -> None:
    """Afterwards `softmax(cat([q @ k.mT * scale + mask, sinks]))[..., :-1] @ v` builds no score matrix.

    The mask is optional, and so is subtracting each row's largest logit. Where the model also reads the
    scores or the probabilities, or learns the mask, it is left alone.
    """
    for function in step.functions():
        folded = [
            _fold(node) for node in function.graph.find_nodes(op="call_function", target=aten.bmm.default)
        ]
        if any(folded):
            simplify(function)


def _fold(product: fx.Node) -> bool:
    weights, value = arguments(product)
    try:
        kept = _read(weights, aten.view.default)[0]
        probabilities, *span = _read(kept, aten.slice.Tensor)
        scores, sinks = _scores_and_sinks(probabilities)
        query, key, bias, scale = _operands(scores)
    except _NoMatchError:
        return False
    batch, heads, length, keys = spec_of(scores).shape
    dtypes = {spec_of(node).dtype for node in (query, scores, probabilities, product)}
    batches = {spec_of(node).shape[:2] for node in (query, product)}
    if span != [3, 0, keys, 1] or batches != {(batch * heads, length)} or len(dtypes) > 1:
        return False

    def viewed(node: fx.Node, *shape: Size) -> fx.Node:
        spec = TensorSpec(shape, spec_of(node).dtype)
        return add_node(node.graph, aten.view.default, (node, list(shape)), spec, product)

    def permuted(node: fx.Node, *order: int) -> fx.Node:
        spec = TensorSpec(tuple(spec_of(node).shape[dim] for dim in order), spec_of(node).dtype)
        return add_node(node.graph, aten.permute.default, (node, list(order)), spec, product)

    def by_head(node: fx.Node, *order: int) -> fx.Node:
        return permuted(viewed(node, batch, heads, *spec_of(node).shape[1:]), *order)

    with product.graph.inserting_before(product):
        inputs = by_head(query, 0, 2, 1, 3), by_head(key, 0, 3, 1, 2), by_head(value, 0, 2, 1, 3)
        args = *inputs, bias, viewed(sinks, batch, heads, length), scale
        spec = TensorSpec((batch, length, heads, spec_of(value).shape[2]), spec_of(product).dtype)
        result = add_node(product.graph, sink_attention, args, spec, product)
        product.replace_all_uses_with(viewed(permuted(result, 0, 2, 1, 3), *spec_of(product).shape))
    return True


def _read(node: Any, target: Any, readers: int = 1) -> Any:
    """The arguments of `node`, which must call `target` and have just so many `readers`."""
    if getattr(node, "target", None) is not target or len(node.users) != readers or node.kwargs:
        raise _NoMatchError
    return arguments(node)


def _scores_and_sinks(probabilities: fx.Node) -> tuple[fx.Node, fx.Node]:
    logits, dim, _ = _read(probabilities, aten._softmax.default)
    readers = 1
    if logits.target is aten.sub.Tensor:
        logits, shift = _read(logits, aten.sub.Tensor)
        if not isinstance(shift, fx.Node) or spec_of(shift).shape[-1:] != (1,):
            raise _NoMatchError
        # Whatever is subtracted from a whole row, the softmax is the same.
        readers = len(logits.users)
    parts, *joined_dim = _read(logits, aten.cat.default, readers)
    fits = len(parts) == 2 and {dim, *(joined_dim or [0])} <= {-1, 3} and readers <= 2
    if not fits or spec_of(parts[1]).shape[3:] != (1,) or spec_of(logits) != spec_of(probabilities):
        raise _NoMatchError
    return parts[0], parts[1]


def _operands(scores: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None, float]:
    """The query, the transposed key, the mask and the scale."""
    whole, bias, scale = spec_of(scores), None, 1.0
    if scores.target is aten.add.Tensor:
        scores, bias = _read(scores, aten.add.Tensor)
        fits = (
            isinstance(bias, fx.Node) and len(spec_of(bias).shape) == 4 and spec_of(bias).dtype == whole.dtype
        )
        if not fits or may_need_gradient(bias):
            raise _NoMatchError
    if scores.target is aten.mul.Tensor:
        scores, scale = _read(scores, aten.mul.Tensor)
    if not isinstance(scale, int | float) or spec_of(scores) != whole:
        raise _NoMatchError
    query, key = _read(_read(scores, aten.view.default)[0], aten.bmm.default)
    return query, key, bias, float(scale)
