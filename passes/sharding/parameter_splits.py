"""Derives from a graph how each parameter is split over the tensor axis.

Every product with a weight is tried as the second of Megatron's two: its inner dimension is split, and the
split is spread as far as the rules carry it. A region that reaches the columns of earlier weights needs
collectives only at its edges. Those with the most arithmetic for each byte at their edges are taken first.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import flops, nominal, result_bytes
from ruda_compile.analysis.pairwise import maker_of, values_in
from ruda_compile.analysis.strategies import Strategies, slice_bounds
from ruda_compile.ir.function import Function
from ruda_compile.ir.sharding import PARTIAL, Block, Shape, Split, along, canonical, unrolled
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Step, input_of, is_parameter
from ruda_compile.passes.sharding.regions import Region, derived_values

aten = torch.ops.aten

_PRODUCTS = (ops.matmul, ops.grouped_matmul, aten.bmm.default)
_HEADS = (ops.linear_cross_entropy, ops.linear_row_losses)


class _Trial(NamedTuple):
    region: Region
    flops_per_byte: float
    # Whether only products lie at its edges.
    is_closed: bool


def choose_splits(step: Step) -> dict[str, Split]:
    found = _Chooser(Strategies(step.layout.mesh.tensor)).splits(step.forward)
    splits = {getattr(input_of(node), "key", ""): split for node, split in found.items()}
    infos = step.layout.parameters
    return {name: split for name, split in splits.items() if split.dim or infos[name].ownership is None}


class _Chooser:
    def __init__(self, strategies: Strategies) -> None:
        self._strategies, self._parts = strategies, strategies.parts
        self._found: dict[Function, dict[fx.Node, Split]] = {}

    def splits(self, function: Function) -> dict[fx.Node, Split]:
        """Of the function's parameters."""
        if function not in self._found:
            found: dict[fx.Node, Split] = {}
            for call in function.calls():
                inner = self.splits(callee := call.target)  # type: ignore[arg-type]
                for own, given in zip(callee.inputs, arguments(call), strict=True):  # type: ignore[union-attr]
                    if own in inner and is_parameter(given):
                        found.setdefault(given, inner[own])
            self._choose(function, found)
            self._found[function] = found
        return self._found[function]

    def _choose(self, function: Function, found: dict[fx.Node, Split]) -> None:
        derived, weights = derived_values(function), _weights(function)
        nodes, taken = list(function.graph.nodes), set[fx.Node]()

        def take(region: Region) -> None:
            splits = {value: split for value, split in region.values.items() if is_parameter(value)}
            if taken.isdisjoint(region.nodes) and all(
                found.get(key, own) == own for key, own in splits.items()
            ):
                taken.update(region.nodes)
                found.update(splits)

        def take_rows(table: fx.Node) -> None:
            rows = spec_of(table).shape[0]
            if table in weights and isinstance(rows, int) and rows >= self._parts:
                take(self._grown(derived, table, canonical(along(0, rows), self._parts)))

        for node in nodes:
            if node.target in _HEADS:
                take_rows(arguments(node)[1])
        products = [node for node in reversed(nodes) if node.target in _PRODUCTS and node.args[1] in weights]
        trials: list[_Trial] = []
        for node in sorted(products, key=lambda node: -nominal(flops(node))):
            if not any(PARTIAL in getattr(trial.region.nodes.get(node), "results", ()) for trial in trials):
                trials += self._best_trial(node, derived, weights)
        for trial in sorted(trials, key=lambda trial: -trial.flops_per_byte):
            take(trial.region)
        for node in nodes:
            if node.target is aten.embedding.default:
                rows, width = map(nominal, spec_of(arguments(node)[0]).shape)
                if rows >= width:
                    take_rows(arguments(node)[0])

    def _best_trial(self, product: fx.Node, derived: set[fx.Node], weights: set[fx.Node]) -> list[_Trial]:
        rows, trials = arguments(product)[0], []
        for split in self._candidates(spec_of(rows).shape):
            region = self._grown(derived, rows, split)
            if any(
                node.target in _PRODUCTS and node.args[1] in weights and isinstance(own.results[0], Split)
                for node, own in region.nodes.items()
            ):
                ((units, _),) = split.blocks
                balance = nominal(units) / (self._parts * -(-nominal(units) // self._parts))
                trials.append(_judged(region, derived, weights, balance))
                if trials[-1].is_closed:
                    break
        return [max(trials, key=lambda trial: trial.flops_per_byte)] if trials else []

    def _candidates(self, shape: Shape) -> Iterator[Split]:
        """The finest units first. Which of them are heads shows in how far each gets."""
        if isinstance(width := shape[-1], int):
            counts = (units for units in range(width, self._parts - 1, -1) if width % units == 0)
            splits = (
                canonical(Split(len(shape) - 1, 1, ((units, width // units),)), self._parts)
                for units in counts
            )
            yield from dict.fromkeys(splits)

    def _grown(self, derived: set[fx.Node], value: fx.Node, split: Split) -> Region:
        """Where it reaches slices of a wider value, as of a fused projection, it goes on from that value."""
        region = Region(self._strategies, derived, {})
        region.spread(value, split)
        tried: set[fx.Node] = set()
        while sliced := [
            own
            for own in region.values
            if own.target is aten.slice.Tensor and own not in region.nodes and own.args[0] not in tried
        ]:
            piece = max(sliced, key=lambda own: arguments(own)[0])
            tried.add(source := arguments(piece)[0])
            if (whole := self._from_slices(source, region.values[piece].dim, region)) is not None:
                region.spread(source, whole)
        return region

    def _from_slices(self, source: fx.Node, dim: int, region: Region) -> Split | None:
        """What no split slice covers is dealt out evenly, so that each entry has one owner."""
        shape, known = spec_of(source).shape, dict[tuple[int, int], tuple[Block, ...] | None]()
        for user in source.users:
            if user.target is aten.slice.Tensor and arguments(user)[1] % len(shape) == dim:
                start, stop, step = slice_bounds(user, shape[dim])
                if not (isinstance(start, int) and isinstance(stop, int) and step == 1):
                    return None
                split = region.values.get(user)
                known[start, stop] = (
                    unrolled(split) if split and split.dim == dim else known.get((start, stop))
                )
        size = shape[dim]
        if not isinstance(size, int) or not known:
            return None
        edges = sorted({0, size, *(edge for bounds in known for edge in bounds)})
        blocks = (known.get(span) or ((span[1] - span[0], 1),) for span in pairwise(edges))
        return canonical(Split(dim, 1, tuple(block for own in blocks for block in own)), self._parts)


def _weights(function: Function) -> set[fx.Node]:
    """The values that follow from parameters and from nothing else that the function is given."""
    found, others = set[fx.Node](), set[fx.Node]()
    for node in function.graph.nodes:
        if (node.op == "placeholder" and not is_parameter(node)) or others.intersection(node.all_input_nodes):
            others.add(node)
        elif is_parameter(node) or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _judged(region: Region, derived: set[fx.Node], weights: set[fx.Node], balance: float) -> _Trial:
    at_products: set[fx.Node] = set()
    for node, strategy in region.nodes.items():
        for slot, placement in enumerate(strategy.slots):
            if placement == PARTIAL or (placement is None and node.target in _PRODUCTS):
                at_products.update(values_in(node, slot))
    stuck = {
        value
        for value in region.values
        if not is_parameter(value)
        and any(
            node not in region.nodes and node.target is not ops.save
            for node in (maker_of(value)[0], *value.users)
        )
    }
    edges = (at_products & derived) - weights | stuck
    work = sum(nominal(flops(node)) for node in region.nodes)
    return _Trial(
        region, balance * work / max(sum(nominal(result_bytes(value)) for value in edges), 1), not stuck
    )
