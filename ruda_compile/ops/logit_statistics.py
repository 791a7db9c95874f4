"""What trainers log about each token's logits, alone and joined with the linear head before it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_compile.ops.base import Op, accumulation_dtype, composite
from ruda_compile.ops.loss import LossRule, linear_cross_entropy, linear_row_losses

# The columns of the result. The last is the logarithm of the sum of the squared probabilities.
STATISTICS = ("entropy", "is_top", "mean_logit", "log_collision")


@composite
def logit_statistics(logits: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """`STATISTICS` of each row of `logits` [N, V], with no gradient; zeros where the label is ignored."""
    logits = logits.detach().to(accumulation_dtype(logits.dtype))
    peaks, tops = logits.max(1)
    # A logit of minus infinity must add 0 to the entropy.
    below = (logits - peaks[:, None]).clamp(min=-1e4)
    chances = below.exp()
    total = chances.sum(1)
    columns = (
        total.log() - (chances * below).sum(1) / total,
        (tops == labels).to(logits.dtype),
        logits.mean(1),
        (chances * chances).sum(1).log() - 2 * total.log(),
    )
    return torch.where((labels != ignore_index)[:, None], torch.stack(columns, 1), 0)


@Op
def linear_logit_statistics(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, rule: tuple[Any, ...]
) -> Tensor:
    """`logit_statistics` of `hidden [N, H] @ weight [V, H].T + bias`. `labels` may be on the host."""
    dtype, own = accumulation_dtype(hidden.dtype), LossRule(*rule)
    outputs = torch.nn.functional.linear(
        hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    )
    found: Tensor = logit_statistics.reference(
        own.logits(outputs), labels.to(hidden.device), own.ignore_index
    )
    return found


@logit_statistics.shape
def _(rows: Tensor, *_: object) -> Tensor:
    return rows.new_empty((rows.shape[0], len(STATISTICS)), dtype=accumulation_dtype(rows.dtype))


linear_logit_statistics.shape(logit_statistics.shape_rule)


def head_loss_of(args: Sequence[Any]) -> Op:
    """The operator whose arguments `loss_with_statistics` has."""
    return linear_row_losses if len(args) == 6 else linear_cross_entropy


@Op
def loss_with_statistics(*args: Any) -> tuple[Tensor | None, ...]:
    """`linear_logit_statistics`, then the results of the head's loss, from one pass over the logits."""
    hidden, weight, bias, labels, _, rule = args[:6]
    losses = head_loss_of(args).reference(*args)
    statistics = linear_logit_statistics.reference(hidden, weight, bias, labels, rule)
    return statistics, *(losses if isinstance(losses, tuple) else [losses])


@loss_with_statistics.shape
def _(*args: Any) -> tuple[Tensor | None, ...]:
    losses = head_loss_of(args).shape_rule(*args)
    return logit_statistics.shape_rule(*args), *(losses if isinstance(losses, tuple) else [losses])
