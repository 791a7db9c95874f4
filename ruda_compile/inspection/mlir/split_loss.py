"""The loss of a head whose classes are split, as the plain code before and after its all-gather."""

from typing import Any

import torch
from torch import Tensor

from ruda_compile import ops
from ruda_compile.ops.loss import LossRule


def class_statistics(own: list[int], classes: int, hidden: Tensor, *head: Any) -> Tensor:
    """[N, 2]: the log-sum-exp of the `own` classes' logits, and their sum with their targets."""
    logits, targets = _logits_and_targets(own, classes, hidden, *head)
    return torch.stack([logits.logsumexp(1), (logits * targets).sum(1)], 1)


def completed_losses(every: Tensor, own: list[int], classes: int, hidden: Tensor, *head: Any) -> Tensor:
    """`linear_row_losses` as a partial sum, from `every` [ranks, N, 2] rank's statistics."""
    losses = _shares(classes, *head[2:5]) * every[..., 0].logsumexp(0) - every[..., 1].sum(0)
    return losses * (own[0] == 0)


def completed_gradients(every: Tensor, own: list[int], classes: int, hidden: Tensor, *head: Any) -> Any:
    """The results of `linear_cross_entropy`."""
    weight, _, _, _, rule, row_weights, scale, _ = head
    logits, targets = _logits_and_targets(own, classes, hidden, *head)
    losses, rule = completed_losses(every, own, classes, hidden, *head), LossRule(*rule)
    weights = torch.ones_like(losses) if row_weights is None else row_weights
    chances = (logits - every[..., 0].logsumexp(0)[:, None]).exp()
    slopes = rule.logit_scale * (1 - (logits / rule.cap) ** 2 if rule.cap else 1)
    seeds = weights if scale is None else weights * scale
    gradient = (_shares(classes, *head[2:5])[:, None] * chances - targets) * slopes * seeds[:, None]
    d_hidden = (gradient @ weight.to(gradient.dtype)).to(hidden.dtype)
    return (losses * weights).sum(), d_hidden, gradient.T @ hidden.to(gradient.dtype), gradient.sum(0)


def _logits_and_targets(own: list[int], classes: int, hidden: Tensor, *head: Any) -> tuple[Tensor, Tensor]:
    weight, bias, labels, class_weights, rule = head[:5]
    rule, wide = LossRule(*rule), ops.accumulation_dtype(hidden.dtype)
    logits = rule.logits(ops.matmul(hidden, weight.T, bias, wide))
    targets = (labels[:, None] == torch.arange(*own)).to(wide) * (
        1 - rule.smoothing
    ) + rule.smoothing / classes
    targets = targets if class_weights is None else targets * class_weights[own[0] : own[1]]
    return logits, targets * (labels != rule.ignore_index)[:, None]


def _shares(classes: int, labels: Tensor, class_weights: Tensor | None, rule: Any) -> Tensor:
    return LossRule(*rule).target_sums(labels, class_weights, classes) * (labels != rule[0])
