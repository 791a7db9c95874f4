"""The parts of attention in which each token reads a few chosen rows of a table that all its heads share.

`table` is [B, N, D], and `chosen` [B, T, K] holds int64 rows of it. A slot whose row lies outside the table
is empty, and counts as a row of zeros. Each of the three products is the gradient of the other two.
"""

from typing import Any

import torch
from torch import Tensor

from ruda_compile.ops.base import Op, accumulation_dtype

_SELECTED_TOKENS = 128  # at a time, which bounds the scores that eager holds


def _slots(chosen: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """An index into a table with one more row, which all empty slots name."""
    batch = torch.arange(chosen.shape[0], device=chosen.device)[:, None, None]
    return batch, chosen.masked_fill((chosen < 0) | (chosen >= rows), rows)


def _chosen_rows(table: Tensor, chosen: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(table.to(accumulation_dtype(table.dtype)), (0, 0, 0, 1))
    return padded[_slots(chosen, table.shape[1])]


@Op
def chosen_dots(queries: Tensor, table: Tensor, chosen: Tensor) -> Tensor:
    """[B, T, H, K] in the accumulation dtype: `queries` [B, T, H, D] dotted with their token's rows."""
    return queries.to(accumulation_dtype(table.dtype)) @ _chosen_rows(table, chosen).transpose(2, 3)


@chosen_dots.shape
def _(queries: Tensor, table: Tensor, chosen: Tensor) -> Tensor:
    return table.new_empty(*queries.shape[:3], chosen.shape[2], dtype=accumulation_dtype(table.dtype))


@chosen_dots.gradient
def _(args: tuple[Any, ...], results: object, gradient: Tensor) -> dict[int, Tensor]:
    queries, table, chosen = args
    d_table = chosen_outer(gradient, queries, chosen, table.shape[1])
    return {0: chosen_sum(gradient, table, chosen).to(queries.dtype), 1: d_table.to(table.dtype)}


@Op
def chosen_sum(weights: Tensor, table: Tensor, chosen: Tensor) -> Tensor:
    """[B, T, H, D] in the table's dtype: each token's rows, summed with `weights` [B, T, H, K]."""
    return (weights.to(accumulation_dtype(table.dtype)) @ _chosen_rows(table, chosen)).to(table.dtype)


@chosen_sum.shape
def _(weights: Tensor, table: Tensor, chosen: Tensor) -> Tensor:
    return table.new_empty(*weights.shape[:3], table.shape[2])


@chosen_sum.gradient
def _(args: tuple[Any, ...], results: object, gradient: Tensor) -> dict[int, Tensor]:
    weights, table, chosen = args
    d_table = chosen_outer(weights, gradient, chosen, table.shape[1])
    return {0: chosen_dots(gradient, table, chosen).to(weights.dtype), 1: d_table.to(table.dtype)}


@Op
def chosen_outer(weights: Tensor, values: Tensor, chosen: Tensor, rows: int) -> Tensor:
    """[B, rows, D] in the accumulation dtype: a slot adds its weighted `values` [B, T, H, D] to its row."""
    acc_dtype = accumulation_dtype(values.dtype)
    table = values.new_zeros(values.shape[0], rows + 1, values.shape[3], dtype=acc_dtype)
    sums = weights.to(acc_dtype).transpose(2, 3) @ values.to(acc_dtype)
    return table.index_put(_slots(chosen, rows), sums, accumulate=True)[:, :rows].contiguous()


@chosen_outer.shape
def _(weights: Tensor, values: Tensor, chosen: Tensor, rows: int) -> Tensor:
    return values.new_empty(values.shape[0], rows, values.shape[3], dtype=accumulation_dtype(values.dtype))


@Op
def choose_rows(
    queries: Tensor, weights: Tensor, table: Tensor, filled: Tensor, counts: Tensor, k: int
) -> Tensor:
    """[B, T, k]: each token's best rows by `sum_h weights_h * relu(queries_h . row)`, then -1 in spare slots.

    `weights` is [B, T, H]. Token t sees the first `counts[t]` rows, where `filled` [B, N] is true. The best
    comes first, and of equal scores the lower row.
    """
    acc_dtype, rows = accumulation_dtype(table.dtype), torch.arange(table.shape[1], device=table.device)
    chosen = counts.new_full((*queries.shape[:2], k), -1, dtype=torch.int64)
    for start in range(0, queries.shape[1], _SELECTED_TOKENS):
        span = slice(start, start + _SELECTED_TOKENS)
        dots = torch.einsum("bthd,bnd->bthn", queries[:, span].to(acc_dtype), table.to(acc_dtype))
        scores = (dots.relu() * weights[:, span, :, None]).sum(2)
        visible = filled[:, None] & (rows < counts[span, None])
        best = scores.masked_fill(~visible, -torch.inf).argsort(dim=2, descending=True, stable=True)[..., :k]
        chosen[:, span, : best.shape[2]] = best.masked_fill(~visible.gather(2, best), -1)
    return chosen


@choose_rows.shape
def _(queries: Tensor, weights: Tensor, table: Tensor, filled: Tensor, counts: Tensor, k: int) -> Tensor:
    return counts.new_empty(*queries.shape[:2], k, dtype=torch.int64)
