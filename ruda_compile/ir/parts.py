"""The entries that one rank has of a split tensor, and how they are copied in and out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from ruda_compile.ir.sharding import Split, first_unit, local_shape, own_units


@dataclass(frozen=True)
class Part:
    """Flat, the full tensor is rows of `period` entries, and the part is the same `runs` of every row."""

    shape: tuple[int, ...]
    period: int
    runs: tuple[range, ...]

    @cached_property
    def width(self) -> int:
        return sum(map(len, self.runs))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_full(self) -> bool:
        return self.width == self.period

    def before(self, position: int) -> int:
        """How many of the part's entries come before this position of the full tensor."""
        rows, column = divmod(position, self.period)
        return rows * self.width + sum(len(run[: max(column - run.start, 0)]) for run in self.runs)

    def positions(self, entries: Tensor) -> Tensor:
        """Where those entries of the part lie in the full tensor."""
        if self.is_full or not len(entries):
            return entries
        columns, skipped = entries % self.width, 0
        found = entries // self.width * self.period + columns
        for run in self.runs:
            gap = run.start - self.before(run.start) - skipped
            found += (columns >= self.before(run.start)) * gap
            skipped += gap
        return found

    def covering(self, entries: range) -> range:
        """The shortest range of the full tensor that holds those entries of the part."""
        if not entries:
            return range(0)
        first, last = self.positions(torch.tensor([entries[0], entries[-1]], device="cpu")).tolist()
        return range(first, last + 1)

    def take(self, full: Tensor, own: Tensor, start: int = 0) -> Tensor:
        """Fill `own` from `full`, which holds the entries from `start` on. Both are flat and contiguous."""
        for theirs, ours in self._pairs(full, own, start):
            ours.copy_(theirs)
        return own

    def put(self, full: Tensor, own: Tensor, start: int = 0) -> None:
        """The inverse of `take`."""
        for theirs, ours in self._pairs(full, own, start):
            theirs.copy_(ours)

    def _pairs(self, full: Tensor, own: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        at, stop, skipped = start, start + len(full), self.before(start)
        while at < stop:
            column = at % self.period
            rows = 1 if column else max((stop - at) // self.period, 1)
            end = min(self.period, column + stop - at)
            for run in self.runs:
                low, high = max(run.start, column), min(run.stop, end)
                if low < high:
                    first, shape = at - column + low, (rows, high - low)
                    yield (
                        full[first - start :].as_strided(shape, (self.period, 1)),
                        own[self.before(first) - skipped :].as_strided(shape, (self.width, 1)),
                    )
            at += (rows - 1) * self.period + end - column


@lru_cache(maxsize=4096)
def part_of(shape: tuple[int, ...], split: Any, index: int, parts: int) -> Part:
    """`split` is a `Split` with numbers for its sizes, the same as a plain tuple, or None."""
    if split is None:
        period = max(math.prod(shape), 1)
        return Part(shape, period, (range(period),))
    split, tail = Split(*split), math.prod(shape[split[0] + 1 :])
    runs, period = [], 0
    for units, inner in split.blocks:
        first, count = (
            int(str(rule(units, parts, index))) * inner * tail for rule in (first_unit, own_units)
        )
        runs.append(range(period + first, period + first + count))
        period += units * inner * tail
    own: Any = local_shape(shape, split, parts, index)
    return Part(own, max(period, 1), tuple(runs))


def parts_of(shape: Sequence[int], split: Any, parts: int) -> list[Part]:
    return [part_of(tuple(shape), split, index, parts) for index in range(parts)]


@lru_cache(maxsize=1024)
def exchanged_parts(
    shape: tuple[int, ...], split: Any, wanted: Any, index: int, parts: int
) -> tuple[list[Part], list[Part]]:
    """In an all-to-all: what each rank gets of this one's part, and what each gives to its `wanted` part."""

    def shares(own: Any, others: Any) -> list[Part]:
        held = part_of(shape, own, index, parts)
        if own[0] != others[0]:
            return parts_of(held.shape, others, parts)
        return [_common(held, other) for other in parts_of(shape, others, parts)]

    return shares(split, wanted), shares(wanted, split)


def _common(held: Part, other: Part) -> Part:
    """The entries that both have, as a part of `held`'s."""
    period = math.lcm(held.period, other.period)
    ours, theirs = (
        [range(at + run.start, at + run.stop) for at in range(0, period, own.period) for run in own.runs]
        for own in (held, other)
    )
    overlaps = (range(max(a.start, b.start), min(a.stop, b.stop)) for a in ours for b in theirs)
    runs = tuple(range(held.before(own.start), held.before(own.stop)) for own in overlaps if own)
    width = max(held.before(period), 1)
    return Part((held.numel // width, sum(map(len, runs))), width, runs)
