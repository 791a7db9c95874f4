"""Which ranks own each expert of a model."""

from dataclasses import replace
from itertools import takewhile

from torch import nn

from ruda_compile.errors import MeshError, UnsupportedError
from ruda_compile.hf.adapters import parameters
from ruda_compile.hf.experts import PROJECTIONS, expert_layers
from ruda_compile.ir.layout import Bucket, ExpertLoop, Layout, Ownership, ParameterInfo
from ruda_compile.mesh import ExpertLayout, Mesh

_PEFT_PREFIX = "base_model.model."


def owned_parameters(model: nn.Module, mesh: Mesh) -> dict[str, list[ParameterInfo]]:
    """Each expert layer's parameters, adapters included, with the experts as their first dimension."""
    layers = expert_layers(model)
    owned: dict[str, list[ParameterInfo]] = {}
    keys = _keys_by_layer(list(layers), mesh)
    for name, layer in layers.items():
        base, wrappers = parameters.unwrapped(layer)
        if others := wrappers.keys() - {*PROJECTIONS, "weight"}:
            raise UnsupportedError(f"{name}.{min(others)} cannot take an adapter. Target only the matrices.")
        ownership = _ownership(name, len(next(base.parameters())), mesh, keys)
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


def with_loops(layout: Layout, loops: tuple[ExpertLoop, ...]) -> Layout:
    """Each loop's parameters become a bucket, which has the name of the module around them."""
    mesh, layers = layout.mesh, [bucket.name for bucket in layout.buckets if bucket.ownership]
    named: dict[str, ExpertLoop] = {}
    for loop in loops:
        levels = map(set, zip(*(name.split(".")[:-1] for name in loop.names), strict=False))
        path = ".".join(min(own) for own in takewhile(lambda own: len(own) == 1, levels))
        if path not in layers:
            named.setdefault(path, loop)
    layers += named
    keys = _keys_by_layer(layers, mesh)
    for key in (key for key in mesh.layers or () if key not in keys.values()):
        known = f"Name one of {', '.join(layers)}, or a module around it." if layers else "It has none."
        raise MeshError(f"The mesh names layer {key}, where the model has no experts. {known}")
    homes = {name: path for path, loop in named.items() for name in loop.names}
    buckets: dict[str, Bucket] = {}
    for bucket in layout.buckets:
        if rest := tuple(info for info in bucket.parameters if info.name not in homes):
            name = rest[0].name if bucket.name in named else bucket.name
            buckets[name] = replace(bucket, name=name, parameters=rest)
        for path in (homes[info.name] for info in bucket.parameters if info.name in homes):
            if path not in buckets:
                buckets[path] = _bucket_of(path, named[path], layout, keys)
    return replace(layout, buckets=tuple(buckets.values()), loops=tuple(named.values()))


def _bucket_of(path: str, loop: ExpertLoop, layout: Layout, keys: dict[str, str]) -> Bucket:
    ownership, infos = _ownership(path, loop.experts, layout.mesh, keys), []
    for role in loop.roles:
        for expert, info in enumerate(layout.parameters[name] for name in role):
            if len(role) > 1:
                owner = Ownership(tuple(int(boundary > expert) for boundary in ownership.boundaries))
                shape = (1, *info.shape)
            else:
                owner, rows = ownership, info.shape[0] // loop.experts
                shape = (loop.experts, *[rows] * (rows > 1), *info.shape[1:])
            model_shape = None if shape == info.shape else info.shape
            infos.append(replace(info, shape=shape, model_shape=model_shape, ownership=owner, looped=True))
    return Bucket(path, tuple(infos), layout.mesh.axes(ownership.degree).data, ownership=ownership)


def _keys_by_layer(layers: list[str], mesh: Mesh) -> dict[str, str]:
    """The entry of `mesh.layers` that applies. It names the layer or a module around it."""
    keys: dict[str, str] = {}
    for key in mesh.layers or ():
        within = [name for name in layers if f"{name}.".startswith((f"{key}.", f"{_PEFT_PREFIX}{key}."))]
        for name in within:
            if keys.setdefault(name, key) != key:
                raise MeshError(f"Layer {name} has two layouts, under {keys[name]} and {key}. Remove one.")
    return keys


def _ownership(name: str, experts: int, mesh: Mesh, keys: dict[str, str]) -> Ownership:
    layout = mesh.layers[keys[name]] if mesh.layers and name in keys else ExpertLayout(mesh.expert)
    if layout.boundaries is None:
        return Ownership.even(experts, layout.degree)
    if (end := layout.boundaries[-1]) != experts:
        fault = f"expert {end} has no owner" if end < experts else f"there is no expert {experts}"
        raise MeshError(
            f"Layer {name} has {experts} experts and boundaries {list(layout.boundaries)}, so {fault}. "
            f"End them at {experts}."
        )
    return Ownership(tuple(layout.boundaries))
