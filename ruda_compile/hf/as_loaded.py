"""The ties and dtypes that `from_pretrained` gives a model, which its constructor alone does not."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.hf.bare import Bare, is_pretrained, twin_of
from ruda_compile.storage.lazy import Lazy, identical


def declared_ties(model: Any) -> dict[str, str]:
    """Each tensor that the model's config ties to another, with that other."""
    return dict(model.get_expanded_tied_weights_keys(all_submodels=True)) if is_pretrained(model) else {}


def kept_in_float32(model: Any, key: str, dtype: torch.dtype) -> bool:
    """Whether transformers keeps this tensor wide in a model of `dtype`."""
    patterns = model._get_dtype_plan(dtype) if is_pretrained(model) else ()
    return any(re.search(pattern.replace("*", ".*"), key) for pattern in patterns)


def as_loaded(model: nn.Module, bare: Bare, stored: Mapping[str, Lazy]) -> nn.Module:
    """`model` itself, or a copy in which the parameters that loading would change are new and weightless."""
    places = {key: bare.place_of(key) for key in bare.wrapped_names}
    own = {key: table[leaf] for key, (table, leaf) in places.items() if isinstance(table[leaf], nn.Parameter)}
    wide = {
        id(tensor): _blank(tensor, torch.float32)
        for key, tensor in own.items()
        if key in stored and kept_in_float32(bare.model, key, tensor.dtype)
    }
    wanted = {key: wide.get(id(tensor), tensor) for key, tensor in own.items()}
    groups: dict[str, list[str]] = {}
    for follower, leader in declared_ties(bare.model).items():
        if follower in own and leader in own and own[follower].shape == own[leader].shape:
            groups.setdefault(leader, [leader]).append(follower)
    for keys in groups.values():
        # The files have the last word: Flan-T5's config ties a head that they hold apart.
        shared, present = wanted[keys[0]], [key for key in keys if key in stored]
        for key in keys if present else ():
            if key not in present[1:] or identical(stored[present[0]], stored[key]):
                wanted[key] = shared
            elif wanted[key] is shared:
                wanted[key] = _blank(shared, shared.dtype)
    if not (changed := [key for key in own if wanted[key] is not own[key]]):
        return model
    twin = twin_of(model)
    place_of = Bare(twin).place_of
    for key in changed:
        table, leaf = place_of(key)
        table[leaf] = wanted[key]
    return twin


def _blank(like: Tensor, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(like.shape, dtype=dtype, device="meta"), like.requires_grad)
