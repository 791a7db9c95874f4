"""This process's place in the mesh: its device and its groups."""

import os
import socket
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ruda_compile.codegen.library import KernelLibrary
from ruda_compile.mesh import Mesh
from ruda_compile.runtime.control import Control
from ruda_compile.runtime.transport import Alone, Collectives, PointToPoint, Transport


@dataclass(frozen=True)
class Ranks:
    """`groups` has a transport for "all" ranks, and for this rank's "data" and "expert" axes."""

    control: Control
    device: torch.device
    groups: dict[str, Transport]

    @property
    def rank(self) -> int:
        return self.control.rank

    @property
    def expert_position(self) -> int:
        return self.groups["expert"].index


def own_device(device_type: str, control: Control) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    if control.world > 1:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", control.rank)) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def join_mesh(control: Control, mesh: Mesh, device: torch.device, kernels: KernelLibrary) -> Ranks:
    """Collective. NCCL needs a GPU for each rank; ranks that share one use gloo."""
    backend = "gloo"
    if device.type == "cuda":
        gpus = control.exchange(f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}")
        backend = "nccl" if len(set(gpus)) == len(gpus) else "gloo"
    transport = Collectives if backend == "nccl" else PointToPoint
    groups = _process_groups(control, mesh.expert, backend)
    return Ranks(
        control,
        device,
        {name: (transport if group else Alone)(group, kernels) for name, group in groups.items()},
    )


@cache
def _process_groups(control: Control, degree: int, backend: str) -> dict[str, Any]:
    everyone = list(range(control.world))
    partitions = {
        "all": [everyone],
        "data": [everyone[position::degree] for position in range(degree)],
        "expert": [everyone[start : start + degree] for start in range(0, control.world, degree)],
    }
    groups: dict[str, Any] = dict.fromkeys(partitions)
    for name, partition in partitions.items():
        for members in partition if len(partition[0]) > 1 else ():
            group = control.new_group(members, backend, name)
            if control.rank in members:
                groups[name] = group
    return groups
