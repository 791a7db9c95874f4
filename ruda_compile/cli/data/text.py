"""Opens a file that may be compressed, as bytes or as text with `\\n` line ends."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from ruda_compile.cli.data.records import MOST_CHARACTERS, too_long
from ruda_compile.errors import UsageError

COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4"}
_CHUNK_CHARACTERS = 1 << 16
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def _by_pyarrow(codec: str, path: Path) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, compression=codec))


# By a file's first bytes, since a pipe has no suffix.
_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(_by_pyarrow, "zstd"),
    rb"\x04\x22\x4d\x18": partial(_by_pyarrow, "lz4"),
}


@contextmanager
def open_bytes(path: Path, name: str) -> Iterator[Any]:
    """Errors call the file `name`."""
    with path.open("rb") as file:
        start = file.peek(16)
        unpack = next((opener for magic, opener in _UNPACKERS.items() if re.match(magic, start)), None)
        if unpack is None:
            yield file
            return
    try:
        with unpack(path) as content:
            yield content
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"{name} is a damaged compressed file: {error}. Copy it again.") from error


class TextFile:
    """`encoding` is for a file that is not Unicode, so that one option can serve several files."""

    def __init__(self, path: Path, name: str, encoding: str | None) -> None:
        self.name, self._path = name, path
        with open_bytes(path, name) as content:
            self._encoding: str = json.detect_encoding(content.read(4))
        # Text in these 7-bit encodings is valid UTF-8 too.
        if encoding and ("2022" in encoding or not self._is_valid()):
            self._encoding = encoding

    def chunks(self) -> Iterator[str]:
        return self._read(lambda text: text.read(_CHUNK_CHARACTERS))

    def lines(self, longest: int | None = None) -> Iterator[str]:
        """With their line ends. Only a `longest` of the caller's lets a line come in parts."""
        for number, line in enumerate(self._read(lambda text: text.readline(longest or MOST_CHARACTERS)), 1):
            if longest is None and len(line) >= MOST_CHARACTERS:
                raise too_long(f"{self.name}, line {number}")
            yield line

    def _is_valid(self) -> bool:
        try:
            return all(self.chunks())
        except UsageError:
            return False

    def _read(self, take: Callable[[IO[str]], str]) -> Iterator[str]:
        line = 1
        try:
            with (
                open_bytes(self._path, self.name) as content,
                io.TextIOWrapper(content, self._encoding, "surrogateescape") as text,
            ):
                while part := take(text):
                    if fault := _NOT_TEXT.search(part):
                        raise self._not_text(line + part.count("\n", 0, fault.start()), fault[0] == "\0")
                    line += part.count("\n")
                    # Joining files leaves byte-order marks in the middle.
                    if part := part.replace("\ufeff", ""):
                        yield part
        except LookupError as error:
            raise UsageError(f"{self._encoding!r} is no text encoding. Try --encoding cp1252.") from error
        except UnicodeError as error:
            raise UsageError(f"{self.name} is not {self._encoding}: {error}. Save it as UTF-8.") from error

    def _not_text(self, line: int, is_nul: bool) -> UsageError:
        if is_nul:
            return UsageError(f"{self.name}, line {line}: a NUL byte, so this is not text. Save it as UTF-8.")
        return UsageError(
            f"{self.name}, line {line}: not valid {self._encoding}. Save the file as UTF-8 text, or name its "
            "encoding, as in --encoding cp1252."
        )
