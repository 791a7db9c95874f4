"""Refuses adapters and merges that peft applied wrongly to layers that were already packed."""

from typing import Any

from torch import nn

from ruda_compile.errors import UnsupportedError
from ruda_compile.hf.adapters import parameters
from ruda_compile.hf.bare import Bare, is_packed
from ruda_compile.hf.peft_settings import rewrites_base


def note_adapters(model: nn.Module, paths: list[str]) -> None:
    """Record on the layers that are being packed which adapters their weights already account for."""
    bare, known = Bare(model), frozenset(_configs(model))
    for path in paths:
        vars(bare.layers[path])["packed_with"] = known, _merged(bare, path)


def refuse_late_adapters(model: nn.Module) -> None:
    """peft writes to a packed layer's `weight`, which is a copy, and finds no parameter of that name."""
    configs = _configs(model)
    if not configs or not any(map(is_packed, model.modules())):
        return
    bare = Bare(model)
    for path, layer in bare.packed.items():
        known, merged = vars(layer).get("packed_with", ((), frozenset()))
        if _merged(bare, path) != merged:
            raise UnsupportedError(
                f"peft cannot merge into or unmerge from {path}, which is packed. Leave the adapter as it "
                "was at rc.quantize, and use save_pretrained(merge=True)."
            )
        wrapped = parameters.unwrapped(bare.adapted.get(path))[1]
        keys = [f".{path}.{name}" for name in layer.packed_weights if name not in wrapped]
        for config in (config for adapter, config in configs.items() if adapter not in known):
            targets = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
            if any(key.endswith(targets) for key in keys) or (path in bare.adapted and rewrites_base(config)):
                raise UnsupportedError(
                    f"peft could not adapt {path} as its config asks, since it was already packed. Call "
                    "rc.quantize after adding the adapter."
                )


def _configs(model: nn.Module) -> dict[str, Any]:
    tables = (vars(module).get("peft_config") or {} for module in model.modules())
    return {adapter: config for table in tables for adapter, config in table.items()}


def _merged(bare: Bare, path: str) -> frozenset[str]:
    return frozenset(getattr(bare.adapted.get(path), "merged_adapters", ()))
