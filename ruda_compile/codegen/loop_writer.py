"""What the targets share in writing a fused kernel: the order of its loops, names and scopes."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.loops import Store, Value
from ruda_compile.ir.sizes import Size

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
    **{"and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"},
}
_LONGEST_INLINED = 48


@dataclass
class Sweep:
    """One pass over the columns of a row."""

    columns: Size
    reductions: list[Value] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def results(self) -> list[Value]:
        return [*(value.args[0] for value in self.reductions), *(store.value for store in self.stores)]


def plan_sweeps(kernel: Kernel) -> list[Sweep]:
    """Few sweeps, each after the reductions that it needs. Stores of one column get sweeps too."""
    sweeps: dict[tuple[int, Size], Sweep] = {}
    for value in kernel.values:
        if value.op == "reduce":
            key = value.stage - 1, value.attribute.extent
            sweeps.setdefault(key, Sweep(key[1])).reductions.append(value)
    for store in sorted(kernel.stores, key=lambda store: -store.value.stage):
        later = [
            stage for stage, columns in sweeps if columns == store.columns and stage >= store.value.stage
        ]
        key = min(later, default=store.value.stage), store.columns
        sweeps.setdefault(key, Sweep(store.columns)).stores.append(store)
    return [sweeps[key] for key in sorted(sweeps, key=lambda key: key[0])]


def column_sums(kernel: Kernel) -> tuple[dict[Store, int], int, torch.dtype]:
    """Where each summed store starts in a row of partial sums, that row's length, and its dtype."""
    starts, length, dtype = {}, 0, torch.float32
    for store in kernel.stores:
        if store.summed:
            assert isinstance(store.columns, int)
            starts[store] = length
            length += -(-store.columns // 16) * 16
            dtype = torch.promote_types(dtype, store.value.dtype)
    return starts, length, dtype


class LoopWriter(ABC):
    """Writes each value once in a scope. One that is used once and short goes into its user's line."""

    block_opening, block_closing, indent_step = " {", "}", "    "

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.text: dict[Value, str] = {}
        self._lines: list[str] = []
        self._indent = ""
        self._numbers: dict[Value, int] = {}
        self._uses = Counter(arg for value in kernel.values for arg in value.args)
        self._uses.update(store.value for store in kernel.stores)

    @abstractmethod
    def expression(self, value: Value) -> str:
        """The text of a leaf or a pointwise operation whose arguments are written."""

    @abstractmethod
    def assign(self, value: Value, expression: str) -> None:
        """Write a variable for `value`, and put its text in `self.text`."""

    @abstractmethod
    def load(self, value: Value) -> None: ...

    @abstractmethod
    def fold(self, value: Value) -> None: ...

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def take_lines(self) -> str:
        """What has been written since the last call. Its values are forgotten."""
        lines, self._lines, self.text = self._lines, [], {}
        return "\n".join(lines)

    @contextmanager
    def block(self, header: str, closing: str | None = None) -> Iterator[None]:
        self.line(header + self.block_opening)
        outer, self.text = self.text, dict(self.text)
        self._indent += self.indent_step
        yield
        self.text, self._indent = outer, self._indent.removesuffix(self.indent_step)
        if closing or self.block_closing:
            self.line(closing or self.block_closing)

    def name(self, value: Value) -> str:
        return f"v{self._numbers.setdefault(value, len(self._numbers))}"

    def write(self, roots: Iterable[Value], in_fold: bool = False) -> None:
        for value in self.missing(roots):
            if value.in_fold <= in_fold and value not in self.text:
                self.write_one(value)

    def write_row_level(self, sweep: Sweep) -> None:
        """What the sweep needs that does not change along the row."""
        needed = self.missing([*sweep.results, *(store.base for store in sweep.stores if not store.summed)])
        self.write(value for value in needed if value.columns is None and not value.in_fold)

    def missing(self, roots: Iterable[Value]) -> list[Value]:
        """The values that `roots` need and that are not written yet, each after its arguments."""
        found: set[Value] = set()
        pending = list(roots)
        while pending:
            value = pending.pop()
            if value not in found and value not in self.text:
                found.add(value)
                pending += value.args
        return [value for value in self.kernel.values if value in found]

    def write_one(self, value: Value) -> None:
        if value.op == "load":
            return self.load(value)
        if value.op == "fold":
            return self.fold(value)
        expression = self.expression(value)
        if value.args and (self._uses[value] > 1 or len(expression) > _LONGEST_INLINED):
            return self.assign(value, expression)
        self.text[value] = expression if _is_closed(expression) else f"({expression})"


def _is_closed(expression: str) -> bool:
    """Whether the text can be an operand without parentheses."""
    depth = 0
    for character in expression:
        depth += (character in "([") - (character in ")]")
        if character == " " and not depth:
            return False
    return expression[0] not in "-~!"


def bare(text: str) -> str:
    """`text` without the parentheses that make it an operand."""
    inner = text[1:-1]
    if not text.startswith("("):
        return text
    depth = 0
    for character in inner:
        depth += (character == "(") - (character == ")")
        if depth < 0:
            return text
    return inner
