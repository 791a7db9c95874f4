"""Reads attention that a model writes out: `weights(q @ k.mT * scale + mask) @ v`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile.ir.graph import add_node, may_need_gradient
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.ops import AttentionArguments

aten = torch.ops.aten


class NoMatchError(Exception):
    pass


class Scores(NamedTuple):
    """`node` [B, H, T, S] follows from the product of `query` [B * H, T, D] and `key` [B * H, D, S]."""

    node: fx.Node
    query: fx.Node
    key: fx.Node
    bias: fx.Node | None
    scale: float
    cap: float | None


def fold_products(step: Step, fold: Callable[[fx.Node], fx.Node]) -> None:
    """`fold` is given each product, and raises `NoMatchError` or returns its result as [B, T, H, D]."""
    for function in step.functions():
        graph, folded = function.graph, False
        for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
            with graph.inserting_before(product):
                try:
                    result = fold(product)
                except NoMatchError:
                    continue
                product.replace_all_uses_with(viewed(permuted(result, 0, 2, 1, 3), *spec_of(product).shape))
            folded = True
        if folded:
            simplify(function)


def read(node: Any, target: Any, readers: int = 1) -> Any:
    """The arguments of `node`, which must call `target` and have just so many `readers`."""
    if getattr(node, "target", None) is not target or len(node.users) != readers or node.kwargs:
        raise NoMatchError
    return arguments(node)


def read_scores(scores: fx.Node, product: fx.Node) -> Scores:
    """`product` is that of their weights with the values."""
    node, whole, bias = scores, spec_of(scores), None
    if node.target is aten.add.Tensor:
        node, bias = read(node, aten.add.Tensor)
        fits = isinstance(bias, fx.Node) and len(spec_of(bias).shape) == 4
        if not fits or spec_of(bias).dtype != whole.dtype or may_need_gradient(bias):
            raise NoMatchError
    node, scale = _unscaled(node)
    cap = None
    if node.target is aten.tanh.default:
        cap, (node, inner) = scale, _unscaled(read(node, aten.tanh.default)[0])
        scale *= inner
    if spec_of(node) != whole or len(whole.shape) != 4 or not (cap is None or cap > 0):
        raise NoMatchError
    query, key, factor = _factors(read(node, aten.view.default)[0])
    batch, heads, length, keys = whole.shape
    for own in map(spec_of, (query, product)):
        if own.shape[:2] != (batch * heads, length) or own.dtype != whole.dtype:
            raise NoMatchError
    if spec_of(key).shape[2] != keys:
        raise NoMatchError
    return Scores(scores, query, key, bias, scale * factor, cap)


def attention_arguments(scores: Scores, product: fx.Node) -> tuple[tuple[Any, ...], TensorSpec]:
    """Those of `ops.attention`, and the spec of its result."""
    (batch, heads, length, _), value = spec_of(scores.node).shape, arguments(product)[1]

    def by_head(node: fx.Node, *order: int) -> fx.Node:
        return permuted(viewed(node, batch, heads, *spec_of(node).shape[1:]), *order)

    inputs = by_head(scores.query, 0, 2, 1, 3), by_head(scores.key, 0, 3, 1, 2), by_head(value, 0, 2, 1, 3)
    given = AttentionArguments(*inputs, scores.bias, None, False, scores.scale, cap=scores.cap).given()
    spec = TensorSpec((batch, length, heads, spec_of(value).shape[2]), spec_of(product).dtype)
    return given, spec


def viewed(node: fx.Node, *shape: Size) -> fx.Node:
    spec = TensorSpec(shape, spec_of(node).dtype)
    return add_node(node.graph, aten.view.default, (node, list(shape)), spec, node)


def permuted(node: fx.Node, *order: int) -> fx.Node:
    spec = TensorSpec(tuple(spec_of(node).shape[dim] for dim in order), spec_of(node).dtype)
    return add_node(node.graph, aten.permute.default, (node, list(order)), spec, node)


def _factors(product: fx.Node) -> tuple[fx.Node, fx.Node, float]:
    """Megatron's descendants scale their scores by a `baddbmm` that adds nothing."""
    if product.target is not aten.baddbmm.default or len(product.users) != 1:
        left, right = read(product, aten.bmm.default)
        return left, right, 1.0
    addend, left, right = arguments(product)
    options: Any = product.kwargs
    factor, adds_nothing = options.get("alpha", 1.0), options.get("beta") == 0 or fill_of(addend) == 0
    if not adds_nothing or not isinstance(factor, int | float) or not factor:
        raise NoMatchError
    return left, right, factor


def fill_of(node: fx.Node) -> Any:
    """The number in all of its entries, or None."""
    while node.target in (aten.detach.default, aten.view.default, aten.expand.default):
        node = arguments(node)[0]
    return node.args[1] if node.target is aten.full.default else None


def _unscaled(node: fx.Node) -> tuple[fx.Node, float]:
    scale = 1.0
    while (target := node.target) in (aten.mul.Tensor, aten.div.Tensor):
        node, factor = read(node, target)
        if not isinstance(factor, int | float) or not factor or not isinstance(node, fx.Node):
            raise NoMatchError
        scale = scale * factor if target is aten.mul.Tensor else scale / factor
    return node, scale
