"""Fused kernels in CUDA C++."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch

from ruda_compile.codegen.cuda.fused_writer import CudaWriter
from ruda_compile.codegen.fused_tiling import FINISH_COLUMNS, GpuPlan, Tiling, bind
from ruda_compile.ir.kernel import Kernel
from ruda_compile.toolchain.cuda_kernel import TYPE_NAMES, CudaKernel, current_device
from ruda_compile.toolchain.render import render

_FINISH_PARTS = 32


def source(kernel: Kernel) -> tuple[str, str]:
    """The file name and the self-contained text of a kernel, with its default tiling."""
    plan = GpuPlan(kernel)
    return f"{kernel.name}.cu", _text(plan, plan.tilings()[0])


def load(kernels: Sequence[Kernel]) -> dict[str, Callable[..., None]]:
    """By name, functions of a kernel's inputs, its outputs and its sizes."""
    functions, defaults = {}, []
    for plan in map(GpuPlan, dict.fromkeys(kernels)):
        launcher_for = cache(partial(CudaLauncher, plan))
        defaults.append(launcher_for(plan.tilings()[0]))
        functions[plan.kernel.name] = bind(plan, launcher_for, defaults[-1].main.source)
    if defaults:
        device = current_device()
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda launcher: launcher.compile(device), defaults))
    return functions


class CudaLauncher:
    def __init__(self, plan: GpuPlan, tiling: Tiling) -> None:
        text = _text(plan, tiling)
        self.threads, self.main = tiling.threads, CudaKernel(text, plan.kernel.name)
        if plan.sums:
            self.finisher = CudaKernel(text, "finish_sums")

    def compile(self, device: torch.device) -> None:
        self.main.build(device)

    def launch(self, blocks: int, args: Sequence[Any]) -> None:
        self.main.launch((blocks,), self.threads, *args)

    def finish(self, blocks: int, args: Sequence[Any]) -> None:
        self.finisher.launch((blocks,), FINISH_COLUMNS * _FINISH_PARTS, *args)


def _text(plan: GpuPlan, tiling: Tiling) -> str:
    kernel, writer = plan.kernel, CudaWriter(plan, tiling)
    bodies = {body: writer.body(body) for body in plan.bodies(tiling)}
    outputs = {f"out{n}": TYPE_NAMES[dtype] for n, dtype in enumerate(kernel.output_dtypes)}
    pointers = {
        f"in{n}": f"const {TYPE_NAMES[dtype]}" for n, dtype in enumerate(kernel.input_dtypes)
    } | outputs
    if plan.sums:
        pointers["partials"] = TYPE_NAMES[plan.sums_dtype]
    addresses = " | ".join(f"u64({name})" for name in pointers if name in writer.vector_buffers)
    conditions = [f"({addresses}) % 16 == 0"] if addresses and plan.vector > 1 else []
    return render(
        "cuda/fused.cu.j2",
        plan=plan,
        tiling=tiling,
        tiles=plan.static_tiles(tiling),
        bodies=bodies,
        pointers=pointers,
        outputs=outputs,
        parameters=[
            *(f"{kind}* __restrict__ {name}" for name, kind in pointers.items()),
            *(f"i64 {size}" for size in plan.sizes),
        ],
        conditions=conditions + [f"{size} % {plan.vector} == 0" for size in plan.checked_sizes],
        types=TYPE_NAMES,
        finish_columns=FINISH_COLUMNS,
        finish_parts=_FINISH_PARTS,
    )
