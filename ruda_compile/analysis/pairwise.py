"""Finds the work on pairs of positions, such as written-out attention, and the ways to split it.

A *squared* value has an entry for each pair. An *end* is a node that reads one and gives none, as the product
of attention's weights with its values does.
"""

import operator
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.axes import worked_dims
from ruda_compile.analysis.costs import HEADS, flops
from ruda_compile.analysis.lengths import Lengths, factored
from ruda_compile.analysis.sharding_rules import RESHARDS, kind_of, operands_of
from ruda_compile.analysis.strategies import Strategies, Strategy
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import ancestors, has_effect
from ruda_compile.ir.sharding import PARTIAL, Split
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import arguments, is_tensor, spec_of, tensor_specs

aten = torch.ops.aten

_OPAQUE = (ops.restore, ops.rescale, *HEADS, *RESHARDS)
_VIEWS = (aten.view, aten.permute, aten.expand, aten.slice)


class Pairwise(NamedTuple):
    """Nodes, in order, in which no query depends on another. With those `strategies` they run on some.

    `anchor` is a squared value that has the queries in dimension `queries.dim`.
    """

    nodes: list[fx.Node]
    strategies: dict[fx.Node, Strategy]
    anchor: fx.Node
    queries: Split

    @property
    def length(self) -> Size:
        return self.queries.blocks[0][0]


def maker_of(value: fx.Node) -> tuple[fx.Node, int]:
    """The call that gives `value`, and which of its results it is."""
    call, index = arguments(value) if value.target is operator.getitem else (value, 0)
    return call, index


def values_in(node: fx.Node, slot: int) -> list[fx.Node]:
    operands = operands_of(node)
    if slot < len(operands):
        return [operands[slot]]
    several = isinstance(node.meta["spec"], tuple)
    return [user for user in node.users if user.args[1] == slot - len(operands)] if several else [node]


def slots_of(value: fx.Node) -> Iterator[tuple[fx.Node, int]]:
    maker, index = maker_of(value)
    yield maker, len(operands_of(maker)) + index
    for user in value.users:
        yield user, operands_of(user).index(value)


def split_together(
    nodes: list[fx.Node], value: fx.Node, split: Split, strategies: Strategies
) -> dict[fx.Node, Strategy] | None:
    """How each of the calls runs if `value` has that split, unless one would need another's result moved."""
    calls = {node for node in nodes if node.target is not operator.getitem}
    found: dict[fx.Node, Strategy] = {}
    pending = deque([(value, split)])
    while pending:
        value, split = pending.popleft()
        for node, slot in slots_of(value):
            if node in calls and node not in found:
                if (strategy := strategies.with_split(node, slot, split)) is None:
                    return None
                found[node] = strategy
                pending += (
                    (other, own)
                    for position, own in enumerate(strategy.slots)
                    if isinstance(own, Split)
                    for other in values_in(node, position)
                    if maker_of(other)[0] in calls
                )
    found |= {node: strategies.replicated(node) for node in calls - found.keys()}
    for node, strategy in found.items():
        for operand, wanted in zip(operands_of(node), strategy.operands, strict=True):
            maker, index = maker_of(operand)
            if wanted == PARTIAL or (maker in calls and found[maker].results[index] != wanted):
                return None
    return found


class PairwiseWork:
    """Of one function. What it saves for its backward does not count as read."""

    def __init__(self, function: Function, lengths: Lengths) -> None:
        self._lengths, self._strategies = lengths, Strategies(2)
        self._made = {node for node in function.graph.nodes if lengths.is_squared(node) and _is_plain(node)}
        ends = [
            node
            for node in (function.graph.nodes if self._made else ())
            if node not in self._made
            and node.target not in (ops.save, operator.getitem)
            and not self._made.isdisjoint(node.all_input_nodes)
        ]
        # What one end needs whole exists anyway.
        whole = self._squared_before(end for end in ends if self._region([end]) is None)
        self._ends = [end for end in ends if whole.isdisjoint(self._squared_before([end]))]

    def avoidable(self) -> set[fx.Node]:
        """The squared values that never have to exist whole."""
        return self._squared_before(self._ends)

    def regions(self) -> Iterator[Pairwise]:
        """Ends that follow each other share a region if they can. Two regions may share squared values.

        The caller may replace each region before it takes the next.
        """
        pending = deque(self._ends)
        while pending:
            ends = [pending.popleft()]
            region = self._region(ends)
            while region and pending and self._shares_work(region, pending[0]):
                if (larger := self._region([*ends, pending[0]])) is None:
                    break
                region, ends = larger, [*ends, pending.popleft()]
            if region and any(kind_of(node) not in _VIEWS for node in self._squared_before(ends)):
                yield region

    def _shares_work(self, region: Pairwise, end: fx.Node) -> bool:
        """More than a mask or a table of positions, which are made again."""
        shared = self._squared_before([end]).intersection(region.nodes)
        read = (own for node in shared for own in node.all_input_nodes if own not in shared)
        specs = (spec for own in read for spec in tensor_specs(own.meta["spec"]))
        return any(spec.dtype.is_floating_point and self._lengths.are_in(spec.numel) for spec in specs)

    def _squared_before(self, ends: Iterable[fx.Node]) -> set[fx.Node]:
        read = [own for end in ends for own in end.all_input_nodes]
        return ancestors(read, stop=lambda node: node not in self._made) & self._made

    def _region(self, ends: list[fx.Node]) -> Pairwise | None:
        squared = self._squared_before(ends)
        # Such as a softmax's sums, on their way back to the scores.
        later, node = set(ends), ends[0]
        while node < ends[-1]:
            node = node.next
            later |= {node} if not later.isdisjoint(node.all_input_nodes) else set()
        inside = squared | (later & ancestors(ends, stop=lambda node: node < ends[0]))
        inside |= {item for node in inside if isinstance(node.meta.get("spec"), tuple) for item in node.users}
        if not all(map(_is_plain, inside)) or any(flops(node) != 0 for node in inside - squared - {*ends}):
            return None
        nodes = sorted(inside)
        anchor = max(
            (node for node in nodes if node in squared and is_tensor(node)),
            key=lambda node: (len(self._splits(node)), len(spec_of(node).shape)),
        )
        for split in self._splits(anchor):
            found = split_together(nodes, anchor, split, self._strategies)
            if found and all(_runs_on_chunk(*pair, split.blocks[0][0]) for pair in found.items()):
                return Pairwise(nodes, found, anchor, split)
        return None

    def _splits(self, value: fx.Node) -> list[Split]:
        found = factored(spec_of(value))
        return [Split(dim, outer, ((size, 1),)) for dim, outer, size in found if self._lengths.are_in(size)]


def _is_plain(node: fx.Node) -> bool:
    """Whether it gives the same wherever and however often it runs."""
    call, _ = maker_of(node)
    return (
        call.op == "call_function"
        and not (isinstance(call.target, Function) or call.target in _OPAQUE or has_effect(call))
        and "overwrites" not in call.meta
        and torch.Tag.nondeterministic_seeded not in getattr(call.target, "tags", ())
    )


def _runs_on_chunk(node: fx.Node, strategy: Strategy, length: Size) -> bool:
    splits = [own for own in strategy.slots if isinstance(own, Split)]
    if not splits or any([units for units, _ in own.blocks] != [length] for own in splits):
        return False
    return kind_of(node) not in (aten.slice, aten.slice_scatter) or worked_dims(node) != [splits[0].dim]
