"""How the ranks are arranged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from ruda_compile.errors import MeshError

AXES = ("pipeline", "replicas", "data", "expert", "context", "tensor")
SCHEDULES = ("interleaved", "1f1b")


@dataclass(frozen=True)
class ExpertLayout:
    """One layer's experts, spread over each run of `degree` neighbouring tensor groups.

    Group g owns experts `boundaries[p]` up to `boundaries[p + 1]`, where p = g % degree. By default the
    ranges are near-equal. Without a tensor axis, each rank is such a group.
    """

    degree: int
    boundaries: Sequence[int] | None = None


class Axes(NamedTuple):
    """The names of the groups that shard an expert, and of those that exchange tokens."""

    data: str
    expert: str


@dataclass(frozen=True)
class Mesh:
    """`pipeline * replicas * data * expert * context * tensor` ranks in that order, each with its own batch.

    Ranks that differ only on the pipeline, context and tensor axes form a model-parallel group, and run each
    other's micro-batches together. A stage of the pipeline has some of the blocks, the context axis splits
    the sequences, and the tensor axis each layer's weights. What a rank then holds of a dense parameter is
    sharded over the data, expert and context axes. An expert has one of `expert` owners, and is sharded over
    the rest of those ranks. Each replica holds all of that again.

    Without `data`, that axis takes all the ranks that are left. `layers` gives other layouts to the expert
    layers within the modules that it names.
    """

    data: int | None = None
    expert: int = 1
    layers: Mapping[str, ExpertLayout] | None = None
    _: KW_ONLY
    replicas: int = 1
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    schedule: str = SCHEDULES[0]

    def __post_init__(self) -> None:
        for axis, size in self.sizes.items():
            if not _is_whole(size) or size < 1:
                raise MeshError(f"Mesh({axis}={size!r}) is not possible. Give a whole number of 1 or more.")
        if self.schedule not in SCHEDULES:
            raise MeshError(f'There is no schedule {self.schedule!r}. Choose "interleaved" or "1f1b".')
        if not isinstance(self.layers, Mapping | None):
            raise MeshError(f"Mesh(layers={self.layers!r}) must map module names to ExpertLayouts.")
        ranks = self.shards if self.data else None
        layers = {name: _checked(name, layout, ranks) for name, layout in (self.layers or {}).items()}
        object.__setattr__(self, "layers", dict(sorted(layers.items())) or None)

    @property
    def sizes(self) -> dict[str, int]:
        """Of the data and expert axes, and of each other that is in use."""
        sizes = {axis: getattr(self, axis) for axis in AXES} | ({"data": 1} if self.data is None else {})
        return {
            axis: size
            for axis, size in sizes.items()
            if axis in ("data", "expert") or size != 1 or not _is_whole(size)
        }

    @property
    def ranks(self) -> int:
        return self.pipeline * self.stage_ranks

    @property
    def stage_ranks(self) -> int:
        return self.replicas * self.shards * self.tensor

    @property
    def shards(self) -> int:
        """The number of ranks over which a dense parameter is sharded."""
        return (self.data or 1) * self.expert * self.context

    @property
    def model_ranks(self) -> int:
        """The size of a model-parallel group."""
        return self.pipeline * self.context * self.tensor

    def model_group(self, rank: int) -> list[int]:
        """The ranks that run this one's micro-batches with it."""
        size = self.context * self.tensor
        starts = range(rank % self.stage_ranks // size * size, self.ranks, self.stage_ranks)
        return [start + offset for start in starts for offset in range(size)]

    def turn_of(self, rank: int) -> int:
        """Dealt to the ranks in this order, samples spread evenly over the model-parallel groups."""
        size, groups = self.context * self.tensor, self.ranks // self.model_ranks
        return (self.stage_of(rank) * size + rank % size) * groups + rank % self.stage_ranks // size

    def stage_of(self, rank: int) -> int:
        return rank // self.stage_ranks

    @property
    def stage_group(self) -> str:
        """The name of the group of a stage's ranks."""
        return "all" if self.pipeline == 1 else "stage"

    @property
    def shard_group(self) -> str:
        """The name of the group of `shards` ranks."""
        return "all" if self.shards == self.ranks else "shards"

    @property
    def call(self) -> str:
        """How a program spells it."""
        given = {axis: size for axis, size in self.sizes.items() if axis != "data" or self.data}
        schedule = "" if self.schedule == SCHEDULES[0] else f', schedule="{self.schedule}"'
        return f"Mesh({', '.join(f'{axis}={size}' for axis, size in given.items())}{schedule})"

    def fitted(self, world: int) -> Mesh:
        """This mesh with all axes known, checked against the number of running ranks."""
        if self.data is None and world % self.ranks:
            raise MeshError(
                f"{self.call} needs a multiple of {self.ranks} ranks, but {world} are running. Start a "
                f"multiple of {self.ranks} ranks, or choose a degree that divides {world}."
            )
        mesh = replace(self, data=self.data or world // self.ranks)
        if mesh.ranks != world:
            raise MeshError(
                f"{mesh.call} needs {mesh.ranks} ranks, but {world} "
                f"{'is' if world == 1 else 'are'} running. Start {mesh.ranks} ranks (torchrun "
                f"--nproc-per-node {mesh.ranks}), or choose sizes whose product is {world}."
            )
        return mesh

    def axes(self, degree: int) -> Axes:
        suffix = "" if degree == self.expert else f" (degree {degree})"
        return Axes(f"data{suffix}", f"expert{suffix}")

    def partitions(self) -> dict[str, tuple[range, ...]]:
        """The groups of each name, which hold every rank once. All ranks list them in the same order."""
        tensor, shards = self.tensor, self.shards
        partitions = {"all": self._groups(self.ranks, 1), self.shard_group: self._groups(shards, tensor)}
        for degree in sorted({self.expert, *(layout.degree for layout in (self.layers or {}).values())}):
            data, expert = self.axes(degree)
            partitions[data] = self._groups(shards // degree, degree * tensor)
            partitions[expert] = self._groups(degree, tensor)
        partitions["tensor"] = self._groups(tensor, 1)
        partitions["context"] = self._groups(self.context, tensor)
        partitions["replicas"] = self._groups(self.replicas, shards * tensor)
        partitions["pipeline"] = self._groups(self.pipeline, self.stage_ranks)
        partitions[self.stage_group] = self._groups(self.stage_ranks, 1)
        return partitions

    def _groups(self, size: int, stride: int) -> tuple[range, ...]:
        span = size * stride
        starts = range(0, self.ranks, span)
        return tuple(
            range(start + offset, start + span, stride) for start in starts for offset in range(stride)
        )


def _is_whole(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def _checked(name: object, layout: object, ranks: int | None) -> ExpertLayout:
    """A copy that the caller's later changes do not reach."""
    if not isinstance(name, str) or not isinstance(layout, ExpertLayout):
        raise MeshError(f"Layer {name!r} is given {layout!r}. Map a module's name to an ExpertLayout.")
    degree, bounds = layout.degree, layout.boundaries
    if not _is_whole(degree) or degree < 1:
        raise MeshError(f"Layer {name} has expert degree {degree!r}. Give a whole number of 1 or more.")
    if ranks and ranks % degree:
        raise MeshError(
            f"Layer {name} has expert degree {degree}, which does not divide the {ranks} ranks. "
            f"Choose a divisor of {ranks}."
        )
    if bounds is None:
        return layout
    way_out = f"Give {degree + 1} whole numbers that rise from 0 to its number of experts."
    if not isinstance(bounds, Sequence) or len(bounds) != degree + 1 or not all(map(_is_whole, bounds)):
        raise MeshError(f"Layer {name} has degree {degree} and boundaries {bounds!r}. {way_out}")
    for low, high in pairwise([0, *bounds]):
        if high < low:
            fault = "is below 0" if high < 0 else "has two owners"
            raise MeshError(
                f"With boundaries {list(bounds)}, expert {high} of layer {name} {fault}. {way_out}"
            )
    if bounds[0]:
        raise MeshError(f"With boundaries {list(bounds)}, expert 0 of layer {name} has no owner. {way_out}")
    return ExpertLayout(degree, tuple(bounds))
