"""Turns `--model` into a configuration, a tokenizer and a model."""

import inspect
import os
import pkgutil
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.models.auto import modeling_auto as auto

from ruda_compile.cli.built_in import BYTE_VOCABULARY, byte_tokenizer, small_moe_config
from ruda_compile.cli.options import DEFAULT_SEQ_LEN, explained
from ruda_compile.cli.progress import say
from ruda_compile.cli.tasks import CAUSAL, CLASSIFICATION, SEQ2SEQ
from ruda_compile.errors import CheckpointError, UsageError
from ruda_compile.hf.conventions import (
    position_limit,
    text_setting,
    token_list,
    usual_dtype,
)
from ruda_compile.hf.sources import quantisation_of
from ruda_compile.storage.model_folders import ModelFolder

_FUNCTION_NAME = re.compile(r"[\w.]+:[\w.]+")
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx"}
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_MODEL_FORMS = "--model takes a hub name, a folder with a config.json, or package.module:function."
_BIDIRECTIONAL = {
    "model_type": ("cpmant",),
    "attn_type": ("bi",),
    "use_bidirectional_attention": (True, "all"),
    "is_causal": (False,),
}
_LOADERS = {
    CAUSAL: (auto.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    SEQ2SEQ: (auto.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    CLASSIFICATION: (
        auto.AutoModelForSequenceClassification,
        auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    ),
}


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from. It holds no weights, so it is cheap to hand to each rank."""

    name: str | None  # None: the built-in model
    config: Any  # None: `name` is a function, which has to be called to learn more
    pretrained: bool
    task: str = CAUSAL
    images: bool = False

    @property
    def _loader(self) -> Any:
        return auto.AutoModelForImageTextToText if self.images else _LOADERS[self.task][0]

    def build(
        self, *, weights: bool = True, dtype: torch.dtype = torch.float32
    ) -> tuple[torch.nn.Module, Any]:
        """The model, on the meta device if not `weights`, and the tokenizer if a function gave one."""
        if not weights:
            with torch.device("meta"):
                return self._construct(dtype)
        if not self.pretrained:
            return self._construct(dtype)
        if quantisation_of(ModelFolder(str(self.name))):
            # transformers drops the scales of some quantised experts without a word.
            raise UsageError(
                f"{self.name} is quantised, but verify, and a classifier with a new head, load a model whole "
                "through transformers. Give the unquantised model."
            )
        with explained(f"Cannot load the weights of {self.name}", "Check that they are whole."):
            # A classifier whose classes have changed gets a new head.
            options = {"dtype": dtype, "ignore_mismatched_sizes": self.task == CLASSIFICATION}
            return self._loader.from_pretrained(self.name, config=self.config, **options), None

    def _construct(self, dtype: torch.dtype) -> tuple[torch.nn.Module, Any]:
        if self.config is None:
            return _call(str(self.name))
        with explained(f"Cannot build {self.name}", "Check its config.json."):
            return self._loader.from_config(self.config, dtype=dtype), None

    def stored_weights(self) -> tuple[str, torch.dtype | None] | None:
        """The digest and dtype of its safetensors. Fetches them, so that the ranks do not race to."""
        try:
            folder = ModelFolder(str(self.name))
            found = any(map(folder.file, _SAFETENSORS)) or any(Path(folder.name).glob("*.safetensors"))
            tensors = folder.tensors() if found else {}
        except CheckpointError as error:
            raise UsageError(f"Cannot load the weights of {self.name}: {error}") from error
        return (folder.digest, usual_dtype(tensors.values())) if tensors else None

    def stop_tokens(self, model: torch.nn.Module) -> list[int]:
        """Those at which `generate` stops, once the model is loaded."""
        stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        with suppress(CheckpointError):
            settings = ModelFolder(str(self.name)).json("generation_config.json") if self.pretrained else {}
            stops = settings.get("eos_token_id", stops)
        return token_list(stops)

    def processor(self) -> Any:
        """None unless it is to be given images."""
        if not self.images:
            return None
        remedy = "It needs its processor's files, and often `pip install pillow torchvision`."
        with explained(f"Cannot load the processor of {self.name}", remedy):
            processor = AutoProcessor.from_pretrained(self.name, trust_remote_code=False)
        if not all(hasattr(processor, part) for part in ("tokenizer", "image_processor")):
            raise UsageError(f"{self.name} has no processor for images. {remedy}")
        return processor

    def tokenizer(self, config: Any, adapter: str | None = None) -> Any:
        """That of the adapter or the model, else the byte tokenizer."""
        has_own = adapter is not None and ModelFolder(adapter).file("tokenizer_config.json")
        name = adapter if has_own else self.name
        if name is not None and self.config is not None and _may_have_tokenizer(Path(name)):
            with explained(f"Cannot load the tokenizer of {name}", "Check its tokenizer files."):
                tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            # With no files to read, transformers makes a tokenizer that knows only special tokens.
            if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
                return tokenizer
        vocabulary = text_setting(config, "vocab_size")
        if vocabulary is not None and vocabulary < BYTE_VOCABULARY:
            raise UsageError(
                f"{self.name} has no tokenizer, and its {vocabulary} tokens are too few for the byte "
                f"tokenizer. Give it a tokenizer, or a vocab_size of at least {BYTE_VOCABULARY}."
            )
        if self.pretrained:
            say(f"{self.name} has weights but no tokenizer, so it gets bytes as tokens.")
        return byte_tokenizer()


def find_model(
    name: str | None, task: str | None = None, labelled: bool = False, images: bool = False
) -> ModelSource:
    """Check that `name` is a model for `task`, without touching its weights.

    Without a task, the configuration decides. An encoder is taken as a classifier if the data is `labelled`.
    For data with `images`, the model is all of one for images and text.
    """
    if name is None:
        config = small_moe_config()
        return ModelSource(None, config, False, _checked_task("The built-in model", config, task or CAUSAL))
    path = Path(name)
    if not path.exists() and _FUNCTION_NAME.fullmatch(name):
        _import_function(name)
        return ModelSource(name, None, False, task or CAUSAL)
    if path.exists() and not (path / "config.json").is_file():
        raise UsageError(f"{name} is not a folder with a config.json. {_MODEL_FORMS}")
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UsageError(f"There is no folder {name}. {_MODEL_FORMS}")
    with explained(f"Cannot load the model {name}", _MODEL_FORMS):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    has_weights = not path.exists() or any(_WEIGHT_SUFFIXES & {*file.suffixes} for file in path.iterdir())
    if images and task in (None, CAUSAL):
        if (
            config.model_type not in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
            or config.is_encoder_decoder
        ):
            raise UsageError(
                f"The data has images, but {name} is no chat model for images and text. Choose one, such as "
                "Qwen3-VL, Gemma 3 or LLaVA, or take the images out."
            )
        return ModelSource(name, config, has_weights, CAUSAL, images=True)
    task = _checked_task(name, config, task or _usual_task(config, labelled))
    if task == CAUSAL:
        _hide_later_tokens(name, config)
    if task == SEQ2SEQ and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = getattr(config, "pad_token_id", None) or 0
    return ModelSource(name, config, has_weights, task)


def task_of(model: torch.nn.Module) -> str:
    """For a model that a function has built."""
    inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    if "Classifi" in type(inner).__name__:
        return CLASSIFICATION
    return SEQ2SEQ if "decoder_input_ids" in inspect.signature(inner.forward).parameters else CAUSAL


def has_classifier(config: Any) -> bool:
    """Of any kind, so its weights may have the name of a new head's but another shape."""
    return _declares(config, "Classification", "ForMultipleChoice")


def own_classes(config: Any) -> list[str]:
    """Those of a model that is a classifier already."""
    if not _declares(config, "ForSequenceClassification"):
        return []
    return [str(name) for _, name in sorted(config.id2label.items())]


def _declares(config: Any, *endings: str) -> bool:
    return any(name.endswith(endings) for name in getattr(config, "architectures", None) or [])


def _is_encoder(config: Any) -> bool:
    return config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _hide_later_tokens(name: str, config: Any) -> None:
    """Or else the model would see the tokens that it predicts."""
    text = config.get_text_config()
    is_encoder = _is_encoder(config) or config.model_type == "bert-generation"
    for switch in ("is_decoder", "causal") if is_encoder else ():
        if getattr(config, switch, None) is False:
            setattr(config, switch, True)
    for key, values in _BIDIRECTIONAL.items():
        if getattr(text, key, None) in values:
            raise UsageError(
                f"{name} sees the whole text at once ({key} is {getattr(text, key)!r}), so it cannot learn "
                "to predict the next token. Give it labelled texts and --task classification, or choose a "
                "causal model."
            )


def _usual_task(config: Any, labelled: bool) -> str:
    if _declares(config, "ForSequenceClassification"):
        return CLASSIFICATION
    if config.is_encoder_decoder:
        return SEQ2SEQ
    generates = _is_causal(config) and (config.architectures or not _is_encoder(config))
    return CLASSIFICATION if labelled and not generates else CAUSAL


def _is_causal(config: Any) -> bool:
    causal_class = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if causal_class is None or config.is_encoder_decoder:
        return False
    # BERT has a causal class too, but a checkpoint of another class would see the tokens it predicts.
    if not config.architectures or _declares(config, causal_class, "ForCausalLM"):
        return True
    # Of a model for images and text, such as Qwen3.5, transformers loads the part that its causal class has.
    return "text_config" in config.sub_configs and _declares(config, "ForConditionalGeneration")


def _checked_task(name: str, config: Any, task: str) -> str:
    possible = [
        each
        for each, (_, classes) in _LOADERS.items()
        if (_is_causal(config) if each == CAUSAL else config.model_type in classes)
    ]
    if task not in possible:
        kind = (config.architectures or [config.model_type])[0]
        way_out = f"It suits --task {' or '.join(possible)}, with data for that" if possible else None
        raise UsageError(
            f"{name} is a {kind} model, which is no {task} model. "
            f"{way_out or 'Choose another, such as distilbert/distilgpt2'}."
        )
    return task


def _may_have_tokenizer(path: Path) -> bool:
    return not path.exists() or any(any(path.glob(pattern)) for pattern in _TOKENIZER_FILES)


def _import_function(name: str) -> Any:
    # An installed command, unlike `python -m`, does not look in the current folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with explained(f"Cannot import {name}", _MODEL_FORMS):
        return pkgutil.resolve_name(name)


def _call(name: str) -> tuple[torch.nn.Module, Any]:
    remedy = "It must take no arguments and return a module, or a module and a tokenizer."
    with explained(f"{name} failed", remedy):
        result = _import_function(name)()
    model, tokenizer = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"{name} returned {type(model).__name__}. {remedy}")
    return model, tokenizer


def checked_seq_len(requested: int | None, model: nn.Module) -> int:
    positions = position_limit(model)
    if requested is None:
        return min(DEFAULT_SEQ_LEN, positions or DEFAULT_SEQ_LEN)
    if positions is not None and requested > positions:
        raise UsageError(
            f"--seq-len is {requested}, but the model has {positions} positions. Use {positions} or less."
        )
    return requested
