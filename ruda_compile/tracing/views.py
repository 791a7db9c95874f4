"""Reduces ATen's many views to four (view, permute, expand, slice), and says how to write through each."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile.errors import CaptureError
from ruda_compile.ir.sizes import Size, exact_quotient, product
from ruda_compile.ir.specs import TensorSpec, spec_of
from ruda_compile.tracing.shapes import SymbolicSizes
from ruda_compile.tracing.source import model_line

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
        return [_windows(sizes, args[0], result)]
    return [[ViewStep(op, fx.node.map_aggregate(tuple(args[1:]), sizes.size), spec)]]


def _windows(sizes: SymbolicSizes, source: torch.Tensor, result: torch.Tensor) -> list[ViewStep]:
    """The steps of an `as_strided` that keeps some dimensions, and slides a window over the rest as one."""
    spec, wanted = sizes.spec(source), sizes.spec(result)
    old, new = (
        {_Dim(size, sizes.size(own.stride(dim))): dim for dim, size in enumerate(shape) if size != 1}
        for own, shape in ((source, spec.shape), (result, wanted.shape))
    )
    starts_alike = sizes.size(result.storage_offset()) == sizes.size(source.storage_offset())
    is_known = starts_alike and all(
        product(dim.size for dim in dims) == own.numel for dims, own in ((old, spec), (new, wanted))
    )
    single = [(window, _Dim(1, window.stride)) for window in new]
    for window, slide in (*single, *itertools.permutations(new, 2)) if is_known else ():
        kept, step = (
            [dim for dim in new if dim not in (window, slide)],
            exact_quotient(slide.stride, window.stride),
        )
        run = _dense_run([dim for dim in old if dim not in kept], window.stride)
        if not (
            run and old.keys() >= set(kept) and all(isinstance(n, int) and n > 0 for n in (step, window.size))
        ):
            continue
        total, length = product(dim.size for dim in run), (slide.size - 1) * step + window.size
        sizes.require_non_negative(total - length)
        order = [old[dim] for dim in (*kept, *run)] + [at for at, size in enumerate(spec.shape) if size == 1]
        leading, last = [dim.size for dim in kept], len(kept)
        made, shown = [*kept, slide, window], [*new, *[slide] * (slide not in new)]
        steps: list[tuple[Any, Any, Sequence[Size]]] = [
            (aten.permute.default, (order,), [spec.shape[at] for at in order]),
            (aten.view.default, ([*leading, total],), [*leading, total]),
            (aten.slice.Tensor, (last, 0, length, 1), [*leading, length]),
            (aten.unfold.default, (last, window.size, step), [dim.size for dim in made]),
            (aten.permute.default, ([made.index(dim) for dim in shown],), [dim.size for dim in shown]),
            (aten.view.default, (list(wanted.shape),), wanted.shape),
        ]
        return [ViewStep(op, args, TensorSpec(tuple(shape), spec.dtype)) for op, args, shape in steps]
    raise CaptureError(
        f"as_strided at {model_line()} depends on how memory is laid out. Use unfold, slicing or indexing."
    )


class _Dim(NamedTuple):
    size: Any
    stride: Any


def _dense_run(dims: list[_Dim], stride: Size) -> list[_Dim]:
    """The outermost first, if together they are one dimension with that stride."""
    run: list[_Dim] = []
    while found := next((dim for dim in dims if dim.stride == stride and dim not in run), None):
        run, stride = [found, *run], found.size * stride
    return run if len(run) == len(dims) else []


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
