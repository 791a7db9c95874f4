"""Loads and launches kernels through the CUDA driver API, in torch's context and on its current stream."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch

from ruda_compile.codegen.cuda.compiler import cubin
from ruda_compile.codegen.in_flight import await_collectives
from ruda_compile.errors import BuildError
from ruda_compile.torch_private import current_raw_stream

# Takes the grid's three sizes, the threads of a block, and the address of an array of argument addresses.
Launcher = Callable[[int, int, int, int, int], None]


class Driver(Protocol):
    """What runs CUDA C++. Tests put an emulator in the place of the real one."""

    def current_device(self) -> torch.device: ...

    def load(self, source: str, name: str, device: torch.device) -> Launcher: ...


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise BuildError(
            f'The NVIDIA driver did not load ({error}). Install it, or use target="cpu".'
        ) from None
    library.cuLaunchKernel.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
    return library


def _check(status: int, action: str) -> None:
    if status:
        name, reason = ctypes.c_char_p(b"an unknown error"), ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        _library().cuGetErrorString(status, ctypes.byref(reason))
        details = b": ".join(text for text in (name.value, reason.value) if text).decode()
        raise BuildError(f"{action} failed with CUDA status {status} ({details}).")


def _call(function: str, *args: Any) -> None:
    _check(getattr(_library(), function)(*args), function)


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """The context that torch uses on this device."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextmanager
def _entered(context: ctypes.c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


class GpuDriver:
    def current_device(self) -> torch.device:
        if not torch.cuda.is_available():
            raise BuildError(
                'target="cuda" needs an NVIDIA GPU and a CUDA build of torch, and torch sees no GPU. '
                'Use target="cpu".'
            )
        return torch.device("cuda", torch.cuda.current_device())

    def load(self, source: str, name: str, device: torch.device) -> Launcher:
        if device.type != "cuda":
            raise BuildError(f'The CUDA kernel {name} got tensors on {device}. Use a GPU, or target="cpu".')
        major, minor = torch.cuda.get_device_capability(device)
        image, index = cubin(source, major * 10 + minor), device.index
        context, module, function = _primary_context(index), ctypes.c_void_p(), ctypes.c_void_p()
        await_collectives()
        with _entered(context):
            _call("cuModuleLoadData", ctypes.byref(module), image)
            _call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        start, read_context = _library().cuLaunchKernel, _library().cuCtxGetCurrent
        action = f"Launching {name}"

        def launch(x: int, y: int, z: int, threads: int, arguments: int) -> None:
            current = ctypes.c_void_p()
            _check(read_context(ctypes.byref(current)), action)
            if current.value != context.value:  # another device's, or none yet on an autograd thread
                with _entered(context):
                    return launch(x, y, z, threads, arguments)
            _check(
                start(function, x, y, z, threads, 1, 1, 0, current_raw_stream(index), arguments, None), action
            )

        return launch
