"""Writes a folder that transformers or peft loads, from tensors that are read a range at a time."""

import copy
import inspect
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ruda_compile.errors import CheckpointError, UnsupportedError
from ruda_compile.hf.adapters.files import adapter_contents, adapter_folder, as_peft_finds, file_prefix
from ruda_compile.hf.adapters.merging import Merger
from ruda_compile.hf.as_loaded import declared_ties, kept_in_float32
from ruda_compile.hf.bare import Bare, is_pretrained, under
from ruda_compile.hf.conversions import to_stored
from ruda_compile.hf.peft_settings import BASE_IN_ADAPTER, is_repeatable, rewrites_base
from ruda_compile.hf.sources import stored_tensors
from ruda_compile.storage.lazy import Lazy, converted, forget_wholes, identical, in_memory
from ruda_compile.storage.model_folders import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    ModelFolder,
    staged,
    write_weights,
)
from ruda_compile.storage.tensor_files import write_tensors
from ruda_compile.support.torch_private import own_modules


@dataclass
class Export:
    """`tensors` has `model`'s parameters and buffers by name. `source` is the base that `weights=` named."""

    model: Any
    tensors: Mapping[str, Lazy]
    trainable: Collection[str]
    source: str | None

    def __post_init__(self) -> None:
        self._bare, self._origin = Bare(self.model), None
        with suppress(CheckpointError):
            name = self.source or getattr(self._bare.model, "name_or_path", None)
            self._origin = ModelFolder(name, fetch=False) if name else None

    def write(
        self, folder: Path, tokenizer: Any, merge: bool, dtype: torch.dtype | None, with_weights: bool = True
    ) -> int:
        """Gives the bytes of the weights."""
        self._with_weights, self._bytes = with_weights, 0
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise CheckpointError(f"dtype is {dtype!r}. Give a floating torch dtype, such as torch.bfloat16.")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise CheckpointError(f"tokenizer is a {type(tokenizer).__name__}. Give a loaded tokenizer.")
        as_adapter = bool(getattr(self.model, "peft_config", None)) and not merge
        self._check_neighbours(folder, as_adapter)
        if not with_weights and any(folder.glob("*.safetensors")):
            raise CheckpointError(
                f"{folder} holds weights, which a trial would replace. Use an empty folder."
            )
        try:
            with staged(folder) as staging:
                (self._write_adapters if as_adapter else self._write_model)(staging, dtype)
                if (tokenizer := self._own_tokenizer() if tokenizer is None else tokenizer) is not None:
                    tokenizer.save_pretrained(staging)
        finally:
            forget_wholes()
        return self._bytes

    def _counted(self, tensors: Mapping[str, Lazy]) -> Mapping[str, Lazy]:
        self._bytes += sum(each.nbytes for each in tensors.values())
        return tensors if self._with_weights else {}

    def _check_neighbours(self, folder: Path, as_adapter: bool) -> None:
        """transformers adds a folder's adapter to the weights that lie beside it."""
        if not as_adapter and (folder / ADAPTER_CONFIG).exists():
            raise CheckpointError(
                f"{folder} holds an adapter, which transformers would add to the weights. Use another."
            )
        is_base = self._origin is None or Path(self._origin.name).resolve() == folder.resolve()
        if as_adapter and not is_base and any(folder.glob("model*.safetensors")):
            raise CheckpointError(
                f"{folder} holds a model, which transformers would take as the adapter's base. Use another."
            )

    def _write_model(self, folder: Path, dtype: torch.dtype | None) -> None:
        model = self._bare.model
        if getattr(model, "hf_quantizer", None) is not None:
            raise UnsupportedError(
                "transformers has quantised this model, and its format cannot be written. Save an adapter, "
                "use program.save, or call the model's dequantize() before compiling."
            )
        tensors = Merger(self.model, self._bare, self.tensors).merged()
        state = model.state_dict(keep_vars=True)
        unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
        kept = {key: tensors[key] for key in state if key in tensors and key not in unsaved}
        config = copy.deepcopy(model.config) if is_pretrained(model) else None
        kept = _first_of_each(kept) if config is None else _without_followers(model, config, kept)
        weights = [
            key for key in kept if isinstance(state[key], nn.Parameter) and state[key].is_floating_point()
        ]
        weights = [key for key in weights if not kept_in_float32(model, key, dtype or torch.bfloat16)]
        kept |= {key: converted(kept[key], dtype) for key in weights if dtype}
        write_weights(folder, self._counted(kept if config is None else to_stored(model, kept)))
        if config is not None:
            widest = max((kept[key].dtype for key in weights), key=lambda each: each.itemsize, default=None)
            self._write_configs(folder, config, widest)

    def _write_configs(self, folder: Path, config: Any, dtype: torch.dtype | None) -> None:
        model = self._bare.model
        config.architectures = [type(model).__name__]
        for part in _parts_of(config):
            # A part may be loaded alone, as a composite's text model is.
            if part is config or part.dtype is not None:
                part.dtype = dtype
            for key in ("quantization_config", "transformers_weights"):
                vars(part).pop(key, None)
        if model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            settings = getattr(self.model, "generation_config", model.generation_config)
            settings.to_json_file(folder / "generation_config.json")

    def _write_adapters(self, folder: Path, dtype: torch.dtype | None) -> None:
        configs, bare = self.model.peft_config, self._bare
        found = {adapter: adapter_contents(self.model, bare, adapter, self.tensors) for adapter in configs}
        if left_out := sorted(set(self.trainable).difference(*(names for _, names in found.values()))):
            raise CheckpointError(
                f"{left_out[0]} is trained, but an adapter would not hold it. Use merge=True, or name its "
                "module in the adapter's modules_to_save."
            )
        rewritten, keys = self._rewritten_for_good(), bare.state_keys(self.model)
        dense = bare.dense_values(self.tensors)
        base = {keys[key]: dense[key] for key in (*rewritten, *self._not_in_base_files())}
        prefix = file_prefix(self.model)
        for adapter, (contents, _) in found.items():
            place, config = adapter_folder(folder, adapter), copy.deepcopy(configs[adapter])
            if rewritten and config.peft_type == "LORA":
                config.init_lora_weights = False  # the file has the changed weights
            self._write_adapter_config(place, config)
            tensors = {
                prefix + key: converted(each, dtype) if dtype and each.dtype.is_floating_point else each
                for key, each in (base | contents).items()
            }
            write_tensors(
                place / ADAPTER_WEIGHTS, self._counted(as_peft_finds(bare, config, tensors)), {"format": "pt"}
            )

    def _rewritten_for_good(self) -> list[str]:
        """The base weights that an adapter's initialisation changed, unless loading it changes them alike."""
        configs, bare = self.model.peft_config.values(), self._bare
        if not any(
            rewrites_base(config) and not (len(configs) == 1 and is_repeatable(config)) for config in configs
        ):
            return []
        layers = {path: layer for path, layer in bare.adapted.items() if "base_layer" in own_modules(layer)}
        if any(layer.merged for layer in layers.values()):
            raise UnsupportedError("The adapter is merged into weights that it must hold. Use merge=True.")
        return [f"{path}.{key}" for path in layers for key in under(bare.tensors, path)]

    def _not_in_base_files(self) -> list[str]:
        """Such as a new pooler, or a norm's running statistics. The adapter has to hold them."""
        bare, keys = self._bare, list(vars(self.model).get(BASE_IN_ADAPTER, ()))
        # The layers that transformers quantises have other tensors than those decoded from the files.
        origin = self._origin if getattr(bare.model, "hf_quantizer", None) is None else None
        try:
            stored = stored_tensors(bare, origin) if origin else None
        except CheckpointError:
            stored = None
        if stored is None:
            return keys
        constant = getattr(bare.model, "_keys_to_ignore_on_load_missing", None) or ()
        copied = tuple(
            f"{path}." for path, layer in bare.adapted.items() if "modules_to_save" in own_modules(layer)
        )
        for key, tensor in bare.model.state_dict(keep_vars=True).items():
            if key not in bare.wrapped_names or key.startswith(copied):
                continue
            found = [stored[alias] for alias in bare.aliases[key] if alias in stored]
            if isinstance(tensor, nn.Parameter):
                is_stored = any(each.shape == tensor.shape for each in found)
            else:
                is_stored = any(identical(self.tensors[bare.wrapped_names[key]], each) for each in found)
            if not is_stored and (found or not any(re.search(pattern, key) for pattern in constant)):
                keys.append(key)
        return keys

    def _write_adapter_config(self, folder: Path, config: Any) -> None:
        kind, named = type(self._bare.model), getattr(self._bare.model, "name_or_path", None)
        config.inference_mode = True
        config.base_model_name_or_path = self.source or config.base_model_name_or_path or named or None
        origin = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else origin)

    def _own_tokenizer(self) -> Any:
        """The tokenizer that lies beside the weights that the model started from, if there is one."""
        origin = self._origin
        if origin is None or not is_pretrained(self._bare.model) or not origin.file("config.json"):
            return None
        from transformers import AutoTokenizer

        try:
            source = ModelFolder(origin.name)
            if source.file("tokenizer_config.json") or source.file("tokenizer.json"):
                return AutoTokenizer.from_pretrained(source.name, trust_remote_code=False)
        except Exception as error:  # no reason to lose the weights
            warnings.warn(
                f"The tokenizer of {origin.name} did not load and is not saved ({error}). Pass tokenizer=.",
                stacklevel=2,
            )
        return None


def _first_of_each(tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    firsts = {tensor: key for key, tensor in reversed([*tensors.items()])}
    return {key: tensor for key, tensor in tensors.items() if firsts[tensor] == key}


def _without_followers(model: Any, config: Any, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Only what loading ties again may be left out. `config` stops claiming a tie that no longer holds."""
    ties = {key: leader for key, leader in declared_ties(model).items() if {key, leader} <= tensors.keys()}

    def holds(first: Lazy, second: Lazy) -> bool:
        # Merged layers are made one at a time, so they cannot be read side by side.
        return first is second or identical(in_memory(first.full()), second)

    intact = {key for key, leader in ties.items() if holds(tensors[key], tensors[leader])}
    if len(intact) < len(ties):
        # To T5 and its kin the setting also means a scale. Loading keeps apart what differs all the same.
        untied = type(config).from_dict(config.to_dict() | {"tie_word_embeddings": False})
        if not untied.tie_word_embeddings and not _forward_reads(model, "tie_word_embeddings"):
            config.tie_word_embeddings, intact = False, set()
    return {key: tensor for key, tensor in tensors.items() if key not in intact}


def _forward_reads(model: nn.Module, attribute: str) -> bool:
    forwards = {inspect.unwrap(type(module).forward) for module in model.modules()}
    return any(attribute in forward.__code__.co_names for forward in filter(inspect.isfunction, forwards))


def _parts_of(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if hasattr(part := getattr(config, key, None), "sub_configs"):
            yield from _parts_of(part)
