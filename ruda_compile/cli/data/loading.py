"""From data files to rows, with a word on everything that is cut or left out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ruda_compile.cli.data.classes import choose_classes, number_labels
from ruda_compile.cli.data.encoders import CausalEncoder, Encoder, LabelEncoder, PairEncoder
from ruda_compile.cli.data.examples import Chat, Example, form_of, read_examples
from ruda_compile.cli.data.fields import CHAT, COMPLETION, LABELLED, PAIR, TEXT, Form
from ruda_compile.cli.data.files import DataFile
from ruda_compile.cli.data.rows import Rows, pack
from ruda_compile.cli.options import UsageError
from ruda_compile.cli.progress import say
from ruda_compile.cli.tasks import CAUSAL, CLASSIFICATION, SEQ2SEQ

_FORMS = {
    CAUSAL: (TEXT, COMPLETION, PAIR, CHAT),
    SEQ2SEQ: (PAIR, COMPLETION),
    CLASSIFICATION: (LABELLED,),
}
_EVENTS = {
    "cut": "Cut to --seq-len {}",
    "crowded out": "Left out, as the prompt alone fills --seq-len {}",
    "empty": "Left out, as a text or an answer is blank or has nothing to predict",
}


@dataclass
class Loader:
    """`classes` starts as the model's own. The training data may replace them, so it is loaded first."""

    task: str
    tokenizer: Any
    seq_len: int
    packed: bool = False
    vocabulary: int | None = None
    padding: int = 0
    classes: list[str] = field(default_factory=list)

    def load(self, files: Sequence[DataFile], *, training: bool) -> Rows:
        encoder = self._encoder(training)
        for file in files:
            encoder.add_all(map(self._suited, read_examples(file, self._form(file))))
        encoder.store.finish()
        self._check(encoder)
        if training and encoder.labels:
            self.classes = choose_classes(encoder.label_places, self.classes)
        numbers = number_labels(encoder.label_places, self.classes)
        return Rows(
            self.task,
            encoder.store,
            np.asarray(encoder.spans).reshape(-1, 2),
            self.padding,
            np.array([numbers[label] for label in encoder.labels], dtype=np.int64),
            "token_type_ids" in self.tokenizer.model_input_names,
            pack(encoder.sizes, self.seq_len) if self.packed else None,
        )

    def _encoder(self, training: bool) -> Encoder:
        if self.task == CAUSAL:
            return CausalEncoder(self.tokenizer, self.seq_len, full_rows=training and not self.packed)
        return (PairEncoder if self.task == SEQ2SEQ else LabelEncoder)(self.tokenizer, self.seq_len)

    def _form(self, file: DataFile) -> Form:
        form = form_of(file)
        if (self.task, form) == (CAUSAL, LABELLED):
            say(f"{file.name}: only the texts are used. To predict the labels, add --task classification.")
            return TEXT
        if form not in _FORMS[self.task]:
            needed = ", or ".join(map(_named, _FORMS[self.task]))
            raise UsageError(
                f"{file.name} has {_named(form)}, but a {self.task} model learns from records with {needed}. "
                "Give --data such records, name their fields with --field, or choose another --task."
            )
        return form

    def _suited(self, example: Example) -> Example:
        if isinstance(example, Chat) and self.task != CAUSAL:
            raise UsageError(f"{example.place}: only causal models learn from messages. Give two strings.")
        return example

    def _check(self, encoder: Encoder) -> None:
        notes = [
            f"{text.format(self.seq_len)}: {count:,} record{'s' * (count > 1)} "
            f"({'first at ' * (count > 1)}{encoder.first_places[event]})."
            for event, text in _EVENTS.items()
            if (count := encoder.counts[event])
        ]
        if not encoder.sizes:
            way_out = "Raise --seq-len." if encoder.counts["crowded out"] else "Give more text, or answers."
            raise UsageError(" ".join(["No token is left to predict.", *notes, way_out]))
        if self.vocabulary is not None and encoder.store.highest >= self.vocabulary:
            raise UsageError(
                f"The tokenizer gives token {encoder.store.highest}, but the model has only "
                f"{self.vocabulary}. Use the model's own tokenizer, or raise its vocab_size."
            )
        for note in notes:
            say(note)


def _named(form: Form) -> str:
    return " and ".join(f"`{role}`" for role in form)
