"""Gradient accumulation: agrees on a step's micro-batches with all ranks before any state changes."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from ruda_compile.analysis.collective_schedule import CollectiveSchedule, Event, merge
from ruda_compile.compiler.executable import Executable, Prepared
from ruda_compile.compiler.plan import Planned
from ruda_compile.distributed.control import Control
from ruda_compile.distributed.groups import Ranks
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.levels import LEVELS
from ruda_compile.ir.step import Term
from ruda_compile.runtime.budget import Budget, Needs, fit_budget, spend
from ruda_compile.runtime.buffers import BufferUpdates
from ruda_compile.runtime.communication import Communication, Residency
from ruda_compile.runtime.group_plans import Given, GroupPlans
from ruda_compile.runtime.jobs import Job, run_jobs
from ruda_compile.runtime.loss import Loss, Totals
from ruda_compile.runtime.micro_batch import MicroBatch
from ruda_compile.runtime.settings import Settings, digest_of, require_equal_states, training_states
from ruda_compile.runtime.shards import Shards
from ruda_compile.runtime.step_sums import StepSums


class Services(Protocol):
    """What the runtime may ask for beyond the plans that it is handed, once it has seen the other ranks'."""

    loss_dtype: torch.dtype
    levels: int
    statistics: str

    def loss_digest(self, outline: Mapping[str, Any]) -> str: ...

    def expert_server(self, event: Event, trainable: frozenset[str]) -> Executable: ...

    def forget_plans(self) -> None: ...

    def note_updated(self, buffers: Iterable[str]) -> None: ...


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
            return None, _sum_totals([current.late_totals() for current in own])

        late = [index for index, own in enumerate(self.totals) if own.term.late]
        by_rank = self.control.agree("count", own_totals)[1] if late else []
        for position, index in enumerate(late):
            self.totals[index] = _totals(self.totals[index].term, by_rank, position, self.control.rank)


class Coordinator:
    """Every rank sees the same messages, so its tables hold the same keys on every rank."""

    def __init__(
        self, shards: Shards, services: Services, buffers: Mapping[str, Tensor], budget: Budget | None
    ) -> None:
        self.shards, self._services, self.budget = shards, services, budget
        self.control = shards.ranks.control
        # What the budget chose for the latest step.
        self.level, self.residency = 0, Residency()
        self._terms: tuple[Term, ...] = (Term("loss"),)
        self._schedules: dict[str, CollectiveSchedule] = {}
        self._agreed: dict[frozenset[str | None], tuple[CollectiveSchedule, list[Event]]] = {}
        self._buffers = buffers
        self._settings = Settings(self.control, services.loss_digest, buffers.values())

    def open(
        self,
        action: str,
        given: Callable[[], Given],
        plan: Callable[[Given], list[Planned]],
        gradients: bool,
        loss: bool = True,
    ) -> Accumulation:
        """One message a rank carries its faults, the collective schedule of each micro-batch, and its counts.

        `given` and `plan` are called inside an agreement, so that their errors reach every rank. The ranks'
        parts of a `loss` must come from the same model.
        """
        shards, buffers, rank = self.shards.parameters, self._buffers, self.control.rank
        group = GroupPlans(self.shards.ranks, action, given, plan)
        budget = self.budget
        planned, compared = group.planned, loss or group.size > 1

        def trainable() -> frozenset[str]:
            return frozenset(name for name, shard in shards.items() if gradients and shard.requires_grad)

        def needs_at(level: int) -> Needs:
            models = [(own.plan.at_level(level).memory, own.sizes) for own in planned()]
            peaks = (
                max((model.peak(sizes, kind) for model, sizes in models), default=0) for kind in (False, True)
            )
            return Needs(
                next(peaks),
                next(peaks),
                len(models),
                any(shard.grad is not None for shard in shards.values()),
            )

        def announce() -> tuple[list[Prepared], Any]:
            batches = group.each(
                lambda own: own.plan.at_level(self.level).executable.prepare(
                    own.batch, own.sizes, buffers, own.outside.inputs
                )
            )
            executables = [batch.executable for batch in batches]
            read = {name: buffers[name] for each in executables if compared for name in each.fixed_buffers}
            return batches, [
                [each.schedule.digest for each in executables],
                _sum_totals(
                    [own.totals for own, owner in zip(batches, group.owners(), strict=True) if owner == rank]
                ),
                BufferUpdates.announcement(executables),
                gradients and digest_of(training_states(shards)),
                self._settings.digests(planned() if compared else [], read),
                # Most steps fit the device as they are, and need no message of their own to find that out.
                not (gradients and budget)
                or budget.is_given
                or all(own.plan.memory.fits(own.sizes, budget.bytes) for own in planned()),
                group.digest(self.level),
            ]

        def fit(budget: Budget) -> None:
            levels = self._services.levels if gradients else 1
            self.level, spare, count = fit_budget(self.control, action, budget, levels, needs_at)
            self.residency = spend(self.shards.layout, self.shards.ranks.stage, spare, count, trainable())
            if LEVELS[self.level].moments_on_host:
                self.shards.moments.move_to_host()

        self.level = 0
        if budget and budget.is_given:
            fit(budget)
        batches, messages = self.control.agree(action, announce)
        if budget and not all(message[-2] for message in messages):
            fit(budget)
            batches, messages = self.control.agree(action, announce)
        if group.differing(message[-1] for message in messages):
            # One of them may have cached a more general plan for the same batch.
            self._services.forget_plans()
            group.forget()
            batches, messages = self.control.agree(action, announce)
        digests_by_rank, by_rank, updated, states, settings, _, graphs = zip(*messages, strict=True)
        require_equal_states(self.control, shards, states)
        self._settings.require_equal(planned(), settings, loss)
        group.require_equal(graphs)
        self._services.note_updated(name for own in updated for names in own for name in names)
        # The ranks of a stage share their collectives, and so one order of them.
        ranks, size = self.shards.ranks, self.shards.ranks.mesh.stage_ranks
        by_stage = [
            [frozenset(digests) for digests in zip_longest(*digests_by_rank[first : first + size])]
            for first in range(0, len(messages), size)
        ]
        mixes, every_mix = by_stage[ranks.stage], [mix for own in by_stage for mix in own]
        if any(mix not in self._agreed for mix in every_mix):
            self._agree_on(every_mix, batches)
        servers = self._servers(mixes, every_mix)
        schedules = [
            self._schedules[digest] for digest in sorted(filter(None, frozenset().union(*every_mix)))
        ]
        terms = {schedule.terms for schedule in schedules} or {self._terms}
        if len(terms) > 1:
            raise UnsupportedError(
                "The micro-batches of this step have losses with different reductions, so their counts "
                "cannot be matched up. Make the model add the same terms for every batch."
            )
        agreed_terms = terms.pop()
        self._terms = agreed_terms or self._terms
        totals = [_totals(term, by_rank, index, self.control.rank) for index, term in enumerate(agreed_terms)]
        # One draw a step from torch's generator, so ranks that share a seed stay in step with each other.
        draws = any(schedule.draws_random for schedule in schedules)
        seed = int(torch.randint(2**62, (), device="cpu")) if draws else 0
        # Ranks that run a micro-batch together draw as its owner does.
        seeds = self.control.all_gather(seed) if draws and group.size > 1 else [seed] * self.control.world
        updates = BufferUpdates(buffers, self.shards.ranks, updated, draws)
        communication, per_micro_batch = (
            Communication(self.shards, self.residency, {name for own in schedules for name in own.gradients}),
            self._services.statistics == "round",
        )
        sums = StepSums(ranks.groups[ranks.mesh.stage_group], per_micro_batch)
        checked = len(by_stage) > 1 and any(schedule.checks_values for schedule in schedules)
        owners = group.owners() + [rank] * (len(mixes) - len(batches))
        micro_batches = [
            MicroBatch(
                communication,
                sums,
                replace(self._agreed[mix][0], checks_values=True) if checked else self._agreed[mix][0],
                servers.get(mix, {}),
                batch,
                owner,
                f"{seeds[owner]} {owner} {index}" + f" {ranks.stage}" * (len(by_stage) > 1),
            )
            for index, (mix, batch, owner) in enumerate(zip_longest(mixes, batches, owners))
        ]
        interdependent = bool(mixes) and any(
            term.late or (term.statistics and not per_micro_batch) for term in agreed_terms
        )
        dtype = self._services.loss_dtype
        return Accumulation(
            micro_batches, totals, communication, sums, self.control, interdependent, updates, dtype
        )

    def _agree_on(self, mixes: list[frozenset[str | None]], batches: list[Prepared]) -> None:
        own = {batch.executable.schedule.text for batch in batches}
        for texts in self.control.all_gather(sorted(own)):
            self._schedules.update(
                {schedule.digest: schedule for schedule in map(CollectiveSchedule.parse, texts)}
            )
        agreed, _ = self.control.agree("merge", lambda: ({mix: self._merge(mix) for mix in set(mixes)}, None))
        self._agreed.update(agreed)

    def _merge(self, mix: frozenset[str | None]) -> tuple[CollectiveSchedule, list[Event]]:
        """One order, and the calls of expert layers that some rank only serves."""
        members = [
            self._schedules[digest] if digest else CollectiveSchedule() for digest in sorted(mix, key=str)
        ]
        agreed = merge(members)
        calls = (event for event in agreed.forward if event.kind == "experts")
        return agreed, [event for event in calls if any(event not in member.forward for member in members)]

    def _servers(
        self, mixes: list[frozenset[str | None]], every_mix: list[frozenset[str | None]]
    ) -> dict[Any, dict[Event, Executable]]:
        def find() -> tuple[dict[Any, dict[Event, Executable]], None]:
            return {
                mix: {event: self._services.expert_server(event, agreed.gradient_set) for event in served}
                for mix, (agreed, served) in needed.items()
            }, None

        needed = {mix: self._agreed[mix] for mix in mixes if self._agreed[mix][1]}
        return self.control.agree("serve", find)[0] if any(self._agreed[mix][1] for mix in every_mix) else {}


def _sum_totals(batches: list[list[tuple[int, float]]]) -> list[tuple[int, float]]:
    by_term = zip(*batches, strict=False)
    return [(sum(count for count, _ in pairs), sum(weight for _, weight in pairs)) for pairs in by_term]


def _totals(term: Term, by_rank: Sequence[Any], index: int, rank: int) -> Totals:
    counts, weights = zip(*(own[index] if own else (0, 0) for own in by_rank), strict=True)
    total_weight = math.fsum(weights) if term.divided_by == "weight" else sum(counts)
    return Totals(term, counts[rank], sum(counts), weights[rank], total_weight)
