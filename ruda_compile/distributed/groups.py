"""This rank's device, and its process groups in the mesh."""

import os
import socket
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ruda_compile.distributed.control import Control, SimulatedControl
from ruda_compile.distributed.lockstep import Lockstep
from ruda_compile.distributed.simulated import Simulated
from ruda_compile.distributed.transport import Alone, Collectives, Transport
from ruda_compile.kernels.library import KernelLibrary
from ruda_compile.mesh import Mesh

_TRANSPORTS: dict[str, type[Transport]] = {"gloo": Lockstep, "nccl": Collectives, "fake": Simulated}


@dataclass(frozen=True)
class Ranks:
    """`groups` has a transport for this rank's group in each of the mesh's partitions."""

    control: Control
    device: torch.device
    groups: dict[str, Transport]
    mesh: Mesh

    @property
    def rank(self) -> int:
        return self.control.rank

    @property
    def stage(self) -> int:
        return self.mesh.stage_of(self.rank)

    def in_model_group(self, own: Tensor) -> Tensor:
        """Collective. Each rank's tensor, stacked in the order of `Mesh.model_group`."""
        every = own
        for group in (self.groups[axis] for axis in ("tensor", "context", "pipeline")):
            stacked = own.new_empty(group.size, every.numel())
            stacked[group.index] = every.reshape(-1)
            group.all_gather([stacked.view(-1)])()
            every = stacked
        return every.view(self.mesh.model_ranks, *own.shape)

    def expert_group(self, degree: int) -> Transport:
        return self.groups[self.mesh.axes(degree).expert]


def own_device(device_type: str, control: Control) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    if control.world > 1:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", control.rank)) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def local_ranks(control: Control) -> int:
    """Collective. How many run on this rank's node."""
    nodes = _nodes(control)
    return 1 if isinstance(control, SimulatedControl) else nodes.count(nodes[control.rank])


def join_mesh(control: Control, mesh: Mesh, device: torch.device, kernels: KernelLibrary) -> Ranks:
    """Collective."""
    backend = "fake" if isinstance(control, SimulatedControl) else _backend(control, device)
    if mesh.ranks > mesh.shards:
        doubt = straddled_nodes(mesh, _nodes(control))
        if doubt and control.rank == 0:
            warnings.warn(doubt, stacklevel=3)
    groups: dict[str, Transport] = {}
    for name, partition in mesh.partitions().items():
        group = _process_group(control, backend, name, partition)
        groups[name] = (_TRANSPORTS[backend] if group else Alone)(group, kernels)
    return Ranks(control, device, groups, mesh)


def straddled_nodes(mesh: Mesh, nodes: list[str]) -> str | None:
    """Why some group crosses between nodes, though it would fit into one. `nodes` has each rank's."""
    fewest = min(Counter(nodes).values())
    for name in ("tensor", mesh.shard_group):
        for group in mesh.partitions()[name]:
            used = sorted({nodes[rank] for rank in group})
            if len(used) > 1 and (name == "tensor" or len(group) * mesh.tensor <= fewest):
                return (
                    f"Ranks {group[0]} to {group[-1]} form one group {name!r} of {mesh.call}, but lie on "
                    f"{used[0]} and {used[1]}, so its collectives will cross the network. Number the ranks "
                    "node by node, as torchrun does, and choose sizes that divide the ranks of a node."
                )
    return None


@cache
def _nodes(control: Control) -> list[str]:
    """Collective, the first time."""
    return control.all_gather(socket.gethostname())


def _backend(control: Control, device: torch.device) -> str:
    if device.type != "cuda" or control.world == 1:
        return "gloo"
    gpu = f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"
    obstacle = _obstacle_to_nccl(control.all_gather([gpu, dist.is_nccl_available()]))
    if obstacle and control.rank == 0:
        warnings.warn(
            "All ranks will exchange their tensors through host memory, which is far slower than NCCL, "
            f"because {obstacle}",
            stacklevel=4,
        )
    return "gloo" if obstacle else "nccl"


def _obstacle_to_nccl(ranks: list[tuple[str, bool]]) -> str | None:
    owners: dict[str, int] = {}
    for rank, (gpu, _) in enumerate(ranks):
        if owners.setdefault(gpu, rank) != rank:
            return f"ranks {owners[gpu]} and {rank} share a GPU. Start one rank for each GPU."
    for rank, (_, has_nccl) in enumerate(ranks):
        if not has_nccl:
            return f"rank {rank} has a build of torch without it."
    return None


@cache
def _process_group(control: Control, backend: str, name: str, partition: tuple[range, ...]) -> Any:
    """Every rank makes every group of the partition, and keeps its own. Groups of one need none."""
    own = None
    for members in partition if len(partition[0]) > 1 else ():
        group = control.new_group(list(members), backend, name)
        own = group if control.rank in members else own
    return own
