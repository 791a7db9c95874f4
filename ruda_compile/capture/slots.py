"""Finds the Python values that a model's code can read, for the guards.

These are the attributes of its modules and their classes, the globals, closure cells and defaults of the
user's functions, and all that those hold. An object's attribute counts if the user's code mentions its name.
"""

import argparse
import functools
import operator
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from enum import Enum
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from ruda_compile.capture.own_code import OwnCode, mentions
from ruda_compile.hf.bare import is_config
from ruda_compile.support.torch_private import (
    BUFFERS,
    CHILDREN,
    HOOK_TABLES,
    MODULE_TABLES,
    PARAMETERS,
    global_hooks,
)

# The names that were looked up on the modules of each class.
Reads = dict[type, set[str]]

PLAIN = (type(None), bool, int, float, complex, str, bytes, numpy.generic, torch.dtype, torch.device)
_LEAVES = (*PLAIN, Tensor, numpy.ndarray, Enum, CodeType, range, slice, torch.SymInt, torch.SymFloat)
# Python and autograd call these without naming them.
_IMPLIED = frozenset(
    {"__call__", "__getattr__", "__getitem__", "__iter__", "__next__", "__enter__", "__exit__", "__init__"}
    | {"forward", "backward", "setup_context"}
)
_REFLECTION = {"vars", "__dict__", "getattr", "asdict"}
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
# A longer container is compared as a whole, and what its entries hold is not followed.
_MOST_ENTRIES = 4096


@dataclass(slots=True)
class Slot:
    """`get(the parent's value, key)` gave `value`. An object is opened at the `first` slot that has it."""

    parent: int
    get: Callable[[Any, Any], Any]
    key: Any
    value: Any
    label: str
    first: int | None = None
    opened: bool = False

    @property
    def is_assignable(self) -> bool:
        return self.get not in (operator.length_hint, operator.contains) and not isinstance(
            self.value, CodeType
        )


class Table(NamedTuple):
    """A mutable container; of a class, its attributes. With `names`, only those entries can be read."""

    label: str
    owner: Any
    container: Any
    names: Collection[str] | None


def contents(container: Any, _: object = None) -> Any:
    if isinstance(container, set | frozenset):
        return frozenset(container)
    return tuple(container.items() if isinstance(container, dict) else container)


class Walk:
    """`slots` lists parents before their children. Without `reads`, all of a module's attributes count."""

    def __init__(self, model: nn.Module, others: Mapping[str, Any], reads: Reads | None) -> None:
        self._model_modules, self._reads = set(map(id, model.modules())), reads
        self.own = OwnCode([*map(type, model.modules()), *others.values()])
        self.names: set[str] = set(_IMPLIED)
        roots = {"": model, **others, "torch's global hooks": global_hooks()}
        # A function that is found late may mention an attribute of an object that was opened before it.
        known = 0
        while known != len(self.names):
            known = len(self.names)
            self._run(roots)

    def _run(self, roots: Mapping[str, Any]) -> None:
        self.slots = [Slot(0, operator.getitem, 0, roots, "", opened=True)]
        self.tables: list[Table] = []
        self.functions: list[FunctionType] = []
        self._firsts: dict[int, int] = {}
        self._labels: Counter[str] = Counter()
        self._pending: deque[int] = deque()
        for name in roots:
            self._add(0, operator.getitem, name, name)
        while self._pending:
            self._open(self._pending.popleft())

    def _add(self, parent: int, get: Any, key: Any, label: str, follow: bool = True) -> int:
        value, index = get(self.slots[parent].value, key), len(self.slots)
        slot = Slot(parent, get, key, value, label.lstrip("."))
        self.slots.append(slot)
        if not follow:
            return index
        if isinstance(value, _LEAVES):
            self._labels[slot.label] += 1
            slot.label += f" ({count})" if (count := self._labels[slot.label]) > 1 else ""
        elif (
            not (isinstance(value, tuple) and not value)
            and self._firsts.setdefault(id(value), index) != index
        ):
            slot.first = self._firsts[id(value)]
        else:
            self._pending.append(index)
        return index

    def _open(self, at: int) -> None:
        slot = self.slots[at]
        value, label, before = slot.value, slot.label, len(self.slots)
        if isinstance(value, nn.Module):
            self._open_module(at, value, label)
        elif isinstance(value, FunctionType):
            self._open_function(at, value)
        elif isinstance(value, type):
            self._open_classes(at, value, self.names, self.own.has)
        elif isinstance(value, ModuleType):
            if self.own.has(value.__name__):
                self._open_fields(at, value.__name__, self.names)
        elif isinstance(value, dict | list | tuple | deque | set | frozenset):
            self._open_container(at, value, label)
        elif type(value) in _PARTS:
            for name in _PARTS[type(value)]:
                self._add(at, getattr, name, label)
        else:
            self._open_object(at, value, label)
            if not (self.own.has(type(value).__module__) or type(value) in _NAMESPACES):
                return
        # What was not opened has to stay the very same object.
        slot.opened = len(self.slots) > before and not isinstance(value, type | ModuleType)

    def _open_module(self, at: int, module: nn.Module, label: str) -> None:
        fields, names = vars(module), self.names
        read = fields.keys() if self._reads is None else self._reads.get(type(module), set())
        wanted = {*read, *(fields if names & {"vars", "__dict__"} else names & fields.keys())}
        tables = {key for table in MODULE_TABLES[:3] for key in fields.get(table, ())}
        wanted = {name for name in wanted - tables - {*MODULE_TABLES, *HOOK_TABLES} if name[:2] != "__"}
        table = self._open_fields(at, label, wanted, limited=False)
        inside = id(module) in self._model_modules
        # The program itself sees to it that the model's parameters stay.
        for name in (*HOOK_TABLES, CHILDREN, BUFFERS, *(() if inside else (PARAMETERS,))):
            if name in fields:
                own = self._add(table, operator.getitem, name, f"{label}.{name}", follow=False)
                self._open_container(
                    own, fields[name], f"{label}.{name}", label if name in MODULE_TABLES else None
                )
                self.slots[own].opened = True
        kind = self._add(at, getattr, "__class__", label, follow=False)
        if self._firsts.setdefault(id(type(module)), kind) == kind:
            chosen = self.own.has if self._reads is None else lambda name: name != nn.Module.__module__
            everything = {name for each in type(module).__mro__ for name in vars(each)}
            self._open_classes(
                kind, type(module), everything if self._reads is None else {*read, *names}, chosen
            )

    def _open_classes(
        self, at: int, kind: type, names: Collection[str], chosen: Callable[[str], bool]
    ) -> None:
        for position, each in enumerate(kind.__mro__[:-1]):
            if chosen(each.__module__):
                base = self._add(at, _base_class, position, each.__qualname__, follow=False)
                kept = {
                    name for name in names if name in vars(each) and (name[:2] != "__" or name in _IMPLIED)
                }
                # A module's constructor has run, and may mention anything.
                kept -= {"__init__"} if issubclass(each, nn.Module) else set()
                self._open_fields(base, each.__qualname__, kept, limited=False)

    def _open_fields(self, at: int, label: str, names: Collection[str] | None, limited: bool = True) -> int:
        """Of an object with a `__dict__`. Unless `limited`, names that it lacks have to stay away."""
        owner = self.slots[at].value
        table = self._add(at, getattr, "__dict__", label, follow=False)
        fields = self.slots[table].value
        self.slots[table].opened = True
        self.tables.append(Table(label, owner, fields, names if limited else None))
        if names is None:
            self._add(table, operator.length_hint, 0, f"the number of attributes of {label}", follow=False)
        for name in list(fields) if names is None else sorted(names):
            if name in fields:
                self._add(table, operator.getitem, name, f"{label}.{name}")
            elif not limited:
                self._add(table, operator.contains, name, f"{label}.{name}", follow=False)
        return table

    def _open_container(self, at: int, container: Any, label: str, owner: str | None = None) -> None:
        if not isinstance(container, tuple | frozenset):
            self.tables.append(Table(label.lstrip("."), container, container, None))
        if isinstance(container, set | frozenset) or len(container) > _MOST_ENTRIES:
            self._add(at, contents, None, label, follow=False)
            return
        self._add(at, operator.length_hint, 0, f"the length of {label.lstrip('.')}", follow=False)
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            shown = repr(key) if isinstance(key, PLAIN) else "..."
            self._add(at, _entry, key, f"{label}[{shown}]" if owner is None else f"{owner}.{key}")

    def _open_function(self, at: int, function: FunctionType) -> None:
        """A library's function may wrap one of the user's, in a closure."""
        name, code = function.__qualname__.replace("<locals>.", ""), function.__code__
        own = self.own.has(function.__globals__.get("__name__"))
        for position, (variable, cell) in enumerate(
            zip(code.co_freevars, function.__closure__ or (), strict=True)
        ):
            if _is_filled(cell) and (own or isinstance(cell.cell_contents, FunctionType | MethodType)):
                holder = self._add(at, _cell, position, name, follow=False)
                self.slots[holder].opened = True
                self.tables.append(Table(f"{variable} in {name}", cell, cell, None))
                self._add(holder, getattr, "cell_contents", f"{variable} in {name}")
        self._add(at, getattr, "__code__", f"the code of {name}", follow=own)
        if not own:
            return
        found = mentions(code)
        self.names |= found.names
        self.functions.append(function)
        for part in ("__defaults__", "__kwdefaults__"):
            self._add(at, getattr, part, f"the defaults of {name}")
        if vars(function):
            self._open_fields(at, name, self.names)
        table = self._add(at, getattr, "__globals__", name, follow=False)
        self.tables.append(Table("globals", function, function.__globals__, found.globals))
        for variable in sorted(found.globals & function.__globals__.keys()):
            self._add(table, operator.getitem, variable, f"the global {variable}")
        if found.names & {"environ", "getenv"}:
            self._add(at, _environment, None, "the environment", follow=False)
        for module in sorted(found.imports & sys.modules.keys()):
            self._add(at, _imported, module, module)

    def _open_object(self, at: int, value: Any, label: str) -> None:
        kind, fields = type(value), getattr(value, "__dict__", None)
        own = self.own.has(kind.__module__)
        if is_dataclass(value) or isinstance(value, Mapping) or is_config(value):
            self._open_fields(at, label, None) if isinstance(fields, dict) else None
        elif isinstance(fields, dict):
            # A library's methods read attributes that the user's code never mentions.
            unnamed = self.names & _REFLECTION if own or kind in _NAMESPACES else True
            plain = {name for name, part in fields.items() if unnamed and isinstance(part, _LEAVES)}
            self._open_fields(at, label, self.names | plain)
        for name in sorted(self.names) if own else ():
            if isinstance(getattr(kind, name, None), MemberDescriptorType) and name[:2] != "__":
                self._add(at, _member, name, f"{label}.{name}")
        if own:
            self._add(at, getattr, "__class__", label)


def assign(slots: Sequence[Slot], values: Sequence[Any], index: int, value: Any) -> None:
    """Put `value` into a slot. `values` are the slots' present ones."""
    slot = slots[index]
    holder = values[slot.parent]
    if isinstance(holder, tuple):
        items = [
            value if at == slot.key else item for at, item in enumerate(_present(slots, values, slot.parent))
        ]
        assign(slots, values, slot.parent, getattr(type(holder), "_make", type(holder))(items))
    elif slot.get in (getattr, _member):
        object.__setattr__(holder, slot.key, value)
    elif (
        isinstance(owner := values[slots[slot.parent].parent], type) and slots[slot.parent].key == "__dict__"
    ):
        setattr(owner, slot.key, value)
    else:
        holder[slot.key] = value


def _present(slots: Sequence[Slot], values: Sequence[Any], index: int) -> Any:
    """A tuple is replaced, and not changed, when one of its entries is assigned."""
    slot = slots[index]
    holder = values[slot.parent]
    return slot.get(_present(slots, values, slot.parent) if isinstance(holder, tuple) else holder, slot.key)


def _entry(container: Any, key: Any) -> Any:
    """A `defaultdict` must not grow by being looked at."""
    if isinstance(container, dict) and key not in container:
        raise KeyError(key)
    return container[key]


def _member(value: Any, name: str) -> Any:
    return getattr(value, name, None)


def _base_class(kind: type, position: int) -> type:
    return kind.__mro__[position]


def _cell(function: Any, position: int) -> CellType:
    cell: CellType = function.__closure__[position]
    return cell


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


def _environment(*_: object) -> tuple[tuple[str, str], ...]:
    return tuple(os.environ.items())


def _imported(_: object, name: str) -> ModuleType:
    return sys.modules[name]
