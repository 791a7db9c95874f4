"""A weightless copy of the model, and the layout that follows from its module tree."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from ruda_compile.capture.ownership import owned_parameters
from ruda_compile.capture.python_state import tensors_with_graphs
from ruda_compile.errors import CaptureError, UnsupportedError
from ruda_compile.hf.models import is_bookkeeping
from ruda_compile.ir.layout import Bucket, Layout, ParameterInfo
from ruda_compile.mesh import Mesh
from ruda_compile.quantization.layers import Packed
from ruda_compile.support.copying import Copier
from ruda_compile.support.torch_private import (
    forward_hook_tables,
    has_gradient_hooks,
    has_own_dispatch,
    own_parameters,
)
from ruda_compile.tracing.recorder import as_input

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ADAPTER_PATH = re.compile(r"\.(base_layer|lora_\w+)(\..*)?$")


def weightless_copy(model: nn.Module, precision: str) -> nn.Module:
    twin: nn.Module = copier_of(model, precision).copy_of(model)
    return twin


def copier_of(model: nn.Module, precision: str) -> Copier:
    """Has copied the model, with parameters on the meta device in the dtypes of their shards."""
    if not isinstance(model, nn.Module):
        raise CaptureError(f"The model must be a torch.nn.Module, but it is a {type(model).__name__}.")
    _refuse_shared_memory(model)
    replacements, exact = tensors_with_graphs(model), _exact_parameters(model)
    for name, parameter in model.named_parameters():
        if has_own_dispatch(parameter):
            raise CaptureError(
                f"{name} is a {type(parameter).__name__}. Compile the plain model, before anything shards it."
            )
        if has_gradient_hooks(parameter):
            raise UnsupportedError(
                f"{name} has a gradient hook, which would never run. Register it on the program's parameter "
                "after compiling."
            )
        kept = id(parameter) in exact or (precision == "bf16" and not parameter.requires_grad)
        dtype = parameter.dtype if kept else widened(parameter.dtype)
        weightless = torch.empty(parameter.shape, dtype=dtype, device="meta")
        replacements.append((parameter, as_input(nn.Parameter(weightless, parameter.requires_grad), name)))
    for name, buffer in model.named_buffers():
        device = buffer.device if buffer.is_meta else "cpu"
        values = buffer.detach().to(device, widened(buffer.dtype), copy=True).contiguous()
        replacements.append((buffer, as_input(values, name)))
    copier = Copier(model, replacements)
    twin = copier.copy_of(model)
    for layer in twin.modules():
        if isinstance(layer, Packed):
            layer.decode_as(lambda dtype: torch.bfloat16 if precision == "bf16" else widened(dtype))
    # Each trace that needs these makes them anew, so it does not matter which rank's model has run.
    tables: list[Any] = [table for _, table in forward_hook_tables(twin)][2:]
    for table in tables + list(map(vars, twin.modules())):
        for key in [key for key, value in table.items() if is_bookkeeping(key, value)]:
            del table[key]
    return copier


def _refuse_shared_memory(model: nn.Module) -> None:
    """Such parameters move together in eager, and their shards would not."""
    spans: dict[Any, list[tuple[Any, Any, str, bool]]] = {}
    for name, each in model.named_parameters():
        if each.numel() and not has_own_dispatch(each):
            last = sum((size - 1) * stride for size, stride in zip(each.shape, each.stride(), strict=True))
            start, stop = (each.itemsize * (each.storage_offset() + at) for at in (0, last + 1))
            spans.setdefault(each.untyped_storage(), []).append((start, stop, name, each.requires_grad))
    for first, second in (pair for own in spans.values() for pair in pairwise(sorted(own))):
        if second[0] < first[1] and (first[3] or second[3]):
            raise UnsupportedError(
                f"{first[2]} and {second[2]} are two parameters that share memory, which shards cannot. "
                "Tie them by assigning one nn.Parameter to both places, or give each a copy. With peft, turn "
                "ensure_weight_tying off."
            )


def _exact_parameters(model: nn.Module) -> set[int]:
    """The ids of those that modules want stored and gathered as they are, whatever the precision."""
    return {
        id(own_parameters(module).get(name))
        for module in model.modules()
        for name in getattr(module, "exact_parameters", ())
    }


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def layers_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost module lists."""
    for name, child in module.named_children():
        if name.startswith("lora_") and isinstance(child, nn.ModuleDict):
            continue
        if isinstance(module, _CONTAINERS) and not isinstance(child, _CONTAINERS):
            yield prefix + name, child
        else:
            yield from layers_of(child, f"{prefix}{name}.")


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that are worth tracing once and calling many times."""
    layers = {name: layer for name, layer in layers_of(model) if list(layer.children())}
    repeats = Counter(type(layer) for layer in layers.values())
    return {name: layer for name, layer in layers.items() if repeats[type(layer)] > 1}


def plan_layout(model: nn.Module, mesh: Mesh, precision: str) -> Layout:
    """One bucket for each layer, each expert layer, and each other module that has parameters."""
    layers, exact = dict(layers_of(model)), _exact_parameters(model)
    owned = {info.name: (layer, info) for layer, own in owned_parameters(model, mesh).items() for info in own}
    members: dict[str, list[ParameterInfo]] = {}
    for name, parameter in model.named_parameters():
        path, dtype = name.rpartition(".")[0], parameter.dtype
        # An adapter travels with the layer that it adapts.
        owner = next((own for own in _prefixes(path) if own in layers), _ADAPTER_PATH.sub("", path))
        owner, info = owned.get(name) or (owner, ParameterInfo(name, tuple(parameter.shape), dtype, dtype))
        if precision == "bf16" and parameter.is_floating_point() and id(parameter) not in exact:
            info = replace(info, compute_dtype=torch.bfloat16)
        members.setdefault(owner, []).append(replace(info, parts=mesh.tensor, stages=mesh.pipeline))
    buckets = []
    for name, infos in members.items():
        infos.sort(key=lambda info: place_in_bucket(info.name, len(info.shape)))
        ownership = infos[0].ownership
        group = mesh.axes(ownership.degree).data if ownership else mesh.shard_group
        buckets.append(Bucket(name, tuple(infos), group, ownership=ownership))
    return Layout(mesh, tuple(buckets))


def place_in_bucket(name: str, dimensions: int) -> tuple[bool, ...]:
    """Matrices of one role lie together, so that projections of one input are neighbours in memory."""
    return dimensions < 2, "lora_B." in name, "lora_A." in name


def _prefixes(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[:end]) for end in range(1, len(parts) + 1))
