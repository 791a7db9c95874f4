"""Tells a model's hidden matrices, which Muon is for, from its embeddings, heads and vectors.

Only the module tree decides, so the answer is the same for every mesh, batch and objective.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from ruda_compile.capture.skeleton import repeated_blocks

_HEAD = re.compile(r"(^|_)(heads?|classifier|score|unembed(ding)?)$")
_TABLE = re.compile(r"emb|bias$")  # in a parameter's own name

# An optimizer may be given parameters without their model.
_hidden = WeakTensorKeyDictionary()


def is_hidden_matrix(parameter: Tensor) -> bool:
    """Whether this parameter of a program is one, or a stack of experts' matrices."""
    return parameter in _hidden


def mark_hidden_matrices(model: nn.Module, sharded: Mapping[str, Any]) -> None:
    ends = {id(each) for module in (*_embeddings(model), *_heads(model)) for each in module.parameters()}
    for name, parameter in model.named_parameters():
        path, _, own_name = name.rpartition(".")
        info, is_end = sharded[name].cut.info, id(parameter) in ends or _TABLE.search(own_name)
        # Experts that do not follow transformers' common interface have no owners, but may be stacked too.
        in_experts = "Experts" in type(model.get_submodule(path)).__name__
        dimensions = (3,) if info.ownership else (2, 3) if in_experts else (2,)
        if len(info.shape) in dimensions and parameter.is_floating_point() and not is_end:
            _hidden[sharded[name]] = True


def _embeddings(model: nn.Module) -> Iterator[nn.Module]:
    for module in model.modules():
        # peft wraps a table together with its adapters.
        if isinstance(
            dict(module.named_children()).get("base_layer", module), nn.Embedding | nn.EmbeddingBag
        ):
            yield module


def _heads(model: nn.Module) -> Iterator[nn.Module]:
    known = list(repeated_blocks(model).values())
    for module in model.modules():
        if (prefix := getattr(type(module), "base_model_prefix", None)) is not None:
            known.append(module)
            yield from _beside_the_base_model(module, prefix)
    inside = {each for module in known for each in module.modules()}
    named = [module for name, module in model.named_modules() if _is_named_as_a_head(name)]
    yield from named
    if inside.issuperset(named):
        yield from [each for each in _linear_layers(model) if each not in inside][-1:]


def _beside_the_base_model(model: nn.Module, prefix: str) -> Iterator[nn.Module]:
    """What a transformers model adds for its task. A child with layers of its own is another tower."""
    children = dict(model.named_children())
    for child in children.values() if children.pop(prefix, None) is not None else ():
        if not any(isinstance(each, nn.ModuleList) for each in child.modules()):
            yield child


def _is_named_as_a_head(name: str) -> bool:
    """Within a numbered layer, a head is attention's."""
    return any(map(_HEAD.search, takewhile(lambda part: not part.isdigit(), name.split("."))))


def _linear_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Each includes the adapters that are wrapped around it."""
    children = dict(module.named_children())
    if isinstance(children.get("base_layer", module), nn.Linear):
        yield module
    else:
        for child in children.values():
            yield from _linear_layers(child)
