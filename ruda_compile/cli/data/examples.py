"""Checks records, and turns them into texts, pairs, chats and labelled texts."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ruda_compile.cli.data.fields import CHAT, COMPLETION, LABELLED, PAIR, TEXT, Form, missing, plain
from ruda_compile.cli.data.files import DataFile
from ruda_compile.cli.data.json_files import parse_cell
from ruda_compile.cli.data.records import MOST_CHARACTERS, Prose, Record, too_long
from ruda_compile.cli.options import UsageError

ASSISTANT = "assistant"
_SPEAKERS = {"human": "user", "gpt": ASSISTANT, "model": ASSISTANT, "bot": ASSISTANT}
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0{1,2})?")
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+(?:e[+-]?\d+)?|nan|-?inf", re.IGNORECASE)
_MESSAGE_FORM = 'Write a list such as [{"role": "user", "content": "..."}, {"role": "assistant", ...}].'


@dataclass(frozen=True)
class Text:
    place: str
    pieces: Iterable[str]


@dataclass(frozen=True)
class Pair:
    """In one sequence, `joint` stands between the two."""

    place: str
    source: str
    target: str
    joint: str

    @property
    def is_whole(self) -> bool:
        """A completion may follow an empty prompt, but a target has to be of something."""
        return bool(self.target.strip() and (self.source.strip() or not self.joint))


@dataclass(frozen=True)
class Chat:
    """The assistant's messages from `first_answer` on are learned."""

    place: str
    messages: list[dict[str, Any]]
    first_answer: int = 0
    tools: Any = None


@dataclass(frozen=True)
class Labelled:
    place: str
    text: str
    text_pair: str | None
    label: str


Example = Text | Pair | Chat | Labelled


def form_of(file: DataFile) -> Form:
    """The first record decides what all must have."""
    first = next(file.records(), None)
    if first is None or (isinstance(first, Prose) and not any(piece.strip() for piece in first.pieces)):
        raise _empty(file)
    if isinstance(first, Prose):
        return TEXT
    return file.fields.required_form([name for name, _ in first.fields], first.place)


def read_examples(file: DataFile, form: Form) -> Iterator[Example]:
    """Blank records are left out."""
    names_of = lru_cache(maxsize=256)(file.fields.names_of)
    found = False
    for record in file.records():
        if isinstance(record, Prose):
            example: Example | None = Text(file.name, record.pieces)
        else:
            example = _example(_Values(record, names_of), form)
        if example is not None:
            found = True
            yield example
    if not found:
        raise _empty(file)


def _empty(file: DataFile) -> UsageError:
    return UsageError(f"{file.name} holds no text. Give a file with some in it.")


class _Values:
    """A record's values by their roles."""

    def __init__(self, record: Record, names_of: Any) -> None:
        self.place, self._fields, self._names_of = record.place, record.fields, names_of
        self._names = tuple(name for name, _ in record.fields)

    def has(self, role: str) -> bool:
        return bool(self._names_of(role, self._names)) and any(each is not None for each in self.all(role))

    def all(self, role: str) -> list[Any]:
        values = []
        for wanted in self._names_of(role, self._names) or [role]:
            found = [value for name, value in self._fields if plain(name) == wanted]
            if not found:
                raise missing(wanted, self._names, self.place)
            if any(other != found[0] for other in found[1:]):
                raise UsageError(f"{self.place}: two fields are called {wanted!r}. Rename one.")
            values.append(found[0])
        return values

    def one(self, role: str) -> Any:
        first, *others = self.all(role)
        if others:
            raise UsageError(f"--field names several fields as {role!r}, and only texts are joined.")
        return first

    def text(self, role: str) -> str:
        first, *others = self.all(role)
        parts = [_string(part, repr(role), self.place) for part in (first, *filter(None, others))]
        return "\n\n".join(part for part in parts if part.strip() or not others)


def _example(values: _Values, form: Form) -> Example | None:
    place = values.place
    if form == CHAT or (form == COMPLETION and isinstance(values.all("prompt")[0], list)):
        *prompt, answers = (_messages(values.one(role), role, place) for role in form)
        tools = values.one("tools") if values.has("tools") else None
        tools = parse_cell(tools, place) if isinstance(tools, str) else tools
        before = prompt[0] if prompt else []
        return Chat(place, before + answers, len(before), tools or None) if before or answers else None
    if form in (COMPLETION, PAIR):
        source, target = map(values.text, form)
        return Pair(place, source, target, "\n" * (form == PAIR)) if (source + target).strip() else None
    text = values.text("text")
    if form == LABELLED and (text.strip() or values.one("label") not in (None, "")):
        text_pair = values.text("text_pair") if values.has("text_pair") else None
        return Labelled(place, text, text_pair or None, _label(values.one("label"), place))
    return Text(place, [text]) if text.strip() else None


def _string(value: Any, what: str, place: str) -> str:
    if type(value) is int:  # an answer such as 42, which a table would hold as text
        return str(value)
    if not isinstance(value, str):
        raise UsageError(f"{place}: {what} is {_shown(value)}, not a string. Put the text in quotes.")
    if len(value) > MOST_CHARACTERS:
        raise too_long(place)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{place}: {value[error.start]!a} is half of a character. Remove it, or restore its other half."
        ) from error
    return value.replace("\r\n", "\n")


def _label(value: Any, place: str) -> str:
    """One spelling for what a table and JSON hold differently: 1, 1.0 and "1"; true and "TRUE"."""
    scalar = isinstance(value, str | int | float)
    label = unicodedata.normalize("NFKC", _string(str(value), "'label'", place)).strip() if scalar else ""
    if whole := _WHOLE_NUMBER.fullmatch(label):
        return str(int(whole[1]))
    if not label or _FRACTION.fullmatch(label):
        raise UsageError(
            f"{place}: the label is {_shown(value)}. Give every text one class, as a name or a whole number."
        )
    return label.lower() if label.lower() in ("true", "false") else label


def _messages(value: Any, role: str, place: str) -> list[dict[str, Any]]:
    value = parse_cell(value, place) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise UsageError(f"{place}: {role!r} is {_shown(value)}, not a list of messages. {_MESSAGE_FORM}")
    return [_message(message, f"{place}, message {number}") for number, message in enumerate(value, 1)]


def _message(value: Any, place: str) -> dict[str, Any]:
    # Parquet fills the keys that only other messages have with nulls.
    items = value.items() if isinstance(value, dict) else ()
    message = {plain(key): each for key, each in items if each is not None}
    speaker, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    if not isinstance(speaker, str) or (content is None and "tool_calls" not in message):
        raise UsageError(f"{place}: {_shown(value)} lacks a role or a content. {_MESSAGE_FORM}")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
        content = "".join(_string(part["text"], "a part", place) for part in content)
    content = "" if content is None else _string(content, "the content", place)
    return message | {"role": _SPEAKERS.get(plain(speaker), plain(speaker)), "content": content}


def _shown(value: Any) -> str:
    return f"{json.dumps(value, default=repr):.60}"
