"""Gathers statements into kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import fx

from ruda_compile.fusion.arrays import Array
from ruda_compile.fusion.indexing import variables_in
from ruda_compile.fusion.legality import shared_rows
from ruda_compile.fusion.statements import Statement
from ruda_compile.ir.sizes import Expr, Size, symbols_in
from ruda_compile.ir.specs import TensorSpec

# Looking back only this many units and readers keeps the pass linear.
_WINDOW = 96
_RECENT_READERS = 6
# An input is worth sharing when it is at least this part of what a statement loops over.
_SHARED_PART = 4


@dataclass(eq=False)
class Unit:
    """An external node, or the statements of one kernel. Dicts serve as ordered sets."""

    number: int
    node: fx.Node | None = None
    members: list[Statement] = field(default_factory=list)
    reads: dict[Array, None] = field(default_factory=dict)
    needs: dict[Unit, None] = field(default_factory=dict)
    needed_by: dict[Unit, None] = field(default_factory=dict)
    # Bit sets of unit numbers: those merged into this one, and all that must run before it.
    bits: int = 0
    ancestors: int = 0


def group_statements(
    nodes: Iterable[fx.Node],
    statements: Iterable[Statement],
    external_reads: Mapping[fx.Node, Sequence[Array]],
) -> list[Unit]:
    """Units in the order of their last node. Merging never makes a cycle or reorders external nodes."""
    by_node = defaultdict(list)
    for statement in statements:
        by_node[statement.array.node].append(statement)
    grouper = _Grouper()
    for node in nodes:
        if node in external_reads:
            grouper.add_external(node, external_reads[node])
        elif node.op == "placeholder":
            grouper.define_sizes(node.meta.get("spec"), None)
        for statement in by_node.get(node, ()):
            grouper.add_statement(statement)
    return list(grouper.units)


class _Grouper:
    def __init__(self) -> None:
        self.units: dict[Unit, None] = {}
        self._count = 0
        self._of_array: dict[Array, Unit] = {}
        self._of_node: dict[fx.Node, Unit] = {}
        self._of_symbol: dict[str, Unit | None] = {}
        self._readers: dict[object, list[Array]] = defaultdict(list)
        self._last_external: Unit | None = None

    def add_external(self, node: fx.Node, reads: Sequence[Array]) -> None:
        unit = self._new_unit(reads, [self._last_external])
        unit.node = node
        self._of_node[node] = self._last_external = unit
        self.define_sizes(node.meta.get("spec"), unit)

    def define_sizes(self, spec: object, unit: Unit | None) -> None:
        """A size that depends on data is known only after the first node whose result has it."""
        if isinstance(spec, tuple):
            for part in spec:
                self.define_sizes(part, unit)
        elif isinstance(spec, TensorSpec | Expr):
            for name in _size_symbols(spec.shape if isinstance(spec, TensorSpec) else [spec]):
                self._of_symbol.setdefault(name, unit)

    def add_statement(self, statement: Statement) -> None:
        reads = list(dict.fromkeys(read.array for read in statement.reads))
        plain = (value.attribute for value in statement.values if value.op in ("index", "holds"))
        reduced = statement.array.reduction.shape if statement.array.reduction else ()
        symbols = _size_symbols((*statement.shape, *reduced, *plain))
        unit = self._new_unit(reads, [*map(self._of_symbol.get, symbols)])
        unit.members = [statement]
        self._of_array[statement.array] = unit
        large = [array for array in reads if _SHARED_PART * array.typical_numel >= statement.typical_size]
        # Small inputs bring together only statements with the same loops.
        shared = [*large, *((array, statement.sizes) for array in reads)]
        producers = [array for array in reads if array in self._of_array]
        siblings = [reader for key in shared for reader in self._readers[key][-_RECENT_READERS:]]
        for arrays in (producers, siblings):
            for other in sorted({self._of_array[array] for array in arrays}, key=lambda u: -u.number):
                if other in self.units and 0 < unit.number - other.number <= _WINDOW:
                    self._try_to_merge(unit, other)
        for key in shared:
            self._readers[key].append(statement.array)

    def _new_unit(self, reads: Sequence[Array], after: Sequence[Unit | None]) -> Unit:
        unit = Unit(self._count, reads=dict.fromkeys(reads), bits=1 << self._count)
        self._count += 1
        makers = (self._of_array.get(array) or self._of_node.get(array.node) for array in reads)
        for need in filter(None, (*makers, *after)):
            unit.needs[need] = need.needed_by[unit] = None
            unit.ancestors |= need.ancestors | need.bits
        self.units[unit] = None
        return unit

    def _try_to_merge(self, unit: Unit, other: Unit) -> None:
        for first, second in ((unit, other), (other, unit)):
            if any(need.ancestors & first.bits for need in second.needs if need is not first):
                return
        members = sorted(unit.members + other.members, key=lambda member: member.number)
        if shared_rows(members) is None:
            return
        del self.units[other]
        for member in other.members:
            self._of_array[member.array] = unit
        for need in other.needs:
            del need.needed_by[other]
            need.needed_by[unit] = unit.needs[need] = None
        for user in other.needed_by:
            del user.needs[other]
            user.needs[unit] = unit.needed_by[user] = None
        unit.needs.pop(unit, None)
        unit.needed_by.pop(unit, None)
        unit.members, unit.reads = members, other.reads | unit.reads
        unit.bits |= other.bits
        unit.ancestors = (unit.ancestors | other.ancestors) & ~unit.bits
        inherited, pending = unit.ancestors | unit.bits, list(unit.needed_by)
        while pending:
            user = pending.pop()
            if inherited & ~user.ancestors:
                user.ancestors |= inherited
                pending.extend(user.needed_by)


def _size_symbols(sizes: Iterable[Size]) -> list[str]:
    return sorted({name for size in sizes for name in symbols_in(size) - variables_in(size)})
