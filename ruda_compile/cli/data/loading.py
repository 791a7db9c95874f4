"""From data files to rows, with a word on everything that is cut or left out."""

import sys
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ruda_compile.cli.data.classes import choose_classes, number_labels
from ruda_compile.cli.data.encoders import (
    TEXT_GOES_ON,
    WHOLE_TEXT,
    Block,
    CausalEncoder,
    ChatSettings,
    Encoder,
    Findings,
    LabelEncoder,
    PairEncoder,
    items_of,
)
from ruda_compile.cli.data.examples import (
    RECORDS_TO_FIND_IMAGES,
    Chat,
    Example,
    FieldUse,
    Preference,
    form_of,
    read_examples,
)
from ruda_compile.cli.data.fields import CHAT, COMPLETION, LABELLED, PAIR, PREFERENCE, TEXT, Form
from ruda_compile.cli.data.held_out import HeldOut
from ruda_compile.cli.data.image_chats import Album, ImageChatEncoder, ImageRows
from ruda_compile.cli.data.preferences import PreferenceEncoder, PreferenceRows
from ruda_compile.cli.data.rows import Rows, pack
from ruda_compile.cli.data.sources import Source
from ruda_compile.cli.data.store import TokenStore, packed_marks
from ruda_compile.cli.data.workers import blocks_of
from ruda_compile.cli.progress import say, say_once
from ruda_compile.cli.tasks import CAUSAL, CLASSIFICATION, DPO, SEQ2SEQ
from ruda_compile.errors import UsageError

_FORMS = {
    CAUSAL: (TEXT, COMPLETION, PAIR, CHAT),
    SEQ2SEQ: (PAIR, COMPLETION),
    CLASSIFICATION: (LABELLED,),
    DPO: (PREFERENCE,),
}
_EVENTS = {
    "cut": "Cut to {}",
    "crowded out": "Left out, as the prompt alone fills {}",
    "images too long": "Left out, as a chat with images is not cut to {}",
    "empty": "Left out, as a text or an answer is blank or has nothing to predict",
    "unlearned": "An answer that is blank, or that opens the chat, is not learned",
    "unanswered": "The messages after the last answer are left out",
}
_SECONDS_BETWEEN_LINES = 3


@dataclass
class Loader:
    """`seq_len` is the most tokens of a record. With a `text_length`, it is the model's limit and not the
    user's choice: texts are then cut into rows of that length, and packed rows grow only as far as they must.

    `classes` starts as the model's own. The training data may replace them, so it is loaded first. That also
    sets `findings`, `uses` and `new_template`.
    """

    task: str
    tokenizer: Any
    seq_len: int
    packed: bool = False
    vocabulary: int | None = None
    padding: int = 0
    classes: list[str] = field(default_factory=list)
    text_length: int | None = None
    pads_left: bool = False
    chats: ChatSettings = field(default_factory=ChatSettings)
    processor: Any = None
    findings: Findings = field(default_factory=Findings, init=False)
    uses: dict[str, FieldUse] = field(default_factory=dict, init=False)
    new_template: str | None = field(default=None, init=False)

    def held_out(self, sources: Sequence[Source], share: float) -> HeldOut:
        return HeldOut(share, (each for source in sources for each in self._examples(source, FieldUse())))

    def load(self, sources: Sequence[Source], *, training: bool, split: HeldOut | None = None) -> Rows:
        """With a `split`, only its part for training, or the other."""
        encoder, uses = self._encoder(sources[0]), {source.name: FieldUse() for source in sources}
        examples = (example for source in sources for example in self._examples(source, uses[source.name]))
        found = _Sequences(min(self.text_length or self.seq_len, self.seq_len), training and not self.packed)
        said = time.monotonic()
        for block in blocks_of(encoder, items_of(split.part(examples, not training) if split else examples)):
            found.add(block)
            if time.monotonic() - said > _SECONDS_BETWEEN_LINES:
                name, said = next(name for name in reversed(uses) if uses[name].records), time.monotonic()
                say(f"Tokenizing {name}: {len(found.store):,} tokens so far.")
        found.store.finish()
        self._check(found)
        if training:
            self.findings, self.uses = found.findings, uses
            if isinstance(encoder, CausalEncoder) and found.findings.counts["chat"]:
                self.new_template = encoder.new_template
            if encoder.opening not in ([], [self.tokenizer.bos_token_id]):
                self.findings.note("special tokens", sources[0].name)
            if found.labels:
                self.classes = choose_classes(
                    [*found.findings.label_places, *(split.labels if split else ())], self.classes
                )
        numbers = number_labels(found.findings.label_places, self.classes)
        length = max(max(found.sizes), found.text_length if self.packed else 0)
        kind: Any = PreferenceRows if self.task == DPO else Rows
        if self.processor is not None:
            found.album.store.finish()
            kind = partial(ImageRows, album=found.album, processor=self.processor)
        rows: Rows = kind(
            self.task,
            found.store,
            np.asarray(found.spans).reshape(-1, 2),
            length,
            self.padding,
            self.pads_left,
            np.array([numbers[label] for label in found.labels], dtype=np.int64),
            self._token_types(),
            pack(found.sizes, length) if self.packed else None,
        )
        return rows

    def placeholder(self) -> Rows:
        """One short row, to compile a program that will run no data."""
        store, spans = TokenStore(), np.array([[0, 4]] * (1 + (self.task == DPO)))
        store.append(packed_marks([1] * 4, [0, 0, 1, 1]))
        store.finish()
        settings = (self.padding, self.pads_left, np.zeros(1, np.int64), self._token_types(), None)
        return (PreferenceRows if self.task == DPO else Rows)(self.task, store, spans, 4, *settings)

    def _encoder(self, source: Source) -> Encoder:
        if self.processor is not None:
            return ImageChatEncoder(self.processor, self.seq_len, self.chats, source.fields)
        if self.task in (CAUSAL, DPO):
            kind = CausalEncoder if self.task == CAUSAL else PreferenceEncoder
            return kind(self.tokenizer, self.seq_len, self.chats, source.fields)
        return (PairEncoder if self.task == SEQ2SEQ else LabelEncoder)(self.tokenizer, self.seq_len)

    def _token_types(self) -> dict[int, int] | None:
        """A mark tells type 1 from 0. XLNet and Funnel give their class token a third."""
        if self.task != CLASSIFICATION or "token_type_ids" not in self.tokenizer.model_input_names:
            return None
        pair = self.tokenizer("a", "b")
        types = zip(pair["input_ids"], pair.get("token_type_ids", ()), strict=False)
        return {token: kind for token, kind in types if kind > 1}

    def _examples(self, source: Source, use: FieldUse) -> Iterator[Example]:
        for example in read_examples(source, self._form(source), use):
            if isinstance(example, Chat) and self.task != CAUSAL:
                raise UsageError(
                    f"{example.place}: only causal models learn from messages. Give two strings."
                )
            chats = (example.chosen, example.rejected) if isinstance(example, Preference) else (example,)
            if self.processor is None and any(isinstance(own, Chat) and own.images for own in chats):
                raise UsageError(
                    f"{example.place}: it has an image, but the run is one on text. Images need "
                    "--task causal, a model for images and text, and one among the first "
                    f"{RECORDS_TO_FIND_IMAGES:,} records."
                )
            yield example

    def _form(self, source: Source) -> Form:
        form = form_of(source)
        if (self.task, form) == (CAUSAL, LABELLED):
            say_once("Only the texts are used. To predict the labels, add --task classification.")
            return TEXT
        if form not in _FORMS[self.task]:
            needed = ", or ".join(map(_named, _FORMS[self.task]))
            raise UsageError(
                f"{source.name} has {_named(form)}, but a {self.task} model learns from records with "
                f"{needed}. Give --data such records, name their fields with --field, or choose another "
                "--task."
            )
        return form

    def _check(self, found: "_Sequences") -> None:
        counts, places = found.findings.counts, found.findings.first_places
        limit = f"the model's {self.seq_len} tokens" if self.text_length else f"--seq-len {self.seq_len}"
        notes = [
            f"{text.format(limit)}: {count:,} record{'s' * (count > 1)} "
            f"({'first at ' * (count > 1)}{places[event]})."
            for event, text in _EVENTS.items()
            if (count := counts[event])
        ]
        if not found.sizes:
            longer = "Shorten the prompts." if self.text_length else "Raise --seq-len."
            way_out = (
                longer
                if counts["crowded out"] or counts["images too long"]
                else "Give more text, or answers."
            )
            raise UsageError(" ".join(["No token is left to predict.", *notes, way_out]))
        if self.vocabulary is not None and found.store.highest >= self.vocabulary:
            raise UsageError(
                f"The tokenizer gives token {found.store.highest}, but the model has only "
                f"{self.vocabulary}. Use the model's own tokenizer, or raise its vocab_size."
            )
        for note in notes:
            say(note)


class _Sequences:
    """Sequence `i` is the tokens of `store` from `spans[2 * i]` up to `spans[2 * i + 1]`.

    With `full_rows`, a long text's last row overlaps the one before it; without, rows share one token, so
    each token but the text's first is predicted exactly once.
    """

    def __init__(self, text_length: int, full_rows: bool) -> None:
        self.text_length, self._full_rows = text_length, full_rows
        self.store, self.spans, self.sizes = TokenStore(), array("q"), array("q")
        self.labels: list[str] = []
        self.album = Album()
        self.findings = Findings()
        self._start = 0

    def add(self, block: Block) -> None:
        end = len(self.store)
        for part in block.parts:
            self.store.append(part)
        self.labels += map(sys.intern, block.labels)
        self.findings.add(block.findings)
        for number, (length, size) in enumerate(zip(block.lengths, block.sizes, strict=True)):
            end += length
            if number in block.images:
                self.album.add(len(self.sizes), *block.images[number])
            if size == WHOLE_TEXT:
                self._add_text(self._start, end)
            elif size != TEXT_GOES_ON:
                self.spans.extend((self._start, end))
                self.sizes.append(size)
            self._start = self._start if size == TEXT_GOES_ON else end

    def _add_text(self, start: int, end: int) -> None:
        length = self.text_length
        firsts = [*range(start, end - 1, length - 1)]
        if self._full_rows and firsts:
            firsts = [*range(start, end - length, length), max(start, end - length)]
        for first in firsts:
            self.spans.extend((first, min(first + length, end)))
            self.sizes.append(min(length, end - first))


def _named(form: Form) -> str:
    return " and ".join(f"`{role}`" for role in form)
