"""Tidies the additions with which autograd joins the parts of a gradient."""

from functools import partial
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.lengths import Lengths
from ruda_compile.ir.graph import add_node
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.specs import arguments, is_tensor, spec_of
from ruda_compile.ir.step import Step

aten = torch.ops.aten

_ADDEND_POSITION: dict[Any, int] = {ops.matmul: 2, ops.embedding_gradient: 4}


def fold_gradient_sums(step: Step) -> None:
    """Afterwards slices are joined by `cat`, not padded and added, and a matmul adds onto an earlier one.

    So a tied embedding's rows go straight into the head's gradient, with no second table.
    """
    add_in_place = partial(_add_in_place, lengths=Lengths(step))
    for function in step.functions():
        for rewrite in (_join_slices, add_in_place):
            for node in function.graph.find_nodes(op="call_function", target=aten.add.Tensor):
                if node.users and _is_plain_sum(node):
                    with function.graph.inserting_before(node):
                        replacement = rewrite(node)
                    if replacement is not None:
                        node.replace_all_uses_with(replacement)
            simplify(function)


def _is_plain_sum(node: Any) -> bool:
    return (
        node.target is aten.add.Tensor
        and not node.kwargs
        and all(is_tensor(part) and spec_of(part) == spec_of(node) for part in node.args)
    )


def _summands(node: fx.Node) -> list[fx.Node]:
    parts: list[fx.Node] = []
    for part in arguments(node):
        parts += _summands(part) if len(part.users) == 1 and _is_plain_sum(part) else [part]
    return parts


def _is_padded_slice(node: Any) -> bool:
    if node.target is not aten.slice_scatter.default or len(node.args) < 5 or node.args[5:] not in ((), (1,)):
        return False
    zeros, _, _, start, _ = node.args[:5]
    return zeros.target is aten.full.default and zeros.args[1] == 0 and isinstance(start, int)


def _join_slices(total: fx.Node) -> fx.Node | None:
    parts, spec = _summands(total), spec_of(total)
    slices = sorted(filter(_is_padded_slice, parts), key=lambda part: arguments(part)[3])
    dims = {arguments(part)[2] % len(spec.shape) for part in slices}
    if len(slices) < 2 or len(dims) > 1:
        return None
    (dim,) = dims
    pieces = [arguments(part)[1] for part in slices]
    ends = [
        arguments(part)[3] + spec_of(piece).shape[dim] for part, piece in zip(slices, pieces, strict=True)
    ]
    if [0, *ends] != [*(arguments(part)[3] for part in slices), spec.shape[dim]]:
        return None
    result = add_node(total.graph, aten.cat.default, (pieces, dim), spec, total)
    for part in parts:
        if part not in slices:
            result = add_node(total.graph, aten.add.Tensor, (result, part), spec, total)
    return result


def _sole_source(node: fx.Node) -> fx.Node | None:
    """The call behind `node`'s reshapes, if nothing else reads it."""
    while len(node.users) == 1:
        if node.target is not aten.view.default:
            return node
        node = arguments(node)[0]
    return None


def _add_in_place(total: fx.Node, lengths: Lengths) -> fx.Node | None:
    sources = list(map(_sole_source, arguments(total)))
    if None in sources or sources[0] is sources[1]:
        return None
    earlier, later = sorted(filter(None, sources))
    position = _ADDEND_POSITION.get(later.target)
    if (
        position is None
        or later.args[position] is not None
        or earlier.target not in (*_ADDEND_POSITION, ops.rescale)
        or any(map(lengths.is_squared, (later, *later.all_input_nodes)))  # which will run in chunks
    ):
        return None
    graph, spec = total.graph, spec_of(later)
    with graph.inserting_before(later):
        later.update_arg(
            position, add_node(graph, aten.view.default, (earlier, list(spec.shape)), spec, later)
        )
    later.meta["overwrites"] = position
    return add_node(graph, aten.view.default, (later, list(spec_of(total).shape)), spec_of(total), total)
