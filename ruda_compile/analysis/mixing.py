"""Along which sizes an operator's entries meet or move, as its sharding rule says.

Samples and packed documents stay apart where the rules would let their dimension be split.
"""

from typing import NamedTuple

from torch import fx

from ruda_compile.analysis.axes import worked_dims
from ruda_compile.analysis.probing import meeting_sizes
from ruda_compile.analysis.sharding_rules import BROADCAST, MIXED, MOVED, operands_of, rule_of, slot_shapes
from ruda_compile.ir.sizes import exact_quotient, symbols_in


class Mixing(NamedTuple):
    """The symbols of those sizes. Where entries only move, indices or bounds decide where they end up."""

    meeting: set[str]
    moving: set[str]


def mixing_of(node: fx.Node) -> Mixing | None:
    """None if nothing is known. For an operator with no rule, its arguments may name the dimensions."""
    found, shapes, count = Mixing(set(), set()), slot_shapes(node), len(operands_of(node))
    if (rule := rule_of(node)) is None:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):
            return Mixing(meeting_sizes(node), set())
        named = worked_dims(node)
        return (
            None
            if named is None
            else Mixing({name for dim in named for name in symbols_in(shapes[0][dim])}, set())
        )
    kept = {factor for dims in rule.slots[count:] for factor in dims}
    for dims, shape in zip(rule.slots[:count], shapes, strict=False):
        for factor, size in zip(dims, shape, strict=True):
            if factor == MOVED or factor.isupper():
                found.moving.update(symbols_in(size))
            elif factor == MIXED or factor not in (BROADCAST, *kept):
                found.meeting.update(symbols_in(size))
            elif factor in rule.extents:
                found.meeting.update(symbols_in(exact_quotient(size, rule.extents[factor]) or size))
    return found
