"""Buffers through which a compiled step tells the host more than its loss.

The forward adds to one, and the program sums that over all ranks and micro-batches.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

COUNTER = "ruda_counter"


def add_counter(module: nn.Module, zeros: Tensor) -> None:
    module.register_buffer(COUNTER, zeros, persistent=False)


def counters_of(model: nn.Module) -> dict[str, Tensor]:
    """By the names of their modules."""
    named = ((name.rpartition("."), buffer) for name, buffer in model.named_buffers())
    return {path: buffer for (path, _, name), buffer in named if name == COUNTER}


@contextmanager
def without_counters(model: nn.Module) -> Iterator[None]:
    """They are no part of a checkpoint, which must not depend on what a run reports."""
    held = {model.get_submodule(path): buffer for path, buffer in counters_of(model).items()}
    for module in held:
        module.register_buffer(COUNTER, None, persistent=False)
    try:
        yield
    finally:
        for module, buffer in held.items():
            add_counter(module, buffer)
