"""Loads and launches kernels through the CUDA driver API, in torch's context and on its current stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch

from ruda_compile.errors import BuildError
from ruda_compile.support.torch_private import current_raw_stream
from ruda_compile.toolchain.cuda_compiler import cubin
from ruda_compile.toolchain.in_flight import await_collectives

# Takes the grid's three sizes, the threads of a block, and the address of an array of argument addresses.
Launcher = Callable[[int, int, int, int, int], None]


class Driver(Protocol):
    """What runs CUDA C++. Tests put an emulator in the place of the real one."""

    def current_device(self) -> torch.device: ...

    def load(self, source: str, name: str, device: torch.device) -> Launcher: ...


@cache
def _api() -> Any:
    try:
        from cuda.bindings import driver

        driver.cuInit(0)
    except (ImportError, RuntimeError) as error:
        raise BuildError(
            f'The CUDA driver did not load ({error}). Install it and cuda-bindings, or use target="triton".'
        ) from None
    return driver


def _call(function: str, *args: Any) -> Any:
    status, *results = getattr(_api(), function)(*args)
    if status:
        raise BuildError(f"{function} failed with {status.name}.")
    return results[0] if results else None


@cache
def _primary_context(index: int) -> Any:
    """The context that torch uses on this device."""
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@contextmanager
def _entered(context: Any) -> Iterator[None]:
    _call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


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
        image, context = cubin(source, major * 10 + minor), _primary_context(device.index)
        await_collectives()
        with _entered(context):
            function = _call("cuModuleGetFunction", _call("cuModuleLoadData", image), name.encode())

        def launch(x: int, y: int, z: int, threads: int, arguments: int) -> None:
            if int(_call("cuCtxGetCurrent")) != int(
                context
            ):  # another device's, or none on an autograd thread
                with _entered(context):
                    return launch(x, y, z, threads, arguments)
            stream = current_raw_stream(device.index)
            _call("cuLaunchKernel", function, x, y, z, threads, 1, 1, 0, stream, arguments, 0)

        return launch
