"""Counts the tokens that each expert gets."""

from typing import Any

import torch
from torch import nn

from ruda_compile.cli.train.counters import COUNTER, add_counter, counters_of
from ruda_compile.hf.adapters.parameters import unwrapped
from ruda_compile.hf.experts import expert_layers
from ruda_compile.nn.routing import expert_loads


def expert_count(layer: nn.Module) -> int:
    return len(next(unwrapped(layer)[0].parameters()))


def count_expert_loads(model: nn.Module) -> None:
    for layer in expert_layers(model).values():
        add_counter(layer, torch.zeros(expert_count(layer), dtype=torch.int64))
        layer.register_forward_pre_hook(_count, with_kwargs=True)


def load_facts(program: nn.Module) -> dict[str, Any]:
    """Each layer's fullest and emptiest expert in the latest step, as multiples of an even share."""
    counts = {path: own.tolist() for path, own in counters_of(program).items() if path}
    loads = {
        path: {"max": max(own) * len(own) / sum(own), "min": min(own) * len(own) / sum(own)}
        for path, own in counts.items()
        if sum(own)
    }
    return {"expert_load": loads} if loads else {}


def _count(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    counter, ids = layer.get_buffer(COUNTER), args[1] if len(args) > 1 else kwargs.get("top_k_index")
    if isinstance(ids, torch.Tensor):  # some layers are given them only when compiled
        counter.add_(expert_loads(ids, len(counter)))
