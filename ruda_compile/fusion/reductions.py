"""Lowers reductions, choosing for each the loop form that reads memory in order."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Literal

import torch

from ruda_compile.fusion.arrays import Array, Reduction, Scope
from ruda_compile.fusion.indexing import Index, Shape, typical
from ruda_compile.fusion.movement import Rule
from ruda_compile.fusion.values import Term
from ruda_compile.ir.loops import COMPUTE_DTYPES
from ruda_compile.ir.sizes import product
from ruda_compile.ir.specs import TensorSpec

aten, prims = torch.ops.aten, torch.ops.prims

_MOST_UNROLLED_IN_ROW = 4
_MOST_UNROLLED_ACROSS_ROWS = 8
# Column sums keep one partial row for each thread or block, so they suit many short rows.
_WIDEST_COLUMN_SUM = 1 << 16
_FEWEST_COLUMN_SUM_ROWS = 32
_FEWEST_FOLDED_RESULTS = 4096


def _lower(
    name: str,
    spec: TensorSpec,
    source: Array,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    **_options: object,
) -> Array:
    rank = len(source.shape)
    listed = [dim] if isinstance(dim, int) else dim
    # An empty list means every dimension, except to `any` and `all`.
    if listed is None or (not listed and name not in ("any", "all")):
        listed = range(rank)
    dims = sorted({dim % rank for dim in listed}) if rank else []
    combine = {"sum": "add", "mean": "add", "amax": "maximum", "any": "maximum"}.get(name, "minimum")
    count = product(source.shape[dim] for dim in dims)
    is_logical = name in ("any", "all") or spec.dtype == torch.bool
    dtype = torch.int32 if is_logical else COMPUTE_DTYPES[spec.dtype]
    read_as = torch.bool if is_logical else dtype
    total = _map(source, dtype, lambda term: term.to(read_as).to(dtype))
    stages = _stages(source.shape, [dim for dim in dims if source.shape[dim] != 1])
    for stage in stages:
        total = _reduce(total, stage, combine)
    total = total.retyped(spec.shape, dtype)
    if (
        name != "mean"
        and stages
        and (spec.dtype == dtype or (name == "sum" and spec.dtype.is_floating_point))
    ):
        total.dtype = spec.dtype
    else:

        def finish(term: Term) -> Term:
            term = term > 0 if is_logical else term / count if name == "mean" else term
            return term if spec.dtype.is_floating_point else term.narrow(spec.dtype)

        total = _map(total, spec.dtype, finish)
    return total


def _map(source: Array, dtype: torch.dtype, function: Callable[[Term], Term]) -> Array:
    return Array(
        "pointwise", source.shape, dtype, [source], lambda s, index: function(s.read(source, index)), work=0
    )


def _stages(shape: Shape, dims: list[int]) -> list[list[int]]:
    """The dimensions to reduce in turn. The innermost go first, leaving rows to work on in parallel."""
    real = [dim for dim, size in enumerate(shape) if size != 1]
    kept = [dim for dim in real if dim not in dims]
    inner = [dim for dim in dims if dim > kept[-1]] if kept else dims[-1:]
    return [stage for stage in (inner, [dim for dim in dims if dim not in inner]) if stage]


def _reduce(source: Array, dims: list[int], combine: str) -> Array:
    """The reduced dimensions stay, with size 1."""
    rank = len(source.shape)
    shape = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
    reduced = tuple(source.shape[dim] for dim in dims)
    count, results = product(reduced), product(shape)
    in_row = all(size == 1 for size in shape[dims[0] :])

    def term(scope: Scope, index: Index) -> Term:
        return scope.read(source, tuple(index[rank + dims.index(d) if d in dims else d] for d in range(rank)))

    most_unrolled = _MOST_UNROLLED_IN_ROW if in_row else _MOST_UNROLLED_ACROSS_ROWS
    if isinstance(count, int) and 0 < count <= most_unrolled:

        def unrolled(scope: Scope, index: Index) -> Term:
            terms = [term(scope, index + scope.ranges.unflatten(step, reduced)) for step in range(count)]
            return reduce(lambda total, other: total.apply(combine, other), terms)

        return Array("indexed", shape, source.dtype, [source], unrolled, work=count, copies=count)

    form: Literal["row", "column", "fold"] = "row" if in_row else "fold"
    if not in_row and isinstance(results, int) and results and typical(count) >= _FEWEST_COLUMN_SUM_ROWS:
        leading = all(size == 1 for size in shape[: dims[-1]])
        if combine == "add" and leading and source.dtype.is_floating_point and results <= _WIDEST_COLUMN_SUM:
            form = "column"
        elif results < _FEWEST_FOLDED_RESULTS:
            form = "row"
    return Array("indexed", shape, source.dtype, [source], term, Reduction(form, combine, reduced))


_OVERLOADS: dict[str, tuple[Any, ...]] = {
    "sum": (aten.sum.default, aten.sum.dim_IntList, prims.sum.default),
    "mean": (aten.mean.default, aten.mean.dim),
    "amax": (aten.amax.default, aten.max.default, prims.amax.default),
    "amin": (aten.amin.default, aten.min.default, prims.amin.default),
    "any": (aten.any.default, aten.any.dim, aten.any.dims),
    "all": (aten.all.default, aten.all.dim, aten.all.dims),
}
RULES: dict[Any, Rule] = {op: partial(_lower, name) for name, group in _OVERLOADS.items() for op in group}
