"""The model as its own library builds it, with peft's wrappers off and 4-bit layers dense again."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.torch_private import own_buffers, own_modules, own_parameters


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


def like(original: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, requires_grad=False) if isinstance(original, nn.Parameter) else values


def weightless(tensor: Tensor) -> Tensor:
    stand_in = like(tensor, torch.empty_like(tensor, device="meta"))
    vars(stand_in)["_is_hf_initialized"] = True  # transformers' initialisers then skip it
    return stand_in


class Bare:
    """`model` is the bare copy, on the meta device. `adapted` and `packed` hold what stood at its paths."""

    def __init__(self, wrapped: nn.Module) -> None:
        self.adapted: dict[str, Any] = {}
        self.packed: dict[str, Any] = {}
        # The values keep the keys alive.
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self.model: Any = rebuilt(wrapped, self._stand_in, self._unwrapped)
        names = first_names(wrapped)
        behind = {id(self._stand_ins[key][1]): name for key, name in names.items() if key in self._stand_ins}
        self.tensors = tensors_of(self.model)
        # Dense weights that stand for packed ones have no name in the wrapped model.
        self.wrapped_names = {
            key: behind[id(each)] for key, each in self.tensors.items() if id(each) in behind
        }

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = tensor, weightless(tensor)
        return self._stand_ins[id(tensor)][1]

    def _unwrapped(self, module: Any, path: str) -> nn.Module:
        if is_instance(module, "peft.peft_model", "PeftModel"):
            module = module.get_base_model()
        elif is_instance(module, "peft.tuners.tuners_utils", "BaseTuner"):
            module = module.model
        while is_adapted(module):
            self.adapted.setdefault(path, module)
            module = module.base_layer if "base_layer" in own_modules(module) else module.original_module
        if is_packed(module):
            self.packed[path] = module
            module = module.dense()
        unwrapped: nn.Module = module
        return unwrapped
