"""Agrees on a step's micro-batches with all ranks before any state changes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ruda_compile.analysis.collective_schedule import CollectiveSchedule, Event, merge
from ruda_compile.compiler.executable import Executable, Prepared
from ruda_compile.compiler.plan import Planned
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.levels import LEVELS
from ruda_compile.ir.sizes import evaluate
from ruda_compile.ir.step import Term
from ruda_compile.runtime.accumulation import Accumulation, sum_totals, term_totals
from ruda_compile.runtime.budget import Budget, Needs, fit_budget, spend, state_bytes
from ruda_compile.runtime.buffers import BufferUpdates
from ruda_compile.runtime.communication import Communication, Gathered, Residency
from ruda_compile.runtime.group_plans import Given, GroupPlans, Planner
from ruda_compile.runtime.micro_batch import MicroBatch
from ruda_compile.runtime.settings import Settings, digest_of, require_equal_states, training_states
from ruda_compile.runtime.shards import Shards
from ruda_compile.runtime.step_sums import StepSums
from ruda_compile.runtime.whole_step import WholeStep
from ruda_compile.support.allocator import trim_heap

# The digests of the schedules that a stage's ranks have for one micro-batch. None stands for having no such.
_Mix = frozenset[str | None]


class Services(Protocol):
    """What the runtime may ask for beyond the plans that it is handed, once it has seen the other ranks'."""

    loss_dtype: torch.dtype
    levels: int
    statistics: str

    @property
    def gathers_samples(self) -> bool: ...

    def loss_digest(self, outline: Mapping[str, Any]) -> str: ...

    def expert_server(self, event: Event, trainable: frozenset[str]) -> Executable: ...

    def forget_plans(self) -> None: ...

    def note_updated(self, buffers: Iterable[str]) -> None: ...


class _Announcement(NamedTuple):
    """What one rank says of a step. The lists have an entry for each micro-batch or term."""

    schedules: list[str]
    totals: list[tuple[int, float]]
    updated_buffers: Any
    training_state: int
    settings: Any
    fits: bool
    graphs: int
    sum_lengths: list[dict[str, int]]


class Coordinator:
    """Every rank sees the same messages, so its tables hold the same keys on every rank."""

    def __init__(
        self, shards: Shards, services: Services, buffers: Mapping[str, Tensor], budget: Budget | None
    ) -> None:
        self.shards, self._services, self.budget = shards, services, budget
        self.control = shards.ranks.control
        # What the budget chose for the latest step.
        self.level, self.residency = 0, Residency()
        self._kept: Gathered | None = None
        self._has_room = False  # whether the room for them has been agreed on
        self._terms: tuple[Term, ...] = (Term("loss"),)
        self._schedules: dict[str, CollectiveSchedule] = {}
        self._agreed: dict[_Mix, tuple[CollectiveSchedule, list[Event]]] = {}
        self._buffers = buffers
        self._settings = Settings(self.control, services.loss_digest, buffers.values())

    def open(
        self,
        action: str,
        given: Callable[[], Given],
        plan: Planner[Given],
        gradients: bool,
        loss: bool = True,
    ) -> Accumulation:
        """One message a rank carries its faults, the collective schedule of each micro-batch, and its counts.

        `given` and `plan` are called inside an agreement, so that their errors reach every rank. The ranks'
        parts of a `loss` must come from the same model.
        """
        if not self._agreed:  # by the first step, the user has deleted the model
            trim_heap()
        group = GroupPlans(
            self.shards.ranks, action, given, plan, lambda: loss and self._services.gathers_samples
        )
        batches, said = self._announce(action, group, gradients, loss)
        require_equal_states(self.control, self.shards.parameters, [own.training_state for own in said])
        self._settings.require_equal(group.planned(), [own.settings for own in said], loss)
        group.require_equal(own.graphs for own in said)
        self._services.note_updated(name for own in said for names in own.updated_buffers for name in names)
        # The ranks of a stage share their collectives, and so one order of them.
        size = self.shards.ranks.mesh.stage_ranks
        by_stage = [
            list(map(frozenset, zip_longest(*(own.schedules for own in said[first : first + size]))))
            for first in range(0, len(said), size)
        ]
        if any(mix not in self._agreed for own in by_stage for mix in own):
            self._agree_on([mix for own in by_stage for mix in own], batches)
        return self._accumulation(group, batches, said, by_stage)

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """Around calls between which no weight changes. As many blocks as fit are gathered only once."""
        before, self._kept, self._has_room = self.residency, {}, False
        try:
            yield
        finally:
            self._kept, self.residency = None, before

    def _announce(
        self, action: str, group: GroupPlans[Any], gradients: bool, loss: bool
    ) -> tuple[list[Prepared], list[_Announcement]]:
        """Again if the step has to save memory, or if the ranks of a group have cached different plans."""
        ranks = self.shards.ranks
        whole = WholeStep(group, ranks.mesh, ranks.rank, self._services.statistics == "round")

        def say(prepare: bool) -> tuple[list[Prepared], Any]:
            needs, ready = whole.announcement()
            batches, said = (
                self._prepare(group, whole.planned(), gradients, loss) if ready and prepare else ([], None)
            )
            return batches, [[needs, ready], said]

        def exchange(prepare: bool = True) -> tuple[list[Prepared], list[_Announcement]]:
            while True:
                batches, messages = self.control.agree(action, partial(say, prepare))
                if whole.settle([needs for needs, _ in messages]):
                    return batches, [_Announcement(*own) for _, own in messages if own]

        self.level = 0
        if self.budget and self.budget.is_given:
            exchange(prepare=False)
            self._fit(action, self.budget, whole.planned(), gradients)
        batches, said = exchange()
        if self.budget and not all(own.fits for own in said):
            self._fit(action, self.budget, whole.planned(), gradients)
            batches, said = exchange()
        if group.differing(own.graphs for own in said):
            # One of them may have cached a more general plan for the same batch.
            self._services.forget_plans()
            group.forget()
            batches, said = exchange()
        if self._kept is not None and self.budget and not (self.budget.is_given or self._has_room):
            self._make_room(action, self.budget, whole.planned())
        return batches, said

    def _make_room(self, action: str, budget: Budget, planned: list[Planned]) -> None:
        """Half of what is spare, since a KV cache has yet to grow."""

        def spare() -> tuple[None, int]:
            peak = max((own.plan.memory.peak(own.sizes, False) for own in planned), default=0)
            return None, (budget.bytes - peak - state_bytes(self.shards)) // 2

        room, self._has_room = min(self.control.agree(action, spare)[1]), True
        self.residency = spend(self.shards.layout, self.shards.ranks.stage, room, 1, frozenset())

    def _prepare(
        self, group: GroupPlans[Any], planned: list[Planned], gradients: bool, loss: bool
    ) -> tuple[list[Prepared], _Announcement]:
        buffers, budget, compared = self._buffers, self.budget, loss or group.size > 1
        batches = group.each(
            lambda own: own.plan.at_level(self.level).executable.prepare(
                own.batch, own.sizes, buffers, own.outside.inputs
            ),
            planned,
        )
        executables, brought = [own.executable for own in batches], zip(batches, group.owners(), strict=True)
        read = {name: buffers[name] for each in executables if compared for name in each.fixed_buffers}
        return batches, _Announcement(
            [each.schedule.digest for each in executables],
            sum_totals([own.totals for own, owner in brought if owner == self.control.rank]),
            BufferUpdates.announcement(executables),
            gradients and digest_of(training_states(self.shards.parameters)),
            self._settings.digests(planned if compared else [], read),
            # Most steps fit the device as they are, and need no message of their own to find that out.
            not (gradients and budget)
            or budget.is_given
            or all(own.plan.memory.fits(own.sizes, budget.bytes) for own in planned),
            group.digest(self.level),
            [
                {str(size): evaluate(size, own.sizes.__getitem__) for size in own.plan.step.sum_lengths}
                for own in planned
            ],
        )

    def _fit(self, action: str, budget: Budget, planned: list[Planned], gradients: bool) -> None:
        shards = self.shards.parameters

        def needs_at(level: int) -> Needs:
            models = [(own.plan.at_level(level).memory, own.sizes) for own in planned]
            fresh, accumulating = (
                max((model.peak(sizes, kind) for model, sizes in models), default=0) for kind in (False, True)
            )
            return Needs(
                fresh, accumulating, len(models), any(own.grad is not None for own in shards.values())
            )

        levels = self._services.levels if gradients else 1
        self.level, spare, count = fit_budget(self.control, action, budget, levels, needs_at)
        trainable = frozenset(name for name, shard in shards.items() if gradients and shard.requires_grad)
        self.residency = spend(self.shards.layout, self.shards.ranks.stage, spare, count, trainable)
        if LEVELS[self.level].moments_on_host:
            self.shards.moments.move_to_host()

    def _accumulation(
        self,
        group: GroupPlans[Any],
        batches: list[Prepared],
        said: list[_Announcement],
        by_stage: list[list[_Mix]],
    ) -> Accumulation:
        ranks, rank, staged = self.shards.ranks, self.control.rank, len(by_stage) > 1
        mixes, every_mix = by_stage[ranks.stage], [mix for own in by_stage for mix in own]
        servers = self._servers(mixes, every_mix)
        schedules = [self._schedules[own] for own in sorted(filter(None, frozenset().union(*every_mix)))]
        terms, by_rank = self._common_terms(schedules), [own.totals for own in said]
        totals = [term_totals(term, by_rank, index, rank) for index, term in enumerate(terms)]
        for name, *bounds in {clamp for schedule in schedules for clamp in schedule.clamps}:
            self.shards.local(name).data.clamp_(*bounds)
        # One draw a step from torch's generator, so ranks that share a seed stay in step with each other.
        draws = any(schedule.draws_random for schedule in schedules)
        seed = int(torch.randint(2**62, (), device="cpu")) if draws else 0
        # Ranks that run a micro-batch together draw as its owner does.
        seeds = self.control.all_gather(seed) if draws and group.size > 1 else [seed] * self.control.world
        updates = BufferUpdates(self._buffers, ranks, [own.updated_buffers for own in said], draws)
        gradients = {name for own in schedules for name in own.gradients}
        skippable = {names for own in schedules for names in own.skippable}
        communication = Communication(self.shards, self.residency, gradients, skippable, self._kept)
        per_micro_batch = self._services.statistics == "round"
        sums = StepSums(ranks.groups[ranks.mesh.stage_group], per_micro_batch)
        checked = staged and any(schedule.checks_values for schedule in schedules)
        lengths = [
            {text: size for own in turn for text, size in own.items()}
            for turn in zip_longest(*(own.sum_lengths for own in said), fillvalue={})
        ]
        owners = group.owners() + [rank] * (len(mixes) - len(batches))
        micro_batches = [
            MicroBatch(
                communication,
                sums,
                replace(self._agreed[mix][0], checks_values=True) if checked else self._agreed[mix][0],
                servers.get(mix, {}),
                batch,
                owner,
                f"{seeds[owner]} {owner} {index}" + f" {ranks.stage}" * staged,
                lengths[index],
            )
            for index, (mix, batch, owner) in enumerate(zip_longest(mixes, batches, owners))
        ]
        interdependent = bool(mixes) and any(
            own.late or (own.statistics and not per_micro_batch) for own in terms
        )
        dtype = self._services.loss_dtype
        return Accumulation(
            micro_batches, totals, communication, sums, self.control, interdependent, updates, dtype
        )

    def _common_terms(self, schedules: list[CollectiveSchedule]) -> tuple[Term, ...]:
        """A step with no samples has those of the latest."""
        terms, *others = {schedule.terms for schedule in schedules} or {self._terms}
        if others:
            raise UnsupportedError(
                "The micro-batches of this step have losses with different reductions, so their counts "
                "cannot be matched up. Make the model add the same terms for every batch."
            )
        self._terms = terms or self._terms
        return terms

    def _agree_on(self, mixes: list[_Mix], batches: list[Prepared]) -> None:
        own = {batch.executable.schedule.text for batch in batches}
        for texts in self.control.all_gather(sorted(own)):
            self._schedules.update(
                {schedule.digest: schedule for schedule in map(CollectiveSchedule.parse, texts)}
            )
        agreed, _ = self.control.agree("merge", lambda: ({mix: self._merge(mix) for mix in set(mixes)}, None))
        self._agreed.update(agreed)

    def _merge(self, mix: _Mix) -> tuple[CollectiveSchedule, list[Event]]:
        """One order, and the calls of expert layers that some rank only serves."""
        members = [
            self._schedules[digest] if digest else CollectiveSchedule() for digest in sorted(mix, key=str)
        ]
        agreed = merge(members)
        calls = (event for event in agreed.forward if event.kind == "experts")
        return agreed, [event for event in calls if any(event not in member.forward for member in members)]

    def _servers(self, mixes: list[_Mix], every_mix: list[_Mix]) -> dict[Any, dict[Event, Executable]]:
        def find() -> tuple[dict[Any, dict[Event, Executable]], None]:
            return {
                mix: {event: self._services.expert_server(event, agreed.gradient_set) for event in served}
                for mix, (agreed, served) in needed.items()
            }, None

        needed = {mix: self._agreed[mix] for mix in mixes if self._agreed[mix][1]}
        return self.control.agree("serve", find)[0] if any(self._agreed[mix][1] for mix in every_mix) else {}
