"""Traces Reformer's reversible layers as ordinary ones.

Their own backward calls autograd on layers that it was not given as tensors. It computes the usual gradients,
and what it saves in memory is what activation checkpointing does here.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ruda_compile.support.patches import patched, replaced
from ruda_compile.support.torch_private import plain_kernels

_FILE = "transformers.models.reformer.modeling_reformer"


@contextmanager
def ordinary_layers(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        if any(type(module).__module__ == _FILE for module in model.modules()):
            stack.enter_context(patched(_FILE, _ReversibleFunction=SimpleNamespace(apply=_run_layers)))
        yield


def _run_layers(
    hidden: Tensor, layers: Any, mask: Any, hashes: Any, states: Any, attentions: Any, *rest: Any
) -> Tensor:
    cache, use_cache, length, keeps_states, keeps_attentions = rest
    hidden, attended = hidden.chunk(2, -1)
    for layer in layers:
        states += [hidden] * bool(keeps_states)
        with _seeded_hashes(layer.attention.self_attention):
            found = layer.attention(
                hidden_states=hidden,
                attention_mask=mask,
                num_hashes=hashes,
                past_buckets_states=cache,
                use_cache=use_cache,
                orig_sequence_length=length,
                output_attentions=keeps_attentions,
            )
        attended = attended + found.hidden_states
        hidden = hidden + layer.feed_forward(attended)
        attentions += [found.attention_probs] * bool(keeps_attentions)
    states += [hidden] * bool(keeps_states)
    return torch.cat([attended, hidden], -1)


@contextmanager
def _seeded_hashes(attention: nn.Module) -> Iterator[None]:
    """With a `hash_seed`, the rotations that hash the vectors are constants."""
    with ExitStack() as stack:
        if (seed := getattr(attention, "hash_seed", None)) is not None:
            stack.enter_context(replaced(attention, "hash_seed", None))
            stack.enter_context(_Seeded(seed))
        yield


class _Seeded(TorchFunctionMode):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.randn:
            return func(*args, **(kwargs or {}))
        with plain_kernels():
            drawn = func(*args, **kwargs, generator=torch.Generator().manual_seed(self.seed)).tolist()
        return torch.tensor(drawn, dtype=kwargs["dtype"])
