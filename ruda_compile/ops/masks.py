"""Masks that attention can apply by itself, from one entry for each query or key."""

import torch
from torch import Tensor

from ruda_compile.ops.base import Op, composite


def visible_keys(
    queries: int,
    keys: int,
    key_mask: Tensor | None,
    causal: bool,
    starts: Tensor | None,
    stops: Tensor | None,
    device: torch.device | None = None,
) -> Tensor:
    """Broadcasts to [B, 1, T, S]. The arguments mean what they do to `attention`."""
    # Kernels compare 32-bit integers several times as fast.
    query, key = (torch.arange(count, dtype=torch.int32, device=device) for count in (queries, keys))
    if stops is not None:
        visible = key < stops[:, None, :, None]
    else:
        visible = query[:, None] >= key if causal else key >= 0
    if key_mask is not None:
        visible = visible & key_mask[:, None, None, :]
    return visible if starts is None else visible & (key >= starts[:, None, :, None])


@composite
def attention_mask(
    shape: list[int],
    dtype: torch.dtype,
    causal: bool,
    key_mask: Tensor | None,
    padding: Tensor | None,
    starts: Tensor | None,
    stops: Tensor | None,
) -> Tensor:
    """[B, 1, T, S], true where a query sees a key; in a floating `dtype`, 0 there and else its lowest.

    `padding` is `padding_mask(key_mask)`, which attention takes when this mask is folded into it.
    """
    visible = visible_keys(shape[2], shape[3], key_mask, causal, starts, stops).expand(shape)
    if dtype == torch.bool:
        return visible
    return torch.where(visible, torch.full([], 0, dtype=dtype), torch.finfo(dtype).min)


@attention_mask.shape
def _(shape: list[int], dtype: torch.dtype, *_: object) -> Tensor:
    return torch.empty(shape, dtype=dtype)


@Op
def padding_mask(key_mask: Tensor) -> Tensor | None:
    """`key_mask`, or None when it hides nothing, which lets attention take its fastest path."""
    return None if key_mask.all() else key_mask


@padding_mask.shape
def _(key_mask: Tensor) -> Tensor:
    return key_mask.new_empty(key_mask.shape)


@composite
def window_edges(rows: int, length: int, offset: int, document_starts: Tensor | None) -> Tensor:
    """int32 [rows, length]: each query's position plus `offset`, but not before its document."""
    edges = (torch.arange(length) + offset).clamp(min=0).to(torch.int32).expand(rows, length)
    return edges.clone() if document_starts is None else torch.maximum(edges, document_starts)


@window_edges.shape
def _(rows: int, length: int, *_: object) -> Tensor:
    return torch.empty(rows, length, dtype=torch.int32)
