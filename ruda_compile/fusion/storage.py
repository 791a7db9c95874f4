"""Chooses the arrays that get a loop nest of their own. All others are recomputed wherever they are read."""

import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import reduce

from ruda_compile.fusion.arrays import Array

# Beyond this much work, an expression is cut in two. That bounds code size and the depth of recursion.
_MOST_INLINED_WORK = 120
_MOST_SHARED_WORK = 60
_MOST_REPEATED_WORK = 8


def choose_stored(arrays: Sequence[Array], required: Collection[Array]) -> list[Array]:
    """`arrays` come after their inputs, and so do the results. A chosen array that only its own kernel
    reads never reaches memory, so a choice too many costs little.
    """
    live, forks, repeated = _survey(arrays, required)
    chosen: list[Array] = []
    # For each inlined array: the work of its distinct parts, and the buffers that it reads.
    parts: dict[Array, dict[Array, int]] = {}
    sources: dict[Array, set[Array]] = {}
    for array in filter(live.__contains__, arrays):
        own: dict[Array, int] = {}
        if array.kind == "pointwise":
            for source in array.inputs:
                own |= parts.get(source, {})
            own[array] = array.work
        else:
            inner = sum(sum(parts.get(source, {}).values()) for source in array.inputs)
            own[array] = array.work + array.copies * inner
        reads = set().union(*(sources.get(source, {source}) for source in array.inputs))
        work = sum(own.values())
        if (
            array in required
            or array.reduction is not None
            or work > _MOST_INLINED_WORK
            or (array.kind != "view" and array in repeated and work > _MOST_REPEATED_WORK)
            or (array.kind != "view" and array in forks and _dear_to_recompute(array, work, reads))
        ):
            chosen.append(array)
        else:
            parts[array], sources[array] = own, reads
    return chosen


def _dear_to_recompute(array: Array, work: int, reads: set[Array]) -> bool:
    numel = array.typical_numel
    moved = sum(min(read.typical_numel, numel * array.copies) * read.dtype.itemsize for read in reads)
    return work > _MOST_SHARED_WORK or 2 * moved > 3 * array.typical_bytes


def _survey(arrays: Sequence[Array], required: Collection[Array]) -> tuple[set[Array], ...]:
    """The arrays that are needed; those whose readers feed different results; and those read repeatedly."""
    # For each reader of an array, a bit set of the required arrays and reductions that it leads to.
    destinations: dict[Array, set[int]] = defaultdict(set)
    live: set[Array] = set()
    forks: set[Array] = set()
    repeated: set[Array] = set()
    for number, array in enumerate(reversed(arrays)):
        reached = destinations.pop(array, set())
        if array in required or array.reduction is not None:
            if not reached and array not in required:
                continue
            reached = {1 << number}
        elif not reached:
            continue
        live.add(array)
        if len(reached) > 1 or (array in forks and array not in required):
            # A view is never worth storing, so what it reads takes its place.
            forks.update(array.inputs if array.kind == "view" else [array])
        if array.kind == "view" and array in repeated:
            repeated.update(array.inputs)
        repeated.update(array.repeated)
        for source in array.inputs:
            destinations[source].add(reduce(operator.or_, reached))
    return live, forks, repeated
