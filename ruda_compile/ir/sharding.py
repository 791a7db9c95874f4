"""How a value lies on one mesh axis: replicated, split along a dimension, or as a partial sum."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Final, Literal, NamedTuple, TypeAlias

from ruda_compile.ir.sizes import Size, exact_quotient, maximum, product, symbol

TENSOR, CONTEXT = "tensor", "context"
# No axis of the mesh: one rank runs its parts in turn.
PIECE = "piece"
# Symbols, so that all ranks of a group compile the same program.
RANK_ON = {axis: symbol(f"{axis}_rank") for axis in (TENSOR, CONTEXT, PIECE)}
PARTIAL: Final = "partial"
# A longer pattern is no fused projection.
_MOST_BLOCKS = 64

Shape: TypeAlias = tuple[Size, ...]
Block: TypeAlias = tuple[Size, Size]


class Split(NamedTuple):
    """Dimension `dim` is `outer` repeats of the `blocks`, each of which is (units, entries of a unit).

    Every block's units are dealt to the ranks in ranges, the longer ones to the last ranks. So 12 heads of
    width 64 are one block (12, 64), a fused query, key and value are three blocks, and the length of a
    flattened [batch, length] is one block (length, 1) with the batch outside.
    """

    dim: int
    outer: Size
    blocks: tuple[Block, ...]

    @property
    def is_range(self) -> bool:
        """Whether each rank has one range of the dimension."""
        return self.outer == 1 and len(self.blocks) == 1

    @property
    def is_fixed(self) -> bool:
        """Whether it divides a width of the model, and not a size of the batch."""
        return all(isinstance(units, int) for units, _ in self.blocks)


# None stands for replicated.
Placement: TypeAlias = Split | Literal["partial"] | None


def along(dim: int, size: Size) -> Split:
    return Split(dim, 1, ((size, 1),))


def in_words(placement: Placement) -> str:
    return f"dim {placement.dim}" if isinstance(placement, Split) else placement or "replicated"


def canonical(split: Split, parts: int) -> Split:
    """The one spelling of all that deal the entries alike: with the largest units, and the fewest blocks."""
    blocks = tuple(
        (parts, inner * (units // parts)) if isinstance(units, int) and units % parts == 0 else (units, inner)
        for units, inner in split.blocks
        if units * inner != 0
    )
    periods = (size for size in range(1, len(blocks)) if blocks == blocks[:size] * (len(blocks) // size))
    period = next(periods, len(blocks)) or 1
    return Split(split.dim, split.outer * (len(blocks) // period), blocks[:period])


def own_units(units: Size, parts: int, rank: Size) -> Size:
    return units // parts if units % parts == 0 else (units + rank) // parts


def first_unit(units: Size, parts: int, rank: Size) -> Size:
    longer_before = 0 if units % parts == 0 else maximum(rank + units % parts - parts, 0)
    return rank * (units // parts) + longer_before


def local_size(blocks: Iterable[Block], parts: int, rank: Size) -> Size:
    return sum(own_units(units, parts, rank) * inner for units, inner in blocks)


def local_shape(shape: Shape, placement: Placement, parts: int, rank: Size) -> Shape:
    if not isinstance(placement, Split):
        return shape
    dim, outer, blocks = placement
    return (*shape[:dim], outer * local_size(blocks, parts, rank), *shape[dim + 1 :])


def within_parts(dim: int, outer: Size, block: Block, parts: int) -> Split:
    """Splits each of the `parts` into which another axis deals the block."""
    units, inner = block
    return Split(dim, outer, tuple((own_units(units, parts, rank), inner) for rank in range(parts)))


def rescaled(split: Split, dim: int, larger: Size, smaller: Size = 1) -> Split | None:
    """For a dimension `dim` whose units have `larger / smaller` times the entries, if that is whole."""
    blocks = []
    for units, inner in split.blocks:
        if (entries := exact_quotient(inner * larger, smaller)) is None:
            return None
        blocks.append((units, entries))
    return Split(dim, split.outer, tuple(blocks))


def through_view(split: Split, before: Sequence[Size], after: Sequence[Size]) -> Split | None:
    """The same entries after a reshape, if one dimension still holds all the units."""
    if product(before) != product(after) or 0 in before:
        return None
    outer, tail = product(before[: split.dim]) * split.outer, product(before[split.dim + 1 :])
    for dim, size in enumerate(after):
        repeats = None if size == 1 else exact_quotient(outer, product(after[:dim]))
        if repeats is not None and (found := rescaled(split, dim, tail, product(after[dim + 1 :]))):
            return found._replace(outer=repeats)
    return None


def unrolled(split: Split) -> tuple[Block, ...] | None:
    """The blocks of the whole dimension, if they are few."""
    few = isinstance(split.outer, int) and split.outer * len(split.blocks) <= _MOST_BLOCKS
    return split.blocks * int(str(split.outer)) if few else None


def blocks_between(split: Split, start: Size, stop: Size) -> slice | None:
    """Which of the unrolled blocks make up these entries, if they begin and end with a block."""
    edges = list(accumulate((units * inner for units, inner in unrolled(split) or ()), initial=0))
    fits = start != stop and start in edges and stop in edges
    return slice(edges.index(start), edges.index(stop)) if fits else None
