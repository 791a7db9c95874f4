"""Keeps the disk cache within its size, by removing the entries that were used longest ago."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from ruda_compile.errors import BuildError

_DEFAULT_GIGABYTES = "2"
# A job that has just found an entry may not have loaded it yet.
_SAFE_SECONDS = 3600


def note_use(home: Path) -> None:
    with suppress(OSError):
        os.utime(home)


def evict(folder: Path) -> None:
    """`folder` has one folder for each entry. Others may be evicting at the same time."""
    entries = []
    with suppress(OSError):
        for home in folder.iterdir():
            with suppress(OSError):
                size = sum(file.stat().st_size for file in home.iterdir())
                entries.append((home.stat().st_mtime, size, home))
    excess = sum(size for _, size, _ in entries) - _most_bytes()
    for used, size, home in sorted(entries):
        if excess <= 0 or used > time.time() - _SAFE_SECONDS:
            return
        shutil.rmtree(home, ignore_errors=True)
        excess -= size


def _most_bytes() -> float:
    given = os.environ.get("RUDA_CACHE_GB") or _DEFAULT_GIGABYTES
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 1e9
    raise BuildError(f"RUDA_CACHE_GB is {given!r}. Give the cache's size in gigabytes, such as 2 or 0.5.")
