"""What every reader gives, and the limits that they share."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ruda_compile.errors import UsageError

MOST_CHARACTERS = 1 << 26
MOST_NESTING = 100


class Record(NamedTuple):
    """`place` names the file and the line. Fields are pairs, since a table may repeat a name."""

    place: str
    fields: list[tuple[str, Any]]


class Prose(NamedTuple):
    """A whole file of plain text, which is read as `pieces` is."""

    pieces: Iterable[str]


def records_of(place: str, fields: Mapping[str, Any]) -> list[Record]:
    """One record, or none for a blank row."""
    blank = all(value is None or value == "" for value in fields.values())
    return [] if blank else [Record(place, list(fields.items()))]


def too_long(place: str) -> UsageError:
    return UsageError(
        f"{place}: a record of more than {MOST_CHARACTERS:,} characters. Look for a quote that is never "
        "closed, or split the record."
    )


def too_deep(place: str) -> UsageError:
    return UsageError(f"{place}: nested more than {MOST_NESTING} levels deep. Flatten the record.")


def check_nesting(value: Any, place: str) -> None:
    level = [[value]]
    for _ in range(MOST_NESTING + 1):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := [child for child in children if isinstance(child, dict | list)]):  # type: ignore[misc]
            return
    raise too_deep(place)
