"""Applies a function of a whole matrix to sharded matrices, each on the one rank that owns it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ruda_compile.runtime.cuts import Cut
from ruda_compile.runtime.matrix_owners import Owned, Piece, Round, deal, replica_of
from ruda_compile.support.allocator import empty

Visitor = Callable[[Piece, Tensor], None]


class WholeMatrices:
    """For parameters of one program that are matrices or stacks of them. Their values travel as `dtype`."""

    def __init__(self, cuts: Sequence[Cut], dtype: torch.dtype) -> None:
        self._cuts, self._dtype, self._ranks = cuts, dtype, cuts[0].joined()
        self._rounds = deal(cuts)

    def map(
        self, read: Callable[[Piece], Tensor], function: Callable[[int, Tensor], Tensor], write: Visitor
    ) -> None:
        """Collective. Each piece of this rank's shards is `read` once, and then given its result to `write`.

        `function` takes a parameter's index and one of its matrices, which it may overwrite. A round is an
        all-to-all to the owners in each replica, one back, and an all-gather of the results across replicas.
        """
        for own in self._rounds:
            results = self._across_replicas(own, self._through_owners(own, read, function))
            for pieces, values in zip(own.pieces, results, strict=True):
                for piece, place in zip(pieces, _places(pieces, values), strict=True):
                    write(piece, place)

    def _through_owners(
        self, own: Round, read: Callable[[Piece], Tensor], function: Callable[[int, Tensor], Tensor]
    ) -> Tensor:
        group, replica = self._ranks.groups["all"], replica_of(self._ranks.mesh, self._ranks.rank)
        values = self._empty(sum(own.sent))
        for piece, place in zip(own.pieces[replica], _places(own.pieces[replica], values), strict=True):
            place.copy_(read(piece))
        # Another replica sends these, but reading may advance state that every replica keeps.
        for pieces in own.pieces[:replica] + own.pieces[replica + 1 :]:
            for piece in pieces:
                read(piece)
        values = group.all_to_all(values.unsqueeze(1), own.sent, own.received)().squeeze(1)
        for matrix in own.owned:
            self._replace(matrix, values, function)
        return group.all_to_all(values.unsqueeze(1), own.received, own.sent)().squeeze(1)

    def _replace(self, matrix: Owned, received: Tensor, function: Callable[[int, Tensor], Tensor]) -> None:
        def stretch(flat: Tensor, within: range) -> Tensor:
            return flat[within.start - matrix.start : within.stop - matrix.start]

        shape = self._cuts[matrix.parameter].info.shape[-2:]
        flat = self._empty(math.prod(shape))
        for part, within, place in matrix.arrivals:
            part.put(stretch(flat, within), received[place], within.start)
        flat = function(matrix.parameter, flat.view(shape)).contiguous().view(-1)
        for part, within, place in matrix.arrivals:
            part.take(stretch(flat, within), received[place], within.start)

    def _across_replicas(self, own: Round, values: Tensor) -> Sequence[Tensor]:
        group = self._ranks.groups["replicas"]
        if group.size == 1:
            return [values]
        width = max(sum(_sizes(pieces)) for pieces in own.pieces)
        every = self._empty(group.size * width)
        every[group.index * width :][: len(values)].copy_(values)
        group.all_gather([every])()
        return every.view(group.size, width).unbind()

    def _empty(self, size: int) -> Tensor:
        return empty((size,), self._dtype, self._ranks.device)


def _sizes(pieces: Sequence[Piece]) -> list[int]:
    return [piece.elements.stop - piece.elements.start for piece in pieces]


def _places(pieces: Sequence[Piece], values: Tensor) -> Sequence[Tensor]:
    sizes = _sizes(pieces)
    return values[: sum(sizes)].split(sizes) if pieces else ()
