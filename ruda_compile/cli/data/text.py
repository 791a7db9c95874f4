"""Turns a file into text with `\\n` line ends, a chunk at a time."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from ruda_compile.cli.data.records import MOST_CHARACTERS, too_long
from ruda_compile.cli.options import UsageError

_CHUNK_CHARACTERS = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"
# No valid text decodes to half of a character, so it can mark a fault until its line is known.
_UNDECODABLE = "\ud800"
_MARK_FAULTS = "ruda_compile.mark"
codecs.register_error(_MARK_FAULTS, lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))


def read_chunks(path: Path, name: str, encoding: str | None) -> Iterator[str]:
    """Errors call the file `name`."""
    try:
        with path.open("rb") as file:
            content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            encoding = encoding or json.detect_encoding(content.peek(4)[:4])
            with io.TextIOWrapper(content, encoding, _MARK_FAULTS) as text:
                yield from _checked(text, name)
    except LookupError as error:
        raise UsageError(f"{encoding!r} is no text encoding. Try --encoding utf-8 or cp1252.") from error
    except UnicodeError as error:
        raise UsageError(f"{name} is not {encoding}: {error}. Leave --encoding out.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{name} is a damaged gzip file: {error}. Copy it again.") from error


def _checked(text: io.TextIOWrapper, name: str) -> Iterator[str]:
    faults = {
        _UNDECODABLE: f"not valid {text.encoding}. Save the file as UTF-8 text, or name its encoding, as in "
        "--encoding cp1252.",
        "\0": "a NUL byte, so this is not text. Save it as UTF-8 text.",
    }
    line = 1
    while chunk := text.read(_CHUNK_CHARACTERS):
        for mark, fault in faults.items():
            if mark in chunk:
                line += chunk.count("\n", 0, chunk.index(mark))
                raise UsageError(f"{name}, line {line}: {fault}")
        line += chunk.count("\n")
        # Joining files leaves byte-order marks in the middle.
        if chunk := chunk.replace("\ufeff", ""):
            yield chunk


def split_lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """With their line ends. Not `splitlines`, which also splits at characters that a cell may hold."""
    begun: list[str] = []
    number, size = 1, 0
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        for line in ended:
            yield "".join([*begun, line, "\n"])
            begun, number, size = [], number + 1, 0
        begun.append(rest)
        if (size := size + len(rest)) > MOST_CHARACTERS:
            raise too_long(f"{name}, line {number}")
    if size:
        yield "".join(begun)
