"""Agrees on a window of micro-batches with the other ranks, before any state changes."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.itinerary import Itinerary, merge
from ruda_compile.ir.step import Term
from ruda_compile.runtime.batches import is_empty, micro_batches
from ruda_compile.runtime.budget import Needs, fit_budget, spend
from ruda_compile.runtime.executable import Executable, Prepared
from ruda_compile.runtime.loss import Totals
from ruda_compile.runtime.round import Round
from ruda_compile.runtime.shards import Shards
from ruda_compile.runtime.traffic import Residency, Traffic

if TYPE_CHECKING:
    from ruda_compile.driver import Compiler
    from ruda_compile.plan import Plan


@dataclass
class Window:
    rounds: list[Round]
    totals: list[Totals]
    traffic: Traffic


class Coordinator:
    """Every rank sees the same messages, so its tables hold the same keys on every rank."""

    def __init__(self, shards: Shards, compiler: "Compiler", budget: int | None) -> None:
        self.shards, self.compiler, self.budget = shards, compiler, budget
        self.control = shards.ranks.control
        # What the budget chose for the latest window.
        self.level, self.residency = 0, Residency()
        self._itineraries: dict[str, Itinerary] = {}
        self._agreed: dict[frozenset[str | None], tuple[Itinerary, dict[str, Executable]]] = {}

    def open(self, action: str, window: Any, gradients: bool, buffers: Mapping[str, Tensor]) -> Window:
        """One message a rank carries its faults, the itinerary of each micro-batch, and its counts."""
        shards = self.shards.parameters
        trainable = frozenset(name for name, shard in shards.items() if gradients and shard.requires_grad)

        @cache
        def planned() -> list[tuple[dict[str, Any], "Plan", dict[str, int]]]:
            filled = (batch for batch in micro_batches(window) if not is_empty(batch))
            return [(batch, *self.compiler.plan_for(batch, trainable)) for batch in filled]

        def needs_at(level: int) -> Needs:
            models = [(plan.at_level(level).memory, sizes) for _, plan, sizes in planned()]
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
                plan.at_level(self.level).executable.prepare(batch, sizes, buffers)
                for batch, plan, sizes in planned()
            ]
            return batches, [[batch.executable.itinerary.digest for batch in batches], _sum_totals(batches)]

        if self.budget is not None:
            levels = self.compiler.levels if trainable else 1
            self.level, spare, count = fit_budget(self.control, action, self.budget, levels, needs_at)
            self.residency = spend(self.shards.layout, spare, count, trainable)
        batches, messages = self.control.agree(action, announce)
        mixes = [frozenset(digests) for digests in zip_longest(*(digests for digests, _ in messages))]
        if any(mix not in self._agreed for mix in mixes):
            self._agree_on(mixes, batches)
        itineraries = [self._itineraries[digest] for mix in mixes for digest in mix if digest]
        terms = {itinerary.terms for itinerary in itineraries} or {(Term("loss"),)}
        if len(terms) > 1:
            raise UnsupportedError(
                "The micro-batches of this step have losses with different reductions, so their counts "
                "cannot be matched up. Make the model add the same terms for every batch."
            )
        totals = [
            _totals(term, [sums[index] if sums else (0, 0) for _, sums in messages], self.control.rank)
            for index, term in enumerate(terms.pop())
        ]
        seeds = self._seeds(any(itinerary.draws_random for itinerary in itineraries))
        traffic = Traffic(self.shards, self.residency)
        rounds = [
            Round(traffic, *self._agreed[mix], batch, seeds) for mix, batch in zip_longest(mixes, batches)
        ]
        return Window(rounds, totals, traffic)

    def _seeds(self, needed: bool) -> Callable[[], int]:
        """One draw a step from torch's generator, so ranks that share a seed stay in step with each other."""
        stream = random.Random(
            f"{int(torch.randint(2**62, (), device='cpu')) if needed else 0} {self.control.rank}"
        )
        return lambda: stream.getrandbits(62)

    def _agree_on(self, mixes: list[frozenset[str | None]], batches: list[Prepared]) -> None:
        own = {batch.executable.itinerary.text for batch in batches}
        for texts in self.control.exchange(sorted(own)):
            self._itineraries.update(
                {itinerary.digest: itinerary for itinerary in map(Itinerary.parse, texts)}
            )
        agreed, _ = self.control.agree("merge", lambda: ({mix: self._merge(mix) for mix in set(mixes)}, None))
        self._agreed.update(agreed)

    def _merge(self, mix: frozenset[str | None]) -> tuple[Itinerary, dict[str, Executable]]:
        members = [self._itineraries[digest] if digest else Itinerary() for digest in sorted(mix, key=str)]
        agreed, servers = merge(members), {}
        for event in agreed.forward:
            if event.kind == "experts" and any(event not in member.forward for member in members):
                kinds = [other.kind for other in agreed.expert_events(event.bucket)]
                if kinds.count("experts backward") not in (0, kinds.count("experts")):
                    raise UnsupportedError(
                        f"Only some calls of expert layer {event.bucket} need gradients, so a rank "
                        "without rows cannot serve it. Give every rank rows."
                    )
                servers[event.bucket] = self.compiler.expert_server(
                    event, agreed.gradient_set, "experts backward" in kinds
                )
        return agreed, servers


def _sum_totals(batches: list[Prepared]) -> list[tuple[int, float]]:
    by_term = zip(*(batch.totals for batch in batches), strict=False)
    return [(sum(count for count, _ in pairs), sum(weight for _, weight in pairs)) for pairs in by_term]


def _totals(term: Term, by_rank: list[Any], rank: int) -> Totals:
    counts, weights = zip(*by_rank, strict=True)
    total_weight = math.fsum(weights) if term.divided_by == "weight" else sum(counts)
    return Totals(term, counts[rank], sum(counts), weights[rank], total_weight)
