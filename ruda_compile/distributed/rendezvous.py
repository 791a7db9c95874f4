"""Joins the default process group. A job on one machine listens on loopback only."""

import os
import socket
import sys

import torch.distributed as dist

LOOPBACK_ADDRESS = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


def join_on_loopback(backend: str, rank: int, ranks: int, port: int, listener: socket.socket | None) -> None:
    """Rank 0 serves the store on `listener`. Left to itself, the store would listen on every interface."""
    descriptor = None if listener is None else listener.detach()
    store = dist.TCPStore(LOOPBACK_ADDRESS, port, ranks, is_master=rank == 0, master_listen_fd=descriptor)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def join_from_environment() -> None:
    """As torchrun's variables describe the job."""
    variables = os.environ
    is_local = variables.get("LOCAL_WORLD_SIZE") == variables["WORLD_SIZE"]
    is_local = is_local and variables.get("MASTER_ADDR") in (LOOPBACK_ADDRESS, "localhost")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if is_local else ():
        variables.setdefault(name, LOOPBACK_INTERFACE)
    if not is_local or variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        dist.init_process_group("gloo")
        return
    rank, ranks, port = (int(variables[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    listener = None if rank else socket.create_server((LOOPBACK_ADDRESS, port), backlog=socket.SOMAXCONN)
    join_on_loopback("gloo", rank, ranks, port, listener)
