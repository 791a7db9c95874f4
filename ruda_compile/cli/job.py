"""What the ranks of `ruda-compile train` are given, and how model and data are fitted to each other."""

import argparse
from dataclasses import dataclass
from typing import Any

import torch

from ruda_compile.cli.data.files import DataFile
from ruda_compile.cli.data.loading import Loader
from ruda_compile.cli.data.rows import Rows
from ruda_compile.cli.folders import OutputFolder
from ruda_compile.cli.models import ModelSource, checked_seq_len, own_classes, task_of, text_setting
from ruda_compile.cli.options import UsageError
from ruda_compile.cli.progress import say
from ruda_compile.cli.tasks import CLASSIFICATION


@dataclass
class Tokenized:
    tokenizer: Any
    rows: Rows
    eval_rows: Rows | None


@dataclass
class TrainingJob:
    options: argparse.Namespace
    source: ModelSource
    data: list[DataFile]
    eval_data: list[DataFile]
    out: OutputFolder
    tokenized: Tokenized | None = None

    def prepare(self) -> None:
        """Do once what every rank would repeat. A model from a function is known only on the ranks."""
        if self.source.config is not None:
            self.source.build(weights=False)  # checks the sizes, and imports the model's code
            self.tokenized = self._tokenize(self.source.config, None, self.source.task)

    def build(self) -> tuple[torch.nn.Module, Tokenized]:
        """On each rank."""
        torch.manual_seed(self.options.seed)
        model, tokenizer = self.source.build()
        config = getattr(model, "config", None)
        return model, self.tokenized or self._tokenize(config, tokenizer, self.options.task or task_of(model))

    def _tokenize(self, config: Any, tokenizer: Any, task: str) -> Tokenized:
        options = self.options
        options.task, options.seq_len = task, checked_seq_len(options.seq_len, config)
        tokenizer = self.source.tokenizer(config) if tokenizer is None else tokenizer
        vocabulary = text_setting(config, "vocab_size")
        padding = _padding_token(config, tokenizer, vocabulary)
        loader = Loader(
            task, tokenizer, options.seq_len, options.pack, vocabulary, padding, own_classes(config)
        )
        rows = loader.load(self.data, training=True)
        if task == CLASSIFICATION:
            self._set_classes(config, loader.classes, padding)
            if tokenizer.pad_token_id is None:
                tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
        return Tokenized(
            tokenizer, rows, loader.load(self.eval_data, training=False) if self.eval_data else None
        )

    def _set_classes(self, config: Any, classes: list[str], padding: int) -> None:
        say(f"{len(classes)} classes, numbered from 0: {', '.join(classes):.300}")
        if not hasattr(config, "id2label"):
            return
        if self.source.config is None and config.num_labels != len(classes):
            raise UsageError(
                f"The data has {len(classes)} classes, but {self.source.name} builds a model with "
                f"{config.num_labels}. Give it num_labels={len(classes)}."
            )
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: number for number, name in enumerate(classes)}
        config.problem_type = "single_label_classification"
        # A decoder finds each text's last token by it.
        config.pad_token_id = config.get_text_config().pad_token_id = padding


def _padding_token(config: Any, tokenizer: Any, vocabulary: int | None) -> int:
    tokens = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id)
    return next(
        (token for token in tokens if token is not None and token in range(vocabulary or len(tokenizer))), 0
    )
