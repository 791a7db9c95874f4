"""Checks the values in records, and reads the lists that a table's cell holds as text."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from ruda_compile.cli.data.records import MOST_CHARACTERS, check_nesting, too_deep, too_long
from ruda_compile.errors import UsageError

# NumPy prints arrays without commas, and inside `array(..., dtype=object)`. Strings are matched to skip them.
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s+(?=\{)|\barray(?=\()|,\s*dtype=\w+"""
)


def checked_string(value: Any, what: str, place: str) -> str:
    if type(value) in (int, float):  # an answer such as 42, which a table would hold as text
        return str(value)
    if not isinstance(value, str):
        raise UsageError(f"{place}: {what} is {shown(value)}, not a string. Put the text in quotes.")
    if len(value) > MOST_CHARACTERS:
        raise too_long(place)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{place}: {value[error.start]!a} is half of a character. Remove it, or restore its other half."
        ) from error
    return value.replace("\r\n", "\n")


def parsed(value: Any, place: str) -> Any:
    """The list or object that a string holds as JSON, or as pandas writes it. Anything else is kept."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        found = json.loads(value, strict=False)
    except RecursionError:
        raise too_deep(place) from None
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):
                literal = _NUMPY.sub(lambda part: part[1] or "," * part[0].isspace(), value.strip())
                found = json.loads(json.dumps(ast.literal_eval(literal)))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return value
    check_nesting(found, place)
    return found


def is_blank(value: Any) -> bool:
    """pandas writes a missing value as NaN."""
    return not value.strip() if isinstance(value, str) else value in (None, [], {}) or value != value


def is_prose(value: Any) -> bool:
    """Whether it holds running text, and not just an id, a tag, a date or an address."""
    return any(
        len(words := text[:200].split()) > 3 or any(len(word) > 12 and not word.isascii() for word in words)
        for text in strings_in(value)
    )


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from strings_in(part)


def shown(value: Any) -> str:
    return f"{json.dumps(value, default=repr):.60}"
