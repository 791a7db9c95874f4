"""Rotary tables that transformers chooses by the largest position: `longrope` and `dynamic`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.support.patches import replaced
from ruda_compile.support.torch_private import own_buffers
from ruda_compile.tracing.values import ValueReader


@contextmanager
def rotary_tables_by_length(model: nn.Module, reader: ValueReader) -> Iterator[list[int]]:
    """The largest position is the step's, and an input of the graph. Gives the wrappers' ids."""
    wrappers = {own: _by_length(own, own.forward, reader) for own in model.modules() if _follows_length(own)}
    with ExitStack() as stack:
        for module, wrapper in wrappers.items():
            stack.enter_context(replaced(module, "forward", wrapper))
        yield list(map(id, wrappers.values()))


def _follows_length(module: nn.Module) -> bool:
    kinds = vars(module).get("rope_type")
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]
    is_stock = any(name.endswith("original_inv_freq") for name in (*own_buffers(module), *vars(module)))
    return is_stock and "transformers.modeling_rope_utils" in sys.modules and any(map(_is_by_length, kinds))


def _is_by_length(kind: Any) -> bool:
    return isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind)


def _by_length(module: Any, forward: Callable[..., Any], reader: ValueReader) -> Callable[..., Any]:
    def call(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        named = {} if layer_type is None else {"layer_type": layer_type}
        kind = module.rope_type if layer_type is None else module.rope_type[layer_type]
        if not _is_by_length(kind):
            return forward(x, position_ids, **named)
        name, buffers = f"{layer_type}_inv_freq" if layer_type else "inv_freq", own_buffers(module)
        before = buffers[name]
        table = buffers[name] = _table(module, kind, layer_type, before, _largest(position_ids, reader) + 1)
        try:
            with replaced(module, "rope_type", {layer_type: "default"} if layer_type else "default"):
                return forward(x, position_ids, **named)
        finally:
            # A dynamic table stays until a short batch resets it. A rank's inference leaves no trace.
            buffers[name] = table if kind != "longrope" and reader.given.facts is not None else before

    return call


def _largest(positions: Tensor, reader: ValueReader) -> Tensor:
    largest = positions.max()
    own = None if reader.given.facts is None else reader.local(largest)
    return largest if own is None else reader.feed(reader.fact("max", own), [])


def _table(module: Any, kind: str, layer_type: str | None, present: Tensor, length: Tensor) -> Tensor:
    make = sys.modules["transformers.modeling_rope_utils"].ROPE_INIT_FUNCTIONS[kind]
    original = getattr(module, f"{layer_type}_original_inv_freq" if layer_type else "original_inv_freq")
    if kind == "longrope":
        settings = module.config.rope_parameters
        limit = (settings[layer_type] if layer_type else settings)["original_max_position_embeddings"]
        return torch.where(
            length > limit, make(module.config, "cpu", seq_len=limit + 1, layer_type=layer_type)[0], original
        )
    # Frequencies fall as the length grows, so the smaller ones are those of the longest batch so far.
    grown = torch.minimum(present, make(module.config, "cpu", seq_len=length, layer_type=layer_type)[0])
    limit = module.original_max_seq_len
    return torch.where(length < limit, original, torch.where(length > limit, grown, present))
