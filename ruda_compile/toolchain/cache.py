"""The disk cache of built kernels, shared by every rank and job of one user.

An entry is the file `<folder>/<format>/<digest of the key>/<digest of the content><suffix>`. It appears by
one rename and its name is its checksum, so no reader can pair one writer's bytes with another's record.
"""

import atexit
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import filelock

from ruda_compile.errors import BuildError
from ruda_compile.support.timeouts import slow_work
from ruda_compile.toolchain.eviction import evict, note_use

_FORMAT = "v1"
_LOCK_SECONDS = 300  # a builder that holds a lock for longer is taken to be stuck


@dataclass(frozen=True)
class Entry:
    """A file that depends on `key_parts` alone. `produce` writes it to the path that it is given."""

    key_parts: Sequence[str]
    suffix: str
    produce: Callable[[Path], None]

    @property
    def key(self) -> str:
        return _key(self.key_parts, self.suffix)


def cache_directory() -> Path:
    """The private folder that new entries go to."""
    for folder in _trusted_folders():
        if os.access(folder, os.W_OK):
            return folder
    raise _nowhere_to_write()


def cached_file(key_parts: Sequence[str], suffix: str, produce: Callable[[Path], None]) -> Path:
    """The intact file for this key, produced now if no process has done so yet.

    `produce` runs under a lock that other ranks wait for, so it must not use a GPU, which may wait for them.
    """
    with slow_work():
        return _obtain(Entry(key_parts, suffix, produce))


def stored_file(key_parts: Sequence[str], suffix: str) -> Path | None:
    """What `cached_file` has produced for this key, if anything. It takes no lock."""
    for folder in _trusted_folders():
        found = _find(folder / _FORMAT / _key(key_parts, suffix), suffix)
        if found or os.access(folder, os.W_OK):
            return found
    return None


def cached_files(entries: Sequence[Entry], workers: int = 1) -> list[Path]:
    """Like `cached_file` for each entry. Processes that ask for the same entries split the work."""
    with slow_work():
        with ThreadPoolExecutor(max(workers, 1)) as pool:
            unclaimed = list(pool.map(_obtain_unless_claimed, entries))
        return [path or _obtain(entry) for path, entry in zip(unclaimed, entries, strict=True)]


def _obtain_unless_claimed(entry: Entry) -> Path | None:
    try:
        return _obtain(entry, wait=False)
    except filelock.Timeout:
        return None


def _obtain(entry: Entry, wait: bool = True) -> Path:
    content = None
    for folder in _trusted_folders():
        home = folder / _FORMAT / entry.key
        if found := _find(home, entry.suffix):
            return found
        try:
            lock = _acquire(home, wait)
        except filelock.Timeout:
            raise
        except OSError:
            continue
        try:
            if found := _find(home, entry.suffix):
                return found
            _evict_once(home.parent)
            content = _produce(entry) if content is None else content
            with suppress(OSError):
                return _store(home, content, entry.suffix)
        finally:
            with suppress(OSError):
                lock.release()
    raise _nowhere_to_write()


@cache
def _evict_once(folder: Path) -> None:
    evict(folder)


def _acquire(home: Path, wait: bool) -> filelock.BaseFileLock:
    """The lock only saves work, so it is returned unheld if its holder is stuck or the disk has no locks."""
    home.parent.mkdir(mode=0o700, exist_ok=True)
    home.mkdir(mode=0o700, exist_ok=True)
    lock = filelock.FileLock(home / "lock", mode=0o600)
    try:
        lock.acquire(timeout=_LOCK_SECONDS if wait else 0, poll_interval=0.02)
    except filelock.Timeout:
        if not wait:
            raise
    except NotImplementedError:
        pass
    return lock


def _find(home: Path, suffix: str) -> Path | None:
    with suppress(OSError):
        for path in sorted(home.iterdir()):
            if path.name != "lock" and path.name.endswith(suffix) and not path.name.startswith("."):
                with suppress(OSError):
                    if path.name == _digest(path.read_bytes()) + suffix:
                        note_use(home)
                        return path
    return None


def _produce(entry: Entry) -> bytes:
    # Outside the cache, so that a full cache is not mistaken for a failing producer.
    try:
        scratch = tempfile.TemporaryDirectory(prefix="ruda-compile-build-", ignore_cleanup_errors=True)
    except OSError as error:
        raise _nowhere_to_write() from error
    with scratch:
        path = Path(scratch.name, "entry" + entry.suffix)
        entry.produce(path)
        return path.read_bytes()


def _store(home: Path, content: bytes, suffix: str) -> Path:
    descriptor, draft = tempfile.mkstemp(dir=home, prefix=".")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        return Path(draft).replace(home / (_digest(content) + suffix))
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _key(key_parts: Sequence[str], suffix: str) -> str:
    return _digest("".join(f"{len(part)}:{part}" for part in (*key_parts, suffix)).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _trusted_folders() -> Iterator[Path]:
    """The user's cache, then a temporary one that their processes share, then one of this process."""
    for locate in (_configured_folder, _shared_temporary_folder, _own_temporary_folder):
        try:
            folder = locate()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            link, status = folder.lstat(), folder.stat()
        except (OSError, RuntimeError):  # RuntimeError: the user has no home folder
            continue
        # Entries are loaded as code, so nobody else may be able to plant one.
        if {link.st_uid, status.st_uid} == {os.getuid()} and not status.st_mode & (
            stat.S_IWGRP | stat.S_IWOTH
        ):
            yield folder


def _configured_folder() -> Path:
    if chosen := os.environ.get("RUDA_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ruda-compile").absolute()


def _shared_temporary_folder() -> Path:
    return Path(tempfile.gettempdir(), f"ruda-compile-{os.getuid()}")


@cache
def _own_temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="ruda-compile-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _nowhere_to_write() -> BuildError:
    return BuildError(
        "Neither the kernel cache nor the temporary folder can be written to. "
        "Free some disk space, or point RUDA_CACHE_DIR and TMPDIR at writable folders."
    )
