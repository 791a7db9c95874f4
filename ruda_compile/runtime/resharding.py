"""The collectives and copies that move a value between placements, as a generated program calls them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ruda_compile.codegen.context import Context
from ruda_compile.distributed.groups import Ranks
from ruda_compile.distributed.transport import Transport
from ruda_compile.ir.parts import Part, exchanged_parts, parts_of
from ruda_compile.ops.loss import ClassRange
from ruda_compile.support.allocator import empty

# Up to here, each row of a split travels from where it lies, and beyond it they are packed first.
_MOST_ROWS = 16


class ReshardingContext(Context):
    def __init__(self, sizes: Mapping[str, int], ranks: Ranks) -> None:
        super().__init__(sizes, ranks.device)
        self.ranks = ranks

    def all_gather_along(self, part: Tensor, axis: str, split: Any, shape: Sequence[int]) -> Tensor:
        return all_gather_along(self.ranks.groups[axis], part, split, shape)

    def reduce_scatter_along(self, addend: Tensor, axis: str, split: Any, shape: Sequence[int]) -> Tensor:
        group, full = self.ranks.groups[axis], addend.contiguous().view(-1)
        parts = parts_of(shape, split, group.size)
        own = parts[group.index]
        if rows := _even_rows(full, parts):
            shards = group.reduce_scatter(rows)()
            if len(shards) == 1:
                return shards[0].view(own.shape)
            result = self.empty((len(shards), own.width), full.dtype)
            for row, shard in zip(result, shards, strict=True):
                row.copy_(shard)
            return result.view(own.shape)
        packed = self.empty((group.size, parts[-1].numel), full.dtype)
        for part, row in zip(parts, packed, strict=True):
            part.take(full, row)[part.numel :].zero_()
        return group.reduce_scatter([packed.view(-1)])()[0][: own.numel].view(own.shape)

    def all_reduce(self, addend: Tensor, axis: str) -> Tensor:
        return self.ranks.groups[axis].all_reduce(self.empty(addend.shape, addend.dtype).copy_(addend))

    def all_to_all_along(
        self, part: Tensor, axis: str, split: Any, shape: Sequence[int], wanted: Any
    ) -> Tensor:
        group, own = self.ranks.groups[axis], part.contiguous().view(-1)
        result = self.empty(self._own_part_of(axis, wanted, shape).shape, part.dtype)
        outgoing, incoming = exchanged_parts(tuple(shape), split, wanted, group.index, group.size)
        sent, received = ([each.numel for each in side] for side in (outgoing, incoming))
        packed = self.empty((len(own), 1), part.dtype)
        for each, place in zip(outgoing, packed.view(-1).split(sent), strict=True):
            each.take(own, place)
        arrived = group.all_to_all(packed, sent, received)()
        for each, values in zip(incoming, arrived.view(-1).split(received), strict=True):
            each.put(result.view(-1), values)
        return result

    def own_part(self, full: Tensor | None, axis: str, split: Any, shape: Sequence[int]) -> Tensor | None:
        """A mask that hides nothing is None, and labels may stay on the host."""
        if full is None:
            return None
        part = self._own_part_of(axis, split, shape)
        own = empty((part.numel,), full.dtype, full.device)
        return part.take(full.contiguous().view(-1), own).view(part.shape)

    def padded_part(self, part: Tensor, axis: str, split: Any, shape: Sequence[int]) -> Tensor:
        full = self.empty(shape, part.dtype).zero_()
        self._own_part_of(axis, split, shape).put(full.view(-1), part.contiguous().view(-1))
        return full

    def class_range(self, labels: Tensor, axis: str, split: Any, classes: int) -> ClassRange:
        group = self.ranks.groups[axis]

        def stacked(own: Tensor) -> Tensor:
            return all_gather_along(group, own, (0, 1, ((group.size, 1),)), (group.size, *own.shape))

        spans = [part.runs[0] for part in parts_of([classes], split, group.size)]
        return ClassRange(spans, group.index, stacked)

    def _own_part_of(self, axis: str, split: Any, shape: Sequence[int]) -> Part:
        group = self.ranks.groups[axis]
        return parts_of(shape, split, group.size)[group.index]


def all_gather_along(group: Transport, part: Tensor, split: Any, shape: Sequence[int]) -> Tensor:
    parts, own = parts_of(shape, split, group.size), part.contiguous().view(-1)
    full = empty((math.prod(shape),), part.dtype, part.device)
    if rows := _even_rows(full, parts):
        parts[group.index].put(full, own)
        group.all_gather(rows)()
        return full.view(shape)
    packed = empty((group.size, parts[-1].numel), part.dtype, part.device)
    packed[group.index, : len(own)].copy_(own)
    group.all_gather([packed.view(-1)])()
    for other, row in zip(parts, packed, strict=True):
        other.put(full, row)
    return full.view(shape)


def _even_rows(full: Tensor, parts: Sequence[Part]) -> Sequence[Tensor]:
    """`full` as a few tensors that each consist of the ranks' equal shares in turn, if it does."""
    first = parts[0]
    even = len(first.runs) == 1 and first.width == parts[-1].width
    return full.view(-1, first.period).unbind() if even and len(full) <= _MOST_ROWS * first.period else ()
