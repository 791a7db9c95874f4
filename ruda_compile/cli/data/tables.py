"""Reads delimited text, a row at a time."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.records import MOST_CHARACTERS, Record, too_long
from ruda_compile.cli.data.text import TextFile
from ruda_compile.cli.progress import say_once
from ruda_compile.errors import UsageError

_SEPARATORS = ",\t;|"
# A table of one column has no separator, so programs do not agree on what in it needs quotes.
_NO_SEPARATOR = "\0"
_MOST_TITLE_LINES = 20
_LONGEST_HEADER = 1 << 16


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


def read_delimited(file: TextFile, fields: Fields) -> Iterator[Record]:
    csv.field_size_limit(MOST_CHARACTERS)
    header = _find_header(file.lines(), fields)
    if header is None:
        return
    if any(line.strip(f'{_SEPARATORS}" \n') for line in islice(file.lines(), header.skipped)):
        say_once(
            f"{file.name}: the header is on line {header.skipped + 1}; what stands above it is left out."
        )
    quoted = header.separator != "\t" or _follows_quoting(file, header)
    yield from _rows(file.lines(), file.name, header, quoted)


def _find_header(lines: Iterator[str], fields: Fields) -> Header | None:
    """The first line that names a kind of record. Failing that, the first of all, for the error to quote."""
    filled = ((index, line) for index, line in enumerate(lines) if line.strip(f'{_SEPARATORS}" \n'))
    headers = []
    for index, line in islice(filled, _MOST_TITLE_LINES + 1):
        headers.append(split_header(line, index, fields))
        if fields.form_of(headers[-1].names):
            return headers[-1]
    return next(iter(headers), None)


def _follows_quoting(file: TextFile, header: Header) -> bool:
    """Spreadsheets quote the cells of a tab-separated file, whereas in many corpora a quote is just text."""

    def rows(quoted: bool) -> Iterator[Record]:
        return _rows(file.lines(), file.name, header, quoted)

    def each_line_is_a_row() -> bool:
        with suppress(UsageError):
            return all(len(row.fields) == len(header.names) for row in rows(False))
        return False

    try:
        # Two stray quotes enclose the tabs between them.
        merged = [row.place for row in rows(True) if any("\t" in cell for _, cell in row.fields)]
        if not merged or not each_line_is_a_row():
            return True
        place = merged[0]
    except _QuoteError as error:
        if not each_line_is_a_row():
            raise
        place = error.place
    say_once(f"{place}: this quote does not enclose a cell, so all quotes in the file are text.")
    return False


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
