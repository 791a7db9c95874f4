"""Orders the kernels among the nodes that stay, so that buffers live briefly."""

import operator
from collections import defaultdict
from collections.abc import Sequence

from ruda_compile.fusion.arrays import Array
from ruda_compile.fusion.grouping import Unit


def place_units(units: Sequence[Unit]) -> list[Unit]:
    """A kernel runs just before its first reader, or sooner if it frees more memory than it takes."""
    placer = _Placer(units)
    for unit in units:
        if unit.node is None:
            placer.passed.add(unit)
            placer.candidates.append(unit)
            continue
        # The results of one call stay together.
        if unit.node.target is not operator.getitem:
            placer.place_those_that_free_memory()
        placer.place(unit)
    return list(placer.placed)


def stored_arrays(unit: Unit) -> list[Array]:
    """The arrays of a kernel that something else reads."""
    wanted = {array for user in unit.needed_by for array in user.reads}
    return [member.array for member in unit.members if member.array in wanted]


class _Placer:
    def __init__(self, units: Sequence[Unit]) -> None:
        self.placed: dict[Unit, None] = {}
        self.passed: set[Unit] = set()
        self.candidates: list[Unit] = []
        self._waiting_externals = sum(unit.bits for unit in units if unit.node is not None)
        self._waiting_readers: dict[Array, dict[Unit, None]] = defaultdict(dict)
        for unit in units:
            for array in unit.reads:
                self._waiting_readers[array][unit] = None

    def place(self, last: Unit) -> None:
        pending = [last]
        while pending:
            missing = [need for need in pending[-1].needs if need not in self.placed]
            if missing:
                pending += sorted(missing, key=lambda need: -need.number)
            elif (unit := pending.pop()) not in self.placed:
                self.placed[unit] = None
                self._waiting_externals &= ~unit.bits
                for array in unit.reads:
                    readers = self._waiting_readers[array]
                    del readers[unit]
                    self.candidates += readers if len(readers) == 1 else ()

    def place_those_that_free_memory(self) -> None:
        while self.candidates:
            batch, self.candidates = self.candidates, []
            for unit in batch:
                is_ready = unit in self.passed and not unit.ancestors & self._waiting_externals
                if is_ready and unit not in self.placed and self._frees_memory(unit):
                    self.place(unit)

    def _frees_memory(self, unit: Unit) -> bool:
        own = {member.array for member in unit.members}
        dying = (array for array in unit.reads if array not in own and len(self._waiting_readers[array]) == 1)
        return sum(array.typical_bytes for array in dying) >= sum(
            a.typical_bytes for a in stored_arrays(unit)
        )
