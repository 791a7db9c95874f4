"""What a trace read from Python. Each step checks it, and takes the graph's outside inputs from it."""

from __future__ import annotations

import hashlib
import json
import operator
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ruda_compile.capture import own_code
from ruda_compile.capture.numbers import Formula, is_number
from ruda_compile.capture.slots import PLAIN, Slot
from ruda_compile.hf.facts import ORIGINS
from ruda_compile.tracing.host_graph import HostGraph

_MISSING = (LookupError, AttributeError, TypeError, ValueError)
_COMPARED_ENTRIES = 1 << 20


class Outside(NamedTuple):
    """The values that a plan's guards found. `numbers` are those of the varying ones that the plan uses."""

    guards: Guards
    inputs: dict[str, Tensor]
    numbers: dict[str, Any]


@dataclass(eq=False)
class Guards:
    """Indices are into `slots`.

    A `varying` number may have any value that meets the `conditions`. A tensor may have any values, unless it
    is `baked` into the graph. `tensors` are the inputs that slots hold, and `strays` those that no slot does.
    """

    slots: list[Slot] = field(default_factory=list)
    varying: dict[str, int] = field(default_factory=dict)
    conditions: list[tuple[Formula, Any]] = field(default_factory=list)
    formulas: dict[str, tuple[Formula, torch.dtype]] = field(default_factory=dict)
    tensors: dict[str, list[int]] = field(default_factory=dict)
    strays: dict[str, Tensor] = field(default_factory=dict)
    baked: list[Tensor] = field(default_factory=list)
    # What the trace read from the batch's values, which `Plan.bound` checks.
    host: HostGraph = field(default_factory=HostGraph)

    def __post_init__(self) -> None:
        baked, numbers = set(map(id, self.baked)), set(self.varying.values())
        self._copies = [(tensor, tensor.detach().clone()) for tensor in self.baked]
        self._copies += [
            (_sample(slot.value), _sample(slot.value).copy())  # type: ignore[misc]
            for slot in self.slots
            if isinstance(slot.value, numpy.ndarray)
        ]
        # What a slot's value has to be, unless it is the very object in `_checks`.
        self._kinds: list[Any] = []
        self._checks: list[tuple[int, Any, Any, Any]] = []
        for index, slot in enumerate(self.slots):
            free = isinstance(slot.value, Tensor) and id(slot.value) not in baked
            self._kinds.append(_kind(slot.value) if free or index in numbers or slot.opened else None)
            # A tensor can change its shape in place, and an object's first slot may get another.
            always = free or slot.first is not None
            self._checks.append((slot.parent, slot.get, slot.key, _MISSING if always else slot.value))
            slot.value = None if free else slot.value

    def check(self, batch: Mapping[str, Any]) -> Outside | None:
        """None if the plan does not hold."""
        values = self._values(strict=True)
        if values is None or not all(_are_equal(*pair) for pair in self._copies):
            return None
        numbers = {label: values[index] for label, index in self.varying.items()}
        inputs, given = dict(self.strays), numbers | {in_batch(key): batch[key] for key in batch}
        for name, (first, *others) in self.tensors.items():
            inputs[name] = values[first]
            if any(values[other] is not values[first] for other in others):
                return None
        with suppress(ArithmeticError, ValueError):  # the next trace raises it from the model's own line
            if all(is_same(formula.compute(given), outcome) for formula, outcome in self.conditions):
                for name, (formula, dtype) in self.formulas.items():
                    inputs[name] = torch.tensor(formula.compute(given), dtype=dtype, device="cpu")
                return Outside(self, inputs, {label: numbers[label] for label in self.used & numbers.keys()})
        return None

    @cached_property
    def used(self) -> frozenset[str]:
        """The labels of the varying numbers that the graph or a condition follows."""
        formulas = (formula for formula, _ in (*self.conditions, *self.formulas.values()))
        return frozenset(label for formula in formulas for label in formula.labels)

    @cached_property
    def held(self) -> list[str]:
        """The outside inputs that are tensors of the user's."""
        return [*self.tensors, *self.strays]

    def failing(self, batch: Mapping[str, Any]) -> list[str]:
        """The labels of the varying numbers that have broken a condition."""
        values = self._values(strict=False) or []
        given = {label: values[index] for label, index in self.varying.items()}
        given |= {in_batch(key): batch[key] for key in batch}
        labels: set[str] = set()
        for formula, outcome in self.conditions:
            with suppress(ArithmeticError, *_MISSING):
                labels |= set() if is_same(formula.compute(given), outcome) else formula.labels
        return sorted(labels)

    def changes(self) -> dict[str, bool]:
        """The labels of the slots that now hold something else, and whether each is still a number."""
        values = self._values(strict=False) or []
        return {
            slot.label: is_number(value) and is_number(slot.value) and slot.is_assignable
            for index, (slot, value) in enumerate(zip(self.slots, values, strict=True))
            if value is not _MISSING and not self._fits(index, value, values)
        }

    def settings(self) -> dict[str, str]:
        """What can be compared between ranks, by label, as it is now."""
        values, unused = self._values(strict=False) or [], self.varying.keys() - self.used
        found: dict[str, str] = {}
        for slot, value in zip(self.slots, values, strict=True):
            if slot.label not in unused and slot.key not in (*ORIGINS, "__dict__", "__class__"):
                text = "absent" if slot.get is operator.contains else self._described(value)
                found[slot.label] = f"{found[slot.label]}, {text}" if slot.label in found else text
        return found

    def _described(self, value: Any) -> str:
        if isinstance(value, Tensor) and any(value is each for each in self.baked):
            value = value.detach().cpu().reshape(-1).view(torch.uint8).numpy()
        if isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            return f"an array with checksum {zlib.crc32(_sample(value).tobytes())}"
        if isinstance(value, CodeType):
            return own_code.digest(value)
        if isinstance(value, frozenset):
            return repr(sorted(map(self._described, value)))
        if isinstance(value, (*PLAIN, Enum, range, slice)) and not isinstance(value, torch.device):
            return repr(value)
        return (value if callable(value) and hasattr(value, "__name__") else type(value)).__name__

    @cached_property
    def digest(self) -> str:
        """Of the settings that are the same whenever the plan holds."""
        fixed = {label: None if label in self.varying else value for label, value in self.settings().items()}
        return hashlib.sha256(json.dumps(fixed).encode()).hexdigest()[:12]

    def _values(self, strict: bool) -> list[Any] | None:
        values = [slot.value for slot in self.slots[:1]]
        for parent, get, key, expected in self._checks[1:]:
            try:
                value = get(values[parent], key)
            except _MISSING:
                if strict:
                    return None
                value = _MISSING
            if value is not expected and strict and not self._fits(len(values), value, values):
                return None
            values.append(value)
        return values

    def _fits(self, index: int, value: Any, values: Sequence[Any]) -> bool:
        slot, kind = self.slots[index], self._kinds[index]
        if slot.first is not None:
            return value is values[slot.first]
        return is_same(value, slot.value) if kind is None else _kind(value) == kind


def in_batch(key: str) -> str:
    return f"batch[{key!r}]"


def is_same(ours: Any, theirs: Any) -> bool:
    """Whether code could not tell the two apart."""
    if ours is theirs:
        return True
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, tuple):
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    comparable = isinstance(ours, (*PLAIN, frozenset, range, slice, CodeType))
    return comparable and bool(ours == theirs or (ours != ours and theirs != theirs))


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor):
        return isinstance(value, torch.nn.Parameter), value.shape, value.dtype, value.requires_grad
    return type(value)


def _sample(array: numpy.ndarray) -> numpy.ndarray:
    """A view. An array that is too large to compare at each step is seldom a setting."""
    step = array.size // _COMPARED_ENTRIES + 1
    return array if step == 1 else array[::step]


def _are_equal(present: Any, earlier: Any) -> bool:
    if isinstance(present, numpy.ndarray):
        return present.tobytes() == earlier.tobytes()
    return present.shape == earlier.shape and torch.allclose(present, earlier, 0, 0, equal_nan=True)
