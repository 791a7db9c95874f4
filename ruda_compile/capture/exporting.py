"""Writes a folder that transformers or peft loads, from tensors that are read a range at a time."""

import copy
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.capture.bare import (
    Bare,
    first_names,
    is_adapted,
    is_instance,
    is_packed,
    is_pretrained,
    like,
    rebuilt,
    table_of,
    tensors_of,
)
from ruda_compile.capture.conversions import to_stored
from ruda_compile.errors import CheckpointError, UnsupportedError
from ruda_compile.storage.lazy import Lazy, converted, forget_wholes, made_whole
from ruda_compile.storage.model_folders import ModelFolder, is_at_hand, staged, write_weights
from ruda_compile.storage.tensor_files import write_tensors

_ADAPTER_CONFIG = "adapter_config.json"


@dataclass
class Export:
    """`tensors` has `model`'s parameters and buffers by name. `source` is what `weights=` named."""

    model: Any
    tensors: Mapping[str, Lazy]
    trainable: Collection[str]
    source: str | None

    def __post_init__(self) -> None:
        self._bare, self._names = Bare(self.model), first_names(self.model)
        self.source = self.source or getattr(self._bare.model, "name_or_path", None)

    def write(self, folder: Path, tokenizer: Any, merge: bool, dtype: torch.dtype | None) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise CheckpointError(f"dtype is {dtype!r}. Give a floating torch dtype, such as torch.bfloat16.")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise CheckpointError(f"tokenizer is a {type(tokenizer).__name__}. Give a loaded tokenizer.")
        as_adapter = bool(getattr(self.model, "peft_config", None)) and not merge
        if not as_adapter and (folder / _ADAPTER_CONFIG).exists():
            raise CheckpointError(
                f"{folder} holds an adapter, which transformers would add to the weights. Use another."
            )
        try:
            with staged(folder) as staging:
                (self._write_adapters if as_adapter else self._write_model)(staging, dtype)
                if (tokenizer := self._own_tokenizer() if tokenizer is None else tokenizer) is not None:
                    tokenizer.save_pretrained(staging)
        finally:
            forget_wholes()

    def _write_model(self, folder: Path, dtype: torch.dtype | None) -> None:
        model, tensors = self._bare.model, self._dense_tensors()
        state = model.state_dict(keep_vars=True)
        followers = getattr(model, "all_tied_weights_keys", None) or {}
        # Of a tied tensor's names, transformers looks for the one that the others follow.
        keepers = {
            tensors[key]: key for key in sorted(state, key=followers.__contains__)[::-1] if key in tensors
        }
        first = set(keepers.values())
        unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
        kept = {key: tensors[key] for key in state if key in first and key not in unsaved}
        wide = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        weights = [
            key for key in kept if isinstance(state[key], nn.Parameter) and state[key].is_floating_point()
        ]
        weights = [key for key in weights if not any(re.search(pattern, key) for pattern in wide)]
        kept |= {key: converted(kept[key], dtype) for key in weights if dtype}
        if not is_pretrained(model):
            write_weights(folder, kept)
            return
        write_weights(folder, to_stored(model, kept))
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.dtype = max((kept[key].dtype for key in weights), key=lambda each: each.itemsize, default=None)
        vars(config).pop("quantization_config", None)
        if any(tensors.get(key) is not tensors.get(leader) for key, leader in followers.items()):
            # An adapter on one side of a tie has made the two differ.
            config.tie_word_embeddings = False
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
        if model.is_remote_code():
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
            config.save_pretrained(folder)

    def _dense_tensors(self) -> dict[str, Lazy]:
        """The bare model's tensors, with 4-bit layers unpacked and adapters merged."""
        bare = self._bare
        tensors = {key: self.tensors[name] for key, name in bare.wrapped_names.items()}
        for path, layer in bare.packed.items():
            tensors |= {f"{path}.{key}".lstrip("."): each for key, each in self._unpacked(layer).items()}
        if any(config.is_prompt_learning for config in getattr(self.model, "peft_config", {}).values()):
            raise UnsupportedError("Learned prompts cannot be merged into weights. Use program.save.")
        for path, layer in bare.adapted.items():
            if not any(path.startswith(f"{outer}.") for outer in bare.adapted):
                shapes = tensors_of(bare.model.get_submodule(path), path)
                tensors |= made_whole(shapes, partial(self._merged, layer, path))
        return tensors

    def _unpacked(self, layer: Any) -> dict[str, Lazy]:
        own = {key: self.tensors[self._names[id(tensor)]] for key, tensor in tensors_of(layer).items()}
        return dict(layer.unpacked(own))

    def _merged(self, layer: nn.Module, path: str) -> dict[str, Tensor]:
        """peft's own merge, on a copy of one layer that has its values."""

        def wide(original: Tensor, values: Lazy) -> Tensor:
            narrow = values.dtype.is_floating_point and values.dtype.itemsize < 4
            return like(original, (converted(values, torch.float32) if narrow else values).whole())

        def with_values(tensor: Tensor) -> Tensor:
            return (
                wide(tensor, self.tensors[self._names[id(tensor)]]) if id(tensor) in self._names else tensor
            )

        def dense(module: Any, _: str) -> nn.Module:
            if not is_packed(module):
                return module
            twin: nn.Module = module.dense()
            for name, values in self._unpacked(module).items():
                table, key = table_of(twin, name)
                table[key] = wide(table[key], values)
            return twin

        def absorbed(module: Any, _: str) -> nn.Module:
            while is_adapted(module):
                if hasattr(module, "unload_and_optionally_merge_module"):
                    module = module.unload_and_optionally_merge_module(True, False, None)
                else:
                    module.merge()
                    module = module.base_layer
            return module

        with torch.no_grad():
            return tensors_of(rebuilt(rebuilt(layer, with_values, dense), lambda same: same, absorbed), path)

    def _write_adapters(self, folder: Path, dtype: torch.dtype | None) -> None:
        from peft import get_peft_model_state_dict

        wrapped = is_instance(self.model, "peft.peft_model", "PeftModel")
        prefix, state = "" if wrapped else "base_model.model.", self.model.state_dict(keep_vars=True)
        contents = {}
        for adapter in self.model.peft_config:
            chosen = get_peft_model_state_dict(self.model, dict(state), adapter)
            if computed := [key for key, tensor in chosen.items() if id(tensor) not in self._names]:
                raise UnsupportedError(
                    f"peft computes {computed[0]} from whole weights when it saves. Use merge=True or "
                    "program.save."
                )
            contents[adapter] = {prefix + key: self._names[id(tensor)] for key, tensor in chosen.items()}
        saved = {name for names in contents.values() for name in names.values()}
        if left_out := sorted(set(self.trainable) - saved):
            raise CheckpointError(
                f"{left_out[0]} is trained, but an adapter would not hold it. Use merge=True, or name its "
                "module in the adapter's modules_to_save."
            )
        for adapter, names in contents.items():
            if Path(adapter).name != adapter or adapter == "..":
                raise CheckpointError(f"The adapter's name {adapter!r} cannot name a folder. Rename it.")
            place = folder if adapter == "default" else folder / adapter
            self._write_adapter_config(place, self.model.peft_config[adapter])
            tensors = {key: self.tensors[name] for key, name in names.items()}
            tensors |= {
                key: converted(each, dtype)
                for key, each in tensors.items()
                if dtype and each.dtype.is_floating_point
            }
            write_tensors(place / "adapter_model.safetensors", tensors, {"format": "pt"})

    def _write_adapter_config(self, folder: Path, config: Any) -> None:
        config, kind = copy.deepcopy(config), type(self._bare.model)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or self.source or None
        origin = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        config.save_pretrained(str(folder), auto_mapping_dict=None if config.task_type else origin)

    def _own_tokenizer(self) -> Any:
        """The tokenizer that lies beside the weights that the model started from, if there is one."""
        if not self.source or not is_pretrained(self._bare.model) or not is_at_hand(self.source):
            return None
        from transformers import AutoTokenizer

        try:
            source = ModelFolder(self.source)
            if source.file("tokenizer_config.json") or source.file("tokenizer.json"):
                return AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)
        except Exception as error:  # no reason to lose the weights
            warnings.warn(
                f"The tokenizer of {self.source} did not load and is not saved ({error}). Pass tokenizer=.",
                stacklevel=2,
            )
        return None
