"""Runs the CUDA C++ that a GPU would get on CPU tensors, compiled by g++.

    with emulated_cuda():
        program = rc.compile(model, batch, target="cuda")

Blocks are one-dimensional and run one after another. Barriers, shuffles, votes, shared memory and atomics
work; a misaligned access, or a barrier that only some threads reach, raises `EmulationError`.
"""

import ctypes
import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch

from ruda_compile.errors import BuildError
from ruda_compile.toolchain.cache import cached_file
from ruda_compile.toolchain.cuda_driver import Launcher
from ruda_compile.toolchain.cuda_kernel import use_driver

_FOLDER = Path(__file__).parent
_COMMAND = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
# Without unique symbols, two kernels do not share the static variables of a template that both use.
_KERNEL_FLAGS = ["-fsanitize=alignment", "-fno-gnu-unique", "-fvisibility-inlines-hidden", "-nostdlib"]


class EmulationError(Exception):
    """The kernel did something that fails or hangs on a GPU."""


def _shared_library(source: str, flags: list[str]) -> str:
    def produce(path: Path) -> None:
        command = [*_COMMAND, *flags, "-o", str(path), "-x", "c++", "-", "-lm", "-lgcc"]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if done.returncode:
            raise BuildError(f"g++ could not compile the emulated kernel:\n{done.stderr}")

    return str(cached_file([source, *_COMMAND, *flags], ".so", produce))


@cache
def _runtime() -> ctypes.CDLL:
    path = _shared_library((_FOLDER / "emulator_runtime.cpp").read_text(), [])
    runtime = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
    runtime.emulator_launch.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 4, ctypes.c_void_p]
    runtime.emulator_launch.restype = ctypes.c_char_p
    return runtime


class Emulator:
    def __init__(self) -> None:
        self._running = threading.Lock()

    def current_device(self) -> torch.device:
        return torch.device("cpu")

    def load(self, source: str, name: str, device: torch.device) -> Launcher:
        runtime = _runtime()
        text = (
            f"{(_FOLDER / 'emulator_device.h').read_text()}\n#line 1\n{source}\n"
            f'extern "C" void emulator_entry(void** addresses) {{ emulator_call({name}, addresses); }}\n'
        )
        entry = ctypes.CDLL(_shared_library(text, [*_KERNEL_FLAGS, "-Wl,-Bsymbolic"])).emulator_entry

        def launch(x: int, y: int, z: int, threads: int, arguments: int) -> None:
            with self._running:
                fault = runtime.emulator_launch(entry, x, y, z, threads, arguments)
            if fault:
                raise EmulationError(f"{name}: {fault.decode()}")

        return launch


_emulator = Emulator()


@contextmanager
def emulated_cuda() -> Iterator[None]:
    """Inside, `target="cuda"` runs on CPU tensors. Its grouped products run in Triton's interpreter."""
    with use_driver(_emulator), patch.dict(os.environ, TRITON_INTERPRET="1"):
        yield
