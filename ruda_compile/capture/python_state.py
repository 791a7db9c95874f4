"""What a model keeps in plain Python, outside its parameters and buffers, where no graph can follow it."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
from torch import Tensor, nn

from ruda_compile.torch_private import pytree

_MODULE_TABLES = frozenset(vars(nn.Module()))
# transformers sets this at a model's first call.
_BOOKKEEPING = "_output_capturing_hooks_installed"

Attributes = dict[str, list[Any]]


def attributes(model: nn.Module) -> Attributes:
    """The numbers, strings and tensors in each attribute, by its path."""
    return {
        f"{path}.{name}".lstrip("."): [
            leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, int | float | str | Tensor)
        ]
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if name not in _MODULE_TABLES and name != _BOOKKEEPING
    }


def changed(before: Attributes, after: Attributes) -> list[str]:
    def differs(old: list[Any], new: list[Any]) -> bool:
        return len(old) != len(new) or not all(map(_same, old, new))

    return [name for name, leaves in after.items() if differs(before.get(name, []), leaves)]


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and not isinstance(old, Tensor) and old == new)


def generator_states() -> Any:
    """Differs after a draw from Python's or NumPy's global generator."""
    state: Any = numpy.random.get_state(legacy=False)["state"]
    return random.getstate(), [numpy.asarray(part).tobytes() for part in state.values()]


@contextmanager
def restored(model: nn.Module) -> Iterator[None]:
    """Undo the attributes and hooks that the forward sets, which would hold tensors of this trace."""
    tables: list[Any] = [vars(module) for module in model.modules()]
    tables += [
        value for table in tables for value in table.values() if isinstance(value, dict | list | deque)
    ]
    saved = [(table, copy.copy(table)) for table in tables]
    try:
        yield
    finally:
        for table, before in saved:
            table.clear()
            table.update(before) if isinstance(table, dict) else table.extend(before)


def without_graphs(model: nn.Module) -> dict[int, Any]:
    """A memo for `copy.deepcopy`, which refuses the tensors that an eager call has left on the model."""
    return {
        id(leaf): leaf.detach().clone().requires_grad_()
        for leaves in attributes(model).values()
        for leaf in leaves
        if isinstance(leaf, Tensor) and not leaf.is_leaf
    }
