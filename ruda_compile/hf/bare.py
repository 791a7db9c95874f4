"""The unwrapped model: without peft's wrappers, and with 4-bit layers dense."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ruda_compile.storage.lazy import Lazy
from ruda_compile.support.copying import Copier
from ruda_compile.support.torch_private import (
    own_buffers,
    own_modules,
    own_parameters,
)

Value = TypeVar("Value")
# peft's wrappers that keep what they wrap as `model`.
_HOLDERS = (
    ("peft.tuners.tuners_utils", "BaseTuner"),
    ("peft.tuners.adaption_prompt.layer", "_BaseAdaptedAttention"),
)


def is_instance(module: nn.Module, library_module: str, class_name: str) -> bool:
    """Without importing a library that the model does not use."""
    return isinstance(module, getattr(sys.modules.get(library_module), class_name, ()))


def is_pretrained(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_adapted(module: nn.Module) -> bool:
    """Whether peft has put `module` in the place of one of the model's layers."""
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer") or is_instance(
        module, "peft.utils.other", "AuxiliaryTrainingWrapper"
    )


def is_packed(module: nn.Module) -> bool:
    """A 4-bit layer has `dense()`, `packed_from(stored)` and `unpacked(own)`."""
    return hasattr(type(module), "packed_from")


def tensors_of(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Parameters and buffers. A tied one is listed under each of its names."""
    return {
        **dict(module.named_parameters(prefix, remove_duplicate=False)),
        **dict(module.named_buffers(prefix, remove_duplicate=False)),
    }


def first_names(module: nn.Module) -> dict[int, str]:
    """The name that a program knows each parameter and buffer by, by its id."""
    return {id(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())}


def under(named: Mapping[str, Value], path: str) -> dict[str, Value]:
    """What lies in the module at `path`, by its names there."""
    prefix = f"{path}.".lstrip(".")
    return {key.removeprefix(prefix): each for key, each in named.items() if key.startswith(prefix)}


def table_of(root: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    """The live table that holds a parameter or buffer, and its key there."""
    path, _, key = name.rpartition(".")
    owner = root.get_submodule(path)
    return own_parameters(owner) if key in own_parameters(owner) else own_buffers(owner), key


def rebuilt(
    module: nn.Module,
    tensor_for: Callable[[Tensor], Tensor],
    module_for: Callable[[nn.Module, str], nn.Module],
    path: str = "",
) -> nn.Module:
    """A copy of the module tree with other tensors and modules, which shares all remaining attributes."""
    module = module_for(module, path)
    twin = object.__new__(type(module))
    vars(twin).update(
        {
            key: copy.copy(value) if isinstance(value, dict | set | list) else value
            for key, value in vars(module).items()
        }
    )
    for table in (own_parameters(twin), own_buffers(twin)):
        table.update({key: tensor_for(value) for key, value in table.items() if value is not None})
    for name, child in own_modules(module).items():
        if child is not None:
            own_modules(twin)[name] = rebuilt(child, tensor_for, module_for, f"{path}.{name}".lstrip("."))
    return twin


def shell_of(module: nn.Module, tensor_for: Callable[[Tensor], Tensor]) -> Any:
    """A copy of the module tree with other tensors, which peft may change as it likes."""
    shell, copies = rebuilt(module, tensor_for, lambda same, _: same), dict[int, Any]()
    for part in shell.modules():
        for key in vars(part).keys() & {"peft_config", "_peft_config"}:
            vars(part)[key] = copy.deepcopy(vars(part)[key], copies)
    return shell


def twin_of(model: nn.Module) -> nn.Module:
    """A copy whose layers may be changed. It shares the model's tensors and configs."""
    twin: nn.Module = Copier(model, []).copy_of(model)
    return twin


def like(original: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, requires_grad=False) if isinstance(original, nn.Parameter) else values


def weightless(tensor: Tensor) -> Tensor:
    stand_in = like(tensor, torch.empty_like(tensor, device="meta"))
    vars(stand_in)["_is_hf_initialized"] = True  # transformers' initialisers then skip it
    return stand_in


class Bare:
    """`model` is the bare copy, on the meta device, whose tensors are known by their keys in it.

    By path, `layers` has the wrapped model's own modules, `adapted` the wrappers around some of them, and
    `packed` the 4-bit ones.
    """

    def __init__(self, wrapped: nn.Module) -> None:
        self.layers: dict[str, nn.Module] = {}
        self.adapted: dict[str, Any] = {}
        self.packed: dict[str, Any] = {}
        # The values keep the keys alive.
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self.model: Any = rebuilt(wrapped, self._stand_in, self._unwrapped)
        self._names = names = first_names(wrapped)
        behind = {id(self._stand_ins[key][1]): name for key, name in names.items() if key in self._stand_ins}
        self.tensors = tensors_of(self.model)
        # Dense weights that stand for packed ones have no name in the wrapped model.
        self.wrapped_names = {
            key: behind[id(each)] for key, each in self.tensors.items() if id(each) in behind
        }
        groups: dict[int, list[str]] = {}
        # All keys of each tensor, its own included.
        self.aliases = {key: groups.setdefault(id(each), []) for key, each in self.tensors.items()}
        for key, group in self.aliases.items():
            group.append(key)

    def place_of(self, key: str) -> tuple[dict[str, Any], str]:
        """The wrapped model's live table that holds the tensor, and its key there."""
        path, _, leaf = key.rpartition(".")
        return table_of(self.layers[path], leaf)

    def state_keys(self, wrapped: nn.Module) -> dict[str, str]:
        """Each tensor's key in the wrapped model's state dict, or the one that it would have if dense."""
        paths = {id(module): path for path, module in reversed([*wrapped.named_modules()])}
        parts = {key: key.rpartition(".") for key in self.tensors}
        return {
            key: f"{paths[id(self.layers[at])]}.{leaf}".lstrip(".") for key, (at, _, leaf) in parts.items()
        }

    def dense_values(self, values: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """From whichever of the wrapped model's tensors `values` has, by name."""
        dense = {key: values[name] for key, name in self.wrapped_names.items() if name in values}
        for path, layer in self.packed.items():
            names = {key: self._names[id(each)] for key, each in tensors_of(layer).items()}
            if all(name in values for name in names.values()):
                own = layer.unpacked({key: values[name] for key, name in names.items()})
                dense |= {f"{path}.{key}".lstrip("."): each for key, each in own.items()}
        return dense

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = tensor, weightless(tensor)
        return self._stand_ins[id(tensor)][1]

    def _unwrapped(self, module: Any, path: str) -> nn.Module:
        if is_instance(module, "peft.peft_model", "PeftModel"):
            module = module.get_base_model()
        elif is_instance(module, "peft.mixed_model", "PeftMixedModel"):
            module = module.base_model.model
        elif any(is_instance(module, *kind) for kind in _HOLDERS):
            module = module.model
        while is_adapted(module):
            self.adapted.setdefault(path, module)
            module = module.base_layer if "base_layer" in own_modules(module) else module.original_module
        self.layers[path] = module
        if is_packed(module):
            self.packed[path] = module
            module = module.dense()
        unwrapped: nn.Module = module
        return unwrapped


def is_config(value: Any) -> bool:
    return is_instance(value, "transformers.configuration_utils", "PreTrainedConfig")
