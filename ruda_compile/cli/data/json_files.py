"""Reads JSON Lines a line at a time, and any other JSON whole, in each layout that holds a table."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from ruda_compile.cli.data.fields import Fields, plain
from ruda_compile.cli.data.messages import is_message_list
from ruda_compile.cli.data.records import Record, check_nesting, records_of, too_deep
from ruda_compile.cli.data.text import TextFile
from ruda_compile.errors import UsageError

MOST_HELD_CHARACTERS = 1 << 30
_FORM = 'Write one object a line, or an array of objects, such as {"text": "..."}.'
_VALUE_START = re.compile(r"[^\s,]")
_DECODER = json.JSONDecoder(strict=False)


def read_json(file: TextFile, fields: Fields, splits: tuple[str, ...]) -> Iterator[Record]:
    """Of an object with a key for each split, the first of `splits` that it has is read."""
    values = _top_values(file)
    first = list(islice(values, 2))
    for line, value in chain(first, values):
        place = f"{file.name}, line {line}"
        check_nesting(value, place)
        rows = _table(value, fields, splits, alone=len(first) == 1)
        if rows is None:
            yield from _records(place, value)
        for number, row in enumerate(rows or (), 1):
            yield from _records(f"{file.name if len(first) == 1 else place}, record {number}", row)


def _top_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each with the number of its first line."""
    lines = file.lines(MOST_HELD_CHARACTERS + 1)
    for number, line in enumerate(lines, 1):
        try:
            found = list(_decoded(_held([line], file.name, number), file.name, number))
        except _SyntaxError as error:
            if not error.may_go_on:
                raise
            found = list(_decoded(_held(chain([line], lines), file.name, number), file.name, number))
        yield from found


def _held(lines: Any, name: str, number: int) -> str:
    parts, size = [], 0
    for line in lines:
        parts.append(line)
        if (size := size + len(line)) > MOST_HELD_CHARACTERS:
            raise UsageError(
                f"{name}, line {number}: JSON that does not end within {MOST_HELD_CHARACTERS:,} characters. "
                "Look for a quote that is never closed, or write one object a line."
            )
    return "".join(parts)


class _SyntaxError(UsageError):
    may_go_on = False


def _decoded(text: str, name: str, first_line: int) -> Iterator[tuple[int, Any]]:
    line, start, end = first_line, 0, 0
    while found := _VALUE_START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            at, cause = first_line + error.lineno - 1, error.msg.removesuffix(" at")
            begun = "" if at == line else f", in the value that begins on line {line}"
            fault = _SyntaxError(
                f"{name}, line {at}, column {error.colno}: not JSON ({cause}){begun}. {_FORM}"
            )
            fault.may_go_on = error.pos == len(text) or cause.startswith("Unterminated")
            raise fault from error
        except RecursionError:
            raise too_deep(f"{name}, line {line}") from None
        except ValueError as error:
            raise UsageError(f"{name}, line {line}: cannot be read as JSON ({error}). {_FORM}") from error
        yield line, value


def _table(value: Any, fields: Fields, splits: tuple[str, ...], alone: bool) -> list[Any] | None:
    """The rows of a value that holds several records. None for one record."""
    if isinstance(value, list):
        return None if is_message_list(value) else value
    if not isinstance(value, dict) or not value:
        return None
    parts = list(value.values())
    if all(isinstance(part, dict) and all(map(str.isdecimal, part)) for part in parts):  # pandas' default
        index = dict.fromkeys(chain(*parts))
        return [{name: column.get(row) for name, column in value.items()} for row in index]
    if all(isinstance(part, dict) and fields.form_of(list(part)) for part in parts):  # by index or by id
        return parts
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):  # pandas' "split"
        names = list(map(str, value["columns"]))
        if all(isinstance(row, list) and len(row) == len(names) for row in value["data"]):
            return [dict(zip(names, row, strict=True)) for row in value["data"]]
    lists = {key: part for key, part in value.items() if isinstance(part, list) and part}
    if fields.form_of(list(value)):
        are_columns = len(lists) == len(value) and len(set(map(len, parts))) == 1
        if alone and are_columns and not any(isinstance(part[0], dict) for part in parts):
            return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
        return None
    tables = {
        plain(key): rows
        for key, rows in lists.items()
        if any(isinstance(row, dict) and fields.form_of(list(row)) for row in rows[:100])
        and not is_message_list(rows)
    }
    if len(tables) == 1:
        return tables.popitem()[1]
    return next((tables[split] for split in splits if split in tables), None)


def _records(place: str, value: Any) -> list[Record]:
    if value is None or isinstance(value, str):
        return records_of(place, {"text": value})
    if isinstance(value, dict):
        return records_of(place, value)
    if isinstance(value, list) and (is_message_list(value) or not value):
        return records_of(place, {"messages": value or None})
    raise UsageError(f"{place}: not a JSON object. {_FORM}")
