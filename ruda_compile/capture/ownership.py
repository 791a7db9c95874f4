"""Which ranks own each expert of a model."""

from dataclasses import replace

from torch import nn

from ruda_compile.errors import MeshError, UnsupportedError
from ruda_compile.hf.adapters import parameters
from ruda_compile.hf.experts import PROJECTIONS, expert_layers
from ruda_compile.ir.layout import Ownership, ParameterInfo
from ruda_compile.mesh import ExpertLayout, Mesh

_PEFT_PREFIX = "base_model.model."


def owned_parameters(model: nn.Module, mesh: Mesh) -> dict[str, list[ParameterInfo]]:
    """Each expert layer's parameters, adapters included, with the experts as their first dimension."""
    layers = expert_layers(model)
    owned: dict[str, list[ParameterInfo]] = {}
    keys = _keys_by_layer(list(layers), mesh)
    for name, layer in layers.items():
        base, wrappers = parameters.unwrapped(layer)
        if others := wrappers.keys() - PROJECTIONS:
            raise UnsupportedError(f"{name}.{min(others)} cannot take an adapter. Target only the matrices.")
        layout = mesh.layers[keys[name]] if mesh.layers and name in keys else ExpertLayout(mesh.expert)
        ownership = _ownership(name, len(next(base.parameters())), layout)
        shapes = {
            key: each for own in wrappers.values() for key, each in parameters.shapes_by_expert(own).items()
        }
        owned[name] = []
        for key, value in layer.named_parameters(name):
            info = ParameterInfo(key, tuple(value.shape), value.dtype, value.dtype, ownership)
            if id(value) in shapes:
                shape, experts_last = shapes[id(value)]
                info = replace(info, shape=shape, model_shape=info.shape, experts_last=experts_last)
            owned[name].append(info)
    return owned


def _keys_by_layer(layers: list[str], mesh: Mesh) -> dict[str, str]:
    """The entry of `mesh.layers` that applies. It names the layer or a module around it."""
    keys: dict[str, str] = {}
    for key in mesh.layers or ():
        within = [name for name in layers if f"{name}.".startswith((f"{key}.", f"{_PEFT_PREFIX}{key}."))]
        if not within:
            known = f"Name one of {', '.join(layers)}, or a module around it." if layers else "It has none."
            raise MeshError(f"The mesh names layer {key}, where the model has no experts. {known}")
        for name in within:
            if keys.setdefault(name, key) != key:
                raise MeshError(f"Layer {name} has two layouts, under {keys[name]} and {key}. Remove one.")
    return keys


def _ownership(name: str, experts: int, layout: ExpertLayout) -> Ownership:
    if layout.boundaries is None:
        return Ownership.even(experts, layout.degree)
    if (end := layout.boundaries[-1]) != experts:
        fault = f"expert {end} has no owner" if end < experts else f"there is no expert {experts}"
        raise MeshError(
            f"Layer {name} has {experts} experts and boundaries {list(layout.boundaries)}, so {fault}. "
            f"End them at {experts}."
        )
    return Ownership(tuple(layout.boundaries))
