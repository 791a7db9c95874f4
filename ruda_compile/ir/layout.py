"""How each parameter is sharded. It follows from the module tree and the mesh, not from a rank's graph."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ruda_compile.ir.sizes import Size, symbol
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.mesh import Mesh


def is_adapter(name: str) -> bool:
    """Whether the parameter of this full name is part of a LoRA adapter."""
    return any(part.startswith("lora_") for part in name.split(".")[:-1])


@dataclass(frozen=True)
class Ownership:
    """Rank r owns experts [boundaries[p], boundaries[p + 1]), where p = r % degree."""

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
        """The first rank of those that own the most experts."""
        return max(range(self.degree), key=lambda rank: self.boundaries[rank + 1] - self.boundaries[rank])

    def span(self, rank: int) -> slice:
        return slice(self.boundaries[rank % self.degree], self.boundaries[rank % self.degree + 1])

    # These two are symbols, so that every rank compiles the same program.
    @property
    def first(self) -> Size:
        return 0 if self.degree == 1 else symbol(f"first_of_{self._label}")

    @property
    def owned(self) -> Size:
        return self.experts if self.degree == 1 else symbol(f"owned_of_{self._label}")

    def sizes(self, rank: int) -> dict[str, int]:
        span = self.span(rank)
        return (
            {} if self.degree == 1 else {str(self.first): span.start, str(self.owned): span.stop - span.start}
        )

    @cached_property
    def _label(self) -> str:
        uneven = "" if self.is_even else f"_{zlib.crc32(repr(self.boundaries).encode()):08x}"
        return f"{self.experts}_on_{self.degree}{uneven}"


@dataclass(frozen=True)
class ParameterInfo:
    """With an `ownership`, the first dimension of `shape` is the experts.

    peft folds them into a matrix of `model_shape`; with `experts_last`, they vary fastest there.
    """

    name: str
    shape: tuple[int, ...]
    stored_dtype: torch.dtype
    compute_dtype: torch.dtype
    ownership: Ownership | None = None
    model_shape: tuple[int, ...] | None = None
    experts_last: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def spec(self) -> TensorSpec:
        """The gathered parameter as a graph sees it."""
        shape = self.shape if self.ownership is None else (self.ownership.owned, *self.shape[1:])
        return TensorSpec(shape, self.compute_dtype)

    def owned_shape(self, rank: int) -> tuple[int, ...]:
        if self.ownership is None:
            return self.shape
        span = self.ownership.span(rank)
        return (span.stop - span.start, *self.shape[1:])

    def shard_size(self, rank: int, shards: int) -> int:
        return -(-math.prod(self.owned_shape(rank)) // shards)

    def largest_shard(self, shards: int) -> int:
        return self.shard_size(self.ownership.fullest if self.ownership else 0, shards)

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

    @property
    def ownership(self) -> Ownership | None:
        return self.parameters[0].ownership


@dataclass(frozen=True)
class Layout:
    """A bucket of experts has the name of their layer."""

    mesh: Mesh
    buckets: tuple[Bucket, ...]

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
        return frozenset(bucket.ownership for bucket in self.buckets if bucket.ownership)

    def group_size(self, group: str) -> int:
        return len(self.partitions[group][0])

    def sizes(self, rank: int | None = None) -> dict[str, int]:
        """The values of the ownership symbols on one rank; by default, on each layer's fullest rank."""
        tables = (own.sizes(own.fullest if rank is None else rank) for own in self.ownerships)
        return {name: size for table in tables for name, size in table.items()}
