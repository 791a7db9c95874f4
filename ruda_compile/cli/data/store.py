"""Keeps tokens on disk, so that data may be larger than memory and all local ranks share one copy."""

import hashlib
import os
import shutil
import tempfile
from multiprocessing import reduction
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

from ruda_compile.errors import UsageError


def packed_marks(tokens: ArrayLike, marks: ArrayLike) -> np.ndarray:
    return (np.asarray(tokens, dtype=np.uint32) << 1 | np.asarray(marks, dtype=np.uint32)).astype("<u4")


class TokenStore:
    """Each token has a mark, whose meaning the task gives. The file has no name, so no kill leaves it."""

    def __init__(self) -> None:
        self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._hash = hashlib.sha256()
        self._count, self.highest, self.digest = 0, 0, ""

    def __len__(self) -> int:
        return self._count

    def append(self, marked: np.ndarray) -> None:
        """Takes what `packed_marks` gives."""
        content = marked.tobytes()
        self._hash.update(content)
        self._count, self.highest = (
            self._count + len(marked),
            max(self.highest, int(marked.max(initial=0)) >> 1),
        )
        try:
            self._file.write(content)
        except OSError as error:
            raise _full(error) from error

    def finish(self) -> None:
        self.digest = self._hash.hexdigest()
        del self._hash
        try:
            self._file.flush()
        except OSError as error:
            raise _full(error) from error

    def read(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and marks."""
        both = np.frombuffer(self.read_bytes(start, end), "<u4")
        return (both >> 1).astype(np.int64), (both & 1).astype(bool)

    def read_bytes(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), 4 * (end - start), 4 * start)

    def copy_to(self, path: Path) -> dict[str, Any]:
        """Gives what `opened` takes in any process, for as long as the file is there."""
        self._file.seek(0)
        try:
            with path.open("wb") as copy:
                shutil.copyfileobj(self._file, copy)
        except OSError as error:
            raise _full(error) from error
        return vars(self) | {"_file": path}

    @staticmethod
    def opened(copy: dict[str, Any]) -> "TokenStore":
        store = TokenStore.__new__(TokenStore)
        vars(store).update(copy, _file=copy["_file"].open("rb"))
        return store

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_file": reduction.DupFd(self._file.fileno())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _file=os.fdopen(state["_file"].detach(), "rb"))


def _full(error: OSError) -> UsageError:
    return UsageError(
        f"Cannot keep the tokens in {tempfile.gettempdir()}: {error.strerror}. They need 4 bytes each; "
        "set TMPDIR to a folder with room."
    )
