"""The ways to run a node on one mesh axis, which follow from its sharding rule."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.axes import named_arguments
from ruda_compile.analysis.sharding_rules import (
    BROADCAST,
    MIXED,
    MOVED,
    RESHARDS,
    Rule,
    kind_of,
    linear_slots,
    operands_of,
    results_of,
    rule_of,
    slot_shapes,
)
from ruda_compile.ir.sharding import (
    PARTIAL,
    RANK_ON,
    TENSOR,
    Placement,
    Split,
    along,
    blocks_between,
    canonical,
    own_units,
    rescaled,
    through_view,
    unrolled,
    within_parts,
)
from ruda_compile.ir.sizes import Size, substitute
from ruda_compile.ir.specs import TensorSpec, arguments
from ruda_compile.mesh import Mesh

aten = torch.ops.aten

_JOINS = (aten.cat, ops.stack_rows)
_SLICES = (aten.slice, aten.slice_scatter)


class Strategy(NamedTuple):
    """Given its operands placed like this, each rank runs the node as it is, and gets results like that."""

    operands: tuple[Placement, ...]
    results: tuple[Placement, ...]

    @property
    def slots(self) -> tuple[Placement, ...]:
        return (*self.operands, *self.results)


class Strategies:
    """For an axis of `parts` ranks, in a graph that may already be lowered for one of `lowered_parts`.

    A slot is the position of an operand, or of a result after them.
    """

    def __init__(self, parts: int, lowered_parts: int = 1) -> None:
        self.parts, self.lowered_parts = parts, lowered_parts
        self._rules: dict[fx.Node, Rule | None] = {}

    def has_rule(self, node: fx.Node) -> bool:
        return node.target in (aten.view.default, *RESHARDS) or self._rule(node) is not None

    @staticmethod
    def replicated(node: fx.Node) -> Strategy:
        return Strategy((None,) * len(operands_of(node)), (None,) * len(results_of(node)))

    @staticmethod
    def linear(node: fx.Node) -> list[Strategy]:
        """Those that take partial sums and give one."""
        slots = range(len(operands_of(node)))
        return [
            Strategy(tuple(PARTIAL if slot in chosen else None for slot in slots), (PARTIAL,))
            for chosen in linear_slots(node)
        ]

    def with_split(
        self, node: fx.Node, slot: int, split: Split, known: Callable[[fx.Node], Placement] | None = None
    ) -> Strategy | None:
        """The one that has `split` in that slot. A join also needs to be told the other operands' splits."""
        shapes, count = slot_shapes(node), len(operands_of(node))
        if node.target is aten.view.default:
            other = through_view(split, shapes[slot], shapes[1 - slot])
            found: Sequence[Placement] | None = other and ([other, split] if slot else [split, other])
        elif node.target in RESHARDS:
            found = self._through_reshard(node, split)
        elif (rule := self._rule(node)) is None:
            return None
        elif rule.slots[slot][split.dim] != MOVED:
            found = self._by_factor(node, rule, shapes, slot, split)
        elif kind_of(node) in _JOINS:
            found = _joined(node, shapes, slot, split, known)
        else:
            found = _sliced(node, shapes, slot, split) if kind_of(node) in _SLICES else None
        if found is None:
            return None
        found = [canonical(own, self.parts) if isinstance(own, Split) else own for own in found]
        return Strategy(tuple(found[:count]), tuple(found[count:])) if found[slot] == split else None

    def allows(self, node: fx.Node, strategy: Strategy) -> bool:
        if strategy == self.replicated(node) or strategy in self.linear(node):
            return True
        splits = [(slot, own) for slot, own in enumerate(strategy.slots) if isinstance(own, Split)]
        return any(self.with_split(node, *pair) == strategy for pair in reversed(splits))

    def is_spread(self, split: Split) -> bool:
        """Whether every rank gets some of it, or at least may."""
        fewest = (substitute(units, {str(RANK_ON[TENSOR]): 0}) for units, _ in split.blocks)
        return any(not isinstance(units, int) or units >= self.parts for units in fewest)

    def _rule(self, node: fx.Node) -> Rule | None:
        if node not in self._rules:
            self._rules[node] = rule_of(node)
        return self._rules[node]

    def _through_reshard(self, node: fx.Node, split: Split) -> list[Placement] | None:
        """Where both axes split one dimension, this one splits each part of the other."""
        _, axis, given, _ = arguments(node)
        dim, outer, blocks = Split(*given)
        if split.dim != dim:
            return [split, split]
        if len(blocks) > 1 or Split(*given).is_fixed:
            return None
        ((units, inner),) = blocks
        part = Split(dim, outer, ((own_units(units, self.lowered_parts, RANK_ON[axis]), inner),))
        full = within_parts(dim, outer, blocks[0], self.lowered_parts)
        return [part, full] if RESHARDS[node.target] else [full, part]  # type: ignore[index]

    def _by_factor(
        self, node: fx.Node, rule: Rule, shapes: Sequence[Sequence[Size]], slot: int, split: Split
    ) -> list[Placement] | None:
        factor, size, count = rule.slots[slot][split.dim], shapes[slot][split.dim], len(operands_of(node))
        if factor in (MIXED, BROADCAST) or (factor.isupper() and not split.is_range):
            return None
        if not self.is_spread(split) or rescaled(split, 0, rule.extents.get(factor, size), size) is None:
            return None
        found: list[Placement] = [
            rescaled(split, dims.index(factor), shape[dims.index(factor)], size) if factor in dims else None
            for dims, shape in zip(rule.slots, shapes, strict=True)
        ]
        for position, spec in enumerate(results_of(node), count):
            if isinstance(spec, TensorSpec) and found[position] is None:
                if not spec.dtype.is_floating_point:
                    return None
                found = [PARTIAL if at in (position, *rule.addends) else own for at, own in enumerate(found)]
        return found


def strategies_on(mesh: Mesh, axis: str) -> Strategies:
    """The tensor axis is lowered first."""
    return Strategies(mesh.tensor) if axis == TENSOR else Strategies(mesh.context, mesh.tensor)


def slice_bounds(node: fx.Node, size: Size) -> tuple[Size, Size, Size]:
    """The start, stop and step of a slice or of a write to one, in a dimension of `size`."""
    given = {formal.name: value for formal, value in named_arguments(node)}
    stop = given["end"]
    is_open = stop is None or (isinstance(stop, int) and stop >= 2**62)
    return given["start"] or 0, size if is_open else stop, given["step"]


def _sliced(node: fx.Node, shapes: Sequence[Sequence[Size]], slot: int, split: Split) -> list[Any] | None:
    dim, size = split.dim, shapes[0][split.dim]
    (start, _, step), length = slice_bounds(node, size), shapes[1][dim]
    full: Split | None = split
    if step != 1:
        # Every `step`th entry, as of a gate and an up projection that are interleaved.
        if not (
            isinstance(start, int) and isinstance(step, int) and 0 <= start < step and length * step == size
        ):
            return None
        full = rescaled(split, dim, step) if slot == 1 else split
        piece = full and rescaled(full, dim, 1, step)
    else:
        chosen = None if slot == 1 else blocks_between(split, start, start + length)
        piece = None if chosen is None else Split(dim, 1, (unrolled(split) or ())[chosen])
    return piece and ([full, piece] if kind_of(node) is aten.slice else [full, piece, full])


def _joined(
    node: fx.Node,
    shapes: Sequence[Sequence[Size]],
    slot: int,
    split: Split,
    known: Callable[[fx.Node], Placement] | None,
) -> list[Any] | None:
    if any(0 in shape for shape in shapes):
        return None
    dim, sizes = split.dim, [shape[split.dim] for shape in shapes[:-1]]
    if slot == len(sizes):
        starts = [sum(sizes[:position]) for position in range(len(sizes))]
        chosen = [blocks_between(split, at, at + size) for at, size in zip(starts, sizes, strict=True)]
        if not all(chosen):
            return None
        return [*(Split(dim, 1, (unrolled(split) or ())[own or slice(0)]) for own in chosen), split]
    pieces = [split if at == slot else known and known(own) for at, own in enumerate(operands_of(node))]
    if node.target is ops.stack_rows:
        pieces = [own or along(dim, size) for own, size in zip(pieces, sizes, strict=True)]
    blocks = [isinstance(own, Split) and own.dim == dim and unrolled(own) for own in pieces]
    if not all(blocks):
        return None
    joined = Split(dim, 1, tuple(block for own in blocks for block in own or ()))
    return [*pieces, joined] if unrolled(joined) else None
