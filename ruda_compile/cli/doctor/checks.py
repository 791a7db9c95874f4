"""The checks of `ruda-compile doctor`. Each does the real thing once, at a tiny size."""

import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

from ruda_compile.codegen.targets import Target, target_named
from ruda_compile.distributed.control import connect
from ruda_compile.distributed.groups import join_mesh, own_device
from ruda_compile.distributed.launch import join_torchrun, launch, torchrun_ranks
from ruda_compile.errors import BuildError, RudaError
from ruda_compile.mesh import Mesh
from ruda_compile.support.patches import replaced_items
from ruda_compile.toolchain.cache import cache_directory
from ruda_compile.toolchain.cpp import toolchain_key
from ruda_compile.toolchain.cuda_compiler import find_compiler
from ruda_compile.toolchain.triton_kernel import current_device, interpreting, require_triton

_OLDEST_GPU = (8, 0)
_COLLECTIVE_SECONDS = 60


class Finding(NamedTuple):
    """What is optional is "absent", not "failed". A build error holds its remedy in `detail`."""

    check: str
    status: Literal["ok", "absent", "failed"]
    detail: str
    remedy: str = ""


class _Absent(Exception):
    """Its arguments are what is missing, and how to get it."""


def run_check() -> Iterator[Finding]:
    """Under torchrun every rank checks its own machine, and all but rank 0 give only their failures."""
    quiet = torchrun_ranks() is not None and os.environ["RANK"] != "0"
    for name, (check, remedy) in _CHECKS.items():
        finding = _attempt(name, check, remedy)
        if not quiet or finding.status == "failed":
            yield finding


def _attempt(name: str, check: Callable[[], str], remedy: str) -> Finding:
    try:
        return Finding(name, "ok", check())
    except _Absent as absence:
        return Finding(name, "absent", *absence.args)
    except BuildError as error:
        return Finding(name, "failed", str(error))
    except Exception as error:  # a broken installation raises anything
        cause = str(error) if isinstance(error, RudaError) else f"{type(error).__name__}: {error}"
        return Finding(name, "failed", cause, remedy)


def _packages() -> str:
    import transformers

    packages = (f"{package.__name__} {package.__version__}" for package in (torch, transformers))
    return ", ".join([f"Python {platform.python_version()}", *packages])


def _cache() -> str:
    folder, chosen = cache_directory(), os.environ.get("RUDA_CACHE_DIR")
    if chosen and Path(chosen).expanduser().absolute() != folder:
        raise RudaError(f"{chosen} is not yours alone, or cannot be written, so kernels go to {folder}.")
    return f"{folder}, with {shutil.disk_usage(folder).free / 1e9:.0f} GB free"


def _run_a_kernel(target: str, device: torch.device) -> None:
    """In an empty cache, since a kernel that was built earlier would prove nothing."""
    with (
        tempfile.TemporaryDirectory(dir=cache_directory()) as folder,
        replaced_items(os.environ, RUDA_CACHE_DIR=folder),
    ):
        total = float(Target(target).library.sums_of_squares([torch.arange(100.0, device=device)]).sum())
    if total != sum(number**2 for number in range(100)):
        raise RudaError(f"A kernel ran, but gave a wrong sum, {total}.")


def _cpp_compiler() -> str:
    version = toolchain_key()[0].strip().partition("\n")[0]
    _run_a_kernel("cpu", torch.device("cpu"))
    return f"{version} built a kernel, and it ran"


def _gpus() -> str:
    if not torch.cuda.is_available():
        if torch.version.cuda is None and torch.version.hip is None:
            raise _Absent(
                'This build of torch is for the CPU alone; target="cpu" needs no more.',
                "On a machine with a GPU, install a CUDA build of torch.",
            )
        raise _Absent(
            'torch sees no GPU; target="cpu" needs none.',
            f"Check that nvidia-smi lists one, that its driver supports CUDA {torch.version.cuda}, and that "
            "CUDA_VISIBLE_DEVICES does not hide it.",
        )
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    for gpu in gpus:
        if (gpu.major, gpu.minor) < _OLDEST_GPU:
            raise BuildError(
                f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, and the kernels need 8.0. "
                'Hide it with CUDA_VISIBLE_DEVICES, or use target="cpu".'
            )
    return ", ".join(f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus)


def _triton() -> str:
    runnable = torch.cuda.is_available() or interpreting()
    try:
        version = require_triton().__version__
    except BuildError:
        if runnable:
            raise
        raise _Absent('Only target="triton" needs it.', "pip install triton") from None
    if not runnable:
        return f"Triton {version} imports; with no GPU, no kernel was run"
    _run_a_kernel("triton", current_device())
    return f"Triton {version} ran a kernel{' in its interpreter' if interpreting() else ''}"


def _cuda_compiler() -> str:
    try:
        compiler = find_compiler()
    except BuildError:
        raise _Absent(
            'Only target="cuda" needs one.', "pip install nvidia-cuda-nvrtc cuda-bindings."
        ) from None
    if torch.cuda.is_available():
        _run_a_kernel("cuda", torch.device("cuda"))
        return f"{compiler.version} built a kernel, and it ran"
    compiler.compile('extern "C" __global__ void probe(float* out) { *out = 1; }', 90)
    return f"{compiler.version} built a kernel; with no GPU, it was not run"


def _collective() -> str:
    if torchrun_ranks() is not None:
        return join_torchrun(_add_up_ranks)
    return launch(_add_up_ranks, max(torch.cuda.device_count(), 2))[0]


def _add_up_ranks() -> str:
    control = connect()
    control.set_timeout(_COLLECTIVE_SECONDS)
    device = own_device("cuda" if torch.cuda.is_available() else "cpu", control)
    group = join_mesh(control, Mesh(control.world), device, target_named("cpu").library).groups["all"]
    total = float(group.all_reduce(torch.tensor([control.rank + 1.0], device=device)))
    if total != control.world * (control.world + 1) // 2:
        raise RudaError(f"An all-reduce over {control.world} ranks gave a wrong sum, {total}.")
    return f"{control.world} ranks added up a tensor over {dist.get_backend(group.group)}"


def _mlir() -> str:
    try:
        return f"torch-mlir {metadata.version('torch-mlir')} is installed"
    except metadata.PackageNotFoundError:
        raise _Absent("Only `inspect --mlir` needs it.", 'pip install "ruda-compile[mlir]"') from None


# Each check, and what to try when it fails with an error that names no way out.
_CHECKS: dict[str, tuple[Callable[[], str], str]] = {
    "packages": (_packages, "Install ruda-compile again, in a new virtual environment."),
    "kernel cache": (_cache, "Set RUDA_CACHE_DIR to a folder that only you can write to."),
    "C++ compiler": (_cpp_compiler, "Install g++ 11 or later, or set CXX to another compiler."),
    "GPUs": (_gpus, "Check nvidia-smi, and install the build of torch that suits its driver."),
    "Triton": (_triton, "Install the release of Triton that your torch asks for, gcc and python3-dev."),
    "CUDA compiler": (_cuda_compiler, "Install the nvidia-cuda-nvrtc that suits the driver's CUDA version."),
    "collective": (
        _collective,
        "Let the ranks reach each other over TCP. Name the interface in GLOO_SOCKET_IFNAME and "
        "NCCL_SOCKET_IFNAME; NCCL_DEBUG=INFO shows more.",
    ),
    "MLIR": (_mlir, "Install torch-mlir again."),
}
