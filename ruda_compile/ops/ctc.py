"""Connectionist temporal classification, as torch operators whose results' sizes do not depend on values."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@torch.library.custom_op("ruda::ctc", mutates_args=())
def _ctc(
    scores: Tensor, targets: Tensor, steps: Tensor, lengths: Tensor, blank: int, zero_infinity: bool
) -> Tensor:
    """[B]: the loss of log-probabilities `scores` [T, B, C], for `targets` [B, U] or all of them in a row."""
    if not scores.numel():  # ATen refuses a rank's part that has no samples
        return scores.new_zeros(scores.shape[1])
    losses: Tensor = aten._ctc_loss(scores, targets, steps.tolist(), lengths.tolist(), blank, zero_infinity)[
        0
    ]
    return losses.masked_fill(losses == torch.inf, 0) if zero_infinity else losses


@torch.library.custom_op("ruda::ctc_backward", mutates_args=())
def _ctc_backward(
    gradient: Tensor,
    scores: Tensor,
    targets: Tensor,
    steps: Tensor,
    lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """Runs the forward recursion again, so that its table is not saved."""
    if not scores.numel():
        return scores.new_zeros(scores.shape)
    given, options = (scores, targets, steps.tolist(), lengths.tolist()), (blank, zero_infinity)
    result: Tensor = aten._ctc_loss_backward(
        gradient.contiguous(), *given, *aten._ctc_loss(*given, *options), *options
    )
    return result.contiguous()


ctc, ctc_backward = torch.ops.ruda.ctc, torch.ops.ruda.ctc_backward


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return ctc_backward(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 5


_ctc.register_autograd(_gradient, setup_context=_save)
_ctc.register_fake(lambda scores, *_: scores.new_empty(scores.shape[1]))
_ctc_backward.register_fake(lambda gradient, scores, *_: scores.new_empty(scores.shape))
