"""Turns examples into sequences of tokens, in one way for each task."""

import itertools
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ruda_compile.cli.data.chats import chat_sequences, ensure_template, shared_length
from ruda_compile.cli.data.examples import Chat, Example, Labelled, Pair, Text
from ruda_compile.cli.data.store import TokenStore

# A tokenizer needs hundreds of bytes a token while it works, so it gets the text a little at a time.
_PIECE_CHARACTERS = 1 << 14
_TEXTS_AT_ONCE = 64
# No tokenizer fits this many characters into one token, so what follows would be cut off anyway.
_CHARACTERS_A_TOKEN = 1024


class Encoder:
    """Sequence `i` is the tokens of `store` from `spans[2 * i]` up to `spans[2 * i + 1]`.

    `sizes` says how much of a packed row each takes. `counts` and `first_places` record the examples that
    were "cut" to `seq_len`, whose answers were "crowded out" by it, or that were "empty".
    """

    def __init__(self, tokenizer: Any, seq_len: int) -> None:
        self.tokenizer, self.seq_len = tokenizer, seq_len
        self.store, self.spans, self.sizes = TokenStore(), array("q"), array("q")
        self.labels: list[str] = []
        self.label_places: dict[str, str] = {}
        self.counts: Counter[str] = Counter()
        self.first_places: dict[str, str] = {}
        self._closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def add_all(self, examples: Iterable[Example]) -> None:
        remaining = iter(examples)
        while group := list(itertools.islice(remaining, _TEXTS_AT_ONCE)):
            self._add_group(group)

    def _add_group(self, examples: list[Any]) -> None:
        raise NotImplementedError

    def _add(self, tokens: list[int], marks: Any, size: int) -> None:
        self.spans.extend((len(self.store), len(self.store) + len(tokens)))
        self.sizes.append(size)
        self.store.append(tokens, marks)

    def _note(self, event: str, example: Example) -> None:
        self.counts[event] += 1
        self.first_places.setdefault(event, example.place)

    def _bounded(self, text: str) -> str:
        return text[: _CHARACTERS_A_TOKEN * self.seq_len]


class CausalEncoder(Encoder):
    """Marks the tokens that are learned. With `full_rows`, a long text's last row overlaps the one before it;
    without, rows share one token, so that each token but the text's first is predicted exactly once."""

    def __init__(self, tokenizer: Any, seq_len: int, full_rows: bool) -> None:
        super().__init__(tokenizer, seq_len)
        self._full_rows = full_rows
        self._opening = [token for token in tokenizer("")["input_ids"][:1] if token == tokenizer.bos_token_id]

    def _add_group(self, examples: list[Any]) -> None:
        self._add_texts([each for each in examples if isinstance(each, Text)])
        self._add_pairs([each for each in examples if isinstance(each, Pair)])
        for chat in (each for each in examples if isinstance(each, Chat)):
            ensure_template(self.tokenizer, bool(self._opening))
            self._add_answered(chat, chat_sequences(chat, self.tokenizer, self._encode, self.seq_len))

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._encode_whole(list(map(self._bounded, texts)))

    def _encode_whole(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []

    def _add_texts(self, texts: list[Text]) -> None:
        for index, pieces in itertools.groupby(self._encoded_pieces(texts), key=lambda piece: piece[0]):
            start = len(self.store)
            for tokens in itertools.chain([self._opening], (each for _, each in pieces), [self._closing]):
                if tokens:
                    self.store.append(tokens, True)
            end, length = len(self.store), self.seq_len
            if end - start < 2:
                self._note("empty", texts[index])
                continue
            firsts: Iterable[int] = range(start, end - 1, length - 1)
            if self._full_rows:
                firsts = itertools.chain(range(start, end - length, length), [max(start, end - length)])
            for first in firsts:
                self.spans.extend((first, min(first + length, end)))
                self.sizes.append(min(length, end - first))

    def _encoded_pieces(self, texts: list[Text]) -> Iterator[tuple[int, list[int]]]:
        pieces = ((index, piece) for index, text in enumerate(texts) for piece in _pieces(text.pieces))
        while group := list(itertools.islice(pieces, _TEXTS_AT_ONCE)):
            indices, strings = zip(*group, strict=True)
            yield from zip(indices, self._encode_whole(list(strings)), strict=True)

    def _add_pairs(self, pairs: list[Pair]) -> None:
        # Tokenized alone, an answer would get the tokens of a text's start.
        prompts = self._encode([pair.source + pair.joint for pair in pairs])
        wholes = self._encode([pair.source + pair.joint + pair.target for pair in pairs])
        for pair, prompt, whole in zip(pairs, prompts, wholes, strict=True):
            start = len(self._opening) + shared_length(prompt, whole)
            tokens = self._opening + whole + self._closing
            learned = [position >= start for position in range(len(tokens))]
            self._add_answered(pair, [(tokens, learned)] if pair.is_whole else [])

    def _add_answered(self, example: Example, sequences: Iterable[tuple[list[int], list[bool]]]) -> None:
        kept = cut = False
        for tokens, learned in sequences:
            cut = cut or any(learned[self.seq_len :])
            if any(learned[1 : self.seq_len]):
                kept, tokens = True, tokens[: self.seq_len]
                self._add(tokens, learned[: self.seq_len], len(tokens))
        if cut or not kept:
            self._note("cut" if kept else "crowded out" if cut else "empty", example)


class PairEncoder(Encoder):
    """A sequence is the source and then the target, which is marked. Each may have `seq_len` tokens."""

    def _add_group(self, examples: list[Pair]) -> None:
        sources = self.tokenizer([self._bounded(pair.source) for pair in examples], verbose=False)
        targets = self.tokenizer(text_target=[self._bounded(pair.target) for pair in examples], verbose=False)
        for pair, *sides in zip(examples, sources["input_ids"], targets["input_ids"], strict=True):
            if not pair.is_whole:
                self._note("empty", pair)
                continue
            source, target = (self._closed(side) for side in sides)
            if max(len(source), len(target)) > self.seq_len:
                self._note("cut", pair)
                # A target that is cut gets no end token, which would teach the model to stop there.
                source, target = source[:-1][: self.seq_len - 1] + source[-1:], target[: self.seq_len]
            marks = [False] * len(source) + [True] * len(target)
            self._add(source + target, marks, max(len(source), len(target)))

    def _closed(self, tokens: list[int]) -> list[int]:
        # Some tokenizers put a language's token after the end token.
        return tokens if self.tokenizer.eos_token_id in tokens[-2:] else tokens + self._closing


class LabelEncoder(Encoder):
    """Marks the tokens of type 1. `labels` has each sequence's label, and `label_places` its first use."""

    def _add_group(self, examples: list[Labelled]) -> None:
        for example in examples:
            texts = [self._bounded(text) for text in (example.text, example.text_pair) if text is not None]
            encoded = self.tokenizer(*texts, verbose=False)
            if len(encoded["input_ids"]) > self.seq_len:
                self._note("cut", example)
                encoded = self.tokenizer(*texts, truncation=True, max_length=self.seq_len)
            tokens = encoded["input_ids"][: self.seq_len]
            if not tokens or not example.text.strip():
                self._note("empty", example)
                continue
            types = encoded.get("token_type_ids", [0] * len(tokens))[: self.seq_len]
            self._add(tokens, [kind == 1 for kind in types], len(tokens))
            self.labels.append(sys.intern(example.label))
            self.label_places.setdefault(example.label, example.place)


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Cut after a line end, else before a space, where tokens hardly ever span. `chunks` has no say in it."""
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > 2 * _PIECE_CHARACTERS:
            low, high = start + _PIECE_CHARACTERS, start + 2 * _PIECE_CHARACTERS
            end = text.find("\n", low, high) + 1 or max(text.find(" ", low, high), 0) or high
            yield text[start:end]
            start = end
        text = text[start:]
    yield text
