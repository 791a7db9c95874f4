"""Chooses the initial value of each parameter and buffer: from files, the model or its initialisers."""

import copy
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.errors import CheckpointError
from ruda_compile.hf.adapters.files import read_adapter
from ruda_compile.hf.adapters.starts import AdapterStart
from ruda_compile.hf.bare import Bare, first_names, is_pretrained, tensors_of, under
from ruda_compile.hf.initialization import NoInitialiserError, has_nan, initial_values
from ruda_compile.hf.peft_settings import BASE_IN_ADAPTER, depends_on_base, trains_biases, was_loaded
from ruda_compile.hf.sources import Sources, quantisation_of, stored_tensors
from ruda_compile.quantization.bnb import FourBit
from ruda_compile.storage.lazy import Lazy, identical, in_memory

# Older checkpoints store these tables, which today's models compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def needs_seed(model: nn.Module, weights: object) -> bool:
    return weights is not None or any(tensor.is_meta for tensor in tensors_of(model).values())


class StartingValues:
    """`values` has every parameter and buffer under its first name. Only the files' headers have been read.

    `folder` holds the base. `doubts` are tensors that its files lack, or have in excess.
    """

    def __init__(self, model: nn.Module, weights: Any, seed: int) -> None:
        self._sources = Sources(model, weights)
        self.folder = self._sources.base
        self.doubts: list[str] = []
        self._model, self._seed = model, seed
        self._own: dict[str, Tensor] = dict((*model.named_parameters(), *model.named_buffers()))
        self._in_model = {name: in_memory(each) for name, each in self._own.items() if not each.is_meta}
        self._in_adapter: dict[str, Lazy] = {}
        # What the 4-bit layers are packed from, by bare key.
        self._unpacked: dict[str, Lazy] = {}
        self.values = dict(self._in_model)
        if needs_seed(model, weights):
            self._bare, self._names = Bare(model), first_names(model)
            saved = self._read_adapters()
            self._take_base(self._read_base())
            self._take_adapters(saved)
            self._refuse_overwriting_an_adapter()

    @property
    def identity(self) -> str:
        """Equal on ranks that were given the same weights, wherever each keeps them."""
        folders = filter(None, [self.folder, *self._sources.adapters.values()])
        return " and ".join(folder.digest for folder in folders) or "none"

    @property
    def local(self) -> dict[str, Lazy]:
        """The values that come from this process's model, and so might differ between ranks."""
        return {name: each for name, each in self._in_model.items() if self.values[name] is each}

    def complete(self, twin: nn.Module) -> None:
        """Give the program's weightless copy its buffers, and the generation settings of the files."""
        for name, buffer in twin.named_buffers():
            if self.values[name] is not self._in_model.get(name):
                # In place, since a module may also keep the buffer as a plain attribute.
                torch.utils.swap_tensors(buffer, self.values[name].full().to(buffer.dtype))
        if self._in_adapter:
            vars(twin)[BASE_IN_ADAPTER] = tuple(self._in_adapter)
        for part in filter(is_pretrained, twin.modules()) if self.folder else ():
            if getattr(part, "generation_config", None) is not None:
                part.generation_config = self._generation_config(part)

    def _generation_config(self, model: Any) -> Any:
        """That of the files, under whatever the user has set on the model's own."""
        assert self.folder is not None
        own, kind = model.generation_config, type(model.generation_config)
        if settings := self.folder.json("generation_config.json"):
            found = kind.from_dict(settings)
        else:
            # Older models keep them in config.json, and the model's config drops them.
            legacy = {key: each for key, each in self.folder.json("config.json").items() if each is not None}
            found = kind.from_model_config(model.config.to_dict() | legacy)
        built = vars(kind.from_model_config(model.config))
        changed = {key: each for key, each in vars(own).items() if key[0] != "_" and each != built.get(key)}
        vars(found).update(copy.deepcopy(changed))
        return found

    def _read_adapters(self) -> dict[str, Lazy]:
        saved: dict[str, Lazy] = {}
        for adapter, folder in self._sources.adapters.items():
            if self.folder is None and not self._in_model.keys() >= set(self._bare.wrapped_names.values()):
                raise CheckpointError(f"{folder.name} does not name its base. Give weights=[base, adapter].")
            own, base = read_adapter(self._model, self._bare, adapter, folder)
            saved |= own
            self._in_adapter |= base
        return saved

    def _read_base(self) -> dict[str, Lazy]:
        bare = self._bare
        stored = stored_tensors(bare, self.folder) if self.folder else {}
        is_awq = self.folder and quantisation_of(self.folder).get("quant_method") == "awq"
        if is_awq and not any(key.endswith("qzeros") for key in stored):
            raise CheckpointError(
                f"{self._source} is quantised (awq) by its config.json, but has no such layer. Check both."
            )
        stored |= self._in_adapter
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
        if wanted.is_floating_point() and found.dtype.itemsize == 1 < wanted.dtype.itemsize:
            raise CheckpointError(
                f"{key} is quantised to {found.dtype} in {self._source}, whose scales cannot be applied. "
                "Give weights= the unquantised model."
            )

    def _take_base(self, stored: dict[str, Lazy]) -> None:
        bare = self._bare
        persistent, absent = bare.model.state_dict().keys(), []
        for key, keys in bare.aliases.items():
            if key != keys[0] or key.rpartition(".")[0] in bare.packed:
                continue
            name = bare.wrapped_names[key]
            if (found := self._one_of(keys, stored)) is not None:
                self.values[name] = found
            elif key not in persistent:
                self.values[name] = self._table(key, name)
            else:
                absent.append(key)
                if name not in self.values or has_nan(self._own[name]):
                    self.values[name] = initial_values(bare.model, key, self._seed)
        used = set(bare.tensors)
        for path, layer in bare.packed.items():
            used |= self._take_packed(path, layer, stored)
        if self.folder:
            self._review(absent, [key for key in stored if key not in used])

    def _one_of(self, keys: list[str], stored: Mapping[str, Lazy]) -> Lazy | None:
        """A tied tensor may be stored under any of its names."""
        present = [key for key in keys if key in stored]
        for other in present[1:]:
            if not identical(stored[present[0]], stored[other]):
                raise CheckpointError(
                    f"The model ties {other} to {present[0]}, but they differ in {self._source}. Give each "
                    "a parameter of its own."
                )
        return stored[present[0]] if present else None

    def _table(self, key: str, name: str) -> Lazy:
        """A buffer that no file holds. After `to_empty` its memory is garbage, which need not look it."""
        own, model = self._own[name], self._bare.model
        sound = not own.is_meta and not has_nan(own)
        rebuilt_values = initial_values(model, key, self._seed)
        if sound and self.folder and is_pretrained(model):
            with suppress(NoInitialiserError):
                return in_memory(rebuilt_values.full())
        return self._in_model[name] if sound else rebuilt_values

    def _take_packed(self, path: str, layer: Any, stored: Mapping[str, Lazy]) -> set[str]:
        prefix, own = f"{path}.".lstrip("."), tensors_of(layer)
        found = under(stored, path)
        if not self.folder and any(tensor.is_meta for tensor in own.values()):
            dense = under(self._bare.tensors, path)
            found = {key: initial_values(self._bare.model, prefix + key, self._seed) for key in dense} | found
        elif not self.folder:
            if not found:
                return set()
            found = layer.unpacked({key: in_memory(tensor) for key, tensor in own.items()}) | found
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
        used = {prefix + key: each for key, each in found.items()}
        self._unpacked |= {key: each for key, each in used.items() if key in self._bare.tensors}
        return set(used)

    def _review(self, absent: list[str], surplus: list[str]) -> None:
        model = self._bare.model
        absent = _not_matching(absent, getattr(model, "_keys_to_ignore_on_load_missing", None))
        surplus = _not_matching(surplus, getattr(model, "_keys_to_ignore_on_load_unexpected", None))
        # A new head on a pretrained body is the one thing that weights are expected to lack.
        body = model.base_model if is_pretrained(model) else model
        pooler = getattr(body, "pooler", None) if is_pretrained(model) else None
        essential = set(map(id, tensors_of(body).values()))
        essential -= set(map(id, tensors_of(pooler).values() if isinstance(pooler, nn.Module) else ()))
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

    def _take_adapters(self, saved: Mapping[str, Lazy]) -> None:
        bare = self._bare
        own = bare.dense_values(self._in_model)
        new = {name: each for name, each in self.values.items() if each is not self._in_model.get(name)}
        base = own | bare.dense_values(new) | self._unpacked
        start = AdapterStart(self._model, bare, base, own, saved, self._seed)
        self.values |= start.values
        rewritten = {key: each for key, each in start.rewritten.items() if key not in self._in_adapter}
        for key, each in rewritten.items():
            path = key.rpartition(".")[0]
            if path not in bare.packed:
                self.values[bare.wrapped_names[key]] = each
            elif key in self._unpacked and not isinstance(self._unpacked[key], FourBit):
                self._take_packed(path, bare.packed[path], self._unpacked | rewritten)
            else:
                raise CheckpointError(
                    f"The adapter's initialisation changes {key}, which {self._source} holds in 4 bits. "
                    "Give weights= the unquantised model, or choose another initialisation."
                )

    def _refuse_overwriting_an_adapter(self) -> None:
        """An adapter may include tensors of the base, such as its biases, which the files would put back."""
        configs = getattr(self._model, "peft_config", {})
        unnamed = [config for adapter, config in configs.items() if adapter not in self._sources.adapters]
        loaded = list(filter(was_loaded, unnamed))
        if not self.folder or not (loaded or any(map(trains_biases, unnamed))):
            return
        held, names = self._in_model, set(self._bare.wrapped_names.values())
        names = {name for name in names if isinstance(self._own[name], nn.Parameter)}
        changed = {name for name in names if name in held and not identical(held[name], self.values[name])}
        # In a model that was built with random weights, every matrix differs.
        is_pretrained_base = any(self._own[name].dim() > 1 for name in names - changed)
        if changed and (is_pretrained_base or not all(map(self._stands_alone, loaded))):
            raise CheckpointError(
                f"weights= would replace {min(changed)}, which the model's adapter may hold or be made from. "
                "Leave weights= out, or give weights=[base, adapter]."
            )

    def _stands_alone(self, config: Any) -> bool:
        """Whether a saved adapter is known to hold nothing of its base, and to derive nothing from it."""
        model = self._bare.model
        # peft saves an embedding table with its adapter.
        tables = (model.get_input_embeddings(), model.get_output_embeddings()) if is_pretrained(model) else ()
        wrapped = [path for path, layer in self._bare.adapted.items() if hasattr(type(layer), "merge")]
        on_a_table = any(model.get_submodule(path) in tables for path in wrapped)
        return not (depends_on_base(config) or trains_biases(config) or on_a_table)

    @property
    def _source(self) -> str:
        return self.folder.name if self.folder else "the initial values"


def _not_matching(keys: list[str], patterns: Iterable[str] | None) -> list[str]:
    return [key for key in keys if not any(re.search(pattern, key) for pattern in patterns or ())]


def _listed(keys: list[str]) -> str:
    return ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
