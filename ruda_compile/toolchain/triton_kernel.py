"""Triton source text as a kernel that can be launched. Triton itself is imported only when one is built."""

import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from subprocess import CalledProcessError
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import BuildError
from ruda_compile.support.timeouts import slow_work
from ruda_compile.support.torch_private import current_raw_stream
from ruda_compile.toolchain.cache import cached_file
from ruda_compile.toolchain.in_flight import await_collectives

# Each dtype as a signature spells it, and as `triton.language` does.
_TYPES = {
    torch.bool: ("i1", "int1"),
    torch.uint8: ("u8", "uint8"),
    torch.int8: ("i8", "int8"),
    torch.int16: ("i16", "int16"),
    torch.int32: ("i32", "int32"),
    torch.int64: ("i64", "int64"),
    torch.float16: ("fp16", "float16"),
    torch.bfloat16: ("bf16", "bfloat16"),
    torch.float32: ("fp32", "float32"),
    torch.float64: ("fp64", "float64"),
}
TYPE_NAMES = {dtype: f"tl.{name}" for dtype, (_, name) in _TYPES.items()}
_PYTHON_TYPES = {bool: "i1", int: "i64", float: "fp32", type(None): "constexpr"}
_OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def require_triton() -> ModuleType:
    try:
        import triton
    except ImportError as error:
        raise BuildError(
            f'target="triton" needs Triton, which did not import ({error}). Run `pip install triton`, '
            'or use target="cpu".'
        ) from None
    return triton


def current_device() -> torch.device:
    """Where the tensors of `target="triton"` live. Raises `BuildError` when nothing can run its kernels."""
    triton = require_triton()
    if interpreting():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise BuildError(
            'target="triton" needs a GPU, and torch sees none. Use target="cpu", '
            "or set TRITON_INTERPRET=1 to run the kernels slowly on the CPU."
        )
    try:
        triton.runtime.driver.active.get_current_target()  # the first use compiles Triton's own C module
    except (RuntimeError, OSError, CalledProcessError) as error:
        raise BuildError(
            f"Triton could not start ({error}). It needs a C compiler and Python's headers: "
            "install gcc and python3-dev, or name a compiler in CC."
        ) from error
    return torch.device("cuda", torch.cuda.current_device())


@cache
def load_module(source: str) -> ModuleType:
    """Import `source` from a file in the cache, since Triton reads a kernel's text from its file."""
    require_triton()

    def produce(path: Path) -> None:
        path.write_text(source)

    path = cached_file([source], ".py", produce)
    specification = importlib.util.spec_from_file_location(f"ruda_kernel_{path.stem}", path)
    assert specification is not None and specification.loader is not None
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@dataclass(frozen=True)
class Specialization:
    """All that one build of a kernel depends on. It holds no length."""

    source: str
    name: str
    kinds: tuple[str, ...]
    aligned: tuple[int, ...]  # the positions of the pointers that are multiples of 16
    constants: tuple[tuple[str, Any], ...]

    def compile(self, target: Any = None) -> Any:
        """Triton's compiled kernel for `target`, by default the current device. Triton caches it on disk."""
        triton = require_triton()
        function = triton.JITFunction(getattr(load_module(self.source), self.name).fn)
        options = {name: value for name, value in self.constants if name in _OPTIONS}
        options.setdefault("enable_fp_fusion", True)  # Triton is changing its default, and warns of it
        constants = {name: value for name, value in self.constants if name not in _OPTIONS}
        signature = dict.fromkeys(function.arg_names, "constexpr")
        signature.update(zip(function.arg_names, self.kinds, strict=False))
        fixed = {name: constants.get(name) for name, kind in signature.items() if kind == "constexpr"}
        attributes = {(at,): [["tt.divisibility", 16]] for at in self.aligned}
        return triton.compile(
            triton.compiler.ASTSource(function, signature, fixed, attributes), target, options
        )


class TritonKernel:
    """The `@triton.jit` function `name` of `source`, built at its first launch.

    Run-time parameters come first and are passed by position: tensors, tensor descriptors, numbers or None.
    Unlike in Triton's own launcher, a number's value never selects a build. An int is an int64 and a float
    a float32, unless the parameter is annotated, as in `rows: tl.int32`. Static sizes therefore belong in
    the text or in `tl.constexpr` parameters, which come last and are passed by name, as `num_warps` is.
    """

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        self._built: dict[tuple[Any, ...], tuple[Any, tuple[None, ...]]] = {}

    @cached_property
    def function(self) -> Any:
        return getattr(load_module(self.source), self.name)

    @cached_property
    def _annotated_kinds(self) -> dict[int, str]:
        language, code = require_triton().language, self.function.fn
        kinds = {str(getattr(language, name)): kind for kind, name in _TYPES.values()}
        annotations = (str(code.__annotations__.get(name)) for name in self.function.arg_names)
        return {at: kinds[annotation] for at, annotation in enumerate(annotations) if annotation in kinds}

    def specialization(self, args: Sequence[Any], constants: Mapping[str, Any]) -> Specialization:
        kinds = tuple(self._annotated_kinds.get(at) or _kind(arg) for at, arg in enumerate(args))
        aligned = tuple(
            at for at, arg in enumerate(args) if isinstance(arg, Tensor) and not arg.data_ptr() % 16
        )
        return Specialization(self.source, self.name, kinds, aligned, tuple(sorted(constants.items())))

    def launch(self, grid: Sequence[int], *args: Any, **constants: Any) -> None:
        """Queue the kernel on torch's current stream. An empty grid is skipped."""
        x, y, z = (*grid, 1, 1)[:3]
        if not (x and y and z):
            return
        key: list[Any] = [*constants.items()]
        values, index = list(args), -1
        for at, arg in enumerate(args):
            if isinstance(arg, Tensor):
                address = values[at] = arg.data_ptr()
                index = arg.get_device()
                key.append((arg.dtype, address & 15 == 0, index))
            else:
                key.append(type(arg) if type(arg) in _PYTHON_TYPES else _kind(arg))
        if index < 0:
            return self._interpret((x, y, z), args, constants)
        if index != torch.cuda.current_device():
            with torch.cuda.device(index):
                return self.launch(grid, *args, **constants)
        built = self._built.get(tuple(key))
        if built is None:
            built = self._built[tuple(key)] = self._build(args, constants)
        kernel, placeholders = built
        stream, hooks = current_raw_stream(index), (None, None, None)
        kernel.run(x, y, z, stream, kernel.function, kernel.packed_metadata, *hooks, *values, *placeholders)

    def _build(self, args: Sequence[Any], constants: Mapping[str, Any]) -> tuple[Any, tuple[None, ...]]:
        self._check_devices(args)
        if interpreting():
            raise BuildError("TRITON_INTERPRET=1 runs kernels on CPU tensors. Unset it to use the GPU.")
        try:
            with slow_work():
                kernel = self.specialization(args, constants).compile()
                await_collectives()
                kernel.run  # noqa: B018 (loads the binary, and checks that it fits this GPU)
        except (require_triton().TritonError, RuntimeError, OSError, CalledProcessError) as error:
            raise BuildError(f"Triton could not build {self.name} with {dict(constants)}: {error}") from error
        return kernel, (None,) * (len(self.function.arg_names) - len(args))

    def _interpret(self, grid: Sequence[int], args: Sequence[Any], constants: Mapping[str, Any]) -> None:
        self._check_devices(args)
        if not interpreting():
            raise BuildError(
                f'The Triton kernel {self.name} got CPU tensors. Use a GPU or target="cpu", '
                "or set TRITON_INTERPRET=1 to run it slowly on the CPU."
            )
        kinds = self.specialization(args, constants).kinds
        from ruda_compile.toolchain.triton_interpreter import interpret

        interpret(self.function, grid, args, kinds, constants)

    def _check_devices(self, args: Sequence[Any]) -> None:
        devices = sorted({str(arg.device) for arg in args if isinstance(arg, Tensor)})
        if len(devices) != 1:
            raise BuildError(f"The Triton kernel {self.name} needs tensors on one device, and got {devices}.")


def _kind(arg: Any) -> str:
    if isinstance(arg, Tensor):
        return "*" + _TYPES[arg.dtype][0]
    if hasattr(arg, "block_shape"):
        return f"tensordesc<{_TYPES[arg.base.dtype][0]}{list(arg.block_shape)}>"
    return _PYTHON_TYPES[type(arg)]
