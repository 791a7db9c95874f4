"""Reads a data file with the reader for its format."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ruda_compile.cli.data.arrow_files import ARROW_MAGICS, read_arrow
from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.json_files import read_json
from ruda_compile.cli.data.records import Prose, Record
from ruda_compile.cli.data.tables import read_delimited, split_header
from ruda_compile.cli.data.text import COMPRESSED_SUFFIXES, TextFile, open_bytes
from ruda_compile.errors import UsageError

TRAINING_SPLITS, EVALUATION_SPLITS = ("train",), ("validation", "valid", "dev", "eval", "test")
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
_ARROW_SUFFIXES = {".parquet", ".arrow", ".feather"}
DATA_SUFFIXES = {".txt", ".zip", *_JSON_SUFFIXES, *_TABLE_SUFFIXES, *_ARROW_SUFFIXES}
# Read as plain text, these would fail with a misleading cause.
_UNREAD_SUFFIXES = {".xlsx", ".xls", ".ods", ".docx", ".pdf", ".tar", ".tgz", ".7z", ".rar", ".pkl"}
_FORMATS = "Give a text, JSON Lines, JSON, CSV, TSV, Parquet or Arrow file."
_JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')


@dataclass(frozen=True)
class DataFile:
    """`name` is what the user called it. Of a file that holds several splits, one of `splits` is read."""

    path: Path
    name: str
    encoding: str | None
    fields: Fields
    splits: tuple[str, ...] = TRAINING_SPLITS

    @property
    def folder(self) -> Path:
        """Where the paths in its records start."""
        return self.path.parent

    def records(self) -> Iterator[Record | Prose]:
        """From the start, each time."""
        with reading(self.name):
            yield from self._reader()

    @cached_property
    def _text(self) -> TextFile:
        return TextFile(self.path, self.name, self.encoding)

    def _reader(self) -> Iterator[Record | Prose]:
        suffix = format_suffix(self.name)
        if suffix in _UNREAD_SUFFIXES:
            raise UsageError(f"{self.name}: {suffix} files are not read. {_FORMATS}")
        with open_bytes(self.path, self.name) as content:
            if suffix in _ARROW_SUFFIXES or content.read(8).startswith(ARROW_MAGICS):
                return read_arrow(self.path, self.name)
        # A pipe has no suffix, and spreadsheets save tables as .txt.
        start = "" if suffix in _JSON_SUFFIXES else next(self._text.chunks(), "")
        if suffix in _JSON_SUFFIXES or _JSON_START.match(start):
            return read_json(self._text, self.fields, self.splits)
        if suffix in _TABLE_SUFFIXES or self._is_header(start.lstrip().partition("\n")[0]):
            return read_delimited(self._text, self.fields)
        if self.fields.chosen:
            raise UsageError(f"{self.name} is plain text, which has no fields. Leave --field out.")
        return iter([Prose(self._chunks())])

    def _chunks(self) -> Iterator[str]:
        with reading(self.name):
            yield from self._text.chunks()

    def _is_header(self, line: str) -> bool:
        """A sentence can hold the word "text" between commas."""
        header = split_header(line, 0, self.fields)
        unlike_prose = header.separator == "\t" or not any(" " in name for name in header.names)
        return len(header.names) > 1 and unlike_prose and self.fields.form_of(header.names) is not None


def format_suffix(name: str) -> str:
    path = Path(name.lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror or error}. {_FORMATS}") from error
