"""How the ranks are arranged."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ruda_compile.errors import MeshError, UnsupportedError


@dataclass(frozen=True)
class Mesh:
    """`data * expert` ranks, each with its own batch; rank = data index * expert + expert index.

    Dense parameters are sharded over all ranks. An expert belongs to one position on the expert axis and is
    sharded over the data axis. Without `data`, that axis takes all the ranks that are left.
    """

    data: int | None = None
    expert: int = 1
    layers: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for axis, size in (("data", 1 if self.data is None else self.data), ("expert", self.expert)):
            if not isinstance(size, int) or isinstance(size, bool) or size < 1:
                raise MeshError(f"Mesh({axis}={size!r}) is not possible. Give a whole number of 1 or more.")
        if self.layers:
            raise UnsupportedError(
                "Per-layer expert layouts (Mesh(layers=...)) are not supported yet. "
                "Leave `layers` out to use one expert degree for every layer."
            )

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
