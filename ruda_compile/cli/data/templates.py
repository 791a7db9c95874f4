"""Learns, by trying it, how a chat template wants its messages and how it ends an answer."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, TypeVar

from ruda_compile.cli.data.images import IMAGE
from ruda_compile.cli.data.messages import ASSISTANT, REASONING, SYSTEM, TOOL, USER, Message, call_id

THINK, END_THINK = "<think>", "</think>"
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ (eos_token or '\\n') if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")
# A template's reasoning is off unless it is asked for, under one of these names.
REASONING_ON = {"enable_thinking": True, "thinking": True}
Choice = TypeVar("Choice")


def mark(number: int) -> str:
    """No template escapes or trims it, and no data holds it."""
    return f"Qx{number}v7Zk3wJ"


_QUESTION = {"role": USER, "content": mark(0)}
_ANSWER = {"role": ASSISTANT, "content": mark(1)}
_FUNCTION = {"name": mark(2), "arguments": {"key": mark(1)}}
_CALL = {
    "role": ASSISTANT,
    "content": "",
    "tool_calls": [{"type": "function", "function": _FUNCTION, "id": "a"}],
}
_RESULT = {"role": TOOL, "content": mark(3), "tool_call_id": "a", "name": mark(2)}


class TemplateError(Exception):
    """What a template raised, which is whatever its author chose."""


class Ending(NamedTuple):
    """The token at which generation stops. It is `added` if the template puts none after a last answer."""

    stop: str
    added: bool


class _CallForm(NamedTuple):
    text_arguments: bool
    without_content: bool
    renumbered: bool


def plain_template(opening: str) -> str:
    return f"{{{{ {json.dumps(opening)} }}}}" * bool(opening) + _PLAIN_TEMPLATE


class Template:
    """`known_stops` are the tokens at which the model stops already. It prints `today` as the date."""

    def __init__(self, tokenizer: Any, source: str | None, known_stops: Collection[str], today: date) -> None:
        """Without a `source`, it is the tokenizer's own."""
        self._tokenizer, self._known_stops = tokenizer, known_stops
        self._sources = [
            _CLOCK.sub(
                lambda found: json.dumps(today.strftime(found[2])),
                source or tokenizer.get_chat_template(None, tools),
            )
            for tools in (None, list[Any]())
        ]
        self._in_parts = False
        self._in_parts = not self._shows([_QUESTION, _ANSWER], 0, 1) and self._needs_parts()

    def render(self, messages: list[Message], prompting: bool = False, **settings: Any) -> str:
        if self._in_parts or any(IMAGE in str(message.get("content")) for message in messages):
            messages = [_in_parts(message) for message in messages]
        source = self._sources[settings.get("tools") is not None]
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, chat_template=source, add_generation_prompt=prompting, tokenize=False, **settings
            )
            text.encode()
        except Exception as error:
            raise TemplateError(error) from error
        return text

    def reads(self, key: str) -> bool:
        return any(re.search(rf"""[."']{re.escape(key)}\b""", source) for source in self._sources)

    def suited(self, messages: list[Message]) -> list[Message]:
        """The same chat, in the form that this template shows."""
        messages = [self._suited(message) for message in messages]
        has_calls = any("tool_calls" in message for message in messages)
        return _calls_in_form(messages, self._call_form) if has_calls else messages

    def ending(self, answer: Message) -> Ending:
        return self._call_ending if "tool_calls" in answer else self.answer_ending

    @cached_property
    def answer_ending(self) -> Ending:
        return self._ending([_QUESTION, _ANSWER, {"role": USER, "content": mark(3)}], None)

    @cached_property
    def drops_reasoning(self) -> bool:
        """Even that of the last answer, which is to be learned."""
        answer = _ANSWER | {"content": f"{THINK}{mark(2)}{END_THINK}{mark(1)}"}
        return self._reasoning_key is None and not self._shows([_QUESTION, answer], 2, **REASONING_ON)

    def _suited(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            return message | {"role": SYSTEM}
        content, reasoning = message["content"], message.get(REASONING)
        if message["role"] != ASSISTANT or (reasoning is None and END_THINK not in content):
            return message
        rest = {key: value for key, value in message.items() if key != REASONING}
        if (key := self._reasoning_key) is None:
            inline = "" if reasoning is None else f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n"
            return rest | {"content": inline + content}
        if reasoning is None:
            reasoning, _, content = content.lstrip().removeprefix(THINK).partition(END_THINK)
            content = content.lstrip("\n")
        return (
            rest | _with_reasoning(key, reasoning.strip(), content)
            if reasoning.strip()
            else rest | {"content": content}
        )

    @cached_property
    def _knows_developer(self) -> bool:
        named = any("developer" in source for source in self._sources)
        return named and self._shows([{"role": "developer", "content": mark(2)}, _QUESTION, _ANSWER], 2)

    @cached_property
    def _reasoning_key(self) -> str | None:
        def works(key: str) -> bool:
            answer = _ANSWER | _with_reasoning(key, mark(2), mark(1))
            chat = [_QUESTION, answer]
            # A template that knows no parts may print them as JSON.
            return self._shows(chat, 1, 2, **REASONING_ON) and f'"{mark(2)}"' not in self.render(
                chat, **REASONING_ON
            )

        return _first([REASONING, "thinking", "reasoning", "content"], works)

    @cached_property
    def _call_form(self) -> _CallForm:
        forms = [_CallForm(*choices) for choices in product((False, True), repeat=3)]
        return (
            _first(forms, lambda form: self._shows(_calls_in_form([_QUESTION, _CALL], form), 1, 2))
            or forms[0]
        )

    @cached_property
    def _call_ending(self) -> Ending:
        return self._ending(self.suited([_QUESTION, _CALL, _RESULT]), self.answer_ending)

    def _needs_parts(self) -> bool:
        return self._shows([_in_parts(_QUESTION), _in_parts(_ANSWER)], 0, 1)

    def _shows(self, messages: list[Message], *marks: int, **settings: Any) -> bool:
        """An object that is printed as Python prints it does not count."""
        with suppress(TemplateError):
            text = self.render(messages, **settings)
            return all(mark(number) in text and f"'{mark(number)}'}}" not in text for number in marks)
        return False

    def _ending(self, exchange: list[Message], usual: Ending | None) -> Ending:
        """From a question, an answer and what follows it. For a call, `usual` is the ending of an answer."""
        closing = between = self.render(exchange[:2]).rpartition(mark(1))[2]
        with suppress(TemplateError):
            between = self.render(exchange).rpartition(mark(1))[2].partition(mark(3))[0]
        # Some templates end the whole chat with one more token, and some end a last answer with another.
        for text in (os.path.commonprefix([closing, between]), closing):  # noqa: RUF071
            # Some open the next answer whether or not they are asked to.
            tokens = [each for each in self._added_tokens(text) if each + ASSISTANT not in closing]
            known = [each for each in tokens if each in self._known_stops or (usual and each == usual.stop)]
            if known or (tokens and not (usual and usual.added)):
                return Ending(known[0] if known else tokens[-1], False)
        # The model may stop by opening the next turn.
        following = between.removeprefix(closing.rstrip()).lstrip()
        opener = next((each for each in self._added_tokens(following) if following.startswith(each)), None)
        return Ending(opener or self._tokenizer.eos_token or "", True)

    def _added_tokens(self, text: str) -> list[str]:
        added = self._tokenizer.added_tokens_decoder
        tokens = [
            added[each] for each in self._tokenizer.encode(text, add_special_tokens=False) if each in added
        ]
        return [each.content for each in tokens if each.content.strip() and each.content in text]


def _first(choices: Iterable[Choice], works: Callable[[Choice], bool]) -> Choice | None:
    return next(filter(works, choices), None)


def _with_reasoning(key: str, reasoning: str, content: str) -> Message:
    if key == "content":
        return {"content": [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]}
    return {key: reasoning, "content": content}


def _in_parts(message: Message) -> Message:
    content = message.get("content")
    if not isinstance(content, str):
        return message
    pieces = list(filter(None, re.split(f"({IMAGE})", content))) or [""]
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}


def _calls_in_form(messages: list[Message], form: _CallForm) -> list[Message]:
    numbers: dict[str, int] = {}

    def id_of(given: str) -> str:
        return call_id(numbers.setdefault(given, len(numbers) + 1)) if form.renumbered else given

    def call_in_form(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if form.text_arguments:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return call | {"function": function, "id": id_of(call["id"])}

    def in_form(message: Message) -> Message:
        if "tool_call_id" in message:
            return message | {"tool_call_id": id_of(message["tool_call_id"])}
        if "tool_calls" not in message:
            return message
        content = None if form.without_content and not message["content"] else message["content"]
        return message | {"content": content, "tool_calls": list(map(call_in_form, message["tool_calls"]))}

    return list(map(in_form, messages))
