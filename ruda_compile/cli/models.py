"""Turns `--model` into a configuration, a tokenizer and a model."""

import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ruda_compile.cli.built_in import BYTE_VOCABULARY, byte_tokenizer, small_moe_config
from ruda_compile.cli.options import DEFAULT_SEQ_LEN, UsageError
from ruda_compile.errors import RudaError

_FUNCTION_NAME = re.compile(r"[\w.]+:[\w.]+")
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx"}
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_MODEL_FORMS = "--model takes a hub name, a folder with a config.json, or package.module:function."


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from. It holds no weights, so it is cheap to hand to each rank."""

    name: str | None  # None: the built-in model
    config: Any  # None: `name` is a function, which has to be called to learn more
    pretrained: bool

    def build(self, *, weights: bool = True) -> tuple[torch.nn.Module, Any]:
        """The model, on the meta device if not `weights`, and the tokenizer if a function gave one."""
        if not weights:
            with torch.device("meta"):
                return self._construct()
        if not self.pretrained:
            return self._construct()
        with _explained(f"Cannot load the weights of {self.name}", "Check that they are whole."):
            return AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32), None

    def _construct(self) -> tuple[torch.nn.Module, Any]:
        if self.config is None:
            return _call(str(self.name))
        with _explained(f"Cannot build {self.name}", "Check its config.json."):
            return AutoModelForCausalLM.from_config(self.config, dtype=torch.float32), None

    def tokenizer(self, config: Any) -> Any:
        """The model's own tokenizer, else the byte tokenizer."""
        if self.name is not None and self.config is not None and _may_have_tokenizer(Path(self.name)):
            with _explained(f"Cannot load the tokenizer of {self.name}", "Check its tokenizer files."):
                tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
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
            print(f"{self.name} has weights but no tokenizer, so it gets bytes as tokens.", file=sys.stderr)
        return byte_tokenizer()


def find_model(name: str | None) -> ModelSource:
    """Check that `name` is a causal language model, without touching its weights."""
    if name is None:
        return ModelSource(None, small_moe_config(), pretrained=False)
    path = Path(name)
    if not path.exists() and _FUNCTION_NAME.fullmatch(name):
        _import_function(name)
        return ModelSource(name, None, pretrained=False)
    if path.exists() and not (path / "config.json").is_file():
        raise UsageError(f"{name} is not a folder with a config.json. {_MODEL_FORMS}")
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UsageError(f"There is no folder {name}. {_MODEL_FORMS}")
    with _explained(f"Cannot load the model {name}", _MODEL_FORMS):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    _require_causal(name, config)
    has_weights = not path.exists() or any(_WEIGHT_SUFFIXES & {*file.suffixes} for file in path.iterdir())
    return ModelSource(name, config, pretrained=has_weights)


def text_setting(config: Any, name: str) -> int | None:
    """A size from the configuration. A plain module may have neither."""
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    value = getattr(config, name, None)
    return value if isinstance(value, int) and value > 0 else None


def checked_seq_len(requested: int | None, config: Any) -> int:
    positions = text_setting(config, "max_position_embeddings")
    if requested is None:
        return min(DEFAULT_SEQ_LEN, positions or DEFAULT_SEQ_LEN)
    if positions is not None and requested > positions:
        raise UsageError(
            f"--seq-len is {requested}, but the model has {positions} positions. Use {positions} or less."
        )
    return requested


def _require_causal(name: str, config: Any) -> None:
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    # BERT has a causal class too, but a checkpoint of another class would see the tokens it predicts.
    declared = config.architectures or []
    says_otherwise = declared and not any(
        architecture == causal_class or architecture.endswith("ForCausalLM") for architecture in declared
    )
    if causal_class is None or says_otherwise or config.is_encoder_decoder:
        kind = declared[0] if declared else config.model_type
        raise UsageError(
            f"{name} is a {kind} model, and this command takes causal language models. "
            "Choose one, such as distilbert/distilgpt2."
        )


def _may_have_tokenizer(path: Path) -> bool:
    return not path.exists() or any(any(path.glob(pattern)) for pattern in _TOKENIZER_FILES)


def _import_function(name: str) -> Any:
    # An installed command, unlike `python -m`, does not look in the current folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with _explained(f"Cannot import {name}", _MODEL_FORMS):
        return pkgutil.resolve_name(name)


def _call(name: str) -> tuple[torch.nn.Module, Any]:
    remedy = "It must take no arguments and return a module, or a module and a tokenizer."
    with _explained(f"{name} failed", remedy):
        result = _import_function(name)()
    model, tokenizer = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"{name} returned {type(model).__name__}. {remedy}")
    return model, tokenizer


@contextmanager
def _explained(what: str, remedy: str) -> Iterator[None]:
    """Loaders raise errors of every type for bad files, so all of them count as bad input."""
    try:
        yield
    except RudaError:
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().split("\n\n")[0].split()).rstrip(".")
        raise UsageError(f"{what}: {cause or type(error).__name__}. {remedy}") from error
