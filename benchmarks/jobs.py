"""Starts one system's ranks in fresh processes, and gives them commands.

Fresh, because glibc reads its settings only at start-up, and because start-up time and peak memory are
among the results.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from benchmarks.workloads import Workload

RUDA = "ruda"
EAGER = "fsdp2-eager"
COMPILED = "fsdp2-compile"
LIGER = "liger"
DEFAULT_ALLOCATOR = "fsdp2-default-malloc"
TENSOR_PARALLEL = "transformers-tp"
PIPELINING = "torch-pipelining"
GEMM = "gemm"
SPEED_PEERS = (EAGER, COMPILED, LIGER, TENSOR_PARALLEL, PIPELINING)

_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
_CACHE_VARIABLES = ("RUDA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_SECONDS_TO_EXIT = 20
_LOG_LINES_SHOWN = 30


class JobError(Exception):
    """A system's ranks ended early. The message is the end of their output."""


@dataclass(frozen=True)
class Setup:
    """What all the systems of one comparison share."""

    workload: Workload
    ranks: int = 2
    device: str = "cpu"
    precision: str = "fp32"
    target: str = "cpu"
    threads: int | None = 1
    experts: str = "grouped_mm"  # for the peers; 1.4 to 1.6 times as fast as "eager" on the CPU workloads
    axis: str | None = None  # of all ranks; by default data, or expert for a mixture of experts


@dataclass(frozen=True)
class Step:
    seconds: float
    loss: float


class Job:
    """`cache` is a folder for compiled code; None leaves each system its usual one."""

    def __init__(
        self, system: str, setup: Setup, cache: Path | None = None, worker: str = "benchmarks.worker"
    ) -> None:
        pipes = [multiprocessing.Pipe() for _ in range(setup.ranks)]
        self._ranks = [ours for ours, _ in pipes]
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115  (closed by `close`)
        self._ranks[0].send((system, setup))
        descriptors = [theirs.fileno() for _, theirs in pipes]
        self.launched = time.perf_counter()
        self._process = subprocess.Popen(
            [sys.executable, "-m", worker, *map(str, descriptors)],
            cwd=Path(__file__).parents[1],
            env=environment_of(system, setup, cache),
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        for _, theirs in pipes:
            theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        if error_type is not None:
            self._process.kill()
        self.close()

    def ask(self, command: str) -> list[Any]:
        """Every rank's answer to one of the worker's commands."""
        try:
            for rank in self._ranks:
                rank.send(command)
            return [rank.recv() for rank in self._ranks]
        except (EOFError, OSError):
            self._wait()
            self._log.seek(0)
            ending = "".join(self._log.readlines()[-_LOG_LINES_SHOWN:]).strip()
            raise JobError(ending or f"ended with status {self._process.returncode}") from None

    def step(self) -> Step:
        seconds, losses = zip(*self.ask("step"), strict=True)
        # Every rank has the same number of targets, so the mean of their means is exact.
        return Step(max(seconds), sum(losses) / len(losses))

    def close(self) -> None:
        for rank in self._ranks:
            rank.close()
        self._wait()
        self._log.close()

    def _wait(self) -> None:
        try:
            self._process.wait(_SECONDS_TO_EXIT)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def environment_of(system: str, setup: Setup, cache: Path | None) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _KEEP_FREED_MEMORY}
    if system in (*SPEED_PEERS, GEMM):
        environment |= _KEEP_FREED_MEMORY
    if setup.threads is not None:
        environment["OMP_NUM_THREADS"] = str(setup.threads)
    if cache is not None:
        environment |= {name: str(cache / name.lower()) for name in _CACHE_VARIABLES}
    return environment
