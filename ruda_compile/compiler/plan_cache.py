"""Caches a model's plans, and finds the changing numbers that cause recompiles."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ruda_compile.capture.guards import in_batch
from ruda_compile.capture.numbers import is_number
from ruda_compile.compiler.plan import Plan, Planned
from ruda_compile.ir.facts import Facts

_MOST_PLANS = 256
_TRACES_BEFORE_WARNING = 8


class Plans:
    """A plan's `key` is what it was traced for, apart from the batch and its guards."""

    def __init__(self, layout_sizes: Mapping[str, int], buffer: Callable[[str], Tensor]) -> None:
        self._layout_sizes, self._buffer = layout_sizes, buffer
        # The model's line at which the latest batch's values have left a plan's path.
        self._other_values: set[str] = set()
        self._plans: list[tuple[Any, Plan]] = []
        self._causes: Counter[str] = Counter()

    def __iter__(self) -> Iterator[Plan]:
        return (plan for _, plan in self._plans)

    def of(self, key: Any) -> list[Plan]:
        """The latest first."""
        return [plan for own, plan in reversed(self._plans) if own == key]

    def add(self, key: Any, plan: Plan) -> None:
        self._plans.append((key, plan))
        if len(self._plans) > _MOST_PLANS:
            del self._plans[0]

    def clear(self) -> None:
        self._plans.clear()

    def bound(self, plan: Plan, batch: Mapping[str, Any], facts: Facts | None = None) -> Planned | None:
        """None unless the plan holds."""
        host, known = plan.guards.host, self._layout_sizes
        reading = None
        if not host.is_empty:
            if plan.form.bind(batch) is None:
                return None
            buffers = {name: self._buffer(name) for name in host.buffers}
            found = host.read(batch, buffers, {} if facts is None else facts)
            if isinstance(found, str):
                self._other_values = {f"a value at {found}"}
                return None
            reading, known = found, {**known, **found.sizes}
        sizes = plan.sizes_for(batch, known)
        if sizes is None or (outside := plan.guards.check(batch)) is None:
            return None
        self._other_values = set()
        if reading is None:
            return Planned(batch, plan, sizes, outside)
        return Planned(
            batch, plan, sizes, outside._replace(inputs=outside.inputs | reading.inputs), reading.parts
        )

    def changed_numbers(self, key: Any, batch: Mapping[str, Any]) -> set[str]:
        """After a miss: the labels of the numbers that are not as the latest plan saw them."""
        self._count([*self._other_values])
        for plan in self.of(key):
            if plan.form.entries.keys() == batch.keys():
                changes = plan.guards.changes()
                for name, entry in plan.form.entries.items():
                    if is_number(entry) and is_number(batch[name]) and entry != batch[name]:
                        changes[in_batch(name)] = True
                self._count([*changes, *plan.guards.failing(batch)])
                return {label for label, is_a_number in changes.items() if is_a_number}
        return set()

    def _count(self, causes: list[str]) -> None:
        self._causes.update(causes)
        for label in causes:
            if self._causes[label] == _TRACES_BEFORE_WARNING:
                warnings.warn(
                    f"The step has been compiled {_TRACES_BEFORE_WARNING} times because {label} changed, and "
                    "Python needs its value. To save that time, use it only in arithmetic with tensors.",
                    stacklevel=1,
                )
                return
