"""Lowers the operators that move or make elements: views, joins, gathers, scatters and constants.

A rule takes the result's spec and then the operator's arguments, with arrays for tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ruda_compile import ops
from ruda_compile.fusion.arrays import Array, Element, Scope, repeated_inputs
from ruda_compile.fusion.indexing import Index, Shape, flatten, typical
from ruda_compile.fusion.values import Term
from ruda_compile.ir.batch import is_batch_symbol
from ruda_compile.ir.graph import symbols_of
from ruda_compile.ir.loops import COMPUTE_DTYPES
from ruda_compile.ir.sizes import Size, product
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ops.packed import rounded

aten, prims = torch.ops.aten, torch.ops.prims
Rule = Callable[..., Array | None]

_MOST_JOINED = 32
_MOST_SCATTERED = 16
_HASH_WORK = 16
# A position bias has a small table, and its readers run along the ids, so each entry is a lookup of its own.
_BIAS_TABLE_ENTRIES = 4096


def _replace(index: Index, dim: int, part: Size) -> Index:
    return (*index[:dim], part, *index[dim + 1 :])


def _view(spec: TensorSpec, source: Array, move: Callable[[Scope, Index], Index]) -> Array:
    return Array("view", spec.shape, spec.dtype, [source], lambda s, index: s.read(source, move(s, index)))


def _reshape(spec: TensorSpec, source: Array, _shape: object) -> Array:
    if source.is_column_sum:
        return source.retyped(spec.shape, spec.dtype)
    return _view(spec, source, lambda scope, index: scope.ranges.reshape(index, spec.shape, source.shape))


def permute(spec: TensorSpec, source: Array, dims: Sequence[int]) -> Array:
    places = sorted(range(len(dims)), key=lambda place: dims[place] % len(dims))
    return _view(spec, source, lambda _, index: tuple(index[place] for place in places))


def _expand(spec: TensorSpec, source: Array, _shape: object, implicit: bool = False) -> Array:
    array = _view(spec, source, lambda _, index: index[len(index) - len(source.shape) :])
    array.repeated = repeated_inputs(spec.shape, [source])
    return array


def _slice(
    spec: TensorSpec, source: Array, dim: int = 0, start: Size | None = 0, _end: object = None, step: Size = 1
) -> Array:
    dim %= len(spec.shape)
    return _view(spec, source, lambda _, index: _replace(index, dim, index[dim] * step + (start or 0)))


def _indexed(spec: TensorSpec, inputs: Sequence[Array], element: Element, **costs: Any) -> Array:
    return Array("indexed", spec.shape, spec.dtype, inputs, element, **costs)


def _rounded(spec: TensorSpec, source: Array, dtype: torch.dtype) -> Array:
    def element(scope: Scope, index: Index) -> Term:
        return scope.read(source, index).narrow(dtype).to(spec.dtype)

    return Array("pointwise", spec.shape, spec.dtype, [source], element)


def _convert(spec: TensorSpec, source: Array, *_: object, **_options: object) -> Array:
    # Nothing can follow a column sum in its kernel, so a reshape or a cast becomes part of it.
    if source.is_column_sum and COMPUTE_DTYPES[spec.dtype] == COMPUTE_DTYPES[source.dtype]:
        return source.retyped(spec.shape, spec.dtype)

    def element(scope: Scope, index: Index) -> Term:
        term = scope.read(source, index)
        if spec.dtype.is_floating_point:
            # A model may cast down for the rounding itself, as in quantisation-aware training.
            return term.narrow(spec.dtype)
        # Truncation is not continuous, so it must start from the value that eager has.
        return term.narrow(source.dtype).narrow(spec.dtype)

    return Array("pointwise", spec.shape, spec.dtype, [source], element)


def _filled(spec: TensorSpec, number: Any) -> Array | None:
    if isinstance(number, Array | complex):
        return None
    return _indexed(spec, (), lambda scope, _: scope.number(number, spec.dtype).narrow(spec.dtype))


def _arange(spec: TensorSpec, *bounds: Any, step: Any = 1, **_options: object) -> Array:
    start, step = (bounds[0] if len(bounds) > 1 else 0), (bounds[2] if len(bounds) > 2 else step)

    def element(scope: Scope, index: Index) -> Term:
        if isinstance(start, float) or isinstance(step, float):
            return (scope.number(index[0], torch.float64) * step + start).narrow(spec.dtype)
        return scope.number(index[0] * step + start, spec.dtype).narrow(spec.dtype)

    return _indexed(spec, (), element)


def _uniform(spec: TensorSpec, seed: Array, _shape: object) -> Array:
    def element(scope: Scope, index: Index) -> Term:
        position = scope.number(flatten(index, spec.shape), torch.int64)
        return scope.read(seed, (0,) * len(seed.shape)).apply("uniform", position)

    return _indexed(spec, [seed], element, work=_HASH_WORK)


def _uniform_at(spec: TensorSpec, seed: Array, positions: Array) -> Array:
    def element(scope: Scope, index: Index) -> Term:
        return scope.read(seed, (0,) * len(seed.shape)).apply("uniform", scope.read(positions, index))

    return _indexed(spec, [seed, positions], element, work=_HASH_WORK)


def _cat(spec: TensorSpec, tensors: Sequence[Array], dim: int = 0) -> Array | None:
    dim %= len(spec.shape)
    parts = [part for part in tensors if 0 not in part.shape]

    def element(scope: Scope, index: Index) -> Term:
        result, end = scope.number(0, spec.dtype), spec.shape[dim]
        for part in reversed(parts):
            start = end - part.shape[dim]
            inside = scope.within(index[dim] - start, part.shape[dim])
            term = scope.read_if(inside, part, _replace(index, dim, index[dim] - start)).to(spec.dtype)
            result = (
                term if end == spec.shape[dim] else scope.holds(end - 1 - index[dim]).choose(term, result)
            )
            end = start
        return result

    return _indexed(spec, parts, element, work=len(parts)) if len(parts) <= _MOST_JOINED else None


def _pad(spec: TensorSpec, source: Array, pad: Sequence[Size], value: float = 0) -> Array:
    shifts = [0] * (len(spec.shape) - len(pad) // 2) + list(pad[::2])[::-1]

    def element(scope: Scope, index: Index) -> Term:
        moved = tuple(part - shift for part, shift in zip(index, shifts, strict=True))
        inside = scope.number(True, torch.bool)
        for part, shift, size, padded in zip(moved, shifts, source.shape, spec.shape, strict=True):
            if shift != 0 or size != padded:
                inside &= scope.within(part, size)
        filler = scope.number(value, spec.dtype).narrow(spec.dtype)
        return inside.choose(scope.read_if(inside, source, moved), filler)

    return _indexed(spec, [source], element)


def _slice_scatter(
    spec: TensorSpec,
    base: Array,
    source: Array,
    dim: int = 0,
    start: Size | None = None,
    end: object = None,
    step: int = 1,
) -> Array | None:
    dim %= len(spec.shape)
    first = start or 0
    if isinstance(first, int) and first < 0:
        size = spec.shape[dim]
        if not isinstance(size, int):
            return None
        first = max(first + size, 0)

    def element(scope: Scope, index: Index) -> Term:
        distance = index[dim] - first
        place = scope.ranges.divide(distance, step)
        inside = scope.within(place, source.shape[dim]) & scope.holds(place * step - distance)
        term = scope.read_if(inside, source, _replace(index, dim, place)).to(spec.dtype)
        return inside.choose(term, scope.read(base, index))

    return _indexed(spec, [base, source], element)


def _repeat(spec: TensorSpec, source: Array, repeats: Sequence[Size]) -> Array:
    added = len(spec.shape) - len(source.shape)

    def element(scope: Scope, index: Index) -> Term:
        dims = zip(index[added:], repeats[added:], source.shape, strict=True)
        return scope.read(source, tuple(scope.ranges.unflatten(part, shape)[1] for part, *shape in dims))

    return _indexed(spec, [source], element, repeated=[source])


def _flip(spec: TensorSpec, source: Array, dims: Sequence[int]) -> Array:
    flipped = {dim % len(spec.shape) for dim in dims if spec.shape}

    def element(scope: Scope, index: Index) -> Term:
        moved = (spec.shape[dim] - 1 - part if dim in flipped else part for dim, part in enumerate(index))
        return scope.read(source, tuple(moved))

    return _indexed(spec, [source], element)


def _lookup(
    spec: TensorSpec,
    table: Array,
    keys: Sequence[Array],
    locate: Callable[[Scope, Index], Sequence[Size | Term]],
    wraps: bool = False,
) -> Array | None:
    """Reads `table` where `locate` says. Loaded positions are clamped into the table."""
    if not table.shape or any(key.dtype not in (torch.int32, torch.int64) for key in keys):
        return None

    def element(scope: Scope, index: Index) -> Term:
        position, filled = [], scope.number(True, torch.bool)
        for part, size in zip(locate(scope, index), table.shape, strict=True):
            if isinstance(part, Term):
                term = part.to(torch.int64)
                term = (term < 0).choose(term + size, term) if wraps else term
                part = scope.builder.variable_for(term.apply("minimum", size - 1).apply("maximum", 0).value)
                filled &= scope.holds(size - 1)
            position.append(part)
        return scope.read_if(filled, table, tuple(position))

    repeated = repeated_inputs(spec.shape, keys)
    if typical(product(spec.shape)) > table.typical_numel:
        repeated.append(table)
    return _indexed(spec, [table, *keys], element, work=3 * len(keys), repeated=repeated)


def _embedding(spec: TensorSpec, table: Array, ids: Array, *_: object, **_options: object) -> Array | None:
    rows = _lookup(spec, table, [ids], lambda scope, index: (scope.read(ids, index[:-1]), index[-1]))
    of_pairs = sum(size != 1 for size in spec.shape[:-1]) > 1 and not any(
        map(is_batch_symbol, symbols_of(spec))
    )
    if rows is not None and of_pairs and table.typical_numel <= _BIAS_TABLE_ENTRIES:
        rows.work = _HASH_WORK
    return rows


def _gather(spec: TensorSpec, table: Array, dim: int, keys: Array, sparse_grad: bool = False) -> Array | None:
    def locate(scope: Scope, index: Index) -> Sequence[Size | Term]:
        at = dim % len(index)
        return (*index[:at], scope.read(keys, index), *index[at + 1 :])

    return _lookup(spec, table, [keys], locate) if len(keys.shape) == len(table.shape) else None


def _index_select(spec: TensorSpec, table: Array, dim: int, keys: Array) -> Array | None:
    def locate(scope: Scope, index: Index) -> Sequence[Size | Term]:
        at = dim % len(index)
        return (*index[:at], scope.broadcast(keys, (index[at],)), *index[at + 1 :])

    return _lookup(spec, table, [keys], locate)


def _index(spec: TensorSpec, table: Array, indices: Sequence[Array | None]) -> Array | None:
    keys = {dim: key for dim, key in enumerate(indices) if key is not None}
    rank = max(len(key.shape) for key in keys.values())
    # The keys' dimensions take the place of adjacent indexed ones, and otherwise come first.
    first = min(keys) if max(keys) - min(keys) == len(keys) - 1 else 0

    def locate(scope: Scope, index: Index) -> Sequence[Size | Term]:
        place, others = index[first : first + rank], iter(index[:first] + index[first + rank :])
        dims = range(len(table.shape))
        return [scope.broadcast(keys[dim], place) if dim in keys else next(others) for dim in dims]

    return _lookup(spec, table, list(keys.values()), locate, wraps=True)


def _scatter(
    spec: TensorSpec, base: Array, dim: int, keys: Array, source: Array | float, adds: bool = False
) -> Array | None:
    """Each element compares its own position with every key of its row."""
    if not spec.shape or len(keys.shape) != len(spec.shape):
        return None
    dim %= len(spec.shape)
    count = keys.shape[dim]
    shape: Shape = _replace(spec.shape, dim, count)
    if not isinstance(count, int) or count > _MOST_SCATTERED or keys.shape != shape:
        return None

    def element(scope: Scope, index: Index) -> Term:
        result, own = scope.read(base, index), scope.number(index[dim], torch.int64)
        for slot in range(count):
            place = _replace(index, dim, slot)
            hit = scope.read(keys, place).to(torch.int64).apply("eq", own)
            if isinstance(source, Array):
                term = scope.read(source, place)
            else:
                term = scope.number(source, spec.dtype).narrow(spec.dtype)
            result = result + hit.choose(term, 0) if adds else hit.choose(term, result)
        return result if spec.dtype.is_floating_point else result.narrow(spec.dtype)

    inputs = [array for array in (base, keys, source) if isinstance(array, Array)]
    return _indexed(spec, inputs, element, work=2 * count, copies=max(count, 1))


VIEWS: dict[Any, Rule] = {
    aten.view.default: _reshape,
    aten.permute.default: permute,
    aten.expand.default: _expand,
    aten.slice.Tensor: _slice,
}
RULES: dict[Any, Rule] = {
    **VIEWS,
    aten._to_copy.default: _convert,
    prims.convert_element_type.default: _convert,
    aten.full.default: lambda spec, _shape, number, **_: _filled(spec, number),
    aten.full_like.default: lambda spec, _like, number, **_: _filled(spec, number),
    aten.scalar_tensor.default: lambda spec, number, **_: _filled(spec, number),
    **dict.fromkeys((aten.arange.default, aten.arange.start, aten.arange.start_step), _arange),
    prims.iota.default: lambda spec, _length, start, step, **_: _arange(spec, start, None, step),
    ops.uniform: _uniform,
    ops.uniform_at: _uniform_at,
    rounded: _rounded,
    aten.cat.default: _cat,
    aten.constant_pad_nd.default: _pad,
    aten.slice_scatter.default: _slice_scatter,
    aten.repeat.default: _repeat,
    aten.flip.default: _flip,
    prims.rev.default: _flip,
    aten.embedding.default: _embedding,
    aten.gather.default: _gather,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.scatter.src: _scatter,
    aten.scatter.value: _scatter,
    aten.scatter_add.default: lambda *args: _scatter(*args, adds=True),  # type: ignore[misc]
}
