"""Cross-entropy, alone and joined with the linear head before it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_compile.ops.base import Op, accumulation_dtype, composite


@composite
def cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, class_weights: Tensor | None = None
) -> Tensor:
    """The loss of each row of `logits` [N, V], in the accumulation dtype; 0 where the label is ignored.

    `class_weights` [V] multiply each class's log-probability, in the smoothing term too.
    """
    valid = labels != ignore_index
    log_probabilities = logits.to(accumulation_dtype(logits.dtype)).log_softmax(1)
    if class_weights is not None:
        log_probabilities = log_probabilities * class_weights
    losses = -log_probabilities.gather(1, torch.where(valid, labels, 0)[:, None]).squeeze(1)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probabilities.mean(1)
    return torch.where(valid, losses, 0)


@cross_entropy.shape
def _(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=accumulation_dtype(logits.dtype))


class LossRule(NamedTuple):
    """How a head's outputs x become losses. Graphs hold it as a plain tuple.

    The logits are `logit_scale * x`, or with a `cap`, `cap * tanh(logit_scale * x / cap)`.
    The scale is positive, and a cap of 0 means none.
    """

    ignore_index: int
    smoothing: float = 0.0
    logit_scale: float = 1.0
    cap: float = 0.0

    def logits(self, outputs: Tensor) -> Tensor:
        logits = outputs.to(accumulation_dtype(outputs.dtype)) * self.logit_scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits

    def target_sums(self, labels: Tensor, class_weights: Tensor | None, classes: int) -> Tensor | int:
        """What multiplies the log-sum-exp in the loss of each label that is not ignored."""
        if class_weights is None:
            return 1
        own = class_weights[labels.clamp(0, classes - 1)]
        return (1 - self.smoothing) * own + self.smoothing * class_weights.mean()

    def losses(self, outputs: Tensor, labels: Tensor, class_weights: Tensor | None) -> Tensor:
        logits = self.logits(outputs)
        labels = labels.to(logits.device)
        losses: Tensor = cross_entropy.reference(
            logits, labels, self.ignore_index, self.smoothing, class_weights
        )
        return losses


class ClassRange(NamedTuple):
    """A head whose classes are split over ranks. `stacked(own)` all-gathers a tensor along a new dimension.

    The losses are then partial sums: the first rank has them, and the others have zeros.
    """

    spans: list[range]
    rank: int
    stacked: Callable[[Tensor], Tensor]

    @property
    def own(self) -> slice:
        return slice(self.spans[self.rank].start, self.spans[self.rank].stop)

    def joined(self, rows: Tensor | None) -> Any:
        """All ranks' rows of a weight or a bias."""
        if rows is None:
            return None
        padding = rows.new_zeros(len(self.spans[-1]) - len(rows), *rows.shape[1:])
        every = self.stacked(torch.cat([rows, padding]))
        return torch.cat([own[: len(span)] for own, span in zip(every, self.spans, strict=True)])

    def partial(self, total: Tensor) -> Tensor:
        return torch.zeros_like(total) if self.rank else total


@Op
def linear_row_losses(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weights: Tensor | None,
    rule: tuple[Any, ...],
    classes: ClassRange | None = None,
) -> Tensor:
    """The loss of each row of `hidden [N, H] @ weight [V, H].T + bias`, in the accumulation dtype.

    The logits are not kept: the backward makes them again. `labels` may be on the host.
    """
    if classes is not None:
        whole = classes.joined(weight), classes.joined(bias)
        return classes.partial(linear_row_losses.reference(hidden, *whole, labels, class_weights, rule))
    acc_dtype = accumulation_dtype(hidden.dtype)
    outputs = torch.nn.functional.linear(
        hidden.to(acc_dtype), weight.to(acc_dtype), None if bias is None else bias.to(acc_dtype)
    )
    return LossRule(*rule).losses(outputs, labels, class_weights)


@linear_row_losses.shape
def _(hidden: Tensor, *_: object) -> Tensor:
    return hidden.new_empty(hidden.shape[0], dtype=accumulation_dtype(hidden.dtype))


@linear_row_losses.gradient
def _(args: tuple[Any, ...], results: object, gradient: Tensor) -> dict[int, Tensor]:
    wanted = tuple(part is not None and part.requires_grad for part in args[:3])
    _, *formed = linear_cross_entropy(*args, gradient, None, wanted)
    return {
        position: part.to(args[position].dtype) for position, part in enumerate(formed) if part is not None
    }


@Op
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weights: Tensor | None,
    rule: tuple[Any, ...],
    row_weights: Tensor | None,
    scale: Tensor | None,
    wanted: tuple[bool, bool, bool],
    classes: ClassRange | None = None,
) -> tuple[Tensor | None, ...]:
    """The sum of `linear_row_losses` times `row_weights` [N], and `scale` times its gradients.

    A row of weight 0 is ignored. The gradients, of hidden, weight and bias, are None unless `wanted`. Forming
    them here lets each chunk of logits be dropped at once. All results but hidden's gradient are in work
    precision.
    """
    if classes is not None:
        whole = classes.joined(weight), classes.joined(bias)
        options = labels, class_weights, rule, row_weights, scale, wanted
        found = linear_cross_entropy.reference(hidden, *whole, *options)
        sums = (None if part is None else classes.partial(part) for part in found[:2])
        return *sums, *(None if part is None else part[classes.own] for part in found[2:])
    acc_dtype = accumulation_dtype(hidden.dtype)
    if row_weights is not None:
        labels = torch.where(row_weights != 0, labels.to(row_weights.device), LossRule(*rule).ignore_index)
    with torch.enable_grad():
        inputs = [None if part is None else part.detach().to(acc_dtype) for part in (hidden, weight, bias)]
        leaves: list[Any] = [None if part is None else part.requires_grad_() for part in inputs]
        losses = linear_row_losses.reference(*leaves, labels, class_weights, rule)
        total = (losses if row_weights is None else losses * row_weights.detach()).sum()
        (total if scale is None else total * scale).backward()
    gradients = [leaves[0].grad.to(hidden.dtype), leaves[1].grad, None if bias is None else leaves[2].grad]
    return total.detach(), *(part if keep else None for part, keep in zip(gradients, wanted, strict=True))


@linear_cross_entropy.shape
def _(hidden: Tensor, weight: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    acc_dtype = accumulation_dtype(hidden.dtype)
    gradients = (
        hidden.new_empty(hidden.shape),
        weight.new_empty(weight.shape, dtype=acc_dtype),
        weight.new_empty(weight.shape[0], dtype=acc_dtype),
    )
    total = hidden.new_empty((), dtype=acc_dtype)
    return total, *(part if keep else None for part, keep in zip(gradients, args[6], strict=True))


@linear_cross_entropy.gradient
def _(args: tuple[Any, ...], results: tuple[Any, ...], gradient: Tensor, *_: object) -> dict[int, Tensor]:
    ratio = gradient / args[-2]
    return {
        position: rescale(formed, ratio).to(args[position].dtype)
        for position, formed in enumerate(results[1:])
        if formed is not None
    }


@Op
def rescale(values: Tensor, ratio: Tensor) -> Tensor:
    """`values * ratio`, for a scalar ratio. Kernels work in place, and do nothing when the ratio is 1."""
    return (values * ratio).to(values.dtype)
