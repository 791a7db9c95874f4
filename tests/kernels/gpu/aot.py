"""Compiles the kernels that a call launches for a GPU that is not there, and reads the machine code.

with recorded_launches() as launches:
    library.sums_of_squares([torch.empty(1000)]).sum()
for launch in launches:
    assert compile_ahead(launch, 90).spill_bytes == 0
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

from ruda_compile.toolchain.cuda_compiler import cubin
from ruda_compile.toolchain.cuda_kernel import CudaKernel
from ruda_compile.toolchain.triton_kernel import Specialization, TritonKernel


@dataclass(frozen=True)
class CudaLaunch:
    source: str
    name: str


Launch = CudaLaunch | Specialization


@dataclass(frozen=True)
class MachineCode:
    name: str
    registers: int
    spill_bytes: int  # of local memory: spilled registers, and arrays that did not fit in registers
    shared_bytes: int
    sass: str

    @property
    def has_vector_loads(self) -> bool:
        return bool(re.search(r"\b(LDG|LDGSTS)\.[\w.]*128|UTMALDG", self.sass))

    @property
    def has_vector_stores(self) -> bool:
        return bool(re.search(r"\bSTG\.[\w.]*128|UTMASTG", self.sass))

    @property
    def uses_tensor_cores(self) -> bool:
        return bool(re.search(r"\bHG?MMA\b", self.sass))


@contextmanager
def recorded_launches(run: bool = False) -> Iterator[list[Launch]]:
    """One entry for each distinct build. Unless `run`, kernels are skipped and results are garbage."""
    launches: list[Launch] = []
    launch_triton, launch_cuda = TritonKernel.launch, CudaKernel.launch

    def note(launch, grid):
        if all(grid) and launch not in launches:
            launches.append(launch)

    def record_triton(kernel, grid, *args, **constants):
        note(kernel.specialization(args, constants), grid)
        if run:
            launch_triton(kernel, grid, *args, **constants)

    def record_cuda(kernel, grid, *args):
        note(CudaLaunch(kernel.source, kernel.name), grid)
        if run:
            launch_cuda(kernel, grid, *args)

    with patch.object(TritonKernel, "launch", record_triton), patch.object(CudaKernel, "launch", record_cuda):
        yield launches


def _leave_interpreter() -> None:
    os.environ.pop("TRITON_INTERPRET", None)


@cache
def _compiling_process() -> ProcessPoolExecutor:
    """Triton cannot compile in a process that imported it for the interpreter."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_leave_interpreter)


def _triton_cubin(launch: Specialization, architecture: int) -> tuple[bytes, int]:
    from triton.backends.compiler import GPUTarget

    try:
        kernel = launch.compile(GPUTarget("cuda", architecture, 32))
        return kernel.asm["cubin"], kernel.metadata.shared
    except Exception as error:  # Triton's own errors do not always survive pickling
        raise RuntimeError(f"{launch.name}: {error}\n{error.__cause__ or ''}") from None


def _read_cubin(image: bytes, name: str, dynamic_shared_bytes: int = 0) -> MachineCode:
    tools = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        usage = subprocess.check_output([tools / "cuobjdump", "-res-usage", file.name], text=True)
        sass = subprocess.check_output(
            [tools / "nvdisasm", "-c", file.name], text=True, stderr=subprocess.DEVNULL
        )
    used = dict(re.findall(r"(\w+):(\d+)", re.search(rf"Function {name}:\s*(.*)", usage)[1]))
    local_bytes, shared_bytes = int(used["STACK"]) + int(used["LOCAL"]), int(used["SHARED"])
    return MachineCode(name, int(used["REG"]), local_bytes, shared_bytes + dynamic_shared_bytes, sass)


def compile_ahead(launch: Launch, architecture: int) -> MachineCode:
    """`architecture` is 90 for Hopper and 80 for Ampere."""
    if isinstance(launch, CudaLaunch):
        return _read_cubin(cubin(launch.source, architecture), launch.name)
    image, shared_bytes = _compiling_process().submit(_triton_cubin, launch, architecture).result()
    return _read_cubin(image, launch.name, shared_bytes)
