"""peft's LoRA on bare parameters, such as a router's weight or a stack of experts.

Its wrappers for modules are plain torch code and need nothing here. This one reparametrises its layer on
every call, which cannot be traced, and would build each expert's whole update.
"""

import sys
from typing import Any, NamedTuple

from torch import Tensor, nn

from ruda_compile.errors import UnsupportedError
from ruda_compile.support.patches import replaced_items


class Update(NamedTuple):
    """One adapter in use on one parameter."""

    parameter: str
    adapter: str
    scale: float


def is_parameter_wrapper(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", ()))


def unwrapped(layer: Any) -> tuple[Any, dict[str, Any]]:
    """The module inside nested wrappers, and the wrapper of each adapted parameter."""
    wrappers = {}
    while is_parameter_wrapper(layer):
        wrappers[layer.parameter_name], layer = layer, layer.base_layer
    return layer, wrappers


def updates_of(wrapper: Any) -> list[Update]:
    if wrapper.merged and wrapper.disable_adapters:
        raise UnsupportedError("A merged adapter cannot be disabled. Unmerge it before compiling.")
    if wrapper.merged or wrapper.disable_adapters:
        return []
    active = (adapter for adapter in wrapper.active_adapters if adapter in wrapper.lora_A)
    return [Update(wrapper.parameter_name, adapter, float(wrapper.scaling[adapter])) for adapter in active]


def shapes_by_expert(wrapper: Any) -> dict[int, tuple[tuple[int, int, int], bool]]:
    """By id: each factor's shape with the experts first, and whether peft stores them last."""
    shapes = {}
    for adapter, rank in wrapper.r.items():
        first, second = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
        shapes[id(first)] = (wrapper.num_experts, rank, first.shape[1]), False
        shapes[id(second)] = (wrapper.num_experts, second.shape[0], rank), True
    return shapes


def factors(wrapper: Any, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """From A [E, rank, in] and B [E, out, rank], two whose product is laid out as the parameter is."""
    if getattr(wrapper, "_did_swap_in_out_features", False):
        return second, first
    return first.transpose(1, 2), second.transpose(1, 2)


def adapted_forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """What the wrapper's `forward` computes. It also works where the parameter is packed."""
    base = wrapper.get_base_layer()
    weight = getattr(base, wrapper.parameter_name)
    for _, adapter, scale in updates_of(wrapper):
        first, second = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
        if weight.dim() == 3:
            stacks = first.unflatten(0, (len(weight), -1)), second.unflatten(1, (-1, len(weight)))
            second, first = factors(wrapper, stacks[0], stacks[1].permute(2, 0, 1))
        weight = weight + (second @ first * scale).to(weight.dtype)
    with replaced_items(vars(base), {wrapper.parameter_name: weight}):
        return wrapper.base_layer(*args, **kwargs)
