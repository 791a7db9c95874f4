"""Attention on [batch, position, head, channel] tensors."""

import inspect
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ruda_compile.ir.random import uniform_at
from ruda_compile.ops.base import Op, accumulation_dtype
from ruda_compile.ops.masks import visible_keys


class AttentionArguments(NamedTuple):
    """Those of `attention` by name, in a call of it or of an operator whose arguments end with them."""

    query: fx.Node
    key: fx.Node
    value: fx.Node
    bias: Any
    key_mask: Any
    causal: bool
    scale: float
    starts: Any = None
    stops: Any = None
    cap: float | None = None
    dropout: float | None = None
    seeds: Any = None

    @staticmethod
    def of(call: fx.Node) -> "AttentionArguments":
        args: Any = call.args
        return AttentionArguments(*args[query_position(call.target) :])

    def given(self) -> tuple[Any, ...]:
        """Without the last ones, where they are as by default."""
        optional = reversed(range(len(self) - len(self._field_defaults), len(self)))
        return self[: next((at + 1 for at in optional if self[at] is not None), -len(self._field_defaults))]

    def put_in(self, call: fx.Node) -> None:
        call.args = (*call.args[: query_position(call.target)], *self.given())


@cache
def query_position(op: Any) -> int:
    """The key and the value follow it."""
    return list(inspect.signature(op.reference).parameters).index("query")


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
    dropout: float | None = None,
    seeds: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the result [B, T, H, Dv], and the scores' log-sum-exp [B, H, T], which takes no gradient.

    query is [B, T, H, D], key [B, S, G, D] and value [B, S, G, Dv]; query head h uses key head
    h // (H / G). `bias` has four dimensions, broadcasts to [B, H, T, S] and is added to the scores; it may
    hold -inf. `key_mask` [B, S] is true at visible keys. With `causal`, query t sees keys up to t.
    `starts`, int32 [B, T] and non-decreasing along T, is the first key that each query sees: that of its
    packed document or sliding window. `stops` is likewise the key after its last, and takes the place of the
    causal limit. A query that sees nothing gives zeros. A `cap` turns each score x into cap * tanh(x / cap).
    With `dropout` and int64 `seeds` [B, H, T], a query drops key s if `uniform_at(its seed, s)` is below it.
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
    weights = scores.softmax(-1).masked_fill(blind, 0)
    if dropout and seeds is not None:
        draws = uniform_at(seeds[..., None], torch.arange(key.shape[1], device=query.device))
        weights = weights * (draws >= dropout) / (1 - dropout)
    result = torch.einsum("bhts,bshd->bthd", weights, value)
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
    dropout: float | None = None,
    seeds: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The gradients of query, key and value.

    A score's is its probability times `gradient . (its value - result)`, whatever `result` is given.
    """
    with torch.enable_grad():
        inputs = [part.detach().requires_grad_() for part in (query, key, value)]
        options = bias, key_mask, causal, scale, starts, stops, cap, dropout, seeds
        again, totals = attention.reference(*inputs, *options)
        excess = (gradient * (again.detach().to(totals.dtype) - result)).sum(3).transpose(1, 2)
        gradients = torch.autograd.grad((again, totals), inputs, (gradient, excess))
    return tuple(part.contiguous() for part in gradients)


@attention_backward.shape
def _(gradient: Tensor, result: Tensor, statistics: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return tuple(part.new_empty(part.shape) for part in args[:3])
