"""Cross-entropy, alone and joined with the linear head before it."""

from typing import Any

import torch
from torch import Tensor

from ruda_compile.ops.base import Op, composite, work_dtype


@composite
def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, class_weights: Tensor | None = None
) -> Tensor:
    """The loss of each row of `logits` [N, V], in work precision; 0 where the label is ignored.

    `class_weights` [V] multiply each class's log-probability, in the smoothing term too.
    """
    valid = labels != ignore_index
    log_probabilities = logits.to(work_dtype(logits.dtype)).log_softmax(1)
    if class_weights is not None:
        log_probabilities = log_probabilities * class_weights
    losses = -log_probabilities.gather(1, torch.where(valid, labels, 0)[:, None]).squeeze(1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probabilities.mean(1)
    return torch.where(valid, losses, 0)


@cross_entropy.shape
def _(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=work_dtype(logits.dtype))


@Op
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scale: Tensor,
    ignore_index: int,
    smoothing: float,
    wanted: tuple[bool, bool, bool],
) -> tuple[Tensor | None, ...]:
    """The summed loss of `hidden [N, H] @ weight [V, H].T + bias`, and `scale` times its gradients.

    The gradients, of hidden, weight and bias, are None unless `wanted`. Forming them here lets each chunk
    of logits be dropped at once. All results but hidden's gradient are in work precision.
    """
    work = work_dtype(hidden.dtype)
    with torch.enable_grad():
        inputs = [None if part is None else part.detach().to(work) for part in (hidden, weight, bias)]
        leaves: list[Any] = [None if part is None else part.requires_grad_() for part in inputs]
        logits = torch.nn.functional.linear(*leaves)
        total = cross_entropy.meaning(logits, labels, ignore_index, smoothing).sum()
        (total * scale).backward()
    gradients = [leaves[0].grad.to(hidden.dtype), leaves[1].grad, None if bias is None else leaves[2].grad]
    return total.detach(), *(part if keep else None for part, keep in zip(gradients, wanted, strict=True))


@linear_cross_entropy.shape
def _(hidden: Tensor, weight: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    work = work_dtype(hidden.dtype)
    gradients = (
        hidden.new_empty(hidden.shape),
        weight.new_empty(weight.shape, dtype=work),
        weight.new_empty(weight.shape[0], dtype=work),
    )
    total = hidden.new_empty((), dtype=work)
    return total, *(part if keep else None for part, keep in zip(gradients, args[-1], strict=True))


@linear_cross_entropy.gradient
def _(args: tuple[Any, ...], results: tuple[Any, ...], gradient: Tensor, *_: object) -> dict[int, Tensor]:
    ratio = gradient / args[4]
    return {
        position: rescale(formed, ratio).to(args[position].dtype)
        for position, formed in enumerate(results[1:])
        if formed is not None
    }


@Op
def rescale(values: Tensor, ratio: Tensor) -> Tensor:
    """`values * ratio`, for a scalar ratio. Kernels work in place, and do nothing when the ratio is 1."""
    return (values * ratio).to(values.dtype)
