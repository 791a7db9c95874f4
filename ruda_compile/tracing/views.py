"""Reduces ATen's many views to four (view, permute, expand, slice), and says how to write through each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile.errors import CaptureError
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import TensorSpec, spec_of
from ruda_compile.tracing.shapes import SymbolicSizes

aten = torch.ops.aten

_RESHAPES = {aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze, aten.alias}
_SPLITS = {aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes}


class ViewStep(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    spec: TensorSpec


def is_view_op(op: Any) -> bool:
    return bool(op.is_view) or op.overloadpacket in _RESHAPES or op.overloadpacket in _SPLITS


def view_steps(sizes: SymbolicSizes, op: Any, args: tuple[Any, ...], result: Any) -> list[list[ViewStep]]:
    """For each tensor that `op` returned, the steps that lead to it from `args[0]`."""
    source = sizes.spec(args[0])
    specs = [sizes.spec(part) for part in (result if isinstance(result, list | tuple) else [result])]
    if not specs:
        return []
    kind, rank, spec = op.overloadpacket, len(source.shape), specs[0]

    def argument(position: int, default: Any) -> Any:
        return args[position] if len(args) > position and args[position] is not None else default

    def reshape(to: TensorSpec) -> ViewStep:
        return ViewStep(aten.view.default, (list(to.shape),), to)

    def cut(dim: int, start: Size, length: Size, stride: int = 1) -> list[ViewStep]:
        if start == 0 and length == source.shape[dim]:
            return []
        end = start + (length - 1) * stride + 1 if length != 0 else start
        # torch takes every size to be at least 2, so these may not hold at 1.
        for margin in (start, length, source.shape[dim] - end):
            sizes.require_non_negative(margin)
        shape = (*source.shape[:dim], length, *source.shape[dim + 1 :])
        return [ViewStep(aten.slice.Tensor, (dim, start, end, stride), TensorSpec(shape, source.dtype))]

    def position(dim: int, index: Any) -> Size:
        size = args[0].shape[dim]
        index = index + size if index < 0 else index
        return sizes.size(0 if index < 0 else size if index > size else index)

    if kind in _RESHAPES and spec.dtype == source.dtype:
        return [[] if spec == source else [reshape(spec)]]
    if kind is aten.expand:
        return [[] if spec == source else [ViewStep(aten.expand.default, (list(spec.shape),), spec)]]
    if kind in (aten.permute, aten.t, aten.transpose):
        order = [dim % rank for dim in args[1]] if kind is aten.permute else list(range(rank))
        if kind is not aten.permute and rank > 1:
            first, second = argument(1, 0), argument(2, 1)
            order[first], order[second] = order[second], order[first]
        return [[] if order == sorted(order) else [ViewStep(aten.permute.default, (order,), spec)]]
    if kind is aten.slice:
        dim = argument(1, 0) % rank
        return [cut(dim, position(dim, argument(2, 0)), spec.shape[dim], argument(4, 1))]
    if kind is aten.select:
        dim = args[1] % rank
        return [[*cut(dim, position(dim, args[2]), 1), reshape(spec)]]
    if kind is aten.unbind:
        return [[*cut(argument(1, 0) % rank, index, 1), reshape(part)] for index, part in enumerate(specs)]
    if kind in _SPLITS:
        dim, chains = argument(2, 0) % rank, []
        start: Size = 0
        for part in specs:
            chains.append(cut(dim, start, part.shape[dim]))
            start = start + part.shape[dim]
        return chains
    if kind is aten.as_strided:
        raise CaptureError("as_strided depends on how memory is laid out. Use unfold, slicing or indexing.")
    return [[ViewStep(op, fx.node.map_aggregate(tuple(args[1:]), sizes.size), spec)]]


def write_through(step: ViewStep, source: fx.Node, written: fx.Node, emit: Callable[..., fx.Node]) -> fx.Node:
    """The value of `source` after its view `step` has been overwritten with `written`."""
    spec = spec_of(source)
    if step.target is aten.view.default:
        return emit(aten.view.default, (written, list(spec.shape)), spec)
    if step.target is aten.permute.default:
        order = step.args[0]
        return emit(aten.permute.default, (written, [order.index(dim) for dim in range(len(order))]), spec)
    if step.target is aten.slice.Tensor:
        return emit(aten.slice_scatter.default, (source, written, *step.args), spec)
    if step.target is aten.diagonal.default:
        return emit(aten.diagonal_scatter.default, (source, written, *step.args), spec)
    raise CaptureError(f"Writing in place through {step.target} cannot be traced. Compute a new tensor.")
