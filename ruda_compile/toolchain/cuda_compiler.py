"""CUDA C++ to machine code, by NVRTC, which needs no GPU."""

from functools import cache
from pathlib import Path
from typing import Any

from ruda_compile.errors import BuildError
from ruda_compile.toolchain.cache import cached_file

_OLDEST_ARCHITECTURE = 80  # the first that converts to bfloat16
_LANGUAGE = "-std=c++17"


class Nvrtc:
    def __init__(self) -> None:
        from cuda.bindings import nvrtc

        self._api = nvrtc
        self.version = "NVRTC {}.{}".format(*self._call("nvrtcVersion"))

    def compile(self, source: str, architecture: int) -> bytes:
        """The cubin for compute capability `architecture`, such as 90."""
        (program,) = self._call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
        try:
            options = [_LANGUAGE.encode(), f"-arch=sm_{architecture}".encode()]
            if self._api.nvrtcCompileProgram(program, len(options), options)[0]:
                log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise BuildError(f"{self.version} could not compile a kernel for sm_{architecture}:\n{log}")
            return self._read(program, "CUBIN")
        finally:
            self._call("nvrtcDestroyProgram", program)

    def _read(self, program: Any, what: str) -> bytes:
        buffer = bytearray(*self._call(f"nvrtcGet{what}Size", program))
        self._call(f"nvrtcGet{what}", program, buffer)
        return bytes(buffer)

    def _call(self, function: str, *args: Any) -> list[Any]:
        status, *results = getattr(self._api, function)(*args)
        if status:
            raise BuildError(f"{function} failed with {status.name}.")
        return results


@cache
def find_compiler() -> Nvrtc:
    try:
        return Nvrtc()
    except (ImportError, RuntimeError):
        raise BuildError(
            'target="cuda" needs NVRTC, which did not load. Run `pip install nvidia-cuda-nvrtc '
            'cuda-bindings`, or use target="triton".'
        ) from None


def cubin(source: str, architecture: int) -> bytes:
    """The machine code of `source`, from the disk cache when it was built before."""
    if architecture < _OLDEST_ARCHITECTURE:
        raise BuildError(
            f'target="cuda" needs compute capability 8.0 or later, and this GPU has {architecture / 10}. '
            'Use a newer GPU, or target="cpu".'
        )
    compiler = find_compiler()

    def produce(path: Path) -> None:
        path.write_bytes(compiler.compile(source, architecture))

    return cached_file(
        [source, compiler.version, _LANGUAGE, str(architecture)], ".cubin", produce
    ).read_bytes()
