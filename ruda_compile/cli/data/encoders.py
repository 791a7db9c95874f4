"""Turns examples into sequences of tokens, in one way for each task."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ruda_compile.cli.data.chats import ChatSplitter, Turn, answers_of
from ruda_compile.cli.data.examples import Chat, Example, Labelled, Pair, Preference, Text
from ruda_compile.cli.data.fields import Fields, plain
from ruda_compile.cli.data.messages import ASSISTANT, REASONING, TOOL
from ruda_compile.cli.data.store import packed_marks
from ruda_compile.cli.data.templates import Template, TemplateError, plain_template
from ruda_compile.cli.data.values import is_prose, shown
from ruda_compile.errors import UsageError

# A tokenizer needs hundreds of bytes a token while it works, so it gets the text a little at a time.
_PIECE_CHARACTERS = 1 << 14
_USUAL_CHARACTERS_A_TOKEN = 8
# Cutting a text changes at most this many tokens before the cut.
_TOKENS_NEAR_A_CUT = 32
_READ_KEYS = {"role", "content", "tool_calls", "tool_call_id", "weight", REASONING}
# In place of a size: a text, which is cut into rows later, and a part of one that goes on.
WHOLE_TEXT, TEXT_GOES_ON = -1, -2


class Piece(NamedTuple):
    """A part of a text."""

    place: str
    text: str
    first: bool
    last: bool


Item = Piece | Pair | Chat | Labelled | Preference


@dataclass
class Findings:
    """What happened to how many records, and where first; the tokens that end answers; the first use of each
    label; and the keys of messages that found no use."""

    counts: Counter[str] = field(default_factory=Counter)
    first_places: dict[str, str] = field(default_factory=dict)
    stops: set[int] = field(default_factory=set)
    label_places: dict[str, str] = field(default_factory=dict)
    unused_keys: dict[str, None] = field(default_factory=dict)

    def note(self, event: str, place: str) -> None:
        self.counts[event] += 1
        self.first_places.setdefault(event, place)

    def add(self, later: "Findings") -> None:
        self.counts += later.counts
        self.stops |= later.stops
        self.unused_keys |= later.unused_keys
        for own, others in ((self.first_places, later.first_places), (self.label_places, later.label_places)):
            own.update({key: place for key, place in others.items() if key not in own})


@dataclass
class Block:
    """The sequences of a few items. `sizes` says how much of a packed row each takes."""

    parts: list[np.ndarray] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    # By the number of a sequence: what is kept of its images, and their digest.
    images: dict[int, tuple[bytes, bytes]] = field(default_factory=dict)

    def add(self, tokens: list[int], marks: Any, size: int) -> None:
        self.parts.append(packed_marks(tokens, marks))
        self.lengths.append(len(tokens))
        self.sizes.append(size)


def items_of(examples: Iterable[Example]) -> Iterator[Item]:
    for example in examples:
        yield from _pieces(example) if isinstance(example, Text) else [example]


class Encoder:
    """It keeps nothing of what it encodes, so that copies of it can work side by side."""

    def __init__(self, tokenizer: Any, most_tokens: int) -> None:
        self.tokenizer, self.most_tokens = tokenizer, most_tokens
        self._closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        # What the tokenizer itself puts before and after a text.
        bare, framed = self._encode(["a"])[0], tokenizer("a")["input_ids"]
        start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
        self.opening, self._framing = framed[:start], framed[:start] + framed[start + len(bare) :]

    def encode(self, items: list[Any]) -> Block:
        block = Block()
        self._add_all(items, block)
        block.parts = [np.concatenate(block.parts)] if block.parts else []
        return block

    def _add_all(self, items: list[Any], block: Block) -> None:
        raise NotImplementedError

    def _encode(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"] if texts else []

    def _bounded(self, text: str) -> str:
        """Enough of the text to overfill a sequence, since tokenizing the rest would be wasted."""
        enough = self.most_tokens + _TOKENS_NEAR_A_CUT
        size = _USUAL_CHARACTERS_A_TOKEN * enough
        while len(text) > 2 * size:
            if len(self._encode([text[:size]])[0]) > enough:
                return text[:size]
            size *= 2
        return text

    def _unframed(self, text: str, place: str, block: Block) -> str:
        """Without the special tokens at its ends that the tokenizer adds anyway."""
        bare = text if self._frame is None else self._frame.sub("", text)
        if len(bare) != len(text):
            block.findings.note("special tokens", place)
        return self._bounded(bare)

    @cached_property
    def _frame(self) -> re.Pattern[str] | None:
        tokens = self.tokenizer.convert_ids_to_tokens(self._framing + self._closing)
        anyone = "|".join(map(re.escape, tokens))
        return re.compile(rf"\A(?:(?:{anyone}) ?)+| ?(?:{anyone})\s*\Z") if tokens else None


@dataclass(frozen=True)
class ChatSettings:
    """`known_stops` are where the model's generation stops. With `keeps_stops` they cannot be added to, as
    for an adapter, which is loaded onto the base with its settings."""

    template: str | None = None
    today: date = field(default_factory=date.today)
    known_stops: Collection[int] = ()
    keeps_stops: bool = False


class CausalEncoder(Encoder):
    """Marks the tokens that are learned."""

    def __init__(self, tokenizer: Any, most_tokens: int, settings: ChatSettings, fields: Fields) -> None:
        super().__init__(tokenizer, most_tokens)
        self._settings, self._fields = settings, fields
        self._known = [token for token in settings.known_stops if token in tokenizer.added_tokens_decoder]

    @property
    def new_template(self) -> str | None:
        """What chats are rendered with, unless that is the tokenizer's own."""
        if self._settings.template or self.tokenizer.chat_template:
            return self._settings.template
        return plain_template("".join(self.tokenizer.convert_ids_to_tokens(self.opening)))

    @cached_property
    def _template(self) -> Template:
        stops = self.tokenizer.convert_ids_to_tokens(self._known + self._closing)
        return Template(self.tokenizer, self.new_template, stops, self._settings.today)

    @cached_property
    def _splitter(self) -> ChatSplitter:
        return ChatSplitter(self._template)

    @cached_property
    def _stops(self) -> tuple[str, ...]:
        """The tokens with which a text may end by itself."""
        stops = self.tokenizer.convert_ids_to_tokens(self._known + self._closing)
        with suppress(TemplateError, ValueError):
            stops.append(self._template.answer_ending.stop)
        return tuple(filter(None, stops))

    def _add_all(self, items: list[Any], block: Block) -> None:
        texts = [text for item in items for text in self._texts(item)]
        encoded = iter(self._encode(texts))
        for item in items:
            if isinstance(item, Piece):
                self._add_piece(item, next(encoded), block)
            elif isinstance(item, Pair):
                self._add_pair(item, next(encoded), next(encoded), block)
            else:
                self._add_chat(item, block)

    def _texts(self, item: Item) -> list[str]:
        if isinstance(item, Piece):
            return [self._up_to_stop(item.text) if item.last else item.text]
        if not isinstance(item, Pair):
            return []
        # Tokenized alone, an answer would get the tokens of a text's start.
        prompt = item.source + item.joint
        return [self._bounded(prompt), self._bounded(prompt + self._up_to_stop(item.target))]

    def _up_to_stop(self, text: str) -> str:
        return bare if (bare := text.rstrip()).endswith(self._stops) else text

    def _opening_for(self, tokens: list[int], place: str, block: Block) -> list[int]:
        if self.opening and tokens[: len(self.opening)] == self.opening:
            block.findings.note("special tokens", place)
            return []
        return self.opening

    def _closed(self, tokens: list[int], text: str, place: str, block: Block) -> list[int]:
        if text.rstrip().endswith(self._stops):
            block.findings.note("special tokens", place)
        else:
            tokens = tokens + self._closing
        return tokens + self._last_stop(tokens[-1:], block) if self._stops else tokens

    def _last_stop(self, stop: list[int], block: Block) -> list[int]:
        """What has to follow the last stop token of a sequence, for the model to stop there."""
        block.findings.stops.update(token for token in stop if token in self._added_tokens)
        return self._known[:1] if self._settings.keeps_stops and not {*stop} <= {*self._known} else []

    @cached_property
    def _added_tokens(self) -> set[int]:
        return {*self.tokenizer.added_tokens_decoder, *self._closing}

    def _add_piece(self, piece: Piece, tokens: list[int], block: Block) -> None:
        tokens = self._opening_for(tokens, piece.place, block) + tokens if piece.first else tokens
        tokens = self._closed(tokens, piece.text, piece.place, block) if piece.last else tokens
        if piece.first and piece.last and len(tokens) < 2:
            block.findings.note("empty", piece.place)
        block.add(tokens, True, WHOLE_TEXT if piece.last else TEXT_GOES_ON)

    def _add_pair(self, pair: Pair, prompt: list[int], whole: list[int], block: Block) -> None:
        opening = self._opening_for(whole, pair.place, block)
        start = len(opening) + shared_length(prompt, whole)
        tokens = opening + self._closed(whole, pair.target, pair.place, block)
        learned = [False] * start + [True] * (len(tokens) - start)
        self._add_answered(pair.place, [(tokens, learned)] if pair.is_whole else [], block)

    def _add_chat(self, chat: Chat, block: Block) -> None:
        chat = self._without_unused_keys(chat, block)
        if self._fields.strict:
            self._splitter.check(chat)
        findings, messages, answers = block.findings, chat.messages, answers_of(chat.messages)
        findings.note("chat", chat.place)
        meant = [
            at for at, each in enumerate(messages) if each["role"] == ASSISTANT and each.get("weight", 1)
        ]
        if answers and len(answers) < len(meant):
            findings.note("unlearned", chat.place)
        if answers and any(each["role"] != ASSISTANT for each in messages[answers[-1] + 1 :]):
            findings.note("unanswered", chat.place)
        self._add_turns(chat, block)

    def _add_turns(self, chat: Chat, block: Block) -> None:
        self._add_answered(chat.place, self._sequences(self._splitter.turns(chat), block), block)

    def _without_unused_keys(self, chat: Chat, block: Block) -> Chat:
        ignored = set(map(plain, self._fields.ignored))
        for number, message in enumerate(chat.messages, 1):
            for key in sorted(message.keys() - _READ_KEYS - ignored):
                if (key, message["role"]) == ("name", TOOL) or self._template.reads(key):
                    continue
                block.findings.unused_keys[key] = None
                if self._fields.strict and is_prose(message[key]):
                    raise UsageError(
                        f"{chat.place}, message {number}: the chat template has no use for {key!r} "
                        f"({shown(message[key])}). Move it into the content, or add --ignore-field {key!r}."
                    )
        ignored -= {"role", "content"}
        kept = [
            {key: each for key, each in message.items() if key not in ignored} for message in chat.messages
        ]
        return replace(chat, messages=kept)

    def _sequences(self, turns: Iterable[Turn], block: Block) -> Iterator[tuple[list[int], list[bool]]]:
        tokens: list[int] = []
        learned: list[bool] = []
        before = ""
        for turn in turns:
            if turn.opens and tokens:
                yield self._stopped(tokens, learned, block)
                tokens, learned = [], []
            # No token spans a stop token, so with that before it a turn gets the tokens that it has in the
            # whole.
            context = "" if turn.opens else before
            texts = context, context + turn.prompt, context + turn.prompt + turn.answer
            known, prompt, whole = self._encode(list(map(self._bounded, texts)))
            start = shared_length(prompt, whole)
            tokens += whole[len(known) :]
            learned += [False] * (start - len(known)) + [True] * (len(whole) - start)
            before = turn.stop
            if len(tokens) > self.most_tokens:
                yield [*tokens, 0], [*learned, True]  # the rest is cut, whatever it is
                return
            self._last_stop(tokens[-1:] if turn.stop else [], block)
        if tokens:
            yield self._stopped(tokens, learned, block)

    def _stopped(self, tokens: list[int], learned: list[bool], block: Block) -> tuple[list[int], list[bool]]:
        more = self._last_stop(tokens[-1:], block)
        return tokens + more, learned + [True] * len(more)

    def _add_answered(
        self, place: str, sequences: Iterable[tuple[list[int], list[bool]]], block: Block
    ) -> None:
        kept, cut, most = False, False, self.most_tokens
        for tokens, learned in sequences:
            cut = cut or any(learned[most:])
            if any(learned[1:most]):
                kept = True
                block.add(tokens[:most], learned[:most], min(len(tokens), most))
        if cut or not kept:
            block.findings.note("cut" if kept else "crowded out" if cut else "empty", place)


class PairEncoder(Encoder):
    """A sequence is the source and then the target, which is marked. Each may have `most_tokens`."""

    def _add_all(self, items: list[Pair], block: Block) -> None:
        most = self.most_tokens
        sources = [self._unframed(pair.source, pair.place, block) for pair in items]
        targets = [self._unframed(pair.target, pair.place, block) for pair in items]
        encoded = self.tokenizer(sources, text_target=targets, verbose=False)
        for pair, *sides in zip(items, encoded["input_ids"], encoded["labels"], strict=True):
            if not pair.is_whole:
                block.findings.note("empty", pair.place)
                continue
            source, target = (self._closed(side) for side in sides)
            if max(len(source), len(target)) > most:
                block.findings.note("cut", pair.place)
                # A target that is cut gets no end token, which would teach the model to stop there.
                source, target = source[:-1][: most - 1] + source[-1:], target[:most]
            marks = [False] * len(source) + [True] * len(target)
            block.add(source + target, marks, max(len(source), len(target)))
        block.findings.stops.update(self._closing)

    def _closed(self, tokens: list[int]) -> list[int]:
        # Some tokenizers put a language's token after the end token.
        return tokens if self.tokenizer.eos_token_id in tokens[-2:] else tokens + self._closing


class LabelEncoder(Encoder):
    """Marks the tokens of type 1."""

    def _add_all(self, items: list[Labelled], block: Block) -> None:
        most = self.most_tokens
        for item in items:
            texts = [
                self._unframed(text, item.place, block)
                for text in (item.text, item.text_pair)
                if text is not None
            ]
            encoded = self.tokenizer(*texts, verbose=False)
            if len(encoded["input_ids"]) > most:
                block.findings.note("cut", item.place)
                encoded = self.tokenizer(*texts, truncation=True, max_length=most)
            tokens = encoded["input_ids"][:most]
            if not tokens or not item.text.strip():
                block.findings.note("empty", item.place)
                continue
            types = encoded.get("token_type_ids", [0] * len(tokens))[:most]
            block.add(tokens, [kind == 1 for kind in types], len(tokens))
            block.labels.append(item.label)
            block.findings.label_places.setdefault(item.label, item.place)


def shared_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


def _pieces(example: Text) -> Iterator[Piece]:
    """Cut after a line end, else before a space, where tokens hardly ever span, wherever chunks end."""
    text, first = "", True
    for chunk in example.pieces:
        text, start = text + chunk, 0
        while len(text) - start > 2 * _PIECE_CHARACTERS:
            low, high = start + _PIECE_CHARACTERS, start + 2 * _PIECE_CHARACTERS
            end = text.find("\n", low, high) + 1 or max(text.find(" ", low, high), 0) or high
            yield Piece(example.place, text[start:end], first, False)
            start, first = end, False
        text = text[start:]
    yield Piece(example.place, text, first, True)
