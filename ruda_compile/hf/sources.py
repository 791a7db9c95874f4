"""Resolves `weights=` to a base model's files, saved adapters, or both."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from ruda_compile.errors import CheckpointError
from ruda_compile.hf.bare import Bare, is_instance, is_pretrained
from ruda_compile.hf.conversions import from_stored
from ruda_compile.quantization.bnb import FourBit, decode_bitsandbytes
from ruda_compile.quantization.minifloats import decode_fp8, decode_mxfp4
from ruda_compile.storage.lazy import Lazy
from ruda_compile.storage.model_folders import ADAPTER_CONFIG, ModelFolder

_DECODERS = {"bitsandbytes": decode_bitsandbytes, "fp8": decode_fp8, "mxfp4": decode_mxfp4}


class Sources:
    """`adapters` has a folder for each of the model's adapters that is to be loaded, by name."""

    def __init__(self, model: nn.Module, weights: Any) -> None:
        given = weights if isinstance(weights, list | tuple) else [] if weights is None else [weights]
        if weights is not None and not (given and all(isinstance(e, str | os.PathLike) and e for e in given)):
            raise CheckpointError(f"weights={weights!r} is neither a folder nor the name of a hub model.")
        self.adapters: dict[str, ModelFolder] = {}
        self._names = list(getattr(model, "peft_config", None) or ())
        folders = list(map(ModelFolder, given))
        self.base = folders[0] if folders and folders[0].holds_model() else None
        # As in from_pretrained, an adapter that lies beside the model's own files counts.
        for folder in (folders[1:] or folders) if self.base else folders:
            if not self._assign(folder):
                if folder is not folders[0]:
                    raise CheckpointError(f"{folder.name} holds no adapter. Give weights= only one model.")
                self.base = folder
        if self.base is None and self.adapters:
            self.base = _base_of(next(iter(self.adapters.values())))

    def _assign(self, folder: ModelFolder) -> bool:
        """peft saves the adapter "default" in the folder itself, and each other one under its name."""
        free = [name for name in self._names if name not in self.adapters]
        inner = {name: folder.inside(name) for name in free if name != "default"}
        found = {name: place for name, place in inner.items() if place.file(ADAPTER_CONFIG)}
        if folder.file(ADAPTER_CONFIG):
            if others := [name for name in free if name not in found]:
                found[others[0]] = folder
            elif not found:
                raise CheckpointError(
                    f"{folder.name} holds a peft adapter, but the model has none to load it into. Wrap the "
                    "model with peft.PeftModel.from_pretrained first."
                )
        self.adapters |= found
        return bool(found)


def _base_of(adapter: ModelFolder) -> ModelFolder | None:
    settings = adapter.json(ADAPTER_CONFIG)
    if not (name := settings.get("base_model_name_or_path")):
        return None
    try:
        return ModelFolder(str(name), revision=settings.get("revision"))
    except CheckpointError as error:
        raise CheckpointError(
            f"{adapter.name} is an adapter for {name}, which is not there. Give weights=[base, adapter]."
        ) from error


def quantisation_of(folder: ModelFolder) -> dict[str, Any]:
    """The settings of a quantised checkpoint, which a composite model may keep with its text part."""
    config = folder.json("config.json")
    parts = [config, *(part for part in config.values() if isinstance(part, dict))]
    keys = ("quantization_config", "compression_config")
    found: Any = next((part[key] for part in parts for key in keys if part.get(key)), {})
    return found if isinstance(found, dict) else {"quant_method": found}


def stored_tensors(bare: Bare, folder: ModelFolder) -> dict[str, Lazy]:
    """The folder's tensors, under the bare model's names and in its layouts."""
    if not is_pretrained(bare.model):
        return _in_layouts_of(bare, _decoded(folder))
    stored = _decoded(folder, getattr(type(bare.model.config), "extra_files", ()))
    stored = from_stored(bare.model, stored, bare.model.state_dict())
    for config in getattr(bare.model, "peft_config", {}).values():
        if spans := getattr(config, "layer_replication", None):
            stored = _replicated(bare.model, stored, [at for span in spans for at in range(*span)])
    return _in_layouts_of(bare, stored)


def _decoded(folder: ModelFolder, extra_files: Iterable[str] = ()) -> dict[str, Lazy]:
    """Comes before any renaming or joining, while each weight still lies beside its scales."""
    settings = quantisation_of(folder)
    if not settings or (method := settings.get("quant_method")) == "awq":
        return folder.tensors(extra_files)
    problem = f"The weights in {folder.name} are quantised ({method or 'by an unnamed method'})"
    remedy = "Give weights= the unquantised model."
    if (decode := _DECODERS.get(str(method))) is None:
        raise CheckpointError(f"{problem}, and only awq, {', '.join(_DECODERS)} can be read. {remedy}")
    stored = folder.tensors(extra_files)
    try:
        return decode(stored, settings)
    except CheckpointError as error:
        raise CheckpointError(f"{problem}, but {str(error).rstrip('.')}. {remedy}") from error


def _in_layouts_of(bare: Bare, stored: dict[str, Lazy]) -> dict[str, Lazy]:
    """bitsandbytes stores a Conv1D's weight as a linear layer's. If it is square, no shape would tell."""
    for path, layer in bare.model.named_modules():
        weight = stored.get(f"{path}.weight")
        if isinstance(weight, FourBit) and is_instance(layer, "transformers.pytorch_utils", "Conv1D"):
            stored[f"{path}.weight"] = weight.flipped()
    return stored


def _replicated(model: nn.Module, stored: Mapping[str, Lazy], origins: list[int]) -> dict[str, Lazy]:
    """peft has made layer i a copy of layer `origins[i]`."""
    stack = next(
        f"{path}."
        for path, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and len(module) == len(origins)
        and path.rpartition(".")[2] in ("layers", "layer", "h")
    )
    moved = {key: tensor for key, tensor in stored.items() if not key.startswith(stack)}
    for key in stored.keys() - moved.keys():
        origin, _, rest = key.removeprefix(stack).partition(".")
        moved |= {f"{stack}{at}.{rest}": stored[key] for at, own in enumerate(origins) if str(own) == origin}
    return moved
