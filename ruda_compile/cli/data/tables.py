"""Reads delimited text and Parquet, a few rows at a time."""

import csv
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.records import MOST_CHARACTERS, Record, too_long
from ruda_compile.cli.options import UsageError
from ruda_compile.cli.progress import say

_SEPARATORS = ",\t;|"
# A table of one column has no separator, so programs do not agree on what in it needs quotes.
_NO_SEPARATOR = "\0"
_MOST_TITLE_LINES = 20
_LONGEST_HEADER = 1 << 16
_PARQUET_ROWS_AT_ONCE = 128

Lines = Callable[[], Iterator[str]]


class Header(NamedTuple):
    """`skipped` lines come before it. It is `spaced` if a space follows each separator."""

    skipped: int
    separator: str
    names: list[str]
    spaced: bool


def split_header(line: str, skipped: int, fields: Fields) -> Header:
    """With the separator that gives the most known names, or else the most names."""
    line = line[:_LONGEST_HEADER].rstrip("\n")

    def split(separator: str) -> Header:
        names = [
            name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        ]
        spaced = line.count(f"{separator} ") >= len(names) - 1 > 0
        return Header(skipped, separator if len(names) > 1 else _NO_SEPARATOR, names, spaced)

    headers = map(split, _SEPARATORS)
    return max(headers, key=lambda header: (sum(map(fields.knows, header.names)), len(header.names)))


def read_delimited(lines: Lines, name: str, fields: Fields) -> Iterator[Record]:
    csv.field_size_limit(MOST_CHARACTERS)
    header = _find_header(lines(), fields)
    if header is None:
        return
    if any(line.strip(f'{_SEPARATORS}" \n') for line in islice(lines(), header.skipped)):
        say(f"{name}: the header is on line {header.skipped + 1}; what stands above it is left out.")
    quoted = header.separator != "\t" or _follows_quoting(lines, name, header)
    yield from _rows(lines(), name, header, quoted)


def _find_header(lines: Iterator[str], fields: Fields) -> Header | None:
    """The first line that names a kind of record. Failing that, the first of all, for the error to quote."""
    filled = ((index, line) for index, line in enumerate(lines) if line.strip(f'{_SEPARATORS}" \n'))
    headers = []
    for index, line in islice(filled, _MOST_TITLE_LINES + 1):
        headers.append(split_header(line, index, fields))
        if fields.form_of(headers[-1].names):
            return headers[-1]
    return next(iter(headers), None)


def _follows_quoting(lines: Lines, name: str, header: Header) -> bool:
    """Spreadsheets quote the cells of a tab-separated file, whereas in many corpora a quote is just text."""

    def read_through(quoted: bool) -> None:
        for _ in _rows(lines(), name, header, quoted):
            pass

    try:
        read_through(True)
    except _QuoteError as error:
        with suppress(UsageError):
            read_through(False)
            say(f"{error.place}: this quote does not enclose a cell, so all quotes in the file are text.")
            return False
        raise
    return True


class _QuoteError(UsageError):
    place = ""


def _rows(lines: Iterator[str], name: str, header: Header, quoted: bool) -> Iterator[Record]:
    reader = csv.reader(
        islice(lines, header.skipped + 1, None),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.spaced,
        strict=True,
    )
    while True:
        place = f"{name}, line {header.skipped + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            fault = _QuoteError(
                f"{place}: a cell opens with a quote but does not end with one. Enclose the whole cell in "
                'quotes, and write each quote inside it as "".'
            )
            fault.place = place
            raise fault from error
        if cells is None:
            return
        bare = [cell.strip() for cell in cells]
        if any(bare[len(header.names) :]):
            raise UsageError(
                f"{place}: {len(cells)} cells, but the header has {len(header.names)}. "
                f"Put quotes around a cell that holds {header.separator!r}."
            )
        # Joining files repeats the header.
        if any(bare) and bare != header.names:
            yield Record(place, list(zip(header.names, cells, strict=False)))


def read_parquet(path: Path, name: str, fields: Fields) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    row = 0
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = file.schema_arrow.names
            fields.required_form(names, name)
            columns = [column for column in names if fields.knows(column)]
            # No threads: the ranks are forked from this process.
            for batch in file.iter_batches(_PARQUET_ROWS_AT_ONCE, columns=columns, use_threads=False):
                for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    row += 1
                    if any(cell not in (None, "") for cell in cells):
                        yield Record(f"{name}, row {row}", list(zip(batch.schema.names, cells, strict=True)))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        place = f"{name}, after row {row}" if row else name
        cause = " ".join(str(error).split()).rstrip(".")
        raise UsageError(f"{place}: cannot be read as Parquet ({cause}). Copy or write it again.") from error
