"""The allocator of generated programs' buffers.

A fresh large CPU allocation costs several times a copy of it, because each page faults on first touch.
So CPU buffers are cut from one mapping whose pages stay resident, whatever sizes later steps ask for.
GPU buffers come from torch's allocator, which does the same.
"""

import bisect
import ctypes
import math
import mmap
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

_SMALLEST_POOLED_BYTES = 1 << 16
_ALIGNMENT = 256
_CARVED_ALIGNMENT = 64
_HUGE_PAGE_BYTES = 2 << 20
_REGION_BYTES = 4 << 30  # address space only; a page costs memory once it is touched


class _Region:
    """A mapping, handed out lowest address first so that the touched part stays small."""

    def __init__(self, size: int) -> None:
        self.pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(AttributeError, OSError):
            self.pages.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.gaps = [(0, size)]
        # Buffers die on any thread, and even inside `take`, so they only queue up here.
        self.returned: deque[tuple[int, int]] = deque()

    def take(self, size: int) -> int | None:
        self._merge_returned()
        fitting = [(end - start, at) for at, (start, end) in enumerate(self.gaps) if end - start >= size]
        if not fitting:
            return None
        room, at = min(fitting)
        start, end = self.gaps[at]
        self.gaps[at : at + 1] = [(start + size, end)] if room > size else []
        return start

    def _merge_returned(self) -> None:
        while self.returned:
            start, end = self.returned.popleft()
            at = bisect.bisect(self.gaps, (start, end))
            if at < len(self.gaps) and self.gaps[at][0] == end:
                end = self.gaps.pop(at)[1]
            if at and self.gaps[at - 1][1] == start:
                at -= 1
                start = self.gaps.pop(at)[0]
            self.gaps.insert(at, (start, end))


class _Lease:
    """Gives its span back when the last tensor over it dies."""

    __slots__ = ("region", "span")

    def __init__(self, region: _Region, span: tuple[int, int]) -> None:
        self.region, self.span = region, span

    def __del__(self) -> None:
        self.region.returned.append(self.span)


_regions: list[_Region] = []
_lock = threading.Lock()


def _lease(size: int) -> _Lease:
    with _lock:
        for region in _regions:
            start = region.take(size)
            if start is not None:
                return _Lease(region, (start, start + size))
        _regions.append(_Region(max(size, _REGION_BYTES)))
    return _lease(size)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An uninitialised contiguous tensor."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    if device.type != "cpu" or size < _SMALLEST_POOLED_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    lease = _lease(-(-size // _ALIGNMENT) * _ALIGNMENT)
    window: Any = _Window.from_address(lease.region.address + lease.span[0])
    window.lease = lease
    return torch.frombuffer(window, dtype=dtype, count=count).view(shape)


def carve(
    sizes: Sequence[int], dtypes: Sequence[torch.dtype], allocate: Callable[[int], torch.Tensor]
) -> list[torch.Tensor]:
    """Flat tensors that lie one after another in a single buffer of bytes."""
    spans, end = [], 0
    for size, dtype in zip(sizes, dtypes, strict=True):
        spans.append(slice(end, end + size * dtype.itemsize))
        end = -(-spans[-1].stop // _CARVED_ALIGNMENT) * _CARVED_ALIGNMENT
    buffer = allocate(end)
    return [buffer[span].view(dtype) for span, dtype in zip(spans, dtypes, strict=True)]


def lasting_zeros(
    sizes: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> list[torch.Tensor]:
    """Flat tensors for state that outlives steps. Their memory goes back to the system with the last one."""

    def allocate(size: int) -> torch.Tensor:
        if device.type != "cpu" or size < _HUGE_PAGE_BYTES:
            return torch.zeros(size, dtype=torch.uint8, device=device)
        pages = mmap.mmap(-1, size + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        start = -ctypes.addressof(ctypes.c_char.from_buffer(pages)) % _HUGE_PAGE_BYTES
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE_BYTES)
        return torch.frombuffer(pages, dtype=torch.uint8, count=size, offset=start)

    return carve(sizes, dtypes, allocate)


def trim_heap() -> None:
    """glibc would keep much of a freed model, and no buffer of ours comes from its heap to use that again."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class _Window(ctypes.c_char * (1 << 48)):  # type: ignore[misc]
    """Memory from an address on. One type serves all sizes, since ctypes keeps every array type it makes."""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A contiguous tensor on `device`. It is pinned first, or the copy would wait for the GPU."""
    tensor = tensor.detach().contiguous()
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host(tensor: Tensor, place: Tensor | None = None) -> Tensor:
    """Does not wait for the GPU, so only work that is queued on its stream later may read the result."""
    if tensor.is_cpu:
        return tensor
    if place is None:
        place = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return place.copy_(tensor, non_blocking=True)
