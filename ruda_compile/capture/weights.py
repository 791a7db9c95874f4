"""Where each parameter and buffer gets its first values: from files, the model itself or its initialisers."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.capture.bare import (
    Bare,
    first_names,
    is_instance,
    is_pretrained,
    rebuilt,
    tensors_of,
    weightless,
)
from ruda_compile.capture.conversions import from_stored
from ruda_compile.capture.initial import NoInitialiserError, has_nan, initial_values
from ruda_compile.errors import CheckpointError
from ruda_compile.storage.lazy import Lazy, in_memory
from ruda_compile.storage.model_folders import ModelFolder

# Older checkpoints store these tables, which today's models compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def needs_seed(model: nn.Module, weights: object) -> bool:
    return weights is not None or any(tensor.is_meta for tensor in tensors_of(model).values())


class StartingValues:
    """`values` has every parameter and buffer under its first name. Only the files' headers have been read.

    `doubts` are what the user should hear about: tensors that the files lack, or have in excess.
    """

    def __init__(self, model: nn.Module, weights: Any, seed: int) -> None:
        if not isinstance(weights, str | os.PathLike | None) or weights == "":
            raise CheckpointError(f"weights={weights!r} is neither a folder nor the name of a hub model.")
        self.folder = None if weights is None else ModelFolder(weights)
        self.doubts: list[str] = []
        self._model, self._seed = model, seed
        self._own: dict[str, Tensor] = dict((*model.named_parameters(), *model.named_buffers()))
        self._in_model = {name: in_memory(each) for name, each in self._own.items() if not each.is_meta}
        self.values = dict(self._in_model)
        if needs_seed(model, weights):
            self._bare, self._names = Bare(model), first_names(model)
            self._take_base(self._read() if self.folder else {})
            self._take_adapters()

    @property
    def identity(self) -> str:
        """Equal on ranks that were given the same weights, wherever each keeps them."""
        return self.folder.digest if self.folder else "none"

    @property
    def local(self) -> dict[str, Lazy]:
        """The values that come from this process's model, and so might differ between ranks."""
        return {name: each for name, each in self._in_model.items() if self.values[name] is each}

    def complete(self, copy: nn.Module) -> None:
        """Give the program's weightless copy its buffers, and the generation settings of the files."""
        for name, buffer in copy.named_buffers():
            if self.values[name] is not self._in_model.get(name):
                # In place, since a module may also keep the buffer as a plain attribute.
                torch.utils.swap_tensors(buffer, self.values[name].whole().to(buffer.dtype))
        settings = self.folder.json("generation_config.json") if self.folder else {}
        for part in filter(is_pretrained, copy.modules()) if settings else ():
            own: Any = getattr(part, "generation_config", None)
            if own is not None and own == type(own).from_model_config(part.config):
                part.generation_config = type(own).from_dict(settings)

    def _read(self) -> dict[str, Lazy]:
        assert self.folder is not None
        bare = self._bare
        if (method := self.folder.json("config.json").get("quantization_config")) and not bare.packed:
            method = method.get("quant_method") if isinstance(method, dict) else method
            raise CheckpointError(
                f"The weights in {self.folder.name} are quantised ({method}), but the model's layers are "
                "not. Give weights= the unquantised model."
            )
        stored = self.folder.tensors()
        if is_pretrained(bare.model):
            stored = from_stored(bare.model, stored, bare.model.state_dict())
        for key, tensor in stored.items():
            if key in bare.tensors:
                self._check_fit(key, tensor, bare.tensors[key])
        return stored

    def _check_fit(self, key: str, found: Lazy, wanted: Tensor) -> None:
        if found.shape != tuple(wanted.shape) or found.dtype.is_floating_point != wanted.is_floating_point():
            raise CheckpointError(
                f"{key} is {found.dtype} {list(found.shape)} in {self._source}, but {wanted.dtype} "
                f"{list(wanted.shape)} in the model. Build the model from the config of these weights."
            )

    def _take_base(self, stored: dict[str, Lazy]) -> None:
        bare = self._bare
        aliases: dict[int, list[str]] = {}
        for key, tensor in bare.tensors.items():
            aliases.setdefault(id(tensor), []).append(key)
        persistent, absent = bare.model.state_dict().keys(), []
        for keys in aliases.values():
            if keys[0].rpartition(".")[0] in bare.packed:
                continue
            name = bare.wrapped_names[keys[0]]
            if (found := self._one_of(keys, stored)) is not None:
                self.values[name] = found
            elif keys[0] not in persistent:
                self.values[name] = self._table(keys[0], name)
            else:
                absent.append(keys[0])
                if name not in self.values:
                    self.values[name] = initial_values(bare.model, keys[0], self._seed)
        used = set(bare.tensors)
        for path, layer in bare.packed.items():
            used |= self._take_packed(path, layer, stored)
        if self.folder:
            self._review(absent, [key for key in stored if key not in used])

    def _one_of(self, keys: list[str], stored: Mapping[str, Lazy]) -> Lazy | None:
        """A tied tensor may be stored under any of its names."""
        present = [key for key in keys if key in stored]
        for other in present[1:]:
            pairs = zip(stored[present[0]].chunks(), stored[other].chunks(), strict=True)
            if not all(torch.equal(first, second.to(first.dtype)) for first, second in pairs):
                raise CheckpointError(
                    f"The model ties {other} to {present[0]}, but they differ in {self._source}. Untie them, "
                    "for example with tie_word_embeddings=False."
                )
        return stored[present[0]] if present else None

    def _table(self, key: str, name: str) -> Lazy:
        """A buffer that no file holds. After `to_empty` its memory is garbage, which need not look it."""
        own, model = self._own[name], self._bare.model
        sound = not own.is_meta and not has_nan(own)
        rebuilt_values = initial_values(model, key, self._seed)
        if sound and self.folder and is_pretrained(model):
            with suppress(NoInitialiserError):
                return in_memory(rebuilt_values.whole())
        return self._in_model[name] if sound else rebuilt_values

    def _take_packed(self, path: str, layer: Any, stored: Mapping[str, Lazy]) -> set[str]:
        prefix, own = f"{path}.".lstrip("."), tensors_of(layer)
        found = {key.removeprefix(prefix): each for key, each in stored.items() if key.startswith(prefix)}
        if not self.folder:
            if not any(tensor.is_meta for tensor in own.values()):
                return set()
            dense = tensors_of(self._bare.model.get_submodule(path))
            found = {key: initial_values(self._bare.model, prefix + key, self._seed) for key in dense}
        try:
            packed = layer.packed_from(found)
            for key, tensor in own.items():
                if key in packed or tensor.is_meta:
                    self._check_fit(prefix + key, packed[key], tensor)
                    self.values[self._names[id(tensor)]] = packed[key]
        except KeyError as error:
            raise CheckpointError(
                f"{self._source} lacks {prefix}{error.args[0]}. The weights are incomplete, or of another "
                "model."
            ) from error
        return {prefix + key for key in found}

    def _review(self, absent: list[str], surplus: list[str]) -> None:
        model = self._bare.model
        absent = _not_matching(absent, getattr(model, "_keys_to_ignore_on_load_missing", None))
        surplus = _not_matching(surplus, getattr(model, "_keys_to_ignore_on_load_unexpected", None))
        # A new head on a pretrained body is the one thing that weights are expected to lack.
        body = tensors_of(model.base_model if is_pretrained(model) else model).values()
        essential = set(map(id, body))
        lacking = [
            key
            for key in absent
            if id(self._bare.tensors[key]) in essential and self._own[self._bare.wrapped_names[key]].is_meta
        ]
        if lacking or len(absent) == len(model.state_dict()):
            raise CheckpointError(
                f"{self._source} lacks {_listed(lacking or absent)}. The weights are incomplete, or of "
                "another model. If a part is meant to be new, give it values before compiling."
            )
        if absent:
            self.doubts.append(f"{self._source} lacks {_listed(absent)}, which will start untrained.")
        if surplus := _not_matching(surplus, _OBSOLETE):
            self.doubts.append(f"The model has no place for {_listed(surplus)} of {self._source}.")

    def _take_adapters(self) -> None:
        for layer in self._bare.adapted.values():
            if is_instance(layer, "peft.utils.other", "ModulesToSaveWrapper"):
                # peft trains a copy of the module, which starts equal to it.
                originals = tensors_of(layer.original_module)
                for copy in layer.modules_to_save.values():
                    for key, tensor in tensors_of(copy).items():
                        if tensor.is_meta or self.folder:
                            self.values[self._names[id(tensor)]] = self.values[
                                self._names[id(originals[key])]
                            ]
        if unset := [name for name in self._own if name not in self.values]:
            shell = rebuilt(self._model, weightless, lambda module, _: module)
            self.values |= {name: initial_values(shell, name, self._seed) for name in unset}

    @property
    def _source(self) -> str:
        return self.folder.name if self.folder else "the initial values"


def _not_matching(keys: list[str], patterns: Iterable[str] | None) -> list[str]:
    return [key for key in keys if not any(re.search(pattern, key) for pattern in patterns or ())]


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
