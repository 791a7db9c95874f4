"""Attention without dropout, on [batch, position, head, channel] tensors."""

from typing import Any

import torch
from torch import Tensor

from ruda_compile.ops.base import Op, accumulation_dtype
from ruda_compile.ops.masks import visible_keys


@Op
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    scale: float,
    starts: Tensor | None = None,
    stops: Tensor | None = None,
    cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the result [B, T, H, Dv], and the scores' log-sum-exp [B, H, T], which takes no gradient.

    query is [B, T, H, D], key [B, S, G, D] and value [B, S, G, Dv]; query head h uses key head
    h // (H / G). `bias` has four dimensions, broadcasts to [B, H, T, S] and is added to the scores; it may
    hold -inf. `key_mask` [B, S] is true at visible keys. With `causal`, query t sees keys up to t.
    `starts`, int32 [B, T] and non-decreasing along T, is the first key that each query sees: that of its
    packed document or sliding window. `stops` is likewise the key after its last, and takes the place of the
    causal limit. A query that sees nothing gives zeros. A `cap` turns each score x into cap * tanh(x / cap).
    """
    acc_dtype = accumulation_dtype(query.dtype)
    repeats = query.shape[2] // key.shape[2]
    key, value = (part.to(acc_dtype).repeat_interleave(repeats, dim=2) for part in (key, value))
    scores = torch.einsum("bthd,bshd->bhts", query.to(acc_dtype), key) * scale
    if cap is not None:
        scores = cap * (scores / cap).tanh()
    if bias is not None:
        scores = scores + bias
    visible = visible_keys(query.shape[1], key.shape[1], key_mask, causal, starts, stops, query.device)
    scores = scores.masked_fill(~visible, -torch.inf)
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    result = torch.einsum("bhts,bshd->bthd", scores.softmax(-1).masked_fill(blind, 0), value)
    return result.to(query.dtype).contiguous(), scores.logsumexp(-1)


@attention.shape
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, length, heads, _width = query.shape
    statistics = query.new_empty(batch, heads, length, dtype=accumulation_dtype(query.dtype))
    return query.new_empty(batch, length, heads, value.shape[3]), statistics


@attention.gradient
def _(args: tuple[Any, ...], results: tuple[Tensor, ...], gradient: Tensor, _: object) -> dict[int, Tensor]:
    return dict(enumerate(attention_backward(gradient, *results, *args)))


@Op
def attention_backward(
    gradient: Tensor,
    result: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    scale: float,
    starts: Tensor | None = None,
    stops: Tensor | None = None,
    cap: float | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of query, key and value.

    A score's is its probability times `gradient . (its value - result)`, whatever `result` is given.
    """
    with torch.enable_grad():
        inputs = [part.detach().requires_grad_() for part in (query, key, value)]
        again, totals = attention.reference(*inputs, bias, key_mask, causal, scale, starts, stops, cap)
        excess = (gradient * (again.detach().to(totals.dtype) - result)).sum(3).transpose(1, 2)
        gradients = torch.autograd.grad((again, totals), inputs, (gradient, excess))
    return tuple(part.contiguous() for part in gradients)


@attention_backward.shape
def _(gradient: Tensor, result: Tensor, statistics: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return tuple(part.new_empty(part.shape) for part in args[:3])
