"""Checks records, and turns them into texts, pairs, chats, labelled texts and preferences."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from ruda_compile.cli.data.fields import (
    CHAT,
    COMPLETION,
    LABELLED,
    PAIR,
    PREFERENCE,
    TEXT,
    Fields,
    Form,
    missing,
    plain,
)
from ruda_compile.cli.data.images import Image, image_parts, placed_images
from ruda_compile.cli.data.messages import (
    ASSISTANT,
    SYSTEM,
    USER,
    Message,
    has_filled_keys,
    is_message_list,
    message_list,
    usual_messages,
    usual_tools,
)
from ruda_compile.cli.data.records import Prose, Record
from ruda_compile.cli.data.sources import Source
from ruda_compile.cli.data.values import checked_string, is_blank, is_prose, parsed, shown, strings_in
from ruda_compile.errors import UsageError

RECORDS_TO_FIND_IMAGES = 1000
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})(?:[.,]0{1,2})?")
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+(?:e[+-]?\d+)?|nan|-?inf", re.IGNORECASE)
# However short their values are, a record means something else without them.
_TELLING_NAMES = {
    *("system", "system_prompt", "instruction", "input", "context", "history", "tools", "documents"),
    *("prompt", "completion", "response", "output", "messages", "conversations", "chosen", "rejected"),
    *("reasoning", "reasoning_content", "thinking", "weight", "label", "text_pair", "image", "images"),
}


@dataclass(frozen=True)
class Text:
    place: str
    pieces: Iterable[str]
    is_file: bool = False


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
    """The assistant's messages are learned, unless their weight is 0. `settings` go to the template."""

    place: str
    messages: list[Message]
    tools: Any = None
    settings: dict[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Labelled:
    place: str
    text: str
    text_pair: str | None
    label: str


@dataclass(frozen=True)
class Preference:
    """Two answers, each with the prompt."""

    place: str
    chosen: Pair | Chat
    rejected: Pair | Chat


Example = Text | Pair | Chat | Labelled | Preference


@dataclass
class FieldUse:
    """The fields that were read, by role, and those that were not."""

    roles: dict[str, list[str]] = field(default_factory=dict)
    unused: dict[str, None] = field(default_factory=dict)
    records: int = 0

    def __str__(self) -> str:
        used = [" + ".join(names) + f" as {role}" * (names != [role]) for role, names in self.roles.items()]
        unused = f" Not used: {', '.join(self.unused):.300}." if self.unused else ""
        return f"Fields: {', '.join(used)}.{unused}" if used else "Plain text."


def form_of(source: Source) -> Form:
    """The first record decides what all must have."""
    first = next(source.records(), None)
    if first is None or (isinstance(first, Prose) and not any(piece.strip() for piece in first.pieces)):
        raise _empty(source)
    if isinstance(first, Prose):
        return TEXT
    return source.fields.required_form([name for name, _ in first.fields], first.place)


def read_examples(source: Source, form: Form, use: FieldUse | None = None) -> Iterator[Example]:
    """Blank records are left out."""
    names_of, use = lru_cache(maxsize=256)(source.fields.names_of), use or FieldUse()
    for record in source.records():
        if isinstance(record, Prose):
            example: Example | None = Text(source.name, record.pieces, is_file=True)
        else:
            values = _Values(record, names_of, use, source.folder)
            example = _example(values, form)
            values.check_unused(source.fields, form)
        if example is not None:
            use.records += 1
            yield example
    if not use.records:
        raise _empty(source)


def have_images(sources: Iterable[Source]) -> bool:
    """Whether one of each source's first chats has some."""
    for source in sources:
        examples = read_examples(source, form) if (form := form_of(source)) in (CHAT, COMPLETION) else ()
        if any(isinstance(each, Chat) and each.images for each in islice(examples, RECORDS_TO_FIND_IMAGES)):
            return True
    return False


def _empty(source: Source) -> UsageError:
    return UsageError(f"{source.name} holds no text. Give a file with some in it.")


class _Values:
    """A record's values by their roles."""

    def __init__(self, record: Record, names_of: Any, use: FieldUse, folder: Path) -> None:
        self.folder = folder
        self.place, self._fields, self._names_of, self._use = record.place, record.fields, names_of, use
        self._names = tuple(name for name, _ in record.fields)
        self._read: dict[str, Any] = {}

    def has(self, role: str) -> bool:
        return bool(self._names_of(role, self._names)) and not all(map(is_blank, self.all(role)))

    def all(self, role: str) -> list[Any]:
        names = self._use.roles[role] = self._names_of(role, self._names) or [role]
        for wanted in names:
            found = [value for name, value in self._fields if plain(name) == wanted]
            if not found:
                raise missing(wanted, self._names, self.place)
            if any(other != found[0] for other in found[1:]):
                raise UsageError(f"{self.place}: two fields are called {wanted!r}. Rename one.")
            self._read[wanted] = found[0]
        return [self._read[name] for name in names]

    def one(self, role: str) -> Any:
        first, *others = self.all(role)
        if others:
            raise UsageError(f"{self.place}: several fields are {role!r}, and only texts are joined.")
        return first

    def text(self, role: str) -> str:
        given = self.all(role)
        kept = (part for part in given if not is_blank(part) or (len(given) == 1 and isinstance(part, str)))
        return "\n\n".join(checked_string(part, repr(role), self.place) for part in kept)

    def holds_messages(self, role: str) -> bool:
        value = self.all(role)[0]
        held = parsed(value, self.place)
        return isinstance(value, list) or is_message_list(held) or (role in PREFERENCE and _is_message(held))

    def check_unused(self, fields: Fields, form: Form) -> None:
        """Raise if a field that was not read says something that the others do not."""
        for name, value in self._fields:
            if (key := plain(name)) in self._read:
                continue
            self._use.unused[name or "(no name)"] = None
            if not fields.strict or is_blank(value) or key in map(plain, fields.ignored):
                continue
            # Labels beside texts have a notice of their own, and whoever names fields has seen the others.
            telling = key in _TELLING_NAMES and not (form == TEXT and key == "label")
            # A preference is whole without a prompt, so one under another name would go unnoticed.
            telling |= form == PREFERENCE and "prompt" not in self._read and key in ("question", "query")
            if (telling or (not fields.chosen and is_prose(value))) and not self._repeats(value):
                raise UsageError(
                    f"{self.place}: the field {name!r} ({shown(value)}) would not be learned. Give it a role "
                    f"with --field, where fields of one role are joined, or add --ignore-field {name!r}."
                    + " To learn a preference, add --task dpo."
                    * (key in PREFERENCE and form != PREFERENCE)
                )

    def _repeats(self, value: Any) -> bool:
        """Data sets often keep a chat's first prompt, or a `text` that was made from the other fields."""
        own, read = (
            [text.strip() for text in strings_in([parsed(each, self.place) for each in values])]
            for values in ([value], self._read.values())
        )
        if bool(own) and all(any(text in other for other in read) for text in own):
            return True
        longest = sorted(read, key=len)[-2:]
        return len(longest) == 2 and len(own) == 1 and all(text and text in own[0] for text in longest)


def _example(values: _Values, form: Form) -> Example | None:
    place = values.place
    if form == PREFERENCE:
        return _preference(values)
    if form == CHAT:
        return _chat(values, [], message_list(values.one("messages"), "messages", place))
    if form == COMPLETION and (values.has("images") or any(values.holds_messages(role) for role in form)):
        return _chat(
            values, _as_messages(values, "prompt", USER), _as_messages(values, "completion", ASSISTANT)
        )
    if form in (COMPLETION, PAIR):
        source, target = map(values.text, form)
        return Pair(place, source, target, "\n" * (form == PAIR)) if (source + target).strip() else None
    text = values.text("text")
    if form == LABELLED and (text.strip() or not is_blank(values.one("label"))):
        text_pair = values.text("text_pair") if values.has("text_pair") else None
        return Labelled(place, text, text_pair, _label(values.one("label"), place))
    return Text(place, [text]) if text.strip() else None


def _preference(values: _Values) -> Preference | None:
    place, has_prompt = values.place, values.has("prompt")
    if not any(map(values.holds_messages, ("prompt",) * has_prompt + PREFERENCE)):
        answers = [values.text(role) for role in PREFERENCE]
        prompt = values.text("prompt") if has_prompt else _shared_prompt(answers)
        chosen, rejected = (
            Pair(place, prompt, own[0 if has_prompt else len(prompt) :], "") for own in answers
        )
        return Preference(place, chosen, rejected) if "".join([prompt, *answers]).strip() else None
    sides = [_as_messages(values, role, ASSISTANT) for role in PREFERENCE]
    context = _as_messages(values, "prompt", USER) if has_prompt else []
    asked, *said = (usual_messages(own, place, has_filled_keys(own)) for own in (context, *sides))
    if any(own and own[0]["role"] != ASSISTANT for own in said) or not has_prompt:
        # Each side is a whole chat, and the prompt is what they have in common.
        pairs = zip(said[0][:-1], said[1][:-1], strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        repeated = [each["content"].strip() for each in said[0][:shared]]
        if all(said) and not shared:
            raise UsageError(
                f"{place}: `chosen` and `rejected` do not begin with the same message, so they answer no one "
                "prompt. Begin both with it, or put it into `prompt` and leave them the answers alone."
            )
        if all(each["content"].strip() in repeated for each in asked):
            context = []
        elif all(said) and asked[-1]["role"] == said[0][0]["role"]:
            raise UsageError(
                f"{place}: `chosen` and `rejected` begin with another prompt than `prompt`. Make them the "
                "same, or add --ignore-field prompt."
            )
        context, sides = context + sides[0][:shared], [own[shared:] for own in sides]
    first, second = (_chat(values, context, own) for own in sides)
    blank = Chat(place, [])
    return Preference(place, first or blank, second or blank) if first or second else None


def _shared_prompt(answers: list[str]) -> str:
    """What both begin with, without a space at its end. It leaves each of them some text."""
    return os.path.commonprefix([answer.rstrip()[:-1] for answer in answers]).removesuffix(" ")  # noqa: RUF071


def _as_messages(values: _Values, role: str, speaker: str) -> list[Any]:
    if values.holds_messages(role):
        value = parsed(values.one(role), values.place)
        return message_list([value] if _is_message(value) else value, role, values.place)
    return [{"role": speaker, "content": values.text(role)}]


def _is_message(value: Any) -> bool:
    return is_message_list([value]) and not all(isinstance(part, list) for part in value.values())


def _chat(values: _Values, context: list[Any], items: list[Any]) -> Chat | None:
    place, filled = values.place, has_filled_keys(context + items)
    messages = usual_messages(context + items, place, filled)
    for message in messages[: len(context)]:
        message.update({"weight": 0} if message["role"] == ASSISTANT else {})
    if messages and values.has("system"):
        system = {"role": SYSTEM, "content": values.text("system")}
        if messages[0]["role"] == SYSTEM and messages[0] != system:
            raise UsageError(f"{place}: the field `system` and the first message differ. Keep one of them.")
        messages = messages if messages[0] == system else [system, *messages]
    tools = usual_tools(values.one("tools"), place, filled) if values.has("tools") else None
    settings = parsed(values.one("chat_template_kwargs"), place) if values.has("chat_template_kwargs") else {}
    if not isinstance(settings, dict):
        raise UsageError(f"{place}: chat_template_kwargs is {shown(settings)}. Give an object.")
    settings = {key: value for key, value in settings.items() if value is not None}
    column = values.one("images") if values.has("images") else None
    images = placed_images(messages, image_parts([*context, *items]), column, values.folder, place)
    return Chat(place, messages, tools, settings, tuple(images)) if messages else None


def _label(value: Any, place: str) -> str:
    """One spelling for what a table and JSON hold differently: 1, 1.0 and "1"; true and "TRUE"."""
    text = checked_string(str(value), "'label'", place) if isinstance(value, str | int | float) else ""
    label = unicodedata.normalize("NFKC", text).strip()
    if whole := _WHOLE_NUMBER.fullmatch(label):
        return str(int(whole[1]))
    if not label or _FRACTION.fullmatch(label):
        raise UsageError(
            f"{place}: the label is {shown(value)}. Give every text one class, as a name or a whole number."
        )
    return label.lower() if label.lower() in ("true", "false") else label
