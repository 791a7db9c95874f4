"""Gives every value its sharding."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import flops, nominal, result_bytes
from ruda_compile.analysis.lengths import Lengths
from ruda_compile.analysis.pairwise import Pairwise, PairwiseWork, maker_of, split_together
from ruda_compile.analysis.sharding_rules import ALWAYS_REPLICATED, kind_of, operands_of, results_of
from ruda_compile.analysis.strategies import Strategy, strategies_on
from ruda_compile.ir.batch import is_batch_symbol
from ruda_compile.ir.function import Function
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.sharding import PARTIAL, TENSOR, Placement, Split, along, canonical
from ruda_compile.ir.sizes import exact_quotient, symbol, symbols_in
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, place, placement_of, spec_of
from ruda_compile.ir.step import Step, input_of, is_parameter
from ruda_compile.ops.collectives import ROUTING_SYMBOLS
from ruda_compile.passes.sharding.data_axes import place_on_data_axes
from ruda_compile.passes.sharding.pairwise import separate_regions
from ruda_compile.passes.sharding.parameter_splits import choose_splits
from ruda_compile.passes.sharding.regions import Region, derived_values

aten = torch.ops.aten

# What an expert layer sends back is a partial sum, whichever program its rank runs.
_RETURNING = ("return", "dispatch gradient")


def propagate_shardings(step: Step) -> None:
    """Afterwards each value's type says how it lies on each axis, and each node how it wants its operands.

    The weights' splits spread first. What they do not reach is split along the length, starting from the
    partial sums and the products, or else is replicated. The choice affects only speed.
    """
    place_on_data_axes(step)
    if step.layout.mesh.tensor == 1:
        return
    if not step.layout.settled:
        step.layout = step.layout.with_splits(choose_splits(step))
    Propagation(step, TENSOR).place(step.layout.splits)


class Propagation:
    """A function is placed as its first caller needs it."""

    def __init__(self, step: Step, axis: str) -> None:
        self._step, self._axis, self._strategies = step, axis, strategies_on(step.layout.mesh, axis)
        self._forward_of = {own.backward: own for own in step.functions() if own.backward}
        self._batch_sizes = {
            name
            for node in step.forward.inputs
            if getattr(input_of(node), "kind", None) == "batch"
            for size in spec_of(node).shape
            for name in symbols_in(size).difference(ROUTING_SYMBOLS)
        }
        self._lengths = Lengths(step)
        self._done: set[Function] = set()
        self._without_rule = set(step.without_rule)

    def place(self, splits: Mapping[str, Split]) -> None:
        """Given the parameters' `splits`. The gradients of the others are partial sums."""
        step = self._step
        for entry in filter(None, (step.forward, step.backward)):
            keys = (
                getattr(input_of(node), "key", None) if is_parameter(node) else None for node in entry.inputs
            )
            names = step.differentiated if entry is step.backward else []
            gradients: list[Placement] = [splits.get(name, PARTIAL) for name in names]
            results = [*gradients, *[None] * (len(entry.outputs) - len(names))]
            self.run(entry, [splits.get(key or "") for key in keys], results)
        step.without_rule = sorted(self._without_rule)

    def run(
        self, function: Function, inputs: Sequence[Placement], results: Sequence[Placement] | None = None
    ) -> None:
        self._done.add(function)
        graph = function.graph
        separate_regions(function, self._lengths)
        for node, placement in zip(function.inputs, inputs, strict=True):
            place(node, self._axis, [placement])
        given = list(function.inputs)
        for node in graph.find_nodes(op="call_function", target=ops.restore):
            place(node, self._axis, self._forward_of[function].outputs[-1].meta["wanted"])
            given += node.users
        region = self._spread(function, given, results)
        for work in PairwiseWork(function, self._lengths).regions():
            region.nodes |= self._as_one(work, region)
        for node in graph.nodes:
            if node.op == "call_function" and node.target not in (operator.getitem, ops.restore):
                self._assign(node, region.nodes.get(node) or self._choose(node))
        output = graph.output_node()
        as_they_are = [placement_of(value, self._axis) for value in function.outputs]
        pairs = zip(function.outputs, results or as_they_are, strict=True)
        output.meta["wanted"] = tuple(own for value, own in pairs if isinstance(value, fx.Node))
        for node in reversed(graph.nodes):
            self._follow_users(node)

    def _spread(
        self, function: Function, given: list[fx.Node], results: Sequence[Placement] | None
    ) -> Region:
        fixed = {node: placement_of(node, self._axis) for node in given}
        region = Region(self._strategies, derived_values(function), fixed)
        seeds: list[tuple[Any, Any]] = [*fixed.items(), *zip(function.outputs, results or (), strict=False)]
        seeds = [(value, own) for value, own in seeds if isinstance(own, Split) and own.is_fixed]
        # A fused weight also has blocks that belong to no head, and those must not claim the heads' nodes.
        for value, split in sorted(seeds, key=lambda seed: (len(seed[1].blocks), not is_parameter(seed[0]))):
            if len(split.blocks) > 1 or not _is_stacked(value):
                region.spread(value, split)
        for value, split in seeds:
            region.spread(value, split)
        return region

    def _as_one(self, work: Pairwise, region: Region) -> dict[fx.Node, Strategy]:
        """A collective among these nodes would need a squared value whole."""
        for value, split in self._pairwise_splits(work, region):
            found = split_together(work.nodes, value, split, self._strategies)
            if found and all(any(own.slots) for node, own in found.items() if flops(node) != 0):
                return found
        return {node: self._strategies.replicated(node) for node in work.strategies}

    def _pairwise_splits(self, work: Pairwise, region: Region) -> Iterator[tuple[fx.Node, Split]]:
        """By heads, as the weights are split, or else by queries."""
        if work.anchor in region.values:
            yield work.anchor, region.values[work.anchor]
        yield from ((end, region.values[end]) for end in work.nodes[-1:] if end in region.values)
        yield work.anchor, work.queries

    def _choose(self, node: fx.Node) -> Strategy:
        operands, strategies = operands_of(node), self._strategies
        if node.target is ops.all_to_all:
            sent: Placement = PARTIAL if arguments(node)[2] in _RETURNING else None
            return Strategy((sent, None), (sent,))
        if linear := self._keeping_partial(node):
            return linear
        settled = list(map(self._settled, operands))
        if node.target is ops.save:
            # A gradient that the forward has made, as the fused head does, stays a partial sum.
            kept = (
                own or (placement_of(value, self._axis) if len(value.users) == 1 else None)
                for value, own in zip(operands, settled, strict=True)
            )
            return Strategy(tuple(kept), (None,))
        if isinstance(node.target, Function):
            return self._call(node.target, operands, settled)
        if not strategies.has_rule(node) and kind_of(node) not in ALWAYS_REPLICATED:
            self._without_rule.add(target_name(node.target))
        known = dict(zip(operands, settled, strict=True))
        for slot, split in self._candidates(node, operands, settled):
            if strategy := strategies.with_split(node, slot, split, known.get):
                return strategy
        return strategies.replicated(node)

    def _candidates(
        self, node: fx.Node, operands: list[fx.Node], settled: list[Placement]
    ) -> Iterator[tuple[int, Split]]:
        """As the largest operand lies. A product is split in any case, if that leaves its weight alone."""
        for slot in sorted(range(len(operands)), key=lambda slot: -nominal(result_bytes(operands[slot]))):
            if isinstance(split := settled[slot], Split):
                yield slot, split
        if flops(node) == 0:
            return
        for slot, operand in enumerate(operands):
            if is_tensor(operand) and (split := self._along_length(spec_of(operand))):
                yield slot, split
        if node.target in (aten.bmm.default, ops.attention, ops.attention_backward):
            dim = 0 if node.target is aten.bmm.default else 2
            size = spec_of(operands[0]).shape[dim]
            if isinstance(size, int) or symbols_in(size) <= self._batch_sizes:
                yield 0, canonical(along(dim, size), self._strategies.parts)

    def _call(self, callee: Function, operands: list[fx.Node], settled: list[Placement]) -> Strategy:
        if callee not in self._done:
            # An expert layer has sizes of its own, and takes all the tokens.
            alike = (
                own.meta["spec"] == given.meta["spec"]
                for own, given in zip(callee.inputs, operands, strict=True)
            )
            self.run(callee, [own if same else None for own, same in zip(settled, alike, strict=True)])
        wanted = tuple(placement_of(own, self._axis) for own in callee.inputs)
        return Strategy(wanted, callee.graph.output_node().meta["wanted"])

    def _keeping_partial(self, node: fx.Node) -> Strategy | None:
        """A partial sum is completed as late as it can be without more traffic."""
        operands = operands_of(node)
        placements = [placement_of(operand, self._axis) for operand in operands]
        partial = {slot for slot, own in enumerate(placements) if own == PARTIAL}
        if not partial or any(isinstance(own, Split) for own in placements):
            return None
        for value in {operands[slot] for slot in partial}:
            if self._along_length(spec_of(value)) is None:
                keeps = all(user.op == "output" or self._strategies.linear(user) for user in value.users)
            else:
                keeps = len(value.users) == 1 and nominal(result_bytes(node)) <= nominal(result_bytes(value))
                keeps = keeps or (len(value.users) == 1 and len(partial) > 1)
            if not keeps:
                return None
        linear = self._strategies.linear(node)
        return next((own for own in linear if all(own.operands[slot] for slot in partial)), None)

    def _settled(self, value: fx.Node) -> Placement:
        placement = placement_of(value, self._axis)
        return self._along_length(spec_of(value)) if placement == PARTIAL else placement

    def _along_length(self, spec: TensorSpec) -> Split | None:
        """The positions of each sample, or the samples of a value that has no positions."""
        by_sample = None
        for dim, size in enumerate(spec.shape):
            names = symbols_in(size)
            if not names or not names <= self._batch_sizes:
                continue
            samples = [symbol(name) for name in sorted(names) if is_batch_symbol(name)]
            outer = samples[0] if samples else 1
            if (length := exact_quotient(size, outer)) is not None and not isinstance(length, int):
                return Split(dim, outer, ((length, 1),))
            if length is not None:
                by_sample = by_sample or Split(dim, 1, ((outer, length),))
        return by_sample

    def _follow_users(self, node: fx.Node) -> None:
        """A replicated value of which only parts are read is made in parts, if that needs no collective."""
        if not is_tensor(node) or maker_of(node)[0] is not node or any(node.meta.get("wanted", [PARTIAL])):
            return
        wanted = {
            own
            for user in node.users
            for value, own in zip(operands_of(user), user.meta["wanted"], strict=True)
            if value is node
        }
        split, operands = wanted.pop() if len(wanted) == 1 else None, operands_of(node)
        if not isinstance(split, Split) or placement_of(node, self._axis) is not None:
            return
        strategy = self._strategies.with_split(node, len(operands), split)
        if strategy and all(
            placement_of(operand, self._axis) in (None, own)
            for operand, own in zip(operands, strategy.operands, strict=True)
        ):
            self._assign(node, strategy)

    def _assign(self, node: fx.Node, strategy: Strategy) -> None:
        node.meta["wanted"] = strategy.operands
        place(node, self._axis, strategy.results[: len(results_of(node))])


def _is_stacked(value: fx.Node) -> bool:
    return any(user.target is ops.stack_rows for user in value.users)
