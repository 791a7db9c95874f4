"""A weightless copy of the model, and the layout that follows from its module tree."""

import copy
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from ruda_compile.capture.ownership import owned_parameters
from ruda_compile.capture.python_state import without_graphs
from ruda_compile.errors import CaptureError, UnsupportedError
from ruda_compile.ir.layout import Bucket, Layout, ParameterInfo
from ruda_compile.mesh import Mesh
from ruda_compile.quantization.layers import Packed
from ruda_compile.torch_private import has_backward_hooks, own_parameters
from ruda_compile.tracing.recorder import as_input

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_ADAPTER_PATH = re.compile(r"\.(base_layer|lora_\w+)(\..*)?$")


def weightless_copy(model: nn.Module, precision: str) -> nn.Module:
    """The model with parameters on the meta device, in the dtypes that their shards are stored in."""
    if not isinstance(model, nn.Module):
        raise CaptureError(f"The model must be a torch.nn.Module, but it is a {type(model).__name__}.")
    for name, module in model.named_modules():
        if has_backward_hooks(module):
            raise UnsupportedError(
                f"{name or 'The model'} has backward hooks, which would never run. Remove them."
            )
    replacements = without_graphs(model)
    exact = _exact_parameters(model)
    for name, parameter in model.named_parameters():
        kept = id(parameter) in exact or (precision == "bf16" and not parameter.requires_grad)
        dtype = parameter.dtype if kept else _widened(parameter.dtype)
        weightless = torch.empty(parameter.shape, dtype=dtype, device="meta")
        replacements[id(parameter)] = as_input(nn.Parameter(weightless, parameter.requires_grad), name)
    for name, buffer in model.named_buffers():
        device = buffer.device if buffer.is_meta else "cpu"
        values = buffer.detach().to(device, _widened(buffer.dtype), copy=True).contiguous()
        replacements[id(buffer)] = as_input(values, name)
    try:
        twin = copy.deepcopy(model, replacements)
    except Exception as error:
        raise CaptureError(
            f"The model cannot be copied: {error}. Remove the attribute that copy.deepcopy refuses."
        ) from error
    for layer in twin.modules():
        if isinstance(layer, Packed):
            layer.decode_as(lambda dtype: torch.bfloat16 if precision == "bf16" else _widened(dtype))
    return twin


def _exact_parameters(model: nn.Module) -> set[int]:
    """The ids of those that modules want stored and gathered as they are, whatever the precision."""
    return {
        id(own_parameters(module).get(name))
        for module in model.modules()
        for name in getattr(module, "exact_parameters", ())
    }


def _widened(dtype: torch.dtype) -> torch.dtype:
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
        members.setdefault(owner, []).append(info)
    buckets = []
    for name, infos in members.items():
        infos.sort(key=lambda info: place_in_bucket(info.name, len(info.shape)))
        ownership = infos[0].ownership
        buckets.append(Bucket(name, tuple(infos), mesh.axes(ownership.degree).data if ownership else "all"))
    return Layout(mesh, tuple(buckets))


def place_in_bucket(name: str, dimensions: int) -> tuple[bool, ...]:
    """Matrices of one role lie together, so that projections of one input are neighbours in memory."""
    return dimensions < 2, "lora_B." in name, "lora_A." in name


def _prefixes(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[:end]) for end in range(1, len(parts) + 1))
