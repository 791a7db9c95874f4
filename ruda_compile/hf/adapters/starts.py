"""Gives adapters the values that peft would have given them, had it wrapped a model with its weights."""

import copy
import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ruda_compile.errors import CheckpointError
from ruda_compile.hf.adapters import parameters as adapters
from ruda_compile.hf.bare import (
    Bare,
    first_names,
    is_adapted,
    is_instance,
    like,
    shell_of,
    tensors_of,
    under,
    weightless,
)
from ruda_compile.hf.initialization import NoInitialiserError, initial_values, seeded
from ruda_compile.hf.peft_settings import configs_of, depends_on_base, rewrites_base, was_loaded
from ruda_compile.storage.lazy import Lazy, concatenated, identical, in_memory, made_whole, narrowed

Values = Mapping[str, Lazy]
_TOKENS = ("peft.tuners.trainable_tokens.layer", "TrainableTokensLayer")
# What would make peft touch more of a model than the one layer that it is shown.
_WIDER_SETTINGS = (
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "layer_replication", "ensure_weight_tying", "task_type"),
)


class AdapterStart:
    """`base` has the bare model's dense values, and `own` those that the model itself held.

    Afterwards `values` has the adapters' by name, and `rewritten` the base tensors that peft would change.
    """

    def __init__(self, model: Any, bare: Bare, base: Values, own: Values, saved: Values, seed: int) -> None:
        self.values, self.rewritten = dict(saved), dict[str, Lazy]()
        self._model, self._bare, self._base, self._own, self._seed = model, bare, dict(base), own, seed
        self._names, self._shell = first_names(model), shell_of(model, weightless)
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._in_base = {id(each) for layer in bare.layers.values() for each in _direct(layer)}
        self._refuse_restart()
        for path, layer in bare.adapted.items():
            if is_instance(layer, "peft.utils.other", "ModulesToSaveWrapper"):
                for twin in layer.modules_to_save.values():
                    self._take(twin, path, partial(under, path=path))
            elif is_instance(tokens := getattr(layer, "token_adapter", layer), *_TOKENS):
                if not tokens.tied_adapter:
                    self._take(tokens, path, partial(self._token_rows, tokens, path))
            else:
                self._start_layer(layer, path)
        for host in filter(
            lambda module: is_instance(module, "peft.peft_model", "PeftModel"), model.modules()
        ):
            for name, encoder in getattr(host, "prompt_encoder", {}).items():
                path = next(path for path, layer in bare.layers.items() if layer is host.word_embeddings)
                make = partial(_prompt_encoder, encoder, host.peft_config[name])
                self._take(encoder, path, partial(self._replayed, encoder, path, make))
        for tensor in self._open(model).values():
            if tensor.is_meta:
                raise _not_initialised(self._names[id(tensor)], "peft sets it for the model as a whole")

    def _open(self, module: nn.Module) -> dict[str, Tensor]:
        """The adapters' tensors in `module` that have no values yet, other than the model's own."""
        return {
            key: tensor
            for key, tensor in tensors_of(module).items()
            if id(tensor) not in self._in_base and self._names[id(tensor)] not in self.values
        }

    def _refuse_restart(self) -> None:
        for name, tensor in self._open(self._model).items():
            for adapter, config in configs_of(self._model, name).items():
                if tensor.is_meta and isinstance(tensor, nn.Parameter) and was_loaded(config):
                    raise CheckpointError(
                        f"The adapter {adapter!r} comes from a saved one, but peft has kept none of its "
                        "values on the meta device. To go on from it, give weights= its folder, or "
                        "weights=[base, adapter]. To start anew, wrap the model with a new config."
                    )

    def _take(self, module: nn.Module, path: str, make: Callable[[Values], Values]) -> list[str]:
        """What peft made from the model's own weights at `path`, if untouched since, follows the new ones.

        Returns the keys of the tensors that depend on those weights, but have to stay as they are.
        """
        tensors, now, stale = self._open(module), make(self._base), []
        held = {key: in_memory(each) for key, each in tensors.items() if key in now and not each.is_meta}
        made = make(self._own) if held and self._has_other_weights(path) else {}
        before = {key: in_memory(made[key].full()) for key in held if made}
        for key in filter(now.__contains__, tensors):
            if key not in held or (before and identical(held[key], before[key])):
                self.values.setdefault(self._names[id(tensors[key])], now[key])
            elif before and not identical(before[key], now[key]):
                stale.append(key)
        return stale

    def _has_other_weights(self, path: str) -> bool:
        own, base, layer = under(self._own, path), under(self._base, path), self._bare.layers[path]
        if own.keys() != base.keys() or all(own[key] is base[key] for key in own):
            return False
        if path in self._bare.packed:
            own = {key: in_memory(tensor) for key, tensor in tensors_of(layer).items()}
            base = self._bare.packed[path].packed_from(base)
        return not all(identical(own[key], base[key]) for key in own)

    def _start_layer(self, layer: Any, path: str) -> None:
        prefix, base, own = self._paths[id(layer)], under(self._base, path), under(self._own, path)
        configs = {
            adapter: config
            for key in tensors_of(layer, prefix)
            for adapter, config in configs_of(self._model, key).items()
        }
        is_new = any(each is not own.get(key) for key, each in base.items())
        if is_new and layer.merged:
            raise CheckpointError(
                f"The adapter of {path} is merged into weights that weights= would replace. Call "
                "unmerge_adapter() first, or leave weights= out."
            )
        tensors = self._open(layer)
        if not any(map(depends_on_base, configs.values())) and not getattr(layer, "lora_variant", 0):
            for name in (self._names[id(tensor)] for tensor in tensors.values() if tensor.is_meta):
                self.values[name] = initial_values(self._shell, name, self._seed)
            return
        make = partial(self._replayed, layer, path, partial(_adapted, layer, path, configs))
        if not any(map(rewrites_base, configs.values())):
            is_whole = not any(tensor.is_meta for tensor in tensors.values())
            if not (is_whole and all(map(was_loaded, configs.values()))) and self._take(layer, path, make):
                raise _of_other_weights(path)
            return
        if not is_new:
            return
        made = make(self._base)
        self.values |= {self._names[id(each)]: made[key] for key, each in tensors.items() if each.is_meta}
        for key, each in under(made, "base_layer").items():
            for alias in self._bare.aliases.get(f"{path}.{key}", ()):
                self._base[alias] = self.rewritten[alias] = each
        if not all(tensor.is_meta for tensor in tensors.values()) and self._has_other_weights(path):
            raise _of_other_weights(path)

    def _token_rows(self, layer: Any, path: str, base: Values) -> Values:
        """Trainable tokens start as their rows of the table."""
        rows = {}
        for adapter, indices in layer.token_indices.items():
            table, key = base[f"{path}.weight"], f"trainable_tokens_delta.{adapter}"
            chosen = concatenated([narrowed(table, 0, index % table.shape[0], 1) for index in indices])
            rows[f"trainable_tokens_original.{adapter}"] = chosen
            config = configs_of(self._model, f"{self._paths[id(layer)]}.{key}")[adapter]
            if getattr(config, "init_weights", True):
                rows[key] = chosen
        return rows

    def _replayed(
        self, module: nn.Module, path: str, make: Callable[[Any], nn.Module], base: Values
    ) -> Values:
        """The tensors of `module`, which `make` builds anew from the bare layer at `path` with its values."""
        shapes, values = tensors_of(module), under(base, path)
        bare_layer = self._bare.model.get_submodule(path)
        dense = tensors_of(bare_layer)
        if is_adapted(module):
            shapes |= tensors_of(bare_layer, "base_layer")
        keys = {id(tensor): key for key, tensor in dense.items()}
        wanted = [key for key, tensor in tensors_of(module).items() if id(tensor) not in self._in_base]

        def filled(tensor: Tensor) -> Tensor:
            return like(tensor, values[keys[id(tensor)]].full().to(tensor.dtype))

        def run() -> dict[str, Tensor]:
            layer = shell_of(bare_layer, filled)
            try:
                with seeded(self._seed, path), warnings.catch_warnings(action="ignore"):
                    made = tensors_of(make(layer))
                if odd := [key for key in wanted if key not in made or made[key].shape != shapes[key].shape]:
                    raise ValueError(f"{odd[0]} comes out differently")
            except Exception as error:
                raise _not_initialised(f"The adapter at {path}", str(error).rstrip(".")) from error
            return made | tensors_of(layer, "base_layer")

        return made_whole(shapes, run)


def _direct(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _adapted(original: Any, path: str, configs: Mapping[str, Any], layer: nn.Module) -> nn.Module:
    """`layer` with adapters like those of `original`. peft chooses their ranks by `path`."""
    from peft import inject_adapter_in_model

    root = parent = nn.Module()
    *parents, last = path.split(".")
    for name in parents:
        parent.add_module(name, nn.Module())
        parent = parent.get_submodule(name)
    parent.add_module(last, layer)
    parameters = [f"{path}.{name}" for name in adapters.unwrapped(original)[1]]
    for adapter, config in copy.deepcopy(configs).items():
        if getattr(config, "init_lora_weights", None) == "eva":
            raise ValueError("EVA needs the model's activations")
        vars(config).update(dict.fromkeys(vars(config).keys() & _WIDER_SETTINGS))
        config.target_modules = [] if parameters else re.escape(path)
        if parameters:
            config.target_parameters = parameters
        inject_adapter_in_model(config, root, adapter)
    return root.get_submodule(path)


def _prompt_encoder(original: Any, config: Any, embeddings: nn.Module) -> nn.Module:
    kind = type(original)
    more = [embeddings] if "word_embeddings" in inspect.signature(kind).parameters else []
    encoder: nn.Module = kind(copy.deepcopy(config), *more)
    return encoder


def _of_other_weights(path: str) -> CheckpointError:
    return CheckpointError(
        f"peft made the adapter of {path} from the model's own weights, and it would not fit those of "
        "weights=. Leave weights= out, or wrap a model on the meta device with low_cpu_mem_usage=True."
    )


def _not_initialised(what: str, why: str) -> NoInitialiserError:
    return NoInitialiserError(
        f"{what} cannot be initialised apart from the whole model ({why}). Let peft wrap a model that has "
        "its weights, and leave weights= out."
    )
