"""The hand-written kernels that every target provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ruda_compile.kernels.compression import CompressionKernels
from ruda_compile.kernels.head_loss import HeadLoss
from ruda_compile.ops import accumulation_dtype
from ruda_compile.ops.loss import ClassRange, LossRule

# A parameter, its gradient and its two moments: contiguous, and of one size and dtype.
Update = Sequence[Tensor]


@dataclass(frozen=True)
class AdamWStep:
    """The scalars of one update of one or more parameters. `step` counts from 1, for each of them.

    What is given as a tensor stays on the device, so that the host need not wait for it.
    """

    step: int | Tensor
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    gradient_scale: float | Tensor = 1.0
    taken: bool | Tensor = True
    _factors: dict[torch.dtype, Tensor] = field(default_factory=dict, init=False)

    def factors(self, like: Tensor) -> Tensor:
        """A row for each parameter: the step size, the second moment's correction, the scale, and `taken`."""
        dtype = accumulation_dtype(like.dtype)
        if dtype not in self._factors:
            zero = like.new_zeros(1, dtype=torch.float64)
            steps = zero + self.step
            columns = self.lr / (1 - self.beta1**steps), (1 - self.beta2**steps).rsqrt()
            columns += zero + self.gradient_scale, zero + self.taken  # type: ignore[assignment]
            self._factors[dtype] = torch.stack(torch.broadcast_tensors(*columns), 1).to(dtype)
        return self._factors[dtype]


class KernelLibrary(CompressionKernels, ABC):
    """A method named like an operator in `ruda_compile.ops` matches its reference implementation.

    Inputs may have any strides and any size may be 0. Results are contiguous. No index, however wrong,
    makes a kernel touch memory outside its tensors, and no method waits for the device. Making a library
    builds nothing; a kernel is built by `prepare`, or at its first use.
    """

    # The most logits that `linear_cross_entropy` holds at once.
    logit_chunk_bytes: int

    @abstractmethod
    def sources(self, methods: Sequence[str], dtype: torch.dtype) -> dict[str, str]:
        """`{file name: self-contained text}` of the kernels behind `methods`. Needs no device or compiler."""

    @abstractmethod
    def prepare(self, methods: Sequence[str], dtype: torch.dtype) -> None:
        """Build what `methods` need, so that a missing tool is reported before any rank communicates."""

    @abstractmethod
    def matmul(
        self,
        left: Tensor,
        right: Tensor,
        addend: Tensor | None,
        dtype: torch.dtype,
        out: Tensor | None = None,
    ) -> Tensor:
        """`out` is contiguous, and may be the addend itself."""

    @abstractmethod
    def embedding_gradient(
        self,
        gradient: Tensor,
        ids: Tensor,
        rows: int,
        skipped_id: int,
        addend: Tensor | None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`out` is None or the addend itself; only the rows that `ids` names are then touched."""

    @abstractmethod
    def attention(
        self,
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
    ) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def attention_backward(
        self,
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
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    @abstractmethod
    def topk(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest of each row of the last dimension, best first, and their int64 positions."""

    @abstractmethod
    def sort_pairs(self, keys: Tensor, groups: int, pairs: int) -> tuple[Tensor, Tensor, Tensor]: ...

    @abstractmethod
    def permute_rows(self, tokens: Tensor, source: Tensor, place: Tensor) -> Tensor: ...

    @abstractmethod
    def combine_rows(self, rows: Tensor, source: Tensor, place: Tensor) -> Tensor: ...

    def bmm(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left, right).contiguous()

    @abstractmethod
    def grouped_matmul(self, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor: ...

    @abstractmethod
    def grouped_outer(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor: ...

    @abstractmethod
    def rescale(self, values: Tensor, ratio: Tensor) -> Tensor:
        """Works in place on contiguous `values`, and returns them."""

    @abstractmethod
    def cross_entropy_rows(
        self,
        logits: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        rule: LossRule,
        seeds: Tensor | None,
        losses: Tensor,
    ) -> None:
        """Write each row's loss. Given `seeds` [N], contiguous `logits` become those times their gradient.

        `logits` are the head's outputs, before the rule's scale and cap.
        """

    @abstractmethod
    def split_cross_entropy_rows(
        self,
        logits: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        factors: tuple[float, float, float, float],
        seeds: Tensor | None,
        statistics: Tensor,
    ) -> None:
        """For contiguous rows of some of the classes. A label outside them is another rank's.

        `factors` are `own`, `spread`, and a `LossRule`'s scale and cap. A class's target is its weight times
        `spread`, plus `own` at the label. Without `seeds`, this writes `statistics` [N, 2]: each row's
        log-sum-exp, and its logits summed with their targets. With them it reads the log-sum-exp and the sum
        of the targets over all classes, and the logits become `seeds` times their gradient.
        """

    @abstractmethod
    def sum_into(self, out: Tensor, parts: Sequence[Tensor]) -> None:
        """Write the sum of contiguous `parts`, added in order, as `out`'s dtype. A part may be `out`."""

    @abstractmethod
    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """The float64 sum of the squares of each of one or more contiguous tensors."""

    @abstractmethod
    def adamw(self, updates: Sequence[Update], scalars: AdamWStep, first: int = 0) -> None:
        """`torch.optim.AdamW`'s, in place and in one pass. Their counts in `scalars` begin at `first`."""

    def copy_all(self, outs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Copy flat tensors, each as its `out`'s dtype."""
        for out, source in zip(outs, sources, strict=True):
            if out.dtype == source.dtype:
                out.copy_(source)
            else:
                self.sum_into(out, [source])

    def linear_row_losses(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        class_weights: Tensor | None,
        rule: tuple[Any, ...],
        classes: ClassRange | None = None,
    ) -> Tensor:
        return HeadLoss(
            self, hidden, weight, bias, labels, class_weights, LossRule(*rule), classes
        ).row_losses()

    def linear_logit_statistics(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, rule: tuple[Any, ...]
    ) -> Tensor:
        return HeadLoss(
            self, hidden, weight, bias, labels, None, LossRule(*rule), None, statistics=True
        ).statistics(alone=True)

    def loss_with_statistics(self, *args: Any) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, class_weights, rule, *rest = args
        row_weights = rest[0] if rest else None
        head = HeadLoss(
            self, hidden, weight, bias, labels, class_weights, LossRule(*rule), None, row_weights, True
        )
        results = head.total(*rest[1:]) if rest else [head.row_losses()]
        return head.statistics(alone=False), *results

    def linear_cross_entropy(
        self,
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
        head = HeadLoss(
            self, hidden, weight, bias, labels, class_weights, LossRule(*rule), classes, row_weights
        )
        return head.total(scale, wanted)
