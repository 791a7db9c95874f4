"""Tells a data file's format, and reads it with the reader for that."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.json_files import read_objects
from ruda_compile.cli.data.records import Prose, Record
from ruda_compile.cli.data.tables import read_delimited, read_parquet, split_header
from ruda_compile.cli.data.text import read_chunks, split_lines
from ruda_compile.cli.options import UsageError

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
# Read as plain text, these would fail with a misleading cause.
_UNREAD_SUFFIXES = {".arrow", ".feather", ".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".zst", ".tar"}
_FORMATS = "Give a text, JSON Lines, JSON, CSV, TSV or Parquet file."
_PARQUET_MAGIC = b"PAR1"
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


@dataclass(frozen=True)
class DataFile:
    """`name` is what the user called it."""

    path: Path
    name: str
    encoding: str | None
    fields: Fields

    def records(self) -> Iterator[Record | Prose]:
        """From the start, each time."""
        with _reading(self.name):
            yield from self._reader()

    def _reader(self) -> Iterator[Record | Prose]:
        suffix = Path(self.name.lower().removesuffix(".gz")).suffix
        with self.path.open("rb") as file:
            if file.read(4) == _PARQUET_MAGIC or suffix == ".parquet":
                return read_parquet(self.path, self.name, self.fields)
        if suffix in _UNREAD_SUFFIXES:
            raise UsageError(f"{self.name}: {suffix} files are not read. {_FORMATS}")
        start = next(self._chunks(), "")
        if suffix in _JSON_SUFFIXES or _JSON_START.match(start):
            return self._json_records()
        if suffix in _TABLE_SUFFIXES or self._is_header(start.lstrip().partition("\n")[0]):
            return read_delimited(lambda: split_lines(self._chunks(), self.name), self.name, self.fields)
        if self.fields.chosen:
            raise UsageError(f"{self.name} is plain text, which has no fields. Leave --field out.")
        return iter([Prose(self._chunks())])

    def _chunks(self) -> Iterator[str]:
        with _reading(self.name):
            yield from read_chunks(self.path, self.name, self.encoding)

    def _is_header(self, line: str) -> bool:
        """Spreadsheets save tables as .txt too. A sentence can hold the word "text" between commas."""
        header = split_header(line, 0, self.fields)
        unlike_prose = header.separator == "\t" or not any(" " in name for name in header.names)
        return len(header.names) > 1 and unlike_prose and self.fields.form_of(header.names) is not None

    def _json_records(self) -> Iterator[Record]:
        for index, (place, value) in enumerate(read_objects(self._chunks(), self.name)):
            wrapped = None if index or self.fields.form_of(list(value)) else self._wrapped(value)
            if wrapped is not None:
                for number, each in enumerate(value[wrapped], 1):
                    yield Record(f"{self.name}, record {number} of {wrapped!r}", list(each.items()))
            elif value:
                yield Record(place, list(value.items()))

    def _wrapped(self, value: dict[str, Any]) -> str | None:
        """The one key with a list of records, as in {"data": [...]}."""
        keys = [
            key
            for key, items in value.items()
            if isinstance(items, list) and items and all(isinstance(item, dict) for item in items)
            if self.fields.form_of(list(items[0]))
        ]
        return keys[0] if len(keys) == 1 else None


def open_data(path: Path, encoding: str | None, fields: Fields, cleanup: ExitStack) -> DataFile:
    """A pipe can be read only once, so it is copied to a file that lasts until `cleanup`."""
    with _reading(str(path)), path.open("rb") as file:
        if path.is_file():
            return DataFile(path.resolve(), str(path), encoding, fields)
        copy = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix="ruda-compile-"))  # noqa: SIM115
        shutil.copyfileobj(file, copy)
        copy.flush()
        return DataFile(Path(copy.name), str(path), encoding, fields)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror or error}. {_FORMATS}") from error
