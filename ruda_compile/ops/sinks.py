"""Attention in which each head has one more logit, which takes probability and adds no value."""

from typing import Any

import torch
from torch import Tensor

from ruda_compile.ops.attention import attention, attention_backward
from ruda_compile.ops.base import composite


@composite
def sink_attention(
    sinks: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """The result of `attention`, with finite `sinks` that broadcast to [B, H, T] in each softmax."""
    if bias is not None:
        # Beside a sink the lowest number hides a key as surely as -inf does, and kernels skip the latter.
        bias = bias.masked_fill(bias == torch.finfo(bias.dtype).min, -torch.inf)
    result: Tensor = _Sunk.apply(sinks, query, key, value, (bias, *options))
    return result


@sink_attention.shape
def _(sinks: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:3], value.shape[3])


class _Sunk(torch.autograd.Function):
    """A sink leaves the keys a share of the probability, so the kernels of plain attention serve."""

    @staticmethod
    def forward(ctx: Any, sinks: Tensor, query: Tensor, key: Tensor, value: Tensor, options: Any) -> Any:
        plain, statistics = attention(query, key, value, *options)
        result = _kept(plain, statistics - sinks)
        ctx.save_for_backward(result, statistics, sinks, query, key, value)
        ctx.options = options
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        result, statistics, sinks, *inputs = ctx.saved_tensors
        lead = statistics - sinks
        parts = attention_backward(_kept(gradient, lead), result, statistics, *inputs, *ctx.options)
        d_sinks = -(-lead).sigmoid() * (gradient.to(lead.dtype) * result).sum(3).transpose(1, 2)
        return d_sinks.sum_to_size(sinks.shape).to(sinks.dtype), *parts, None


def _kept(heads: Tensor, lead: Tensor) -> Tensor:
    """The keys' share of `heads` [B, T, H, D], when their log-sum-exp is `lead` above the sink."""
    return (heads * lead.sigmoid().transpose(1, 2).unsqueeze(3)).to(heads.dtype)
