"""The bare model's tensors, with 4-bit layers unpacked and adapters merged one layer at a time."""

import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.errors import RudaError, UnsupportedError
from ruda_compile.hf.adapters.parameters import is_parameter_wrapper
from ruda_compile.hf.bare import (
    Bare,
    first_names,
    is_adapted,
    is_instance,
    is_packed,
    like,
    rebuilt,
    table_of,
    tensors_of,
)
from ruda_compile.storage.lazy import Lazy, converted, made_whole


class Merger:
    """`tensors` has `model`'s parameters and buffers by name."""

    def __init__(self, model: nn.Module, bare: Bare, tensors: Mapping[str, Lazy]) -> None:
        self._model, self._bare, self._tensors, self._names = model, bare, tensors, first_names(model)

    def merged(self) -> dict[str, Lazy]:
        self._check()
        bare = self._bare
        tensors = bare.dense_values(self._tensors)
        for path, layer in bare.adapted.items():
            if not any(path.startswith(f"{outer}.") for outer in bare.adapted):
                shapes = tensors_of(bare.model.get_submodule(path), path)
                tensors |= made_whole(shapes, partial(self._merged_layer, layer, path, shapes))
        return tensors

    def _check(self) -> None:
        module: Any
        for module in self._model.modules():
            for config in getattr(module, "peft_config", {}).values():
                if config.is_prompt_learning or config.is_adaption_prompt:
                    raise _refusal("Learned prompts cannot be merged into weights")
                if getattr(config, "layer_replication", None):
                    raise _refusal("No config describes the layers that layer_replication has made")
            if is_instance(module, "peft.tuners.tuners_utils", "BaseTuner"):
                try:
                    with warnings.catch_warnings(action="ignore"):  # of ties, which the export sees to
                        module._check_merge_allowed()
                except Exception as error:
                    raise _refusal(f"peft does not merge this model ({error})") from error

    def _merged_layer(self, layer: nn.Module, path: str, shapes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """peft's own merge, on a copy of one layer that has its values."""

        def wide(original: Tensor, values: Lazy) -> Tensor:
            narrow = values.dtype.is_floating_point and values.dtype.itemsize < 4
            return like(original, (converted(values, torch.float32) if narrow else values).full())

        def with_values(tensor: Tensor) -> Tensor:
            name = self._names.get(id(tensor))
            return tensor if name is None else wide(tensor, self._tensors[name])

        def dense(module: Any, _: str) -> nn.Module:
            if not is_packed(module):
                return module
            twin: nn.Module = module.dense()
            own = {key: self._tensors[self._names[id(each)]] for key, each in tensors_of(module).items()}
            for name, values in module.unpacked(own).items():
                table, key = table_of(twin, name)
                table[key] = wide(table[key], values)
            return twin

        with torch.no_grad():
            filled = rebuilt(layer, with_values, dense)
            try:
                probe = _probe(filled)
                absorbed = rebuilt(filled, lambda same: same, _absorbed)
                if probe and not torch.allclose(absorbed.eval()(probe[0]), probe[1], 1e-3, probe[2]):
                    raise ValueError("the layer does more than a matmul, so its result would change")
            except RudaError:
                raise
            except Exception as error:
                raise _refusal(f"peft cannot merge the adapter of {path} ({error})") from error
        merged = tensors_of(absorbed, path)
        for key in merged.keys() | shapes.keys():
            if key not in merged or key not in shapes or merged[key].shape != shapes[key].shape:
                raise _refusal(f"Merging gives {path} other tensors than the model's class has, at {key}")
        return merged


def _probe(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    """An input, its result and their rounding, for a kind of `nn.Linear` that peft takes for a plain one."""
    base = layer.get_base_layer() if hasattr(type(layer), "get_base_layer") else None
    if not isinstance(base, nn.Linear) or type(base).forward is nn.Linear.forward:
        return None
    if is_parameter_wrapper(layer):
        return None
    inputs = torch.randn(4, base.in_features, dtype=base.weight.dtype, generator=torch.Generator())
    result = layer.eval()(inputs)
    return inputs, result, 1e-4 * float(result.abs().max())


def _absorbed(module: Any, _: str) -> nn.Module:
    while is_adapted(module):
        # A disabled adapter had no part in the loss.
        merge = not module.disable_adapters and not getattr(module, "merged", False)
        if hasattr(type(module), "unload_and_optionally_merge_module"):
            module = module.unload_and_optionally_merge_module(merge, False, None)
            continue
        if merge:
            module.merge()
        module = module.base_layer
    absorbed: nn.Module = module
    return absorbed


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(f"{cause}. Save the adapter alone, without merge=True.")
