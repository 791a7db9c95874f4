"""Finds the layers of a model that LoRA can adapt, under the names that peft matches."""

import re
from typing import Any

from torch import nn

from ruda_compile.errors import UsageError

_ALL_LINEAR = "all-linear"
# Such layers inherit from `nn.Linear`, but give other results than an adapter could be added to.
_NO_PLAIN_MATMUL = re.compile("Router|Grouped")


def lora_targets(model: Any, names: list[str] | None, head: list[str]) -> dict[str, Any]:
    """Experts are bare parameters, which peft finds by itself in only some models."""
    if names == [_ALL_LINEAR]:
        return {"target_modules": _ALL_LINEAR}
    experts = [
        f"{path}.{name}"
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "Expert" in type(module).__name__ and parameter.dim() == 3 and not name.endswith("bias")
    ]
    linear = _linear_layers(model, head)
    if names is None:
        modules, parameters = linear, experts
    else:
        leaves = [
            path for path, module in model.named_modules() if getattr(module, "weight", None) is not None
        ]
        modules, parameters = [], []
        for name in names:
            own = linear if name == _ALL_LINEAR else [path for path in leaves if _ends(path, name)]
            bare = [path for path in experts if _ends(path, name) or _ends(path.rpartition(".")[0], name)]
            if not own and not bare:
                known = sorted({path.rpartition(".")[2] for path in linear} | {"experts" for _ in experts})
                raise UsageError(f"The model has no layer {name!r}. --lora-targets takes {', '.join(known)}.")
            modules, parameters = modules + own, parameters + bare
    everything = [*dict(model.named_modules()), *dict(model.named_parameters())]
    return {
        "target_modules": _shortened(modules, everything),
        "target_parameters": _shortened(parameters, everything) or None,
    }


def _linear_layers(model: Any, head: list[str]) -> list[str]:
    """Those whose adapter would take effect. Mamba reads some layers' weights, and never calls them."""
    from transformers.pytorch_utils import Conv1D

    output = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    paths = []
    for path, module in model.named_modules():
        parent, _, name = path.rpartition(".")
        is_plain = isinstance(module, Conv1D) or (
            isinstance(module, nn.Linear) and not _NO_PLAIN_MATMUL.search(type(module).__name__)
        )
        in_head = module is output or any(f".{part}." in f".{path}." for part in head)
        if is_plain and not in_head and not _is_bypassed(model.get_submodule(parent), name):
            paths.append(path)
    return paths


def _is_bypassed(parent: nn.Module, name: str) -> bool:
    if isinstance(parent, nn.MultiheadAttention):
        return True
    is_mamba = hasattr(parent, "A_log") and ("Mixer" in type(parent).__name__ or hasattr(parent, "dt_proj"))
    return is_mamba and name in ("out_proj", "dt_proj")


def _shortened(paths: list[str], everything: list[str]) -> list[str]:
    """The shortest ends of `paths` that peft matches to nothing else."""
    chosen = set(paths)
    taken = {end for path in everything if path not in chosen for end in _ends_of(path)}
    return sorted({next((end for end in _ends_of(path) if end not in taken), path) for path in paths})


def _ends_of(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts))) if not parts[start].isdecimal()]


def _ends(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")


def head_of(model: Any) -> list[str]:
    """It may be new, so an adapter is of no use without it."""
    parts = [
        name for name, part in model.named_children() if part is not model.base_model and [*part.parameters()]
    ]
    return parts + ["pooler"] * (getattr(model.base_model, "pooler", None) is not None)
