"""Agrees on a window of micro-batches with the other ranks, before any state changes."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Protocol

import torch

from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.itinerary import Event, Itinerary, merge
from ruda_compile.ir.step import Term
from ruda_compile.runtime.executable import Executable, Prepared
from ruda_compile.runtime.loss import Totals
from ruda_compile.runtime.round import Round
from ruda_compile.runtime.shards import Shards


class ServerSource(Protocol):
    def expert_server(self, event: Event, trainable: frozenset[str], backward: bool) -> Executable: ...


@dataclass
class Window:
    rounds: list[Round]
    totals: list[Totals]


class Coordinator:
    """Every rank sees the same messages, so its tables hold the same keys on every rank."""

    def __init__(self, shards: Shards, compiler: ServerSource) -> None:
        self.shards, self.compiler = shards, compiler
        self.control = shards.ranks.control
        self._itineraries: dict[str, Itinerary] = {}
        self._agreed: dict[frozenset[str | None], tuple[Itinerary, dict[str, Executable]]] = {}

    def open(self, action: str, prepare: Callable[[], list[Prepared]]) -> Window:
        """One message a rank carries its faults, the itinerary of each micro-batch, and its counts."""

        def announce() -> tuple[list[Prepared], Any]:
            batches = prepare()
            return batches, [[batch.executable.itinerary.digest for batch in batches], _sum_totals(batches)]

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
        rounds = [
            Round(self.shards, *self._agreed[mix], batch, seeds) for mix, batch in zip_longest(mixes, batches)
        ]
        return Window(rounds, totals)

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
