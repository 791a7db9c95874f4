"""Gradient accumulation: runs the micro-batches that the ranks have agreed on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ruda_compile.distributed.control import Control
from ruda_compile.distributed.groups import Ranks
from ruda_compile.ir.step import Term
from ruda_compile.runtime.buffers import BufferUpdates
from ruda_compile.runtime.communication import Communication
from ruda_compile.runtime.jobs import Job, run_jobs
from ruda_compile.runtime.loss import Loss, Totals
from ruda_compile.runtime.micro_batch import MicroBatch
from ruda_compile.runtime.step_sums import StepSums


@dataclass
class Accumulation:
    micro_batches: list[MicroBatch]
    totals: list[Totals]
    communication: Communication
    sums: StepSums
    control: Control
    # Whether a micro-batch's loss depends on the forward of the other micro-batches.
    interdependent: bool
    buffers: BufferUpdates
    dtype: torch.dtype

    def step(self) -> Loss:
        """Each micro-batch's forward and backward."""
        sums = self.run(backward=True)
        self.communication.finish()
        return self.loss(sums.to(self.dtype).unbind(), sums)

    def run(self, backward: bool) -> Tensor:
        """This rank's loss sums.

        Interdependent micro-batches but the last run twice: first for their counts and statistics, and then,
        with the same buffers and random draws, for good.
        """

        def forward(current: MicroBatch) -> Iterator[None]:
            return current.forward(self.buffers, self._scalar(self.totals[0].scale() or 1.0))

        def back(current: MicroBatch) -> Iterator[None] | None:
            return (
                current.backward(lambda: [self._scalar(own.scale()) for own in self.totals])
                if backward
                else None
            )

        others, jobs = self.micro_batches, []
        if self.interdependent:
            *others, last = self.micro_batches
            self.run_jobs(
                [Job(own, own.forward(self.buffers, self._scalar(1.0), keep=False)) for own in others]
            )
            self.sums.closing = True
            self.run_jobs([Job(last, forward(last))])
            self._complete_late_totals()
            jobs = [Job(last, None, back(last))] if backward else []
        self.run_jobs([*jobs, *(Job(own, forward(own), back(own)) for own in others)])
        self.buffers.commit([current.updates for current in self.micro_batches])
        sums = torch.zeros(len(self.totals), dtype=torch.float64, device=self._ranks.device)
        return sum((torch.stack(own.results) for own in self.micro_batches if own.results), sums)

    def run_jobs(self, jobs: Sequence[Job]) -> None:
        run_jobs(jobs, self.communication)

    def loss(self, parts: Iterable[Tensor], sums: Tensor) -> Loss:
        """Collective. `parts` are this rank's `sums` as the caller gets them."""
        global_sums = self._ranks.groups["all"].all_reduce(sums.clone()).to(self.dtype)
        main, *others = zip(parts, global_sums.unbind(), self.totals, strict=True)
        return Loss(*main, tuple(Loss(*other) for other in others))

    @property
    def _ranks(self) -> Ranks:
        return self.communication.shards.ranks

    def _scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=self.dtype, device=self._ranks.device)

    def _complete_late_totals(self) -> None:
        def own_totals() -> tuple[None, Any]:
            own = (current for current in self.micro_batches if current.prepared and current.is_own)
            return None, sum_totals([current.late_totals() for current in own])

        late = [index for index, own in enumerate(self.totals) if own.term.late]
        by_rank = self.control.agree("count", own_totals)[1] if late else []
        for position, index in enumerate(late):
            self.totals[index] = term_totals(self.totals[index].term, by_rank, position, self.control.rank)


def sum_totals(batches: list[list[tuple[int, float]]]) -> list[tuple[int, float]]:
    by_term = zip(*batches, strict=False)
    return [(sum(count for count, _ in pairs), sum(weight for _, weight in pairs)) for pairs in by_term]


def term_totals(term: Term, by_rank: Sequence[Any], index: int, rank: int) -> Totals:
    counts, weights = zip(*(own[index] if own else (0, 0) for own in by_rank), strict=True)
    total_weight = math.fsum(weights) if term.divided_by == "weight" else sum(counts)
    return Totals(term, counts[rank], sum(counts), weights[rank], total_weight)
