"""Fused kernels in Triton."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch

from ruda_compile.codegen.fused_tiling import FINISH_COLUMNS, GpuPlan, Tiling, bind
from ruda_compile.codegen.triton.fused_writer import TritonWriter
from ruda_compile.ir.kernel import Kernel
from ruda_compile.toolchain.render import render
from ruda_compile.toolchain.triton_kernel import TYPE_NAMES, TritonKernel, current_device

_FINISH_PARTS, _FINISH_WARPS = 256, 8


def source(kernel: Kernel) -> tuple[str, str]:
    """The file name and the self-contained text of a kernel, with its default tiling."""
    plan = GpuPlan(kernel)
    return f"{kernel.name}.py", _text(plan, plan.tilings()[0])


def load(kernels: Sequence[Kernel]) -> dict[str, Callable[..., None]]:
    """By name, functions of a kernel's inputs, its outputs and its sizes."""
    functions, defaults = {}, []
    for plan in map(GpuPlan, dict.fromkeys(kernels)):
        launcher_for = cache(partial(TritonLauncher, plan))
        defaults.append(launcher_for(plan.tilings()[0]))
        functions[plan.kernel.name] = bind(plan, launcher_for, defaults[-1].main.source)
    if defaults and (device := current_device()).type == "cuda":
        # Triton sets its driver up during the first build, which therefore runs alone.
        defaults[0].compile(device)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda launcher: launcher.compile(device), defaults[1:]))
    return functions


class TritonLauncher:
    def __init__(self, plan: GpuPlan, tiling: Tiling) -> None:
        text = _text(plan, tiling)
        self.plan, self.options = plan, _options(tiling)
        self.main, self.finisher = TritonKernel(text, plan.kernel.name), TritonKernel(text, "finish_sums")

    def compile(self, device: torch.device) -> None:
        """Put the build for aligned buffers in Triton's cache."""
        kernel = self.plan.kernel
        dtypes = (*kernel.input_dtypes, *kernel.output_dtypes, *[self.plan.sums_dtype] * bool(self.plan.sums))
        args = (*(torch.empty(0, dtype=dtype) for dtype in dtypes), *[0] * kernel.size_count)
        with torch.cuda.device(device):
            self.main.specialization(args, self.options).compile()

    def launch(self, blocks: int, args: Sequence[Any]) -> None:
        self.main.launch((blocks,), *args, **self.options)

    def finish(self, blocks: int, args: Sequence[Any]) -> None:
        self.finisher.launch((blocks,), *args, num_warps=_FINISH_WARPS)


def _options(tiling: Tiling) -> dict[str, int]:
    # Unless it is told how many blocks stay, ptxas spills to make room for more.
    limit = {"maxnreg": tiling.registers} if tiling.resident_blocks else {}
    return {"num_warps": tiling.threads // 32, **limit}


def _text(plan: GpuPlan, tiling: Tiling) -> str:
    kernel, writer, vector = plan.kernel, TritonWriter(plan, tiling), plan.vector
    used = {value.op for value in kernel.values}
    used |= {value.attribute.combine for value in kernel.values if value.op in ("reduce", "fold")}
    used |= {f"row_{value.attribute.combine}" for value in kernel.values if value.op == "reduce"}
    outputs = [f"out{number}" for number in range(len(kernel.output_dtypes))]
    return render(
        "triton/fused.py.j2",
        plan=plan,
        tiling=tiling,
        options=_options(tiling),
        tiles=plan.static_tiles(tiling),
        bodies={body: writer.body(body) for body in plan.bodies(tiling)},
        used=used,
        pointers=[*(f"in{n}" for n in range(kernel.input_count)), *outputs, *["partials"] * bool(plan.sums)],
        outputs=outputs,
        rounded_sizes=[f"{s} // {vector} * {vector}" if s in plan.checked_sizes else s for s in plan.sizes],
        types=TYPE_NAMES,
        finish_columns=FINISH_COLUMNS,
        finish_parts=_FINISH_PARTS,
    )
