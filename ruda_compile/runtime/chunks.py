"""A flat range of a tensor as boxes, which is how torch.distributed.checkpoint stores shards."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import CheckpointError
from ruda_compile.ir.parts import part_of
from ruda_compile.ir.sharding import Split
from ruda_compile.runtime.cuts import Cut

Box = tuple[tuple[int, ...], tuple[int, ...]]  # offsets and sizes


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """In row-major order. Each is contiguous in the flattened tensor."""
    if stop - start == math.prod(shape):
        yield (0,) * len(shape), tuple(shape)
        return
    width = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, width)
        if count := 0 if column else (stop - start) // width:
            yield (row, *[0] * len(shape[1:])), (count, *shape[1:])
            start += count * width
        else:
            end = min(width, column + stop - start)
            yield from (((row, *at), (1, *sizes)) for at, sizes in boxes(shape[1:], column, end))
            start += end - column


def chunks_of(local: Tensor, cut: Cut, shape: Sequence[int]) -> list[tuple[Any, Tensor]]:
    """Each box of this rank's shard, with a view of its values."""
    from torch.distributed.checkpoint import ChunkStorageMetadata

    if cut.info.experts_last:
        raise CheckpointError(
            f"torch.distributed.checkpoint cannot store {cut.info.name}, whose experts are interleaved. "
            "Use program.save."
        )
    split = cut.info.split
    if split and tuple(shape) != cut.info.shape:
        raise CheckpointError(f"torch.distributed.checkpoint cannot store this view of {cut.info.name}.")
    found = list(boxes(cut.part.shape if split else shape, cut.span.start, cut.span.stop))
    parts = local.split([math.prod(sizes) for _, sizes in found])
    chunks = [(offsets, part.view(sizes)) for (offsets, sizes), part in zip(found, parts, strict=False)]
    if split:
        chunks = [own for chunk in chunks for own in _in_full_tensor(*chunk, cut, split)]
    return [(ChunkStorageMetadata(torch.Size(offsets), values.shape), values) for offsets, values in chunks]


def _in_full_tensor(offsets: Any, values: Tensor, cut: Cut, split: Split) -> Iterator[tuple[Any, Tensor]]:
    """A box of this rank's part, as boxes of the full tensor."""
    dim, size, parts = split.dim, cut.info.shape[split.dim], cut.info.parts
    line = part_of((size,), split._replace(dim=0), cut.rank % parts, parts)
    places = line.positions(torch.arange(values.shape[dim], device="cpu") + offsets[dim]).tolist()
    starts = [at for at, place in enumerate(places) if not at or place != places[at - 1] + 1]
    for start, stop in pairwise([*starts, len(places)]):
        yield (*offsets[:dim], places[start], *offsets[dim + 1 :]), values.narrow(dim, start, stop - start)


def write_items(name: str, local: Tensor, cut: Cut, shape: torch.Size) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    return [
        WriteItem(
            MetadataIndex(name, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, TensorProperties(local.dtype), shape),
        )
        for chunk, _ in chunks_of(local, cut, shape)
    ]
