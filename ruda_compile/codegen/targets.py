"""The three kernel targets behind one interface."""

import importlib
import linecache
import os
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ruda_compile.codegen.host import HostProgram
from ruda_compile.errors import BuildError, UnsupportedError
from ruda_compile.kernels.library import KernelLibrary
from ruda_compile.toolchain import cuda_kernel as cuda_build

_LIBRARIES = {
    "cpu": ("cpu.library", "CpuLibrary"),
    "triton": ("gpu.triton_library", "TritonLibrary"),
    "cuda": ("gpu.cuda_library", "CudaLibrary"),
}
TARGETS = tuple(_LIBRARIES)
# Besides the kernels that a step calls, the runtime and the optimizer need these.
_RUNTIME_METHODS = ("sum_into", "sum_squares", "rescale", "adamw")


class Target:
    def __init__(self, name: str) -> None:
        self.name = name
        self._fused = importlib.import_module(f"ruda_compile.codegen.{name}.fused")
        module, kind = _LIBRARIES[name]
        self.library: KernelLibrary = getattr(
            importlib.import_module(f"ruda_compile.kernels.{module}"), kind
        )()

    @property
    def device_type(self) -> str:
        """Where this target's kernels run on this machine."""
        if self.name == "cpu" or (self.name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"):
            return "cpu"
        if self.name == "cuda":
            return cuda_build.current_device().type
        if not torch.cuda.is_available():
            raise BuildError(
                'target="triton" needs a GPU, but torch sees none. Use target="cpu", or target="triton" '
                "with TRITON_INTERPRET=1 to run the Triton kernels slowly on the CPU."
            )
        return "cuda"

    def sources(self, program: HostProgram, dtype: torch.dtype) -> dict[str, str]:
        fused = dict(map(self._fused.source, program.kernels.values()))
        return {"program.py": program.text, **fused, **self.library.sources(_methods(program), dtype)}

    def load(self, program: HostProgram, dtype: torch.dtype) -> ModuleType:
        """Build the program's kernels, and import it with them."""
        self.library.prepare(_methods(program), dtype)
        kernels: dict[str, Any] = {name: getattr(self.library, name) for name in program.library_methods}
        kernels |= self._fused.load(list(program.kernels.values()))
        module = ModuleType("program")
        # Tracebacks and debuggers then show the generated lines.
        path = f"<ruda-compile program {hash(program.text):x}>"
        linecache.cache[path] = (len(program.text), None, program.text.splitlines(keepends=True), path)
        exec(compile(program.text, path, "exec"), vars(module))
        vars(module).update(kernels=SimpleNamespace(**kernels), constants=program.constants)
        return module


def _methods(program: HostProgram) -> list[str]:
    return sorted({*program.library_methods, *_RUNTIME_METHODS})


def target_named(name: str) -> Target:
    if name == "auto":
        name = "triton" if torch.cuda.is_available() else "cpu"
    if name not in TARGETS:
        raise UnsupportedError(f'There is no target {name!r}. Choose "auto", "cpu", "triton" or "cuda".')
    return _target(name)


@cache
def _target(name: str) -> Target:
    return Target(name)
