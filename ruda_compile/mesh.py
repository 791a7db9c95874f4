"""How the ranks are arranged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from ruda_compile.errors import MeshError


@dataclass(frozen=True)
class ExpertLayout:
    """One layer's experts, spread over each run of `degree` neighbouring ranks.

    Rank r owns experts `boundaries[p]` up to `boundaries[p + 1]`, where p = r % degree. By default the
    ranges are near-equal.
    """

    degree: int
    boundaries: Sequence[int] | None = None


class Axes(NamedTuple):
    """The names of the groups that shard an expert, and of those that exchange tokens."""

    data: str
    expert: str


@dataclass(frozen=True)
class Mesh:
    """`data * expert` ranks, each with its own batch; rank = data index * expert + expert index.

    Dense parameters are sharded over all ranks. An expert belongs to one position on the expert axis and is
    sharded over the data axis. Without `data`, that axis takes all the ranks that are left. `layers` gives
    other layouts to the expert layers within the modules that it names.
    """

    data: int | None = None
    expert: int = 1
    layers: Mapping[str, ExpertLayout] | None = None

    def __post_init__(self) -> None:
        for axis, size in (("data", 1 if self.data is None else self.data), ("expert", self.expert)):
            if not _is_whole(size) or size < 1:
                raise MeshError(f"Mesh({axis}={size!r}) is not possible. Give a whole number of 1 or more.")
        if not isinstance(self.layers, Mapping | None):
            raise MeshError(f"Mesh(layers={self.layers!r}) must map module names to ExpertLayouts.")
        ranks = self.ranks if self.data else None
        layers = {name: _checked(name, layout, ranks) for name, layout in (self.layers or {}).items()}
        object.__setattr__(self, "layers", dict(sorted(layers.items())) or None)

    @property
    def ranks(self) -> int:
        return (self.data or 1) * self.expert

    def fitted(self, world: int) -> Mesh:
        """This mesh with both axes known, checked against the number of running ranks."""
        if self.data is None and world % self.expert:
            raise MeshError(
                f"Mesh(expert={self.expert}) needs a multiple of {self.expert} ranks, but {world} are "
                f"running. Start a multiple of {self.expert} ranks, or choose a degree that divides {world}."
            )
        mesh = replace(self, data=self.data or world // self.expert)
        if mesh.ranks != world:
            raise MeshError(
                f"Mesh(data={mesh.data}, expert={mesh.expert}) needs {mesh.ranks} ranks, but {world} "
                f"{'is' if world == 1 else 'are'} running. Start {mesh.ranks} ranks (torchrun "
                f"--nproc-per-node {mesh.ranks}), or choose sizes whose product is {world}."
            )
        return mesh

    def axes(self, degree: int) -> Axes:
        suffix = "" if degree == self.expert else f" (degree {degree})"
        return Axes(f"data{suffix}", f"expert{suffix}")

    def partitions(self) -> dict[str, tuple[range, ...]]:
        """The groups of each name, which hold every rank once. All ranks list them in the same order."""
        everyone = range(self.ranks)
        partitions: dict[str, tuple[range, ...]] = {"all": (everyone,)}
        for degree in sorted({self.expert, *(layout.degree for layout in (self.layers or {}).values())}):
            data, expert = self.axes(degree)
            partitions[data] = tuple(everyone[position::degree] for position in range(degree))
            partitions[expert] = tuple(everyone[start : start + degree] for start in everyone[::degree])
        return partitions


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
