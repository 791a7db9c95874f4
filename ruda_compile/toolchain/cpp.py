"""Builds C++ sources into shared libraries for this machine's CPU."""

import ctypes
import os
import platform
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

from ruda_compile.errors import BuildError
from ruda_compile.support.machine import usable_cores
from ruda_compile.toolchain.cache import Entry, cached_files

# No -ffast-math: NaN and infinity must propagate, and loading a kernel must not change the FP modes.
_FLAGS = (
    *("-std=c++17", "-O2", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-rtti"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast", "-fno-strict-aliasing"),
)
_X86_FLAGS = ("-march=native", "-mprefer-vector-width=512")
_WAY_OUT = "Install g++ 11 or later, or clang++ (on Debian or Ubuntu: apt install g++), or set CXX to one."
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "isa")
_SHOWN_ERROR_CHARACTERS = 3000


@dataclass(frozen=True)
class _Compiler:
    command: tuple[str, ...]
    flags: tuple[str, ...]
    version: str


def load_libraries(sources: Sequence[str]) -> list[ctypes.CDLL]:
    """One loaded library for each self-contained source. Those not in the cache are built in parallel."""
    if not sources:
        return []
    compiler, toolchain = _compiler(), toolchain_key()
    entries = [Entry((source, *toolchain), ".so", partial(_compile, compiler, source)) for source in sources]
    return [_load(path) for path in cached_files(entries, workers=usable_cores())]


def toolchain_key() -> tuple[str, ...]:
    """Everything but the source that decides what a build gives: compiler, flags, C library and CPU."""
    compiler = _compiler()
    return compiler.version, shlex.join(compiler.command + compiler.flags), _host()


def multiplies_bf16() -> bool:
    """Whether builds may use AVX-512's bf16 instructions. Without a compiler, sources can still be shown."""
    with suppress(BuildError):
        return "__AVX512BF16__" in _macros(_compiler())
    return False


@cache
def _macros(compiler: _Compiler) -> list[str]:
    return _run((*compiler.command, *compiler.flags, "-xc++", "-dM", "-E", "-")).stdout.split()


def _compiler() -> _Compiler:
    return _find_compiler(*(os.environ.get(name, "") for name in ("CXX", "RUDA_CXXFLAGS", "PATH")))


@cache
def _find_compiler(chosen: str, extra_flags: str, search_path: str) -> _Compiler:
    if chosen.strip():
        command = _words("CXX", chosen)
    else:
        found = (shutil.which(name, path=search_path or None) for name in ("c++", "g++", "clang++"))
        command = tuple(filter(None, found))[:1]
    if not command:
        raise BuildError(f"CPU kernels need a C++ compiler, but PATH has no c++, g++ or clang++. {_WAY_OUT}")
    answer = _run((*command, "--version"))
    if answer.returncode:
        raise BuildError(
            f"The C++ compiler `{shlex.join(command)}` does not work: {answer.stderr}\n{_WAY_OUT}"
        )
    tuning = _X86_FLAGS if platform.machine().lower() in ("x86_64", "amd64") else ("-mcpu=native",)
    return _Compiler(command, (*_FLAGS, *tuning, *_words("RUDA_CXXFLAGS", extra_flags)), answer.stdout)


def _words(variable: str, text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise BuildError(f"{variable}={text} is not a command line: {error}. Correct or unset it.") from error


def _compile(compiler: _Compiler, source: str, library: Path) -> None:
    # The loader binds OpenMP calls to the runtime that torch has already loaded, so they share one pool.
    for openmp in ("-fopenmp", "-fopenmp-simd"):
        answer = _run((*compiler.command, openmp, *compiler.flags, "-xc++", "-", "-o", str(library)), source)
        if answer.returncode == 0 and library.exists():
            return
    raise BuildError(
        f"The C++ compiler `{shlex.join(compiler.command)}` failed to build a kernel (exit status "
        f"{answer.returncode}):\n{answer.stderr[:_SHOWN_ERROR_CHARACTERS]}\n{_WAY_OUT}"
    )


def _run(command: Sequence[str], text: str = "") -> subprocess.CompletedProcess[str]:
    run = partial(
        subprocess.run, command, input=text, capture_output=True, encoding="utf-8", errors="replace"
    )
    try:
        answer = run()
        # Ctrl-C reaches the compiler too. If this process lives on, it means to finish its step and save.
        return run() if -answer.returncode in (signal.SIGINT, signal.SIGTERM) else answer
    except OSError as error:
        raise BuildError(
            f"The C++ compiler `{command[0]}` cannot be run: {error.strerror}. {_WAY_OUT}"
        ) from error


def _load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"A built kernel cannot be loaded: {error}. If its disk is mounted noexec, set RUDA_CACHE_DIR to "
            "a folder on another one; otherwise set CXX to a compiler for this system."
        ) from error


@cache
def _host() -> str:
    lines = [platform.system(), platform.machine(), *platform.libc_ver()]
    with suppress(OSError), open("/proc/cpuinfo") as file:
        first_core = takewhile(str.strip, file)
        lines += (line for line in first_core if line.partition(":")[0].strip() in _CPU_FIELDS)
        return "\n".join(lines)
    # The CPU's features are unknown, so share nothing with other machines.
    return "\n".join([*lines, platform.node()])
