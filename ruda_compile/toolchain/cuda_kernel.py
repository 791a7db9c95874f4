"""CUDA C++ text as a kernel that can be launched."""

import ctypes
import re
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import BuildError
from ruda_compile.toolchain.cuda_driver import Driver, GpuDriver, Launcher

# Each dtype as templates/cuda/common.cuh spells it.
TYPE_NAMES = {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float64: "double",
}

_driver: Driver = GpuDriver()


@contextmanager
def use_driver(driver: Driver) -> Iterator[None]:
    """Run every CUDA kernel of this process through `driver` for a while."""
    global _driver
    previous, _driver = _driver, driver
    try:
        yield
    finally:
        _driver = previous


def current_device() -> torch.device:
    """Where the tensors of `target="cuda"` live. Raises `BuildError` when nothing can run its kernels."""
    return _driver.current_device()


def _parameter_codes(source: str, name: str) -> list[str]:
    """The `struct` code of each parameter, in a slot of 8 bytes. The driver reads a slot's low bytes."""
    found = re.search(rf"__global__[^;{{]*?\b{name}\s*\(([^)]*)\)", source)
    if found is None:
        raise BuildError(f"The source defines no __global__ function {name}.")
    codes = {"*": "Q", "double": "d", "float": "f4x"}
    return [
        next((code for word, code in codes.items() if word in re.findall(r"\w+|\*", parameter)), "q")
        for parameter in found[1].split(",")
    ]


class CudaKernel:
    """An `extern "C" __global__` function of `source`, built at its first launch or by `build`.

    Its parameters are pointers, integers, floats and doubles, and its shared memory is static.
    """

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        codes = _parameter_codes(source, name)
        self._pointers = [at for at, code in enumerate(codes) if code == "Q"]
        self._layout = struct.Struct("<" + "".join(codes))
        self._slots = ctypes.create_string_buffer(self._layout.size)
        first = ctypes.addressof(self._slots)
        self._addresses = (ctypes.c_void_p * len(codes))(*range(first, first + self._layout.size, 8))
        self._slots_lock = threading.Lock()
        self._launchers: dict[tuple[Driver, torch.device], Launcher] = {}

    def build(self, device: torch.device | None = None) -> Launcher:
        key = (_driver, device or current_device())
        launcher = self._launchers.get(key)
        if launcher is None:
            launcher = self._launchers[key] = _driver.load(self.source, self.name, key[1])
        return launcher

    def launch(self, grid: Sequence[int], threads: int, *args: Any) -> None:
        """Queue it on torch's current stream. A pointer is a tensor or None. An empty grid is skipped."""
        x, y, z = (*grid, 1, 1)[:3]
        if not (x and y and z):
            return
        values, device = list(args), None
        for at in self._pointers:
            tensor: Tensor | None = args[at]
            if tensor is None:
                values[at] = 0
                continue
            values[at] = tensor.data_ptr()
            if device is None:
                device = tensor.device
            elif tensor.device != device:
                raise BuildError(f"The CUDA kernel {self.name} got tensors on {device} and {tensor.device}.")
        launcher = self.build(device)
        with self._slots_lock:
            self._layout.pack_into(self._slots, 0, *values)
            launcher(x, y, z, threads, ctypes.addressof(self._addresses))
