"""Where each parameter lives. It follows from the module tree and the mesh, never from one rank's graph."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch

from ruda_compile.ir.graph import TensorSpec
from ruda_compile.ir.sizes import Size, symbol
from ruda_compile.mesh import Mesh


@dataclass(frozen=True)
class Ownership:
    """Position p on the expert axis owns experts [boundaries[p], boundaries[p + 1])."""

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

    def span(self, position: int) -> slice:
        return slice(self.boundaries[position], self.boundaries[position + 1])

    # These two are symbols, so that every rank compiles the same program.
    @property
    def first(self) -> Size:
        return 0 if self.degree == 1 else symbol(f"first_of_{self.experts}")

    @property
    def owned(self) -> Size:
        return self.experts if self.degree == 1 else symbol(f"owned_of_{self.experts}")

    def sizes(self, position: int) -> dict[str, int]:
        span = self.span(position)
        return (
            {} if self.degree == 1 else {str(self.first): span.start, str(self.owned): span.stop - span.start}
        )


@dataclass(frozen=True)
class ParameterInfo:
    name: str
    shape: tuple[int, ...]
    stored_dtype: torch.dtype
    compute_dtype: torch.dtype
    ownership: Ownership | None = None

    @property
    def spec(self) -> TensorSpec:
        """The gathered parameter as a graph sees it."""
        shape = self.shape if self.ownership is None else (self.ownership.owned, *self.shape[1:])
        return TensorSpec(shape, self.compute_dtype)

    def owned_shape(self, position: int) -> tuple[int, ...]:
        if self.ownership is None:
            return self.shape
        span = self.ownership.span(position)
        return (span.stop - span.start, *self.shape[1:])

    def piece_size(self, position: int, pieces: int) -> int:
        return -(-math.prod(self.owned_shape(position)) // pieces)


@dataclass(frozen=True)
class Bucket:
    """Parameters that are gathered together, and whose gradients are reduced together."""

    name: str
    parameters: tuple[ParameterInfo, ...]

    @property
    def ownership(self) -> Ownership | None:
        return self.parameters[0].ownership

    @property
    def group(self) -> str:
        """The ranks that share it."""
        return "all" if self.ownership is None else "data"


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

    def group_size(self, group: str) -> int:
        return {"all": self.mesh.ranks, "data": self.mesh.data or 1, "expert": self.mesh.expert}[group]

    def sizes(self, position: int) -> dict[str, int]:
        """The values of the ownership symbols at one position on the expert axis."""
        owners = {bucket.ownership for bucket in self.buckets if bucket.ownership}
        return {name: size for owner in owners for name, size in owner.sizes(position).items()}
