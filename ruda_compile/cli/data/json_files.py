"""Reads JSON Lines and JSON arrays alike, holding one record at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ruda_compile.cli.data.records import MOST_CHARACTERS, MOST_NESTING, check_nesting, too_deep, too_long
from ruda_compile.cli.options import UsageError

_FORM = 'Write one object a line, or an array of objects, such as {"text": "..."}.'
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False)
# A fault this near to the end of what has been read may be only a number, a word or an escape cut in two.
_LONGEST_WORD = 16


def read_objects(chunks: Iterator[str], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object at the top level, or in an array there, with its place."""
    cursor = _Cursor(chunks, name)
    while cursor.peek():
        if not cursor.skip("["):
            yield cursor.take_object()
            cursor.skip(",")
            continue
        while not cursor.skip("]"):
            if not cursor.peek():
                raise UsageError(f"{cursor.place}: the file ends inside an array. Is it cut short?")
            yield cursor.take_object()
            cursor.skip(",")


def parse_cell(text: str, place: str) -> Any:
    """A table holds a list as JSON. Anything else stays text."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep(place) from None
    except ValueError:
        return text
    if isinstance(value, list):
        check_nesting(value, place)
    return value if isinstance(value, list) else text


class _Cursor:
    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name = chunks, name
        self._text, self._at = "", 0
        self._line, self._column = 1, 0

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def peek(self) -> str:
        """Move to the next character that is no space and return it; at the end, return none."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._move(self._at + 1)
        return found

    def take_object(self) -> tuple[str, dict[str, Any]]:
        if self.peek() != "{":
            raise UsageError(f"{self.place}: not a JSON object. {_FORM}")
        place = self.place
        value, end = self._decode()
        if end - self._at > MOST_CHARACTERS:
            raise too_long(place)
        if sum(self._text.count(bracket, self._at, end) for bracket in "[{") > MOST_NESTING:
            check_nesting(value, place)
        self._move(end)
        return place, value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if cut and len(self._text) - self._at > MOST_CHARACTERS:
                    raise too_long(self.place) from None
                if not (cut and self._read_more()):
                    raise self._fault(error) from error
            except RecursionError:
                raise too_deep(self.place) from None
            except ValueError as error:
                raise UsageError(f"{self.place}: cannot be read as JSON ({error}). {_FORM}") from error

    def _fault(self, error: json.JSONDecodeError) -> UsageError:
        first, cause = self._line, error.msg.removesuffix(" at")
        self._move(error.pos)
        begun = "" if self._line == first else f", in the record that begins on line {first}"
        return UsageError(f"{self.place}, column {self._column + 1}: not JSON ({cause}){begun}. {_FORM}")

    def _move(self, to: int) -> None:
        if ends := self._text.count("\n", self._at, to):
            self._line, self._column = self._line + ends, to - self._text.rindex("\n", self._at, to) - 1
        else:
            self._column += to - self._at
        self._at = to

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long record is parsed only a few times."""
        held = len(self._text) - self._at
        parts, added = [self._text[self._at :]], 0
        for chunk in self._chunks:
            parts.append(chunk)
            added += len(chunk)
            if added >= held or held + added > MOST_CHARACTERS:
                break
        if added:
            self._text, self._at = "".join(parts), 0
        return added > 0
