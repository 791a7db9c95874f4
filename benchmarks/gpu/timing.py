"""Times kernels on a GPU, and on the CPU for rehearsals."""

import time
from collections.abc import Callable

import torch

from ruda_compile.toolchain.tuning import device_seconds


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """On a GPU, the median device time of warmed-up calls that each start from a cold L2 cache."""
    if device.type != "cuda":
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
    for _ in range(3):
        call()
    return device_seconds(call, device, repeats=21)


def copy_bandwidth(device: torch.device, toy: bool) -> float:
    """Bytes read plus bytes written, per second, by a large copy."""
    source = torch.randn(1 << (16 if toy else 28), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source), device)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference, as a share of the largest expected value. A NaN gives NaN."""
    work = torch.promote_types(expected.dtype, torch.float32)
    return ((actual.to(work) - expected.to(work)).abs().max() / expected.abs().max()).item()
