"""Adds up the loss's batch statistics over all ranks and micro-batches."""

import torch
from torch import Tensor

from ruda_compile.distributed.transport import Transport


class StepSums:
    """Until `closing`, each micro-batch only adds its own sums, and its results are unused. The closing one
    completes them over the ranks, and every later one reads that total.

    With `per_micro_batch`, each micro-batch instead takes the total over the ranks of its own sums.
    """

    def __init__(self, group: Transport, per_micro_batch: bool) -> None:
        self._group, self._per_micro_batch = group, per_micro_batch
        self.closing = False
        self._partial: Tensor | None = None
        self._total: Tensor | None = None

    @property
    def is_collecting(self) -> bool:
        return not (self.closing or self._per_micro_batch)

    def over_ranks(self, sums: Tensor, counted: bool) -> Tensor:
        """Of the micro-batches that run at the same time."""
        return self._group.all_reduce(sums.clone() if counted else torch.zeros_like(sums))

    def add(self, sums: Tensor, counted: bool) -> Tensor:
        """Of the ranks that run a micro-batch together, only one is `counted`."""
        if self._per_micro_batch:
            return self.over_ranks(sums, counted)
        if self._total is None:
            own = sums.clone() if counted else torch.zeros_like(sums)
            self._partial = own if self._partial is None else self._partial + own
            if not self.closing:
                return sums
            self._total = self._group.all_reduce(self._partial)
        return self._total
