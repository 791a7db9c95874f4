"""Operators written so that no shape or loop depends on a value, and with no scan, sort or scatter.

torch-mlir lowers those three only to a dialect of its own. These forms give the same values with more work.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ruda_compile import ops

aten = torch.ops.aten


def _topk(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    width, found = values.shape[-1], []
    position, free = torch.arange(width), torch.ones_like(values, dtype=torch.bool)
    for _ in range(k):
        best = torch.where(free, values, -torch.inf if values.is_floating_point() else values.amin()).amax(
            -1, True
        )
        found.append(torch.where(free & (values == best), position, width - 1).amin(-1, True))
        free = free & (position != found[-1])
    chosen = torch.cat(found, -1)
    return values.gather(-1, chosen), chosen


def _sort_pairs(keys: Tensor, groups: int, pairs: int) -> tuple[Tensor, Tensor, Tensor]:
    member = (keys.reshape(-1, 1) == torch.arange(groups)).long()
    offsets = torch.cat([keys.new_zeros(1), member.sum(0).cumsum(0)])
    place = (member * (member.cumsum(0) + offsets[:-1])).sum(1) - 1
    # Holes all land in one spare entry.
    source = keys.new_zeros(pairs + 1).scatter(
        0, torch.where(place < 0, pairs, place), torch.arange(len(place))
    )
    return source[:pairs], place.reshape(keys.shape), offsets


def _combine_rows(rows: Tensor, source: Tensor, place: Tensor) -> Tensor:
    taken = torch.where(place[..., None] >= 0, rows[place.clamp(min=0)], 0)
    return taken.to(ops.accumulation_dtype(rows.dtype)).sum(1).to(rows.dtype)


def _by_group(rows: Tensor, offsets: Tensor) -> Tensor:
    """[E, P, K]: for each group all the rows, with zeros for those of other groups."""
    row = torch.arange(len(rows))
    return torch.where(((row >= offsets[:-1, None]) & (row < offsets[1:, None]))[..., None], rows, 0)


def _grouped_matmul(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return torch.bmm(_by_group(rows, offsets), weights).sum(0)


def _grouped_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    work = ops.accumulation_dtype(left.dtype)
    return _by_group(left.to(work), offsets).transpose(1, 2) @ right.to(work)


def _embedding_gradient(
    gradient: Tensor, ids: Tensor, rows: int, skipped_id: int, addend: Tensor | None
) -> Tensor:
    work = ops.accumulation_dtype(gradient.dtype)
    table = ((torch.arange(rows)[:, None] == ids) & (ids != skipped_id)).to(work) @ gradient.to(work)
    return table if addend is None else table + addend


def _cumsum(values: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    sums = values.to(dtype or (values.dtype if values.is_floating_point() else torch.int64))
    length = sums.shape[dim] if sums.dim() else 1
    for shift in (2**power for power in range(max(length - 1, 0).bit_length())):
        moved = [torch.zeros_like(sums.narrow(dim, 0, shift)), sums.narrow(dim, 0, length - shift)]
        sums = sums + torch.cat(moved, dim)
    return sums


def _hits(base: Tensor, dim: int, index: Tensor) -> Tensor:
    """[..., N, k], with `dim` moved last: whether entry k of `index` names place n of `base`."""
    index = index.movedim(dim, -1)
    if index.shape[:-1] != base.movedim(dim, -1).shape[:-1]:
        raise NotImplementedError("a scatter into a part of a tensor")
    return index[..., None, :] == torch.arange(base.shape[dim])[:, None]


def _scatter(base: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    last = torch.where(_hits(base, dim, index), torch.arange(index.shape[dim]), -1).amax(-1).movedim(-1, dim)
    return torch.where(last >= 0, source.gather(dim, last.clamp(min=0)), base)


def _scatter_value(base: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    return base.masked_fill(_hits(base, dim, index).any(-1).movedim(-1, dim), value)


def _scatter_add(base: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    parts = torch.where(_hits(base, dim, index), source.movedim(dim, -1)[..., None, :], 0)
    return base + parts.sum(-1).movedim(-1, dim)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """torch-mlir's own tanh form is off by 1e-4."""
    wide = x.to(ops.accumulation_dtype(x.dtype))
    if approximate == "tanh":
        return (wide / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)))).to(x.dtype)
    return (wide / 2 * (1 + torch.erf(wide / math.sqrt(2)))).to(x.dtype)


# These apply within other operators' reference implementations too.
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.gelu.default: _gelu,
    aten.cumsum.default: _cumsum,
    aten.scatter.src: _scatter,
    aten.scatter.value: _scatter_value,
    aten.scatter_add.default: _scatter_add,
}
FIXED_FORMS: dict[Any, Callable[..., Any]] = {
    ops.topk: _topk,
    ops.sort_pairs: _sort_pairs,
    ops.combine_rows: _combine_rows,
    ops.grouped_matmul: _grouped_matmul,
    ops.grouped_outer: _grouped_outer,
    ops.embedding_gradient: _embedding_gradient,
    ops.padding_mask: lambda key_mask: key_mask,
    aten.view.default: torch.reshape,
}
