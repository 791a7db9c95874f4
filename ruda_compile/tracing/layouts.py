"""Shapes and strides of the commonest operators' results, in the graph's own sizes.

torch's rules take milliseconds a call on symbolic sizes. These answer only where sizes agree as written, so
they rely on no guard; every other case, each error included, is left to torch.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch

from ruda_compile.ir.sizes import Expr, Size, evaluate, maximum, product, terms_of
from ruda_compile.support.torch_private import plain_kernels, schema_of

aten = torch.ops.aten

Sizes = tuple[Size, ...]


class Strided(NamedTuple):
    shape: Sizes
    strides: Sizes
    dtype: torch.dtype


def dense(shape: Sequence[Size], dtype: torch.dtype, order: Sequence[int] | None = None) -> Strided:
    """`order` lists the dimensions from the outermost in memory."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * (shape[dim] or 1)
    return Strided(tuple(shape), tuple(strides), dtype)


@cache
def has_rule(op: Any) -> bool:
    return op in _RULES or op in _COPIES or (torch.Tag.pointwise in op.tags and not schema_of(op).is_mutable)


def result_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Strided | None:
    """Tensors are given as `Strided`, and symbolic numbers as sizes."""
    if any(isinstance(arg, Strided) and 0 in arg.shape for arg in args):
        return None
    try:
        return _RULES[op](*args, **kwargs) if op in _RULES else _pointwise(op, args, kwargs)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None


def _view(source: Strided, wanted: Sequence[Size]) -> Strided | None:
    total, known = product(source.shape), product(size for size in wanted if size != -1)
    if known == 0 or list(wanted).count(-1) > 1:
        return None
    shape = tuple(total // known if size == -1 else size for size in wanted)
    if product(shape) != total or any(isinstance(size, int) and size < 0 for size in shape):
        return None
    # torch makes strides from sizes of at least 1, where it cannot tell that they are.
    inner = zip(source.shape[1:], source.strides, source.strides[1:], strict=False)
    steps = (outer in (stride * size, stride * maximum(1, size)) for size, outer, stride in inner)
    if source.strides[-1:] == (1,) and all(steps):
        source = dense(source.shape, source.dtype)
    # Each run of dimensions that is dense in itself must hold whole dimensions of the new shape.
    runs: list[tuple[Size, Size]] = []
    for size, stride in zip(reversed(source.shape), reversed(source.strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
    strides: list[Size] = []
    filled: Size = 1
    length, unit = runs.pop(0) if runs else (1, 1)
    for size in reversed(shape):
        if filled == length and size != 1 and runs:
            filled, (length, unit) = 1, runs.pop(0)
        strides.insert(0, filled * unit)
        filled = filled * size
    return None if runs or filled != length else Strided(shape, tuple(strides), source.dtype)


def _permute(source: Strided, order: Sequence[int]) -> Strided | None:
    dims = range(len(source.shape))
    if sorted(dims[dim] for dim in order) != list(dims):
        return None
    shape, strides = (tuple(sizes[dim] for dim in order) for sizes in source[:2])
    return Strided(shape, strides, source.dtype)


def _transpose(source: Strided, first: int, second: int) -> Strided | None:
    order = list(range(len(source.shape)))
    order[first], order[second] = order[second], order[first]
    return _permute(source, order)


def _unsqueeze(source: Strided, dim: int) -> Strided:
    shape, strides, dtype = source
    at = range(len(shape) + 1)[dim]
    stride = shape[at] * strides[at] if at < len(shape) else 1
    return Strided((*shape[:at], 1, *shape[at:]), (*strides[:at], stride, *strides[at:]), dtype)


def _expand(source: Strided, wanted: Sequence[Size], implicit: bool = False) -> Strided | None:
    added = len(wanted) - len(source.shape)
    if added < 0 or -1 in wanted[:added]:
        return None
    shape, strides = [1] * added + list(source.shape), [0] * added + list(source.strides)
    for dim, size in enumerate(wanted):
        if size not in (-1, shape[dim]):
            if shape[dim] != 1 or not _is_length(size):
                return None
            shape[dim], strides[dim] = size, 0
    return Strided(tuple(shape), tuple(strides), source.dtype)


def _slice(
    source: Strided, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Strided | None:
    shape, strides = list(source.shape), list(source.strides)
    size = shape[dim]
    if not start and step == 1 and (end in (None, size) or (isinstance(end, int) and end >= 2**63 - 1)):
        return source
    if not isinstance(size, int) or not isinstance(step, int) or step < 1:
        return None
    shape[dim], strides[dim] = len(range(size)[start:end:step]), strides[dim] * step
    return Strided(tuple(shape), tuple(strides), source.dtype)


def _reduce(source: Strided, dims: Any, keepdim: bool = False, dtype: Any = None) -> Strided | None:
    reduced = {range(len(source.shape))[dim] for dim in dims}
    if not reduced or len(reduced) != len(dims) or not (dtype or source.dtype).is_floating_point:
        return None
    kept = [
        1 if dim in reduced else size
        for dim, size in enumerate(source.shape)
        if keepdim or dim not in reduced
    ]
    return dense(kept, dtype or source.dtype)


def _product(rank: int, left: Strided, right: Strided) -> Strided | None:
    inner = (*left.shape[:-2], left.shape[-1])
    fits = len(left.shape) == rank and inner == right.shape[:-1] and left.dtype == right.dtype != torch.bool
    return dense((*left.shape[:-1], right.shape[-1]), left.dtype) if fits else None


def _cat(parts: Sequence[Strided], dim: int = 0) -> Strided | None:
    at = range(len(parts[0].shape))[dim]
    rests = {(part.shape[:at], part.shape[at + 1 :], part.dtype) for part in parts}
    channels_last = any(len(part.shape) in (4, 5) and part.strides[1] == 1 for part in parts)
    if len(rests) > 1 or channels_last:
        return None
    before, after, dtype = rests.pop()
    return dense((*before, sum(part.shape[at] for part in parts), *after), dtype)


def _slice_scatter(base: Strided, part: Strided, *where: Any) -> Strided | None:
    cut = _slice(base, *where)
    return base if cut and cut.shape == part.shape and base == dense(base.shape, base.dtype) else None


def _full(shape: Sequence[Size], value: Any, dtype: Any = None, **placement: Any) -> Strided | None:
    return dense(shape, dtype) if dtype and all(map(_is_length, shape)) and _on_host(placement) else None


def _arange(end: Any, dtype: Any = None, **placement: Any) -> Strided | None:
    return _full([end], 0, dtype or torch.int64, **placement) if isinstance(end, int | Expr) else None


def _softmax(source: Strided, dim: int, to_float: Any = None) -> Strided | None:
    fits = dim in range(-len(source.shape), len(source.shape)) and source.dtype.is_floating_point
    return dense(source.shape, source.dtype) if fits and not to_float else None


def _embedding(table: Strided, ids: Strided, *_: Any) -> Strided | None:
    fits = len(table.shape) == 2 and ids.dtype in (torch.int32, torch.int64)
    return dense((*ids.shape, table.shape[1]), table.dtype) if fits else None


def _new(like: Strided, shape: Sequence[Size], dtype: Any = None, **placement: Any) -> Strided | None:
    return _full(shape, 0, dtype or like.dtype, **placement)


def _pointwise(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Strided | None:
    tensors = [arg for arg in args if isinstance(arg, Strided)]
    if not tensors or not _on_host(kwargs) or any(isinstance(own, Strided | Expr) for own in kwargs.values()):
        return None
    shape: list[Size] = [1] * max(len(tensor.shape) for tensor in tensors)
    for tensor in tensors:
        for dim, size in enumerate(tensor.shape, len(shape) - len(tensor.shape)):
            if shape[dim] == 1:
                shape[dim] = size
            elif size not in (1, shape[dim]):
                return None
    small = tuple(
        _small(arg) if isinstance(arg, Strided) else 2 if isinstance(arg, Expr) else arg for arg in args
    )
    found = _tried_small(op, small, tuple(map(type, small)), tuple(kwargs.items()))
    return found and dense(shape, *found)


def _small(tensor: Strided) -> Strided:
    """At most two entries a dimension, in the same order in memory."""
    typical = [evaluate(stride, lambda _: 1009) for stride in tensor.strides]
    levels = sorted({0, *typical})
    strides = tuple(2 ** levels.index(stride) // 2 for stride in typical)
    return Strided(tuple(1 if size == 1 else 2 for size in tensor.shape), strides, tensor.dtype)


@lru_cache(maxsize=4096)
def _tried_small(op: Any, args: Any, types: Any, kwargs: Any) -> tuple[torch.dtype, list[int]] | None:
    """The dtype and memory order that eager gives. `types` keeps 1, 1.0 and True apart in the cache."""

    def ones(arg: Strided) -> torch.Tensor:
        entries = torch.ones(2 * sum(arg.strides) + 1, dtype=arg.dtype, device="cpu")  # type: ignore[arg-type]
        return entries.as_strided(arg.shape, arg.strides)  # type: ignore[arg-type]

    with plain_kernels():
        result = op(*(ones(arg) if isinstance(arg, Strided) else arg for arg in args), **dict(kwargs))
        if not isinstance(result, torch.Tensor):
            return None
        keys = list(zip(result.stride(), result.shape, strict=True))
        return result.dtype, sorted(range(result.dim()), key=keys.__getitem__, reverse=True)


def _is_length(size: Size) -> bool:
    """Whether `size` cannot be negative."""
    return all(
        coefficient > 0 and all(isinstance(atom, str) for atom in factors)
        for factors, coefficient in terms_of(size)
    )


def _on_host(options: Mapping[str, Any]) -> bool:
    return options.get("device") in (None, torch.device("cpu")) and not options.get("pin_memory")


def _convolution(x: Strided, weight: Strided, bias: Any, *options: Any) -> Strided | None:
    """Over one dimension, padded enough for any length. torch would guard on its choice of a kernel."""
    (stride,), (padding,), (dilation,), transposed, _, groups = options
    (samples, channels, length), (results, width, taps) = x.shape, weight.shape
    margin = 2 * padding - dilation * (taps - 1)
    fits = channels == width * groups and x.dtype == weight.dtype == (bias or x).dtype
    if transposed or not fits or not isinstance(margin, int) or margin < 0:
        return None
    return dense((samples, results, (length + margin - 1) // stride + 1), x.dtype)


def _convolution_backward(gradient: Strided, x: Strided, weight: Strided, *options: Any) -> Any:
    bias, *_, wanted = options
    if len(x.shape) != 3:
        return None
    shapes = x.shape, weight.shape, bias or gradient.shape[1:2]
    return [dense(shape, gradient.dtype) if own else None for shape, own in zip(shapes, wanted, strict=True)]


def _resized_back(gradient: Strided, output_size: Sizes, input_size: Sizes, *_: Any) -> Strided:
    """torch has no rule for this one that takes symbolic sizes."""
    return dense(input_size, gradient.dtype)


_COPIES = {aten.clone.default, aten._to_copy.default}
_RULES: dict[Any, Callable[..., Strided | None]] = {
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.t.default: lambda source: _permute(source, (1, 0)),
    aten.unsqueeze.default: _unsqueeze,
    aten.expand.default: _expand,
    aten.slice.Tensor: _slice,
    aten.detach.default: lambda source: source,
    aten.alias.default: lambda source: source,
    aten.sum.dim_IntList: _reduce,
    aten.mean.dim: _reduce,
    aten.amax.default: _reduce,
    aten.mm.default: partial(_product, 2),
    aten.bmm.default: partial(_product, 3),
    aten.cat.default: _cat,
    aten.slice_scatter.default: _slice_scatter,
    aten.full.default: _full,
    aten.arange.default: _arange,
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _softmax,
    aten._safe_softmax.default: _softmax,
    aten.embedding.default: _embedding,
    aten.new_empty.default: _new,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten._upsample_bicubic2d_aa_backward.default: _resized_back,
}
