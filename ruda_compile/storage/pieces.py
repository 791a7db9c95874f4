"""Joins the pieces that ranks hold of a tensor, and cuts a rank's own piece out of one."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ruda_compile.ir.parts import Part
from ruda_compile.storage.lazy import Lazy


class Piece(NamedTuple):
    """The entries `span` of a `part`. `read(start, stop)` counts from the first of them."""

    part: Part
    span: range
    read: Callable[[int, int], Tensor]


def assembled(shape: Sequence[int], dtype: torch.dtype, pieces: Sequence[Piece]) -> Lazy:
    by_part: dict[Part, list[Piece]] = {}
    for piece in pieces:
        by_part.setdefault(piece.part, []).append(piece)

    def read(start: int, stop: int) -> Tensor:
        full = torch.empty(stop - start, dtype=dtype, device="cpu")
        for part, own in by_part.items():
            values = _entries(own, dtype).read(part.before(start), part.before(stop))
            if part.is_full:
                return values
            part.put(full, values, start)
        return full

    return Lazy(tuple(shape), dtype, read)


def fill(place: Tensor, part: Part, span: range, source: Lazy) -> None:
    """Fill the flat tensor `place` with the entries `span` of that part of `source`."""
    if part.is_full:
        return source.copy_to(place, span.start)
    covering = part.covering(span)
    for start, stop in source.ranges(covering.start, covering.stop):
        first, end = part.before(start) - span.start, part.before(stop) - span.start
        if first < end:
            own = torch.empty(end - first, dtype=source.dtype, device="cpu")
            place[first:end].copy_(part.take(source.read(start, stop).contiguous(), own, start))


def refill(
    place: Tensor, part: Part, span: range, shape: Sequence[int], dtype: torch.dtype, pieces: Sequence[Piece]
) -> None:
    """As `fill` from the `assembled` pieces, but reads only this part where they were split alike."""
    if same := [piece for piece in pieces if piece.part == part]:
        _entries(same, dtype).copy_to(place, span.start)
    else:
        fill(place, part, span, assembled(shape, dtype, pieces))


def _entries(pieces: Sequence[Piece], dtype: torch.dtype) -> Lazy:
    """One part, flat. Its pieces are in order."""

    def read(start: int, stop: int) -> Tensor:
        found = [
            piece.read(max(start - piece.span.start, 0), min(stop, piece.span.stop) - piece.span.start)
            for piece in pieces
            if max(start, piece.span.start) < min(stop, piece.span.stop)
        ]
        return found[0] if len(found) == 1 else torch.cat([torch.empty(0, dtype=dtype, device="cpu"), *found])

    return Lazy((math.prod(pieces[0].part.shape),), dtype, read)
