"""Attention of one query to many keys, as a decoding step has it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def is_decoding(query: Tensor, key: Tensor, *args: Any) -> bool:
    """Whether, in a call of attention, there is one query, and its heads share key heads."""
    _, _, _, causal, _, *options = args
    shared = 0 < key.shape[2] < query.shape[2] and query.shape[2] % key.shape[2] == 0
    return query.shape[1] == 1 and shared and not causal and all(own is None for own in options)


def attend_by_group(
    attend: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The heads that share a key head become the queries of one head, so each key is read once."""
    (batch, _, heads, _), key_heads = query.shape, key.shape[2]
    grouped = query[:, 0].unflatten(1, (key_heads, -1)).transpose(1, 2)
    if bias is not None and bias.shape[1] > 1:
        bias = bias[:, :, 0].unflatten(1, (key_heads, -1))
    result, statistics = attend(grouped, key, value, bias, key_mask, causal, scale)
    result = result.transpose(1, 2).contiguous().view(batch, 1, heads, value.shape[3])
    return result, statistics.view(batch, heads, 1)
