"""Agrees on a window of micro-batches with the other ranks, before any state changes."""

import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.itinerary import Event, Itinerary, merge
from ruda_compile.ir.step import Term
from ruda_compile.runtime.budget import Needs, fit_budget, spend
from ruda_compile.runtime.control import Control
from ruda_compile.runtime.executable import Executable, Prepared
from ruda_compile.runtime.loss import Totals
from ruda_compile.runtime.round import Round
from ruda_compile.runtime.shards import Shards
from ruda_compile.runtime.traffic import Residency, Traffic
from ruda_compile.runtime.window_sums import WindowSums

if TYPE_CHECKING:
    from ruda_compile.driver import Compiler
    from ruda_compile.plan import Plan


class Planned(NamedTuple):
    batch: Mapping[str, Any]
    plan: "Plan"
    sizes: dict[str, int]


@dataclass
class Window:
    rounds: list[Round]
    totals: list[Totals]
    traffic: Traffic
    sums: WindowSums
    control: Control
    # Whether a round's loss depends on the forward of the other rounds.
    interdependent: bool
    # Buffers that the loss reads and that some rank has no rows to update, each with a rank that has.
    lagging: dict[str, int]

    def forwards(
        self, buffers: MutableMapping[str, Tensor], scalar: Callable[[float], Tensor]
    ) -> Iterator[tuple[Round, list[Tensor]]]:
        """Runs each round's forward, and gives its loss sums. `totals` is final from the first one on.

        Interdependent rounds but the last run twice: first for their counts and statistics, and then, with
        the same buffers and random draws, for good.
        """
        surveyed = self.rounds[:-1] if self.interdependent else []
        again: list[tuple[Round, MutableMapping[str, Tensor]]] = []
        for current in surveyed:
            again.append((current, dict(buffers)))
            current.forward(buffers, scalar(1.0))
            current.forget()
        self.sums.closing = True
        once = [(current, buffers) for current in self.rounds[len(surveyed) :]]
        for index, (current, seen) in enumerate([*once, *again]):
            parts = current.forward(seen, scalar(self.totals[0].scale() or 1.0))
            if index == 0:
                self._complete_late_totals()
            yield current, parts
        for name, rank in self.lagging.items():
            buffers[name] = self.control.broadcast(buffers[name], rank).to(buffers[name].device)

    def _complete_late_totals(self) -> None:
        def own_totals() -> tuple[None, Any]:
            return None, _sum_totals([current.late_totals() for current in self.rounds if current.prepared])

        late = [index for index, own in enumerate(self.totals) if own.term.late]
        by_rank = self.control.agree("count", own_totals)[1] if late else []
        for position, index in enumerate(late):
            self.totals[index] = _totals(self.totals[index].term, by_rank, position, self.control.rank)


class Coordinator:
    """Every rank sees the same messages, so its tables hold the same keys on every rank."""

    def __init__(self, shards: Shards, compiler: "Compiler", budget: int | None) -> None:
        self.shards, self.compiler, self.budget = shards, compiler, budget
        self.control = shards.ranks.control
        # What the budget chose for the latest window.
        self.level, self.residency = 0, Residency()
        self._terms: tuple[Term, ...] = (Term("loss"),)
        self._itineraries: dict[str, Itinerary] = {}
        self._agreed: dict[frozenset[str | None], tuple[Itinerary, dict[Event, Executable]]] = {}

    def open(
        self,
        action: str,
        plan: Callable[[frozenset[str]], list[Planned]],
        gradients: bool,
        buffers: Mapping[str, Tensor],
    ) -> Window:
        """One message a rank carries its faults, the itinerary of each micro-batch, and its counts."""
        shards = self.shards.parameters
        trainable = frozenset(name for name, shard in shards.items() if gradients and shard.requires_grad)
        planned = cache(partial(plan, trainable))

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
            batches = [
                own.plan.at_level(self.level).executable.prepare(own.batch, own.sizes, buffers)
                for own in planned()
            ]
            return batches, [
                [batch.executable.itinerary.digest for batch in batches],
                _sum_totals([batch.totals for batch in batches]),
                sorted({name for batch in batches for name in batch.held}),
            ]

        if self.budget is not None:
            levels = self.compiler.levels if trainable else 1
            self.level, spare, count = fit_budget(self.control, action, self.budget, levels, needs_at)
            self.residency = spend(self.shards.layout, spare, count, trainable)
        batches, messages = self.control.agree(action, announce)
        digests_by_rank, by_rank, held = zip(*messages, strict=True)
        mixes = [frozenset(digests) for digests in zip_longest(*digests_by_rank)]
        if any(mix not in self._agreed for mix in mixes):
            self._agree_on(mixes, batches)
        itineraries = [self._itineraries[digest] for mix in mixes for digest in mix if digest]
        terms = {itinerary.terms for itinerary in itineraries} or {self._terms}
        if len(terms) > 1:
            raise UnsupportedError(
                "The micro-batches of this step have losses with different reductions, so their counts "
                "cannot be matched up. Make the model add the same terms for every batch."
            )
        agreed_terms = terms.pop()
        self._terms = agreed_terms or self._terms
        totals = [_totals(term, by_rank, index, self.control.rank) for index, term in enumerate(agreed_terms)]
        # One draw a step from torch's generator, so ranks that share a seed stay in step with each other.
        draws = any(itinerary.draws_random for itinerary in itineraries)
        seed = int(torch.randint(2**62, (), device="cpu")) if draws else 0
        traffic, per_round = Traffic(self.shards, self.residency), self.compiler.statistics == "round"
        sums = WindowSums(self.shards.ranks.groups["all"], per_round)
        rounds = [
            Round(traffic, sums, *self._agreed[mix], batch, f"{seed} {self.control.rank} {index}")
            for index, (mix, batch) in enumerate(zip_longest(mixes, batches))
        ]
        interdependent = any(term.late or (term.statistics and not per_round) for term in agreed_terms)
        return Window(rounds, totals, traffic, sums, self.control, interdependent, _lagging(held))

    def _agree_on(self, mixes: list[frozenset[str | None]], batches: list[Prepared]) -> None:
        own = {batch.executable.itinerary.text for batch in batches}
        for texts in self.control.exchange(sorted(own)):
            self._itineraries.update(
                {itinerary.digest: itinerary for itinerary in map(Itinerary.parse, texts)}
            )
        agreed, _ = self.control.agree("merge", lambda: ({mix: self._merge(mix) for mix in set(mixes)}, None))
        self._agreed.update(agreed)

    def _merge(self, mix: frozenset[str | None]) -> tuple[Itinerary, dict[Event, Executable]]:
        members = [self._itineraries[digest] if digest else Itinerary() for digest in sorted(mix, key=str)]
        agreed, servers = merge(members), {}
        for event in agreed.forward:
            if event.kind == "experts" and any(event not in member.forward for member in members):
                servers[event] = self.compiler.expert_server(event, agreed.gradient_set)
        return agreed, servers


def _lagging(held_by_rank: Sequence[list[str]]) -> dict[str, int]:
    holders = {name: rank for rank, names in enumerate(held_by_rank) for name in names}
    return {name: rank for name, rank in holders.items() if not all(name in own for own in held_by_rank)}


def _sum_totals(batches: list[list[tuple[int, float]]]) -> list[tuple[int, float]]:
    by_term = zip(*batches, strict=False)
    return [(sum(count for count, _ in pairs), sum(weight for _, weight in pairs)) for pairs in by_term]


def _totals(term: Term, by_rank: Sequence[Any], index: int, rank: int) -> Totals:
    counts, weights = zip(*(own[index] if own else (0, 0) for own in by_rank), strict=True)
    total_weight = math.fsum(weights) if term.divided_by == "weight" else sum(counts)
    return Totals(term, counts[rank], sum(counts), weights[rank], total_weight)
