"""The ranks behind a `Job`. Each public method of `TrainingRank` and `GemmRank` is a command."""

import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist

from benchmarks.jobs import GEMM, PIPELINING, RUDA, TENSOR_PARALLEL, Setup
from ruda_compile.distributed.launch import RankError, launch

# Large enough for each device's best rate.
_GEMM_SIZE = {"cpu": 1024, "cuda": 8192}
_GEMM_REPEATS = 5


class TrainingRank:
    def __init__(self, system: str, setup: Setup, device: torch.device) -> None:
        from benchmarks.systems import FsdpTrainer, PipeliningTrainer, RudaTrainer, TensorParallelTrainer

        self._device = device
        trainers = {RUDA: RudaTrainer, TENSOR_PARALLEL: TensorParallelTrainer, PIPELINING: PipeliningTrainer}
        self._trainer: Any = trainers.get(system, partial(FsdpTrainer, system))(setup, device)
        self._peak_before_reset = 0

    def step(self) -> tuple[float, float]:
        seconds = _timed(self._trainer.step, self._device)
        return seconds, self._trainer.last_loss()

    def reset_peak(self) -> None:
        self._peak_before_reset = self.peaks()["process"]
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")

    def peaks(self) -> dict[str, int]:
        peak = torch.cuda.max_memory_allocated() if self._device.type == "cuda" else peak_resident_bytes()
        return {"steps": peak, "process": max(peak, self._peak_before_reset)}

    def facts(self) -> dict[str, Any]:
        gpu = {"gpu": torch.cuda.get_device_name()} if self._device.type == "cuda" else {}
        return self._trainer.facts() | gpu

    def state_bytes(self) -> int:
        return self._trainer.state_bytes()


class GemmRank:
    """All ranks multiply at once, as they do in a step, so they share caches and clocks in the same way."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        dtype = torch.bfloat16 if setup.precision == "bf16" else torch.float32
        size = _GEMM_SIZE[device.type]
        left, right, out = torch.randn(3, size, size, dtype=dtype, device=device)
        self._device, self._flops = device, 2 * size**3
        self._matmuls: dict[str, Callable[[], object]] = {"torch.mm": lambda: torch.mm(left, right, out=out)}
        if device.type == "cpu":
            from ruda_compile.kernels.cpu.library import CpuLibrary

            library = CpuLibrary()
            self._matmuls["ruda"] = lambda: library.matmul(left, right, None, dtype, out)
            if dtype == torch.float32:  # in bf16, torch.mm calls oneDNN itself, and NumPy has no such type
                blocked = left.to_mkldnn(), right.to_mkldnn()
                self._matmuls["oneDNN"] = lambda: torch.nn.functional.linear(*blocked)
                self._matmuls["NumPy"] = lambda: numpy.matmul(left.numpy(), right.numpy(), out=out.numpy())
        for product in self._matmuls.values():
            product()

    def rates(self) -> dict[str, float]:
        return {
            name: self._flops / statistics.median(_timed(product, self._device) for _ in range(_GEMM_REPEATS))
            for name, product in self._matmuls.items()
        }


def _timed(work: Callable[[], object], device: torch.device) -> float:
    _synchronize(device)
    dist.all_reduce(torch.zeros(1))  # a barrier on the host, whatever the back end
    start = time.perf_counter()
    work()
    _synchronize(device)
    return time.perf_counter() - start


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()


def peak_resident_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def serve(system: str, setup: Setup, connections: list[Connection]) -> None:
    device = torch.device("cpu")
    if setup.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    rank = GemmRank(setup, device) if system == GEMM else TrainingRank(system, setup, device)
    driver = connections[dist.get_rank()]
    while True:
        try:
            command = driver.recv()
        except EOFError:
            return
        driver.send(getattr(rank, command)())


def main() -> None:
    connections = [Connection(int(descriptor)) for descriptor in sys.argv[1:]]
    for connection in connections:
        # A compiler's helper that held one open would hide this process's death from the driver.
        os.set_inheritable(connection.fileno(), False)
    system, setup = connections[0].recv()
    backend = "cpu:gloo,cuda:nccl" if setup.device == "cuda" and system not in (RUDA, GEMM) else "gloo"
    try:
        launch(
            serve,
            setup.ranks,
            system,
            setup,
            connections,
            backend=backend,
            threads=setup.threads,
            disposable=True,
        )
    except RankError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
