"""The machine's cores and memory. It imports no torch, so the command line can ask at once."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

# A container's limit, under versions 2 and 1 of control groups.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def total_memory() -> int:
    sizes = [psutil.virtual_memory().total]
    for limit in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(limit).read_text()))
    return int(min(sizes))


def free_memory() -> int:
    return int(min(psutil.virtual_memory().available, total_memory()))
