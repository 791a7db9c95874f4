"""Fused kernels as vectorised, threaded C++."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ruda_compile.codegen.cpu.fused_writer import STORED_TYPES, CpuWriter
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.loops import ELEMENTARY_FUNCTIONS
from ruda_compile.ir.sizes import evaluate
from ruda_compile.support.allocator import empty
from ruda_compile.toolchain.cpp import load_libraries
from ruda_compile.toolchain.render import render

_CPU = torch.device("cpu")
_FUNCTION_COST = 16


def source(kernel: Kernel) -> tuple[str, str]:
    """The file name and the self-contained text of a kernel."""
    return f"{kernel.name}.cpp", _text(CpuWriter(kernel))


def load(kernels: Sequence[Kernel]) -> dict[str, Callable[..., None]]:
    """By name, functions of a kernel's inputs, its outputs and its sizes."""
    writers = [CpuWriter(kernel) for kernel in dict.fromkeys(kernels)]
    libraries = load_libraries([_text(writer) for writer in writers])
    return {
        writer.kernel.name: _bind(writer, library) for writer, library in zip(writers, libraries, strict=True)
    }


def _text(writer: CpuWriter) -> str:
    kernel = writer.kernel
    inputs = enumerate(kernel.input_dtypes)
    pointers = [{"type": f"const {STORED_TYPES[dtype]}", "name": f"in{n}"} for n, dtype in inputs]
    pointers += [
        {"type": STORED_TYPES[dtype], "name": f"out{n}"} for n, dtype in enumerate(kernel.output_dtypes)
    ]
    return render(
        "cpu/fused.cpp.j2",
        kernel=kernel,
        body=writer.body(),
        pointers=pointers,
        sizes=[f"s{number}" for number in range(kernel.size_count)],
        lengths=list(dict.fromkeys(sweep.columns for sweep in writer.sweeps)),
        tile=writer.tile,
        cost=sum(_FUNCTION_COST if value.op in ELEMENTARY_FUNCTIONS else 1 for value in kernel.values),
        sums=writer.sums,
        sums_length=writer.sums_length,
        has_scratch=writer.scratch_length != 0,
        scratch_type=STORED_TYPES[writer.scratch_dtype],
        scratch_length=writer.scratch_length,
    )


def _bind(writer: CpuWriter, library: ctypes.CDLL) -> Callable[..., None]:
    kernel, length, dtype = writer.kernel, writer.scratch_length, writer.scratch_dtype
    count = kernel.input_count + len(kernel.output_dtypes)
    function = getattr(library, kernel.name)
    function.restype = None
    function.argtypes = [
        *[ctypes.c_void_p] * count,
        *[ctypes.c_int64] * (kernel.size_count + 1),
        *[ctypes.c_void_p] * (length != 0),
    ]
    address, thread_count = torch.Tensor.data_ptr, torch.get_num_threads

    def run(*args: Any) -> None:
        function(*map(address, args[:count]), *args[count:], thread_count())

    def run_with_scratch(*args: Any) -> None:
        threads, sizes = thread_count(), args[count:]
        scratch = empty((threads * evaluate(length, lambda name: sizes[int(name[1:])]),), dtype, _CPU)
        function(*map(address, args[:count]), *sizes, threads, address(scratch))

    return run if length == 0 else run_with_scratch
