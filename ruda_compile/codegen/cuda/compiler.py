"""CUDA C++ to machine code, by NVRTC or else by nvcc. Neither needs a GPU."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from ruda_compile.codegen.cache import cached_file
from ruda_compile.errors import BuildError

_OLDEST_ARCHITECTURE = 80  # the first that converts to bfloat16
_LANGUAGE = "-std=c++17"


class Compiler(Protocol):
    version: str

    def compile(self, source: str, architecture: int) -> bytes:
        """The cubin for compute capability `architecture`, such as 90."""


class Nvrtc:
    def __init__(self, path: str) -> None:
        # NVRTC opens its builtins by name, which fails in a folder that the loader does not search.
        for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = f"NVRTC {major.value}.{minor.value}"

    def compile(self, source: str, architecture: int) -> bytes:
        program = ctypes.c_void_p()
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            options = (ctypes.c_char_p * 2)(_LANGUAGE.encode(), f"-arch=sm_{architecture}".encode())
            if self._library.nvrtcCompileProgram(program, len(options), options):
                log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise BuildError(f"{self.version} could not compile a kernel for sm_{architecture}:\n{log}")
            return self._read(program, "CUBIN")
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _read(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *args: Any) -> None:
        if status := getattr(self._library, function)(*args):
            raise BuildError(f"{function} failed with {self._library.nvrtcGetErrorString(status).decode()}.")


class Nvcc:
    def __init__(self, path: str) -> None:
        self._path = path
        self.version = self._run("--version").strip()

    def compile(self, source: str, architecture: int) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            text, binary = Path(folder, "kernel.cu"), Path(folder, "kernel.cubin")
            text.write_text(source)
            self._run(_LANGUAGE, f"-arch=sm_{architecture}", "-cubin", "-o", str(binary), str(text))
            return binary.read_bytes()

    def _run(self, *args: str) -> str:
        done = subprocess.run([self._path, *args], capture_output=True, text=True, check=False)
        if done.returncode:
            raise BuildError(f"`{self._path} {' '.join(args)}` failed:\n{done.stdout}{done.stderr}")
        return done.stdout


def _toolkit() -> Path:
    return Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")


def _nvrtc_paths() -> Iterator[str]:
    """The copy installed beside torch comes first, since it suits the driver that torch runs on."""
    for folder in sys.path:
        yield from sorted(map(str, Path(folder).glob("nvidia/*/lib/libnvrtc.so.*")), reverse=True)
    yield from map(str, _toolkit().glob("lib64/libnvrtc.so"))
    yield from ("libnvrtc.so.13", "libnvrtc.so.12")


def find_nvrtc() -> Nvrtc | None:
    for path in _nvrtc_paths():
        try:
            return Nvrtc(path)
        except OSError:
            continue
    return None


def find_nvcc() -> Nvcc | None:
    path = shutil.which("nvcc") or shutil.which(_toolkit() / "bin" / "nvcc")
    return None if path is None else Nvcc(str(path))


@cache
def find_compiler() -> Compiler:
    found = find_nvrtc() or find_nvcc()
    if found is None:
        raise BuildError(
            'target="cuda" needs NVRTC or nvcc, and neither was found. Run `pip install nvidia-cuda-nvrtc`, '
            'put nvcc on PATH, or use target="triton".'
        )
    return found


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
