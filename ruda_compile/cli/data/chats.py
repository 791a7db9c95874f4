"""Splits a rendered chat into prompts and answers, and makes sure that the template loses none of it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import count, pairwise
from typing import Any, NamedTuple

from ruda_compile.cli.data.examples import Chat
from ruda_compile.cli.data.messages import ASSISTANT, REASONING, Message, call_id
from ruda_compile.cli.data.templates import END_THINK, REASONING_ON, THINK, Template, TemplateError, mark
from ruda_compile.errors import UsageError

_MARK = mark(0)
_ANY_MARK = re.compile(_MARK.replace("0", r"\d+"))


class Turn(NamedTuple):
    """`prompt` is the text since the last turn, or all before the answer if the turn `opens` a sequence."""

    opens: bool
    prompt: str
    answer: str
    stop: str


class _Outline(NamedTuple):
    """A message without its texts."""

    role: str
    has_content: bool
    has_reasoning: bool
    calls: int
    learned: bool


def answers_of(messages: list[Message]) -> list[int]:
    """Those that are learned. A chat's first message answers nothing."""
    return [
        index
        for index, message in enumerate(messages)
        if index and message["role"] == ASSISTANT and message.get("weight", 1)
        if message["content"].strip() or "tool_calls" in message or REASONING in message
    ]


class ChatSplitter:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._lost_part = lru_cache(maxsize=4096)(self._find_lost_part)

    def turns(self, chat: Chat) -> Iterator[Turn]:
        """Usually a chat is one sequence. Some templates drop an answer's reasoning once another follows;
        the next answer then opens a new one, so each is learned as it would be generated."""
        try:
            yield from _Rendering(self._template, chat).turns()
        except TemplateError as error:
            raise UsageError(f"{chat.place}: the model's chat template refuses this chat: {error}") from error

    def check(self, chat: Chat) -> None:
        """Raise unless every part of the chat, up to its last answer, would be in some sequence."""
        answers = answers_of(chat.messages)
        outline = tuple(
            _Outline(
                message["role"],
                bool(message["content"].strip()),
                REASONING in message or (message["role"] == ASSISTANT and END_THINK in message["content"]),
                len(message.get("tool_calls", ())),
                bool(message.get("weight", 1)),
            )
            for message in chat.messages[: max(answers, default=-1) + 1]
        )
        if answers and (lost := self._lost_part(outline, chat.tools is not None)):
            raise UsageError(
                f"{chat.place}: the model's chat template leaves out {lost}. Use a model whose template "
                "shows it, name such a template with --chat-template, or take that part out of the data."
            )

    def _find_lost_part(self, outline: tuple[_Outline, ...], has_tools: bool) -> str | None:
        """Renders a chat of the same outline with a mark for each text, which no escape or trimming hides."""
        parts, numbers = dict[str, str](), count(1)

        def marked(part: str) -> str:
            parts[text := mark(next(numbers))] = part
            return text

        messages: list[Message] = []
        waiting: list[dict[str, Any]] = []
        for number, own in enumerate(outline, 1):
            message = {"role": own.role, "content": "", "weight": int(own.learned)}
            if own.has_content:
                message["content"] = marked(f"message {number}, of the role {own.role!r:.40}")
            if own.has_reasoning and own.learned and messages:
                message[REASONING] = marked(f"the reasoning of message {number}")
            if own.calls:
                what = f"a tool call of message {number}"
                waiting = [_call(marked(what), marked(what), len(parts)) for _ in range(own.calls)]
                message["tool_calls"] = list(waiting)
            elif waiting:
                call = waiting.pop(0)
                message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            messages.append(message)
        tools = [_tool(marked("the tools"))] if has_tools else None
        with suppress(TemplateError):  # the chat itself then gives the cause
            turns = _Rendering(self._template, Chat("", messages, tools)).turns()
            shown = {found for turn in turns for found in _ANY_MARK.findall(turn.prompt + turn.answer)}
            return next((part for text, part in parts.items() if text not in shown), None)
        return None


def _call(name: str, value: str, number: int) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {"name": name, "arguments": {"key": value}},
        "id": call_id(number),
    }


def _tool(name: str) -> dict[str, Any]:
    key = {"type": "string", "description": "A value."}
    parameters = {"type": "object", "properties": {"key": key}, "required": ["key"]}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


class _Rendering:
    def __init__(self, template: Template, chat: Chat) -> None:
        self._template, self._answers = template, answers_of(chat.messages)
        reasons = any(_has_reasoning(chat.messages[index]) for index in self._answers)
        self._settings = (REASONING_ON if reasons else {}) | chat.settings | {"tools": chat.tools}
        self._messages = template.suited([self._without_stop(message) for message in chat.messages])

    def turns(self) -> Iterator[Turn]:
        if len(self._answers) > 2:
            with suppress(TemplateError):
                if stitched := self._stitched():
                    yield from stitched
                    return
        before = Turn(True, "", "", "")
        for index in self._answers:
            whole = self._answered(self._messages[: index + 1])
            yield _after(before, whole) or whole
            before = whole

    def _stitched(self) -> list[Turn] | None:
        """Renders each answer after only the chat's start and the answer before it, since rendering every
        prefix costs the square of the turns. None unless the parts make up the whole chat's text."""
        messages, start = self._messages, self._messages[: self._answers[0]]
        turns = [self._answered(messages[: self._answers[0] + 1])]
        for previous, index in pairwise(self._answers):
            before = self._answered([*start, messages[previous]])
            if (turn := _after(before, self._answered(start + messages[previous : index + 1]))) is None:
                return None
            turns.append(turn)
        whole = self._answered(messages[: self._answers[-1] + 1])
        fits = "".join(turn.prompt + turn.answer for turn in turns) == whole.prompt + whole.answer
        return turns if fits else None

    def _answered(self, messages: list[Message]) -> Turn:
        """The last message is the answer, which is what the template adds to the prompt for it."""
        prompt = self._render(messages[:-1], True)
        whole = self._with_answer(messages, prompt)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:
            prompt, answer = self._realigned(messages, prompt, whole)
        stop, added = self._template.ending(messages[-1])
        end = -1 if added else answer.rfind(stop)
        return Turn(True, prompt, (answer if end < 0 else answer[:end]) + stop, stop)

    def _realigned(self, messages: list[Message], prompt: str, whole: str) -> tuple[str, str]:
        """A template may move the system prompt, or drop it, once an answer follows. The prompt counts."""
        asked, head = messages[-2], ""
        if isinstance(asked["content"], str):
            marked = [*messages[:-2], asked | {"content": asked["content"] + _MARK}]
            _, found, tail = self._render(marked, True).rpartition(_MARK)
            _, found_too, rest = self._with_answer([*marked, messages[-1]], prompt).rpartition(_MARK)
            if found and found_too and prompt.endswith(tail):
                head, prompt, whole = prompt[: len(prompt) - len(tail)], tail, rest
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
        return head + shared, whole[len(shared) :]

    def _with_answer(self, messages: list[Message], prompt: str) -> str:
        content = messages[-1]["content"]
        if not (isinstance(content, str) and END_THINK in content and self._template.drops_reasoning):
            return self._render(messages, False)
        before, found, after = self._render(
            [*messages[:-1], messages[-1] | {"content": _MARK}], False
        ).rpartition(_MARK)
        if found and prompt.rstrip().endswith(THINK):
            return prompt + content.lstrip().removeprefix(THINK).lstrip("\n") + after
        if before.rstrip().endswith(END_THINK):
            raise TemplateError("it has no place for an answer's reasoning.")
        return before + content * bool(found) + after

    def _render(self, messages: list[Message], prompting: bool) -> str:
        return self._template.render(messages, prompting, **self._settings)

    def _without_stop(self, message: Message) -> Message:
        """An answer that was copied from a model's output has its stop token already."""
        if message["role"] != ASSISTANT:
            return message
        stop, content = self._template.answer_ending.stop, message["content"].rstrip()
        return (
            message | {"content": content.removesuffix(stop)} if stop and content.endswith(stop) else message
        )


def _has_reasoning(message: Message) -> bool:
    return REASONING in message or END_THINK in message["content"]


def _after(before: Turn, whole: Turn) -> Turn | None:
    """`whole` as the next turn of the sequence that ends with `before`, if it is that."""
    text = before.prompt + before.answer
    if not before.stop or not whole.prompt.startswith(text):
        return None
    return whole._replace(opens=False, prompt=whole.prompt[len(text) :])
