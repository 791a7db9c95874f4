"""The local parts of an expert layer: sorting (token, expert) pairs, moving rows, grouped matmuls."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ruda_compile.ops.base import Op, accumulation_dtype


@Op
def topk(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest of each row of the last dimension, best first, and their positions."""
    return tuple(values.topk(k))  # type: ignore[return-value]


@Op
def sort_pairs(keys: Tensor, groups: int, pairs: int) -> tuple[Tensor, Tensor, Tensor]:
    """Stable counting sort of `keys` [T, k]. A key outside [0, groups) is a hole; `pairs` keys are not.

    Returns int64 `source` [pairs], the flat position in `keys` of each sorted row; `place` [T, k], the
    sorted row of each key, or -1 for a hole; and `offsets` [groups + 1], where each group's rows start.
    """
    flat = keys.reshape(-1)
    flat = flat.masked_fill((flat < 0) | (flat >= groups), groups)
    source = flat.argsort(stable=True)[:pairs]
    place = torch.full_like(flat, -1).index_copy(0, source, torch.arange(pairs, device=keys.device))
    counts = flat.bincount(minlength=groups + 1)[:groups]
    return source, place.reshape(keys.shape), torch.cat([counts.new_zeros(1), counts.cumsum(0)])


@sort_pairs.shape
def _(keys: Tensor, groups: int, pairs: int) -> tuple[Tensor, Tensor, Tensor]:
    return keys.new_empty(pairs), keys.new_empty(keys.shape), keys.new_empty(groups + 1)


@Op
def permute_rows(tokens: Tensor, source: Tensor, place: Tensor) -> Tensor:
    """[pairs, H]: the row of `tokens` [T, H] for each sorted pair. Any dtype."""
    return tokens[source // place.shape[1]]


@permute_rows.shape
def _(tokens: Tensor, source: Tensor, place: Tensor) -> Tensor:
    return tokens.new_empty(source.shape[0], tokens.shape[1])


@permute_rows.gradient
def _(args: tuple[Any, ...], results: object, gradient: Tensor) -> dict[int, Tensor]:
    return {0: combine_rows(gradient, *args[1:])}


@Op
def combine_rows(rows: Tensor, source: Tensor, place: Tensor) -> Tensor:
    """[T, H]: for each token, the sum in the accumulation dtype of its sorted `rows`. Holes add nothing."""
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return padded[place].sum(1, dtype=accumulation_dtype(rows.dtype)).to(rows.dtype)


@combine_rows.shape
def _(rows: Tensor, source: Tensor, place: Tensor) -> Tensor:
    return rows.new_empty(place.shape[0], rows.shape[1])


@combine_rows.gradient
def _(args: tuple[Any, ...], results: object, gradient: Tensor) -> dict[int, Tensor]:
    return {0: permute_rows(gradient, *args[1:])}


@Op
def grouped_matmul(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """[P, N]: the rows of group e in `rows` [P, K] times `weights[e]` [K, N]."""
    spans = pairwise(offsets.tolist())
    parts = [rows[start:end] @ weight for (start, end), weight in zip(spans, weights, strict=True)]
    return torch.cat([rows.new_zeros(0, weights.shape[2]), *parts])


@grouped_matmul.shape
def _(rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2])


@grouped_matmul.gradient
def _(args: tuple[Any, ...], results: object, gradient: Tensor) -> dict[int, Tensor]:
    rows, weights, offsets = args
    d_rows = grouped_matmul(gradient, weights.transpose(1, 2), offsets)
    if weights.is_contiguous():
        return {0: d_rows, 1: grouped_outer(rows, gradient, offsets).to(weights.dtype)}
    # Form the gradient in the order that the transposed weights are stored in.
    return {0: d_rows, 1: grouped_outer(gradient, rows, offsets).to(weights.dtype).transpose(1, 2)}


@Op
def grouped_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """[E, M, N] in the accumulation dtype: `left[rows].T @ right[rows]` for each group; zeros for none."""
    acc_dtype = accumulation_dtype(left.dtype)
    result = left.new_zeros(offsets.shape[0] - 1, left.shape[1], right.shape[1], dtype=acc_dtype)
    for group, (start, end) in enumerate(pairwise(offsets.tolist())):
        result[group] = left[start:end].to(acc_dtype).T @ right[start:end].to(acc_dtype)
    return result


@grouped_outer.shape
def _(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return left.new_empty(
        offsets.shape[0] - 1, left.shape[1], right.shape[1], dtype=accumulation_dtype(left.dtype)
    )


def run_local_experts(
    body: Callable[..., Any],
    owned: int,
    tokens: Tensor,
    ids: Tensor,
    weights: Tensor,
    pairs: int,
    *parameters: Tensor,
) -> Tensor:
    """Each token's weighted sum over its experts among the first `owned`; other ids are holes."""
    source, place, offsets = sort_pairs(ids, owned, pairs)
    row_weights = permute_rows(weights.reshape(-1, 1), source, place.reshape(-1, 1))
    (rows,) = body(permute_rows(tokens, source, place), row_weights, offsets, *parameters)
    return combine_rows(rows, source, place)


@Op
def routed_experts(
    body: Callable[..., Any],
    ownership: Any,
    variant: str,
    tokens: Tensor,
    ids: Tensor,
    weights: Tensor,
    *parameters: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """A whole expert layer: `tokens` [T, H] go to experts `ids` [T, k] and are summed with `weights` [T, k].

    `body(rows, row_weights, offsets, *parameters)` computes the weighted experts on rows sorted by expert.
    `variant` has its adapters, or a loop's recipe, so that a rank with no rows can do the same.
    Also returns the (token, expert) pairs sent to, and received from, each rank that owns experts.
    """
    pairs = ids.new_full((1,), ids.numel())
    return (
        run_local_experts(body, ownership.experts, tokens, ids, weights, ids.numel(), *parameters),
        pairs,
        pairs,
    )


@routed_experts.shape
def _(body: Any, ownership: Any, variant: str, tokens: Tensor, ids: Tensor, *_: object) -> tuple[Tensor, ...]:
    rows = body.outputs[0].meta["spec"]
    return (
        tokens.new_empty(tokens.shape[0], rows.shape[1], dtype=rows.dtype),
        ids.new_empty(ownership.degree),
        ids.new_empty(ownership.degree),
    )
