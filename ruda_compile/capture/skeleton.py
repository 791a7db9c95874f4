"""A weightless copy of the model, and the layout that follows from its module tree."""

import copy
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from ruda_compile.capture.experts import expert_layers
from ruda_compile.errors import CaptureError, UnsupportedError
from ruda_compile.ir.layout import Bucket, Layout, Ownership, ParameterInfo
from ruda_compile.mesh import Mesh
from ruda_compile.torch_private import has_backward_hooks

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def weightless_copy(model: nn.Module, precision: str) -> nn.Module:
    """The model with parameters on the meta device, in the dtypes that their shards are stored in."""
    if not isinstance(model, nn.Module):
        raise CaptureError(f"The model must be a torch.nn.Module, but it is a {type(model).__name__}.")
    for name, module in model.named_modules():
        if has_backward_hooks(module):
            raise UnsupportedError(
                f"{name or 'The model'} has backward hooks, which would never run. Remove them."
            )
    replacements: dict[int, torch.Tensor] = {}
    for parameter in model.parameters():
        kept = precision == "bf16" and not parameter.requires_grad
        dtype = parameter.dtype if kept else _widened(parameter.dtype)
        weightless = torch.empty(parameter.shape, dtype=dtype, device="meta")
        replacements[id(parameter)] = nn.Parameter(weightless, parameter.requires_grad)
    for buffer in model.buffers():
        device = buffer.device if buffer.is_meta else "cpu"
        replacements[id(buffer)] = buffer.detach().to(device, _widened(buffer.dtype), copy=True).contiguous()
    try:
        return copy.deepcopy(model, replacements)
    except Exception as error:
        raise CaptureError(
            f"The model cannot be copied: {error}. Remove the attribute that copy.deepcopy refuses."
        ) from error


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def layers_of(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost module lists."""
    for name, child in module.named_children():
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
    layers = dict(layers_of(model))
    experts = expert_layers(model)
    members: dict[str, list[ParameterInfo]] = {}
    for name, parameter in model.named_parameters():
        owner = name.rpartition(".")[0]
        ownership = Ownership.even(parameter.shape[0], mesh.expert) if owner in experts else None
        narrow = precision == "bf16" and parameter.is_floating_point()
        compute_dtype = torch.bfloat16 if narrow else parameter.dtype
        info = ParameterInfo(name, tuple(parameter.shape), parameter.dtype, compute_dtype, ownership)
        enclosing = (path for path in _prefixes(owner) if path in layers)
        members.setdefault(owner if ownership else next(enclosing, owner), []).append(info)
    # Matrices come first and together, so that projections of one input are neighbours in memory.
    ordered = {name: sorted(infos, key=lambda info: len(info.shape) < 2) for name, infos in members.items()}
    return Layout(mesh, tuple(Bucket(name, tuple(infos)) for name, infos in ordered.items()))


def _prefixes(path: str) -> Iterator[str]:
    parts = path.split(".")
    return (".".join(parts[:end]) for end in range(1, len(parts) + 1))
