"""Runs a function on several local ranks, each inside an initialised default process group."""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ruda_compile.distributed.rendezvous import (
    LOOPBACK_ADDRESS,
    LOOPBACK_INTERFACE,
    join_from_environment,
    join_on_loopback,
)
from ruda_compile.errors import CommunicationError, MeshError, RudaError
from ruda_compile.support.machine import usable_cores

Result = TypeVar("Result")

# A rank that sees a peer fail can report before that peer does.
_SECONDS_FOR_LATE_CAUSES = 0.5
_SECONDS_TO_EXIT = 5.0


class RankError(RudaError):
    """A rank died, or raised something other than a `RudaError`."""


def launch(
    function: Callable[..., Result],
    ranks: int,
    *arguments: Any,
    backend: str = "gloo",
    threads: int | None = None,
    disposable: bool = False,
) -> list[Result]:
    """Call `function(*arguments)` on `ranks` local ranks and return the results in rank order.

    The function, its arguments and its result must pickle. `threads` is per rank; it defaults to
    OMP_NUM_THREADS, else to an equal share of the cores. If a rank fails, all are stopped and the first
    cause is raised here: a `RudaError` as itself, anything else as a `RankError`.

    Ranks are forked from a server that imports torch and the function's module once. `disposable=True`
    saves that import too: the ranks are forked from this process, and a single rank is this process. The
    caller must not yet have run a torch operator on several threads, since OpenMP does not survive a fork.
    """
    if ranks < 1:
        raise MeshError(f"Cannot start {ranks} ranks. Ask for at least one.")
    with socket.create_server((LOOPBACK_ADDRESS, 0), backlog=socket.SOMAXCONN) as listener:
        job = _Job(ranks, backend, threads or _threads_per_rank(ranks), listener, dict(os.environ))
        if disposable and ranks == 1:
            with _membership(job, 0):
                return [function(*arguments)]
        context = _process_context(function, disposable)
        started: list[_Rank] = []
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe()
                process = context.Process(target=_run_rank, args=(job, rank, theirs, function, arguments))
                process.start()
                started.append(_Rank(rank, process, ours))
                theirs.close()
            results = _collect(started)
            _dismiss(started)
            return results
        finally:
            _kill(started)


def torchrun_ranks() -> int | None:
    """The size of the job that started this process, if one did."""
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["WORLD_SIZE"])
    return None


def join_torchrun(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function(*arguments)` as this process's rank of the torchrun job."""
    join_from_environment()
    result = function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
    return result


@dataclass(frozen=True)
class _Job:
    ranks: int
    backend: str
    threads: int
    # Stays bound from the choice of the port until rank 0 serves the store on it, so nobody can take it.
    listener: socket.socket
    environment: dict[str, str]


@dataclass(frozen=True)
class _Rank:
    index: int
    process: BaseProcess
    connection: Connection


class _Blame(IntEnum):
    """Lower is nearer to the first cause."""

    DIED = 0
    RAISED = 1
    LOST_A_PEER = 2


@dataclass(frozen=True)
class _Failure:
    blame: _Blame
    time: float
    error: RudaError


def _threads_per_rank(ranks: int) -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested) > 0:
        return int(requested)
    return max(1, usable_cores() // ranks)


def _process_context(function: Callable[..., Any], disposable: bool) -> Any:
    # An import is enough to start the CUDA driver, which a forked child then cannot use.
    if sys.platform != "linux" or torch.cuda.device_count():
        return multiprocessing.get_context("spawn")
    if disposable:
        return multiprocessing.get_context("fork")
    multiprocessing.set_forkserver_preload([__name__, function.__module__])
    return multiprocessing.get_context("forkserver")


@contextmanager
def _membership(job: _Job, rank: int) -> Iterator[None]:
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(job.ranks),
        LOCAL_WORLD_SIZE=str(job.ranks),
        OMP_NUM_THREADS=str(job.threads),
        GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE,
        NCCL_SOCKET_IFNAME=LOOPBACK_INTERFACE,
    )
    torch.set_num_threads(job.threads)
    if "nccl" in job.backend:
        torch.cuda.set_device(rank)
    port = job.listener.getsockname()[1]
    if rank:
        job.listener.close()
    join_on_loopback(job.backend, rank, job.ranks, port, None if rank else job.listener)
    yield
    # Not on failure: tearing down a group with a collective in flight can hang.
    if dist.is_initialized():
        dist.destroy_process_group()


def _run_rank(
    job: _Job, rank: int, launcher: Connection, function: Callable[..., Any], arguments: Sequence[Any]
) -> None:
    # In a group of its own, the rank can be killed with the compilers it starts, and Ctrl-C reaches
    # only the launcher.
    os.setpgid(0, 0)
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    os.environ.clear()
    os.environ.update(job.environment)
    try:
        with _membership(job, rank):
            _report(launcher, function(*arguments))
    except BaseException as error:
        _report(launcher, _describe(error, rank))


def _die_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    if launcher is not None:
        launcher.join()
        os.killpg(0, signal.SIGKILL)


def _report(launcher: Connection, outcome: object) -> None:
    """Send the outcome and stay until dismissed, so that no peer trips over this rank's exit."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # Plain pickle: the connection's own would share tensors through a process that is about to end.
    message = pickle.dumps(outcome)
    with suppress(EOFError, OSError):
        launcher.send_bytes(message)
        launcher.recv_bytes()


def _describe(error: BaseException, rank: int) -> _Failure:
    trace = "".join(traceback.format_exception(error)).rstrip()
    if not isinstance(error, RudaError):
        return _Failure(_Blame.RAISED, time.monotonic(), RankError(f"rank {rank} failed:\n{trace}"))
    error.add_note(f"On rank {rank}:\n{trace}")
    blame = _Blame.LOST_A_PEER if isinstance(error, CommunicationError) else _Blame.RAISED
    return _Failure(blame, time.monotonic(), error)


def _collect(ranks: Sequence[_Rank]) -> list[Any]:
    outcomes: dict[int, Any] = {}
    failures: list[_Failure] = []
    while pending := [rank for rank in ranks if rank.index not in outcomes]:
        # A dead rank's children can hold its pipes open, so liveness is polled as well.
        wait([rank.connection for rank in pending], _SECONDS_FOR_LATE_CAUSES)
        finished = [rank for rank in pending if rank.connection.poll() or not rank.process.is_alive()]
        if failures and not finished:
            break
        outcomes.update((rank.index, _outcome(rank)) for rank in finished)
        failures = [outcome for outcome in outcomes.values() if isinstance(outcome, _Failure)]
    if failures:
        raise min(failures, key=lambda failure: (failure.blame, failure.time)).error
    return [outcomes[rank.index] for rank in ranks]


def _outcome(rank: _Rank) -> Any:
    with suppress(EOFError, OSError):
        if rank.connection.poll():
            return pickle.loads(rank.connection.recv_bytes())
    rank.process.join(_SECONDS_TO_EXIT)
    ending = _describe_exit(rank.process.exitcode or 0)
    return _Failure(_Blame.DIED, time.monotonic(), RankError(f"rank {rank.index} {ending}"))


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL). If the machine ran out of memory, use a smaller batch or model."
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})."
    return f"exited with status {code} before it had finished."


def _dismiss(ranks: Sequence[_Rank]) -> None:
    for rank in ranks:
        with suppress(OSError):
            rank.connection.send_bytes(b"")
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    for rank in ranks:
        rank.process.join(max(0.0, deadline - time.monotonic()))


def _kill(ranks: Sequence[_Rank]) -> None:
    for rank in ranks:
        rank.process.kill()  # it may not have made its group yet
        if rank.process.pid is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(rank.process.pid, signal.SIGKILL)
    for rank in ranks:
        rank.process.join()
        rank.connection.close()
