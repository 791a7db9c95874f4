"""What the ranks of `ruda-compile train` are given, and how model and data are fitted to each other."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import ruda_compile as rc
from ruda_compile.cli.adapters import with_lora
from ruda_compile.cli.data.files import DataFile
from ruda_compile.cli.data.loading import Loader
from ruda_compile.cli.data.rows import Rows
from ruda_compile.cli.folders import OutputFolder
from ruda_compile.cli.interrupts import Interrupts
from ruda_compile.cli.models import (
    ModelSource,
    checked_seq_len,
    has_classifier,
    own_classes,
    task_of,
    text_setting,
)
from ruda_compile.cli.options import UsageError
from ruda_compile.cli.progress import say
from ruda_compile.cli.resuming import SavedRun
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
    saved: SavedRun | None
    interrupts: Interrupts = field(default_factory=Interrupts)
    tokenized: Tokenized | None = None
    loads_in_shards: bool = False

    @property
    def weights(self) -> str | None:
        return self.source.name if self.loads_in_shards and self.source.pretrained else None

    @property
    def merges(self) -> bool:
        """An adapter for random weights would have nothing to be loaded onto."""
        random = self.source.config is not None and not self.source.pretrained
        return bool(self.options.merge or random)

    def prepare(self) -> None:
        """Do once what every rank would repeat. A model from a function is known only on the ranks."""
        source, config = self.source, self.source.config
        if config is None:
            return
        if (
            self.options.lora
            and not self.merges
            and Path(str(source.name)).resolve() == self.out.path.resolve()
        ):
            raise UsageError("The adapter would replace the model that it is for. Give --out another folder.")
        source.build(weights=False)  # checks the sizes, and imports the model's code
        classes_before = len(own_classes(config))
        self.tokenized = self._tokenize(config, None, source.task)
        self.loads_in_shards = source.name is not None
        if source.pretrained:
            if (
                source.task == CLASSIFICATION
                and has_classifier(config)
                and config.num_labels != classes_before
            ):
                self._load_whole("gets a new head in the place of its own")
            elif not source.has_safetensors():
                self._load_whole("has no safetensors weights")

    def build(self) -> tuple[torch.nn.Module, Tokenized]:
        """On each rank. What is left on the meta device, `compile` fills shard by shard."""
        options = self.options
        torch.manual_seed(options.seed)
        # Frozen weights keep their dtype.
        dtype = torch.bfloat16 if options.lora and options.precision == "bf16" else torch.float32
        model, tokenizer = self.source.build(weights=not self.loads_in_shards, dtype=dtype)
        config = getattr(model, "config", None)
        tokenized = self.tokenized or self._tokenize(config, tokenizer, options.task or task_of(model))
        if self.weights:
            _fill_pooler(model)
        if options.lora:
            model = with_lora(model, options.lora, options.task)
        if options.quantize:
            rc.quantize(model, options.quantize)
        return model, tokenized

    def _load_whole(self, reason: str) -> None:
        say(f"{self.source.name} {reason}, so each rank loads all of it before keeping its shards.")
        self.loads_in_shards = False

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
        if self.saved is not None and rows.digest() != self.saved.rows:
            raise UsageError(
                "The data or the tokenizer has changed since the run began, so its position there is lost. "
                "Give --data the same records, or start a new run in another --out."
            )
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


def _fill_pooler(model: Any) -> None:
    """A masked language model's weights may lack the pooler that its classifier has. Stored ones prevail."""
    pooler = getattr(model.base_model, "pooler", None)
    for part in pooler.modules() if isinstance(pooler, torch.nn.Module) else ():
        if isinstance(part, torch.nn.Linear):
            part.to_empty(device="cpu").reset_parameters()
