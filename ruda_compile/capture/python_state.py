"""Detects Python side effects and random draws in the forward, which a graph cannot repeat."""

import os
import pickle
import random
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CellType
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn

from ruda_compile.capture.guards import is_same
from ruda_compile.capture.numbers import Varying
from ruda_compile.capture.slots import Table, Walk
from ruda_compile.hf.models import is_bookkeeping
from ruda_compile.support.patches import patched
from ruda_compile.support.torch_private import pytree

ABSENT: Any = object()
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator, numpy.random.BitGenerator)


class Change(NamedTuple):
    """`key` is None where a list or a set has other members."""

    table: Table
    key: Any
    old: Any
    new: Any

    @property
    def label(self) -> str:
        table = self.table
        if self.key is None or isinstance(table.container, CellType):
            return table.label
        if table.owner is table.container:
            return f"{table.label}[{self.key!r}]"
        return (
            f"{table.label}.{self.key}".lstrip(".") if table.label != "globals" else f"the global {self.key}"
        )


class Snapshot:
    """The present entries of everything that a walk has reached."""

    def __init__(self, walk: Walk) -> None:
        self._saved = [(table, _entries(table)) for table in walk.tables]

    def changes(self) -> list[Change]:
        found = {(id(each.table.container), each.key): each for each in self._changes()}
        return [each for each in found.values() if not is_bookkeeping(each.key, each.new)]

    def restore(self) -> None:
        for table, key, old, _ in list(self._changes()):
            container = table.container
            if isinstance(container, CellType):
                container.cell_contents = old
            elif key is None:
                container.clear()
                container.update(old) if isinstance(container, set) else container.extend(old)
            elif isinstance(table.owner, type):
                delattr(table.owner, key) if old is ABSENT else setattr(table.owner, key, old)
            elif old is ABSENT:
                container.pop(key, None)
            else:
                container[key] = old

    def _changes(self) -> Iterator[Change]:
        for table, before in self._saved:
            now = _entries(table)
            if isinstance(before, dict):
                pairs = [(key, before.get(key, ABSENT), now.get(key, ABSENT)) for key in before | now]
            elif len(before) != len(now) or isinstance(before, frozenset):
                pairs = [(None, before, now)]
            else:
                pairs = list(zip(range(len(now)), before, now, strict=True))
            yield from (Change(table, *pair) for pair in pairs if not is_same(*map(as_number, pair[1:])))


def _entries(table: Table) -> Any:
    container = table.container
    if isinstance(container, CellType):
        return [container.cell_contents]
    if isinstance(container, Mapping):
        return (
            dict(container)
            if table.names is None
            else {k: container[k] for k in table.names if k in container}
        )
    return frozenset(container) if isinstance(container, set) else list(container)


def as_number(value: Any) -> Any:
    return value.value if type(value) is Varying else value


@contextmanager
def watching_draws(walk: Walk) -> Iterator[list[str]]:
    """Afterwards the result names the sources of random numbers that were drawn from."""
    drawn: list[str] = []
    states: dict[str, Any] = {
        "Python's random module": random.getstate,
        "NumPy's global generator": numpy.random.get_state,
    }
    for slot in walk.slots:
        # A global may be a generator's bound method.
        generator = getattr(slot.value, "__self__", None) if callable(slot.value) else slot.value
        if isinstance(generator, _GENERATORS) and not isinstance(generator, random.SystemRandom):
            states[slot.label] = lambda generator=generator: generator
    before, thread = {name: pickle.dumps(state()) for name, state in states.items()}, threading.get_ident()

    def noting(real: Any, unseeded: Any = lambda *_: True) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and unseeded(*args, *kwargs.values()):
                drawn.append("the system's randomness")
            return real(*args, **kwargs)

        return call

    seed = noting(random.Random.seed, lambda _, value=None, *__: value is None)
    urandom = noting(os.urandom)
    with (
        patched("os", urandom=urandom),
        patched("random", _urandom=urandom),
        patched("random:Random", seed=seed),
    ):
        yield drawn
    drawn += [name for name, state in states.items() if pickle.dumps(state()) != before[name]]


def tensors_with_graphs(model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Those that an eager call has left on the model, which `copy.deepcopy` refuses, each with a stand-in."""
    return [
        (leaf, leaf.detach().clone().requires_grad_())
        for module in model.modules()
        for leaf in pytree.tree_leaves(vars(module))
        if isinstance(leaf, Tensor) and not leaf.is_leaf
    ]
