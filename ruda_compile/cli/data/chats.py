"""Finds the assistant's tokens in a chat, under any chat template."""

from collections.abc import Callable, Iterator
from typing import Any

from ruda_compile.cli.data.examples import ASSISTANT, Chat
from ruda_compile.cli.options import UsageError
from ruda_compile.cli.progress import say

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ (eos_token or '\\n') if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


def ensure_template(tokenizer: Any, opens_with_token: bool) -> None:
    if not tokenizer.chat_template:
        say("The tokenizer has no chat template, so it gets a plain one, which is saved with it.")
        tokenizer.chat_template = "{{ bos_token }}" * opens_with_token + _PLAIN_TEMPLATE


def shared_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


def chat_sequences(
    chat: Chat, tokenizer: Any, encode: Callable[[list[str]], list[list[int]]], seq_len: int
) -> Iterator[tuple[list[int], list[bool]]]:
    """Tokens, and which of them are answers. An answer is what the template adds to the prompt for it.

    Usually a chat is one sequence. Some templates rewrite an answer once another follows, as by dropping its
    reasoning; the next answer then starts a new sequence, so each is learned as it would be generated.
    """
    tokens: list[int] = []
    learned: list[bool] = []
    for index, message in enumerate(chat.messages):
        if message["role"] != ASSISTANT or index < max(1, chat.first_answer):
            continue
        texts = [_rendered(chat, index, tokenizer, True), _rendered(chat, index + 1, tokenizer, False)]
        prompt, answered = encode(texts)
        start = shared_length(prompt, answered)
        if answered[: len(tokens)] != tokens:
            yield tokens, learned
            learned = []
        tokens = _up_to_end_token(answered, start, tokenizer)
        learned += [position >= start for position in range(len(learned), len(tokens))]
        if len(tokens) > seq_len:
            break
    yield tokens, learned


def _up_to_end_token(tokens: list[int], start: int, tokenizer: Any) -> list[int]:
    """Generation stops there, so a line end that the template puts after it is no part of the answer."""
    return tokens[:-1] if tokens[start:][-2:-1] == [tokenizer.eos_token_id] else tokens


def _rendered(chat: Chat, count: int, tokenizer: Any, prompting: bool) -> str:
    try:
        text: str = tokenizer.apply_chat_template(
            chat.messages[:count], tools=chat.tools, add_generation_prompt=prompting, tokenize=False
        )
        text.encode()
    except Exception as error:  # a template raises whatever its author chose
        raise UsageError(f"{chat.place}: the model's chat template refuses this chat: {error}") from error
    return text
