"""How each parameter is sharded. It is the same on all ranks, whatever graphs they run."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ruda_compile.ir.parts import Part, part_of
from ruda_compile.ir.sharding import CONTEXT, RANK_ON, TENSOR, Split, along, local_shape
from ruda_compile.ir.sizes import Size, symbol
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.mesh import Mesh


def is_adapter(name: str) -> bool:
    """Whether the parameter of this full name is part of a LoRA adapter."""
    return any(part.startswith("lora_") for part in name.split(".")[:-1])


@dataclass(frozen=True)
class Ownership:
    """Tensor group g owns experts [boundaries[p], boundaries[p + 1]), where p = g % degree."""

    boundaries: tuple[int, ...]

    @staticmethod
    def even(experts: int, degree: int) -> Ownership:
        share, extra = divmod(experts, degree)
        return Ownership(tuple(position * share + min(position, extra) for position in range(degree + 1)))

    @property
    def degree(self) -> int:
        return len(self.boundaries) - 1

    @property
    def experts(self) -> int:
        return self.boundaries[-1]

    @cached_property
    def is_even(self) -> bool:
        return self == Ownership.even(self.experts, self.degree)

    @cached_property
    def fullest(self) -> int:
        """The first group of those that own the most experts."""
        return max(range(self.degree), key=lambda own: self.boundaries[own + 1] - self.boundaries[own])

    def span(self, group: int) -> slice:
        return slice(self.boundaries[group % self.degree], self.boundaries[group % self.degree + 1])

    # These two are symbols, so that every rank compiles the same program.
    @property
    def first(self) -> Size:
        return 0 if self.degree == 1 else symbol(f"first_of_{self._label}")

    @property
    def owned(self) -> Size:
        return self.experts if self.degree == 1 else symbol(f"owned_of_{self._label}")

    def sizes(self, group: int) -> dict[str, int]:
        span = self.span(group)
        return (
            {} if self.degree == 1 else {str(self.first): span.start, str(self.owned): span.stop - span.start}
        )

    @cached_property
    def _label(self) -> str:
        uneven = "" if self.is_even else f"_{zlib.crc32(repr(self.boundaries).encode()):08x}"
        return f"{self.experts}_on_{self.degree}{uneven}"


class ExpertLoop(NamedTuple):
    """The experts that a model loops over. Each role has one stack of them all, or a parameter for each."""

    experts: int
    roles: tuple[tuple[str, ...], ...]

    @property
    def names(self) -> list[str]:
        return [name for role in self.roles for name in role]


@dataclass(frozen=True)
class ParameterInfo:
    """With an `ownership`, the first dimension of `shape` is the experts.

    peft folds them into a matrix of `model_shape`; with `experts_last`, they vary fastest there. `split` says
    how the `parts` ranks of a tensor group share the parameter; without one, each has all of it. Only one
    `stage` of the pipeline's `stages` has any. The model reads a `looped` one in its own shape, and a single
    expert's is a stack of one.
    """

    name: str
    shape: tuple[int, ...]
    stored_dtype: torch.dtype
    compute_dtype: torch.dtype
    ownership: Ownership | None = None
    model_shape: tuple[int, ...] | None = None
    experts_last: bool = False
    parts: int = 1
    split: Split | None = None
    stages: int = 1
    stage: int = 0
    looped: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def spec(self) -> TensorSpec:
        """The gathered parameter as a graph sees it, before it is split over the tensor axis."""
        shape = self.shape if self.ownership is None else (self.ownership.owned, *self.shape[1:])
        return TensorSpec(shape, self.compute_dtype)

    @property
    def traced_spec(self) -> TensorSpec:
        """As the model's own code sees it."""
        return TensorSpec(self.model_shape or self.shape, self.compute_dtype) if self.looped else self.spec

    @cached_property
    def local_spec(self) -> TensorSpec:
        """What a gather gives."""
        shape = local_shape(self.spec.shape, self.split, self.parts, RANK_ON[TENSOR])
        spec = TensorSpec(shape, self.compute_dtype).placed(TENSOR, self.split)
        owned = self.ownership is not None and self.ownership.degree > 1
        return spec.placed("expert", along(0, self.shape[0])) if owned else spec

    @property
    def copies(self) -> int:
        """How many ranks of a tensor group hold the same entries."""
        return 1 if self.split else self.parts

    def part(self, rank: int) -> Part:
        return part_of(self.shape, self.split, rank % self.parts, self.parts)

    def owned_shape(self, rank: int) -> tuple[int, ...]:
        shape = self.part(rank).shape
        if self.ownership is None:
            return shape
        span = self.ownership.span(rank // self.parts)
        return (span.stop - span.start, *shape[1:])

    def shard_size(self, rank: int, shards: int) -> int:
        return -(-math.prod(self.owned_shape(rank)) // shards)

    def largest_shard(self, shards: int) -> int:
        group = self.ownership.fullest if self.ownership else 0
        return self.shard_size((group + 1) * self.parts - 1, shards)

    def as_in_model(self, full: Tensor) -> Tensor:
        full = full.reshape(self.shape)
        return (full.movedim(0, -1) if self.experts_last else full).reshape(self.model_shape or self.shape)

    def as_sharded(self, full: Tensor) -> Tensor:
        """The inverse of `as_in_model`."""
        if self.experts_last:
            return full.reshape(*self.shape[1:], self.shape[0]).movedim(-1, 0)
        return full.reshape(self.shape)


@dataclass(frozen=True)
class Bucket:
    """Parameters that are gathered together, and whose gradients are reduced together, over `group`."""

    name: str
    parameters: tuple[ParameterInfo, ...]
    group: str = "all"
    chunk: int = 0
    # Of the layer's experts, if it is one.
    ownership: Ownership | None = None

    @property
    def stage(self) -> int:
        return self.parameters[0].stage


class Chunk(NamedTuple):
    """A run of blocks on one stage of a pipeline, with the costs of its forward and its backward."""

    stage: int
    forward: int
    backward: int


@dataclass(frozen=True)
class Layout:
    """A bucket of experts has the name of their layer.

    The parameters' splits over the tensor axis, and the `chunks` that a micro-batch passes on its way through
    a pipeline, come from the first graph, and are then `settled`. So do the `loops` over experts.
    """

    mesh: Mesh
    buckets: tuple[Bucket, ...]
    settled: bool = False
    chunks: tuple[Chunk, ...] = ()
    loops: tuple[ExpertLoop, ...] | None = None

    @property
    def splits(self) -> dict[str, Split]:
        return {name: info.split for name, info in self.parameters.items() if info.split}

    def with_splits(self, splits: Mapping[str, Split]) -> Layout:
        def split(bucket: Bucket) -> Bucket:
            infos = (replace(info, split=splits.get(info.name)) for info in bucket.parameters)
            return replace(bucket, parameters=tuple(infos))

        return replace(self, buckets=tuple(map(split, self.buckets)), settled=True)

    def with_chunks(self, chunks: tuple[Chunk, ...], first: Mapping[str, int]) -> Layout:
        """`first` has the first chunk that reads each bucket. One that none reads goes to the first chunk."""

        def placed(bucket: Bucket) -> Bucket:
            chunk = first.get(bucket.name, 0)
            infos = (replace(info, stage=chunks[chunk].stage) for info in bucket.parameters)
            return replace(bucket, parameters=tuple(infos), chunk=chunk)

        return replace(self, buckets=tuple(map(placed, self.buckets)), settled=True, chunks=chunks)

    def buckets_on(self, stage: int) -> list[Bucket]:
        return [bucket for bucket in self.buckets if bucket.stage == stage]

    @cached_property
    def parameters(self) -> dict[str, ParameterInfo]:
        return {info.name: info for bucket in self.buckets for info in bucket.parameters}

    @cached_property
    def bucket_of(self) -> dict[str, Bucket]:
        return {info.name: bucket for bucket in self.buckets for info in bucket.parameters}

    @cached_property
    def bucket_named(self) -> dict[str, Bucket]:
        return {bucket.name: bucket for bucket in self.buckets}

    @cached_property
    def partitions(self) -> dict[str, tuple[range, ...]]:
        return self.mesh.partitions()

    @cached_property
    def ownerships(self) -> frozenset[Ownership]:
        """Those of the layers, and of the parameters of single experts."""
        every = [own.ownership for own in self.buckets] + [own.ownership for own in self.parameters.values()]
        return frozenset(filter(None, every))

    def group_size(self, group: str) -> int:
        return len(self.partitions[group][0])

    def sizes(self, rank: int | None = None) -> dict[str, int]:
        """The values of the symbols that differ by rank; by default, on each layer's fullest rank."""
        parts = self.mesh.tensor
        owners = {
            (own, layer.fullest if rank is None else rank // parts)
            for bucket in self.buckets
            if (layer := bucket.ownership)
            for own in (layer, *(info.ownership or layer for info in bucket.parameters))
        }
        tables = [own.sizes(group) for own, group in sorted(owners, key=lambda pair: pair[1])]
        for axis, size, stride in ((TENSOR, parts, 1), (CONTEXT, self.mesh.context, parts)):
            position = size - 1 if rank is None else rank // stride % size
            tables += [{str(RANK_ON[axis]): position}] if size > 1 else []
        return {name: size for table in tables for name, size in table.items()}
