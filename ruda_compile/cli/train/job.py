"""A training job: builds the model, and tokenizes the data for it."""

import argparse
import math
import os
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, ClassVar

import torch

import ruda_compile as rc
from ruda_compile.cli.data.corpus import Corpus, once_a_machine
from ruda_compile.cli.data.encoders import ChatSettings
from ruda_compile.cli.data.loading import Loader
from ruda_compile.cli.data.preview import preview
from ruda_compile.cli.data.rows import Rows
from ruda_compile.cli.data.sources import Source
from ruda_compile.cli.models import ModelSource, checked_seq_len, has_classifier, own_classes, task_of
from ruda_compile.cli.options import DEFAULT_SEQ_LEN, explained
from ruda_compile.cli.progress import say
from ruda_compile.cli.tasks import CLASSIFICATION, DPO
from ruda_compile.cli.train.adapters import adapter_classes, with_lora, with_saved_adapter
from ruda_compile.cli.train.interrupts import Interrupts
from ruda_compile.cli.train.options import WARMUP_SHARE
from ruda_compile.cli.train.resuming import SavedRun
from ruda_compile.cli.train.run_folder import RunFolder
from ruda_compile.cli.train.utilization import ModelFlops
from ruda_compile.errors import UsageError
from ruda_compile.hf.conventions import (
    fill_pooler,
    position_limit,
    reads_last_position,
    text_setting,
    usual_dtype,
)
from ruda_compile.hf.peft_settings import rewrites_base

TEXT_LENGTH = 2048
_LENGTH_WITHOUT_LIMIT = 1 << 17
_USUAL_BATCH_SIZE = 1024  # a larger batch has to have as many different rows


@dataclass
class TrainingJob:
    """`base` is a digest of the first weights, and `dtype` is theirs."""

    options: argparse.Namespace
    source: ModelSource
    data: list[Source]
    eval_data: list[Source]
    out: RunFolder
    saved: SavedRun | None
    interrupts: Interrupts = field(default_factory=Interrupts)
    tokenizer: Any = None
    processor: Any = None
    corpus: Corpus | None = None
    loads_in_shards: bool = False
    base: str = ""
    dtype: torch.dtype = torch.float32
    flops: ModelFlops | None = None
    trains: ClassVar[bool] = True

    @property
    def weights(self) -> list[str] | None:
        if not (self.loads_in_shards and self.source.pretrained):
            return None
        return list(dict.fromkeys(filter(None, [self.source.name, self.options.adapter])))

    @property
    def adapts(self) -> bool:
        return bool(self.options.lora or self.options.adapter)

    @property
    def merges(self) -> bool:
        """An adapter for random weights would have nothing to be loaded onto."""
        random = self.source.config is not None and not self.source.pretrained
        return bool(self.options.merge or random)

    @property
    def migrated(self) -> bool:
        return self.saved is not None and self.saved.migrated

    @property
    def start(self) -> tuple[int, int]:
        """The steps that the run has taken already, and the rows that it has drawn."""
        return (self.saved.step, self.saved.position) if self.saved else (0, 0)

    @property
    def batch_size(self) -> int:
        """Under `--epochs`, no row is drawn twice for lack of others."""
        assert self.corpus is not None
        size: int = self.options.batch_size
        return size if self.options.epochs is None else min(size, len(self.corpus.rows))

    def can_rebuild_frozen(self, model: torch.nn.Module) -> bool:
        """Whether files hold the frozen weights, so that a checkpoint need not."""
        rewritten = any(map(rewrites_base, getattr(model, "peft_config", {}).values()))
        return self.source.pretrained and not rewritten and not self.migrated

    def prepare(self, reads_data: bool) -> None:
        """Do once what every rank would repeat. A model from a function is known only on the ranks."""
        source = self.source
        if source.config is None:
            return
        if self.options.adapter and not source.pretrained:
            raise UsageError(f"The adapter needs the weights of its base, and {source.name} has none.")
        skeleton = source.build(weights=False)[0]  # checks the sizes, and imports the model's code
        if source.config.sub_configs and skeleton.config is not source.config:
            say(f"Only the text model of {source.name} is trained and saved, as {type(skeleton).__name__}.")
        self.options.task, self.loads_in_shards = self.options.task or source.task, source.name is not None
        self.processor = source.processor()
        own = self.processor and self.processor.tokenizer
        self.tokenizer = source.tokenizer(source.config, self.options.adapter) if own is None else own
        if source.pretrained:
            self._check_weights()
        if self.options.lora and not self.options.adapter:
            with_lora(source.build(weights=False)[0], self.options)  # refuses before the data is read
        if reads_data:
            self._take(self._read(skeleton), source.config)

    def build(self) -> tuple[torch.nn.Module, Corpus]:
        """Collective. What is left on the meta device, `compile` fills shard by shard."""
        options, source = self.options, self.source
        if source.config is not None and self.corpus is None:
            self._take(self._read_once(source.build(weights=False)[0]), source.config)
        torch.manual_seed(options.seed)
        # Frozen weights keep their dtype.
        dtype = torch.bfloat16 if self.adapts and options.precision == "bf16" else torch.float32
        model, tokenizer = source.build(weights=not self.loads_in_shards, dtype=dtype)
        if source.config is None:
            config = getattr(model, "config", None)
            options.task, self.dtype = (
                options.task or task_of(model),
                usual_dtype(model.parameters()) or dtype,
            )
            self.tokenizer = source.tokenizer(config) if tokenizer is None else tokenizer
            self._take(self._read_once(model), config)
        if self.weights:
            fill_pooler(model)
        if options.adapter:
            model = with_saved_adapter(model, options.adapter)
        elif options.lora:
            model = with_lora(model, options)
        if options.task == DPO and getattr(getattr(model, "config", None), "output_router_logits", False):
            say("--task dpo leaves the model's balancing loss out.")
        if options.report_to or options.peak_tflops:
            self.flops = ModelFlops.of(model)
        if options.quantize:
            rc.quantize(model, options.quantize)
        assert self.corpus is not None
        return model, self.corpus

    def _check_weights(self) -> None:
        stored = self.source.stored_weights()
        self.base, dtype = stored or ("", self.source.config.dtype)
        self.dtype = dtype if isinstance(dtype, torch.dtype) and dtype.itemsize > 1 else torch.float32
        if self.saved is not None and self.saved.base not in ("", self.base):
            raise UsageError(
                f"The run began from another base than the weights that {self.source.name} has now. Give "
                "--model the same weights, or start a new run in another --out."
            )
        if stored is None:
            self._load_whole("has no safetensors weights")

    def _load_whole(self, reason: str) -> None:
        say(f"{self.source.name} {reason}, so each rank loads all of it before keeping its shards.")
        self.loads_in_shards = False

    def _read_once(self, model: torch.nn.Module) -> Corpus:
        return once_a_machine(lambda: self._read(model), f"{os.getcwd()} {self.options} {self.data}")

    def _read(self, model: torch.nn.Module) -> Corpus:
        loader = self._loader(model)
        split = loader.held_out(self.data, self.options.eval_split) if self.options.eval_split else None
        rows = loader.load(self.data, training=True, split=split)
        self._check_same_rows(loader, rows)
        if self.saved is None and self.options.batch_size > max(_USUAL_BATCH_SIZE, len(rows)):
            raise UsageError(
                f"--batch-size is {self.options.batch_size:,} rows, but the data has only {len(rows):,}. It "
                "counts sequences, not tokens; use a smaller one."
            )
        for line in preview(loader, rows):
            say(line)
        evaluated = self.data if split else self.eval_data
        eval_rows = loader.load(evaluated, training=False, split=split) if evaluated else None
        return Corpus(rows, eval_rows, loader.classes, loader.findings.stops, loader.new_template)

    def _loader(self, model: torch.nn.Module) -> Loader:
        options, config = self.options, getattr(model, "config", None)
        vocabulary = text_setting(config, "vocab_size")
        pads_left = options.task == CLASSIFICATION and reads_last_position(model)
        if pads_left and options.pack:
            raise UsageError("This model classifies by a row's last position, so leave --pack out.")
        if self.processor is not None and options.pack:
            raise UsageError("Chats with images cannot be packed, so leave --pack out.")
        chats = ChatSettings(
            self._chat_template(),
            date.fromisoformat(options.date),
            self.source.stop_tokens(model),
            keeps_stops=self.adapts and self.source.pretrained and not self.migrated,
        )
        classes = (adapter_classes(options.adapter) if options.adapter else None) or own_classes(config)
        seq_len, text_length = self._lengths(model)
        padding = _padding_for(config, self.tokenizer, vocabulary)
        settings = (options.pack, vocabulary, padding, classes, text_length, pads_left, chats, self.processor)
        return Loader(options.task, self.tokenizer, seq_len, *settings)

    def _lengths(self, model: torch.nn.Module) -> tuple[int, int | None]:
        """The most tokens of a record, and unless the user chose that, the length of a text's rows."""
        options = self.options
        if self.migrated:
            return options.seq_len, None
        if options.seq_len is not None or not hasattr(model, "config"):
            return checked_seq_len(options.seq_len, model), None
        is_demo = options.model is None or not options.data
        return position_limit(model) or _LENGTH_WITHOUT_LIMIT, DEFAULT_SEQ_LEN if is_demo else TEXT_LENGTH

    def _chat_template(self) -> str | None:
        if (name := self.options.chat_template) is None:
            return None
        with explained(f"Cannot read {name}", "Give --chat-template a Jinja file in UTF-8."):
            return Path(name).read_text(encoding="utf-8-sig")

    def _check_same_rows(self, loader: Loader, rows: Rows) -> None:
        if self.saved is None or rows.digest() == self.saved.rows:
            return
        counts = loader.findings.counts
        if self.saved.version > 1 or not (
            counts["chat"] or counts["special tokens"] or self.options.encoding
        ):
            raise UsageError(
                "The data or the tokenizer has changed since the run began, so its position there is lost. "
                "Give --data the same records, or start a new run in another --out."
            )
        say("The run began in a release that gave this data other tokens. It goes on with those shown here.")

    def _take(self, corpus: Corpus, config: Any) -> None:
        self.corpus = corpus
        self._count_steps(len(corpus.rows))
        if corpus.template is not None:
            (self.processor or self.tokenizer).chat_template = corpus.template
        if self.options.task == CLASSIFICATION:
            is_resized = has_classifier(config) and len(own_classes(config)) != len(corpus.classes)
            self._set_classes(config, corpus.classes, corpus.rows.padding)
            if is_resized and self.weights:
                self._load_whole("gets a new head in the place of its own")

    def _count_steps(self, rows: int) -> None:
        options = self.options
        done, position = self.start
        if options.epochs is not None:
            if (left := rows_in(options.epochs, rows) - position) < 0:
                raise UsageError(
                    f"The run has taken {position / rows:.3g} epochs already. Give --epochs more."
                )
            options.steps = done + math.ceil(left / self.batch_size)
        if options.warmup is None:
            options.warmup = math.ceil(WARMUP_SHARE * options.steps)

    def _set_classes(self, config: Any, classes: list[str], padding: int) -> None:
        say(f"{len(classes)} classes, numbered from 0: {', '.join(classes):.300}")
        if self.tokenizer.pad_token_id is None:
            self.tokenizer.pad_token = self.tokenizer.convert_ids_to_tokens(padding)
        if self.options.adapter and adapter_classes(self.options.adapter) not in ([], classes):
            raise UsageError(f"The adapter in {self.options.adapter} was trained on other classes.")
        if not hasattr(config, "id2label"):
            return
        if self.source.config is None and config.num_labels != len(classes):
            raise UsageError(
                f"The data has {len(classes)} classes, but {self.source.name} builds a model with "
                f"{config.num_labels}. Give it num_labels={len(classes)}."
            )
        for part in (config, config.get_text_config()):
            part.id2label = dict(enumerate(classes))
            part.label2id = {name: number for number, name in enumerate(classes)}
            part.problem_type = "single_label_classification"
            part.pad_token_id = padding  # a decoder finds each text's last token by it


def rows_in(epochs: float, rows: int) -> int:
    return max(1, round(epochs * rows))


def _padding_for(config: Any, tokenizer: Any, vocabulary: int | None) -> int:
    tokens = (getattr(config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id)
    return next(
        (token for token in tokens if token is not None and token in range(vocabulary or len(tokenizer))), 0
    )
