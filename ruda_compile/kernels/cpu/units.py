"""The hand-written C++ templates as translation units: their text, and their functions once built."""

import ctypes
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from ruda_compile.errors import UnsupportedError
from ruda_compile.ops import accumulation_dtype
from ruda_compile.toolchain.cpp import load_libraries
from ruda_compile.toolchain.render import render

CPU = torch.device("cpu")
# In the order of the `Format` enumeration that kernels are given.
ELEMENTS = {torch.float32: "float", torch.float64: "double", torch.bfloat16: "bf16", torch.float16: "f16"}

_EXPORTED = re.compile(r"^RUDA_EXPORT (\w+) (\w+)\(([^)]*)\)", re.MULTILINE)
_SCALARS = {"void": None, "int64_t": ctypes.c_int64, "double": ctypes.c_double}
_SMALLEST_LEVEL2_BYTES = 256 << 10
_LARGEST_LEVEL2_BYTES = 2 << 20  # a larger one is shared between cores


class Unit(NamedTuple):
    template: str
    dtype: torch.dtype

    @property
    def file_name(self) -> str:
        return f"{self.template}_{_dtype_name(self.dtype)}.cpp"

    def source(self) -> str:
        if self.dtype not in ELEMENTS:
            raise UnsupportedError(
                f"The CPU kernels in '{self.template}' cannot compute in {self.dtype}. "
                f"Use one of {', '.join(map(_dtype_name, ELEMENTS))}."
            )
        return render(
            f"cpu/{self.template}.cpp.j2",
            element=ELEMENTS[self.dtype],
            real=ELEMENTS[accumulation_dtype(self.dtype)],
            formats={_dtype_name(dtype): element for dtype, element in ELEMENTS.items()},
            block_bytes=_level2_bytes() * 3 // 8,
        )


class Units:
    """Builds each unit once, and gives its exported functions the signatures that its source declares."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[str, torch.dtype], ctypes.CDLL] = {}

    def get(self, template: str, dtype: torch.dtype) -> ctypes.CDLL:
        if (template, dtype) not in self._loaded:
            self.load([Unit(template, dtype)])
        return self._loaded[template, dtype]

    def load(self, units: Iterable[Unit]) -> None:
        sources = {unit: unit.source() for unit in units if unit not in self._loaded}
        libraries = load_libraries(list(sources.values()))
        for (unit, source), library in zip(sources.items(), libraries, strict=True):
            for result, name, parameters in _EXPORTED.findall(source):
                function = getattr(library, name)
                function.restype = _SCALARS[result]
                function.argtypes = [
                    ctypes.c_void_p if "*" in parameter else _SCALARS[parameter.split()[0]]
                    for parameter in parameters.split(",")
                    if parameter
                ]
            self._loaded[unit] = library


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _level2_bytes() -> int:
    with suppress(OSError, ValueError):
        for level in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/level"):
            if int(level.read_text()) == 2:
                size = int(level.with_name("size").read_text().strip().removesuffix("K")) << 10
                return min(max(size, _SMALLEST_LEVEL2_BYTES), _LARGEST_LEVEL2_BYTES)
    return 2 * _SMALLEST_LEVEL2_BYTES
