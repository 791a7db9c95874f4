"""Removes the steps that change nothing, so that patterns and kernels meet only real work."""

from typing import Any

import torch
from torch import fx

from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import has_effect, remove_dead_nodes
from ruda_compile.ir.specs import arguments, is_tensor, spec_of
from ruda_compile.support.torch_private import OpOverload

aten = torch.ops.aten

_SAME_IF_SPEC_IS = (aten.view.default, aten.expand.default, aten._to_copy.default, aten.clone.default)
_NEUTRAL_AT_ONE = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar, aten.pow.Tensor_Scalar)


def simplify(function: Function) -> None:
    """Afterwards there is no copy, no chain of like views, and no ATen call that repeats an earlier one."""
    seen: dict[Any, fx.Node] = {}
    for node in function.graph.nodes:
        if not isinstance(node.target, OpOverload) or has_effect(node):
            continue
        _narrow_expand(node)
        _shorten_chain(node)
        same = _unchanged_input(node) or seen.setdefault(_key(node), node)
        if same is not node:
            node.replace_all_uses_with(same)
    remove_dead_nodes(function.graph)


def _key(node: fx.Node) -> Any:
    # repr keeps 1, 1.0 and True apart, and 0.0 from -0.0.
    return node.target, repr(node.args), repr(sorted(node.kwargs.items()))


def _narrow_expand(node: fx.Node) -> None:
    """A slice of copies is fewer copies, so the first of a batch's does not depend on its samples."""
    if node.target is aten.slice.Tensor and (copies := arguments(node)[0]).target is aten.expand.default:
        source, shape = arguments(copies)[0], spec_of(node).shape
        if (*[1] * len(shape), *spec_of(source).shape)[-len(shape) :][arguments(node)[1]] == 1:
            node.target, node.args = aten.expand.default, (source, list[Any](shape))


def _shorten_chain(node: fx.Node) -> None:
    args = arguments(node)
    if not args or getattr(args[0], "target", None) is not node.target:
        return
    inner = arguments(args[0])
    if node.target is aten.view.default:
        node.args = (inner[0], args[1])
    elif node.target is aten.permute.default:
        node.args = (inner[0], [inner[1][dim] for dim in args[1]])


def _unchanged_input(node: fx.Node) -> fx.Node | None:
    args = arguments(node)
    if not args or not is_tensor(args[0]) or spec_of(args[0]) != node.meta["spec"]:
        return None
    unchanged = (
        node.target in _SAME_IF_SPEC_IS
        or (node.target is aten.permute.default and list(args[1]) == sorted(args[1]))
        or (node.target is aten.detach.default and not spec_of(node).dtype.is_floating_point)
        or (node.target in _NEUTRAL_AT_ONE and isinstance(args[1], int | float) and args[1] == 1)
    )
    return args[0] if unchanged else None
