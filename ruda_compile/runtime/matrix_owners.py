"""Deals the matrices of sharded parameters to the ranks, so that each is whole on exactly one.

All ranks derive the same deal. It runs in rounds, which bound the memory that whole matrices take.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ruda_compile.ir.parts import Part
from ruda_compile.mesh import Mesh
from ruda_compile.runtime.cuts import Cut

# What a rank owns in one round, unless a single matrix is larger.
ROUND_ELEMENTS = 1 << 24


class Piece(NamedTuple):
    """The elements of one matrix in this rank's shard of the `parameter`th parameter."""

    parameter: int
    elements: slice


class Arrival(NamedTuple):
    """The entries of a `part` within a range of the flat parameter, and their place in what is received."""

    part: Part
    within: range
    place: slice


class Owned(NamedTuple):
    """A matrix that begins at element `start` of the flat parameter."""

    parameter: int
    start: int
    arrivals: list[Arrival]


@dataclass
class Round:
    """One rank's view. `pieces` has a list for each replica: those whose owners are there, by owner.

    It sends the owners in its own replica `sent[rank]` elements, and receives `received[rank]`.
    """

    pieces: list[list[Piece]]
    sent: list[int]
    received: list[int]
    owned: list[Owned] = field(default_factory=list)


class _Matrix(NamedTuple):
    """`holders` has the entries of its part that each rank holds, copies included."""

    parameter: int
    start: int
    shape: tuple[int, ...]
    holders: dict[int, range]

    @property
    def cost(self) -> int:
        """Of a Newton-Schulz step: two matmuls of the matrix's size, and one of its Gram matrix."""
        short, long = sorted(self.shape)
        return short * short * (2 * long + short)


def replica_of(mesh: Mesh, rank: int) -> int:
    return rank // (mesh.shards * mesh.tensor) % mesh.replicas


def deal(cuts: Sequence[Cut]) -> list[Round]:
    """Each cut is of a matrix or of a stack of them."""
    known: dict[Any, list[dict[int, range]]] = {}
    matrices = []
    for index, cut in enumerate(cuts):
        if cut.pattern not in known:
            known[cut.pattern] = _holders(cut)
        shape = cut.info.shape[-2:]
        for position, holders in enumerate(known[cut.pattern]):
            matrices.append(_Matrix(index, position * math.prod(shape), shape, holders))
    largest = max((math.prod(matrix.shape) for matrix in matrices), default=0)
    rounds: dict[int, list[tuple[int, _Matrix]]] = defaultdict(list)
    for owner, queue in enumerate(_balanced(matrices, cuts[0].world)):
        number = used = 0
        for matrix in queue:
            if (used := used + math.prod(matrix.shape)) > max(ROUND_ELEMENTS, largest):
                number, used = number + 1, math.prod(matrix.shape)
            rounds[number].append((owner, matrix))
    return [_own_view(cuts, rounds[number]) for number in range(len(rounds))]


def _holders(cut: Cut) -> list[dict[int, range]]:
    if not cut.info.numel:
        return []
    size = math.prod(cut.info.shape[-2:])
    found: list[dict[int, range]] = [{} for _ in range(cut.info.numel // size)]
    for rank in range(cut.world):
        part, span = cut.info.part(rank), cut.span_of(rank)
        covering = part.covering(span)
        for position in range(covering.start // size, -(-covering.stop // size)):
            low, high = part.before(position * size), part.before((position + 1) * size)
            if entries := range(max(low, span.start), min(high, span.stop)):
                found[position][rank] = entries
    return found


def _balanced(matrices: Sequence[_Matrix], world: int) -> list[list[_Matrix]]:
    """Dearest first. A rank that holds some of a matrix gets it, unless that takes it past an even share."""
    queues: list[list[_Matrix]] = [[] for _ in range(world)]
    loads, share = [0] * world, sum(matrix.cost for matrix in matrices) / world
    for matrix in sorted(matrices, key=lambda each: -each.cost):
        owner = min(matrix.holders, key=loads.__getitem__)
        if loads[owner] + matrix.cost > share and loads[owner] > (least := min(loads)):
            owner = loads.index(least)
        queues[owner].append(matrix)
        loads[owner] += matrix.cost
    return queues


def _own_view(cuts: Sequence[Cut], dealt: Sequence[tuple[int, _Matrix]]) -> Round:
    """`dealt` is in the order of the owners."""
    rank, world, mesh = cuts[0].rank, cuts[0].world, cuts[0].joined().mesh
    view, replica = (
        Round([[] for _ in range(mesh.replicas)], [0] * world, [0] * world),
        replica_of(mesh, rank),
    )
    by_sender: dict[int, list[tuple[Owned, range]]] = defaultdict(list)
    for owner, matrix in dealt:
        if entries := matrix.holders.get(rank):
            first, there = entries.start - cuts[matrix.parameter].span.start, replica_of(mesh, owner)
            view.pieces[there].append(Piece(matrix.parameter, slice(first, first + len(entries))))
            view.sent[owner] += len(entries) * (there == replica)
        if owner == rank:
            view.owned.append(Owned(matrix.parameter, matrix.start, []))
            for holder, held in matrix.holders.items():
                if replica_of(mesh, holder) == replica:
                    by_sender[holder].append((view.owned[-1], held))
    at = 0
    for sender in sorted(by_sender):
        for owned, held in by_sender[sender]:
            part = cuts[owned.parameter].info.part(sender)
            owned.arrivals.append(Arrival(part, part.covering(held), slice(at, at + len(held))))
            view.received[sender] += len(held)
            at += len(held)
    return view
