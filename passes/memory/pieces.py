"""Does a block's work on single positions, such as its MLP, a piece of the length at a time."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import flops, is_expert_layer
from ruda_compile.analysis.lengths import Lengths, factored
from ruda_compile.analysis.sharding_rules import RESHARDS, operands_of
from ruda_compile.analysis.strategies import Strategies
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_input, add_node, copy_node, has_effect, map_sizes, remove_dead_nodes
from ruda_compile.ir.levels import Level
from ruda_compile.ir.sharding import PARTIAL, PIECE, RANK_ON, Placement, Split, first_unit, own_units
from ruda_compile.ir.sizes import Size, substitute, symbols_in
from ruda_compile.ir.specs import TensorSpec, is_tensor, place, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.passes.sharding.lower import lower_function

aten = torch.ops.aten

# These work in place, draw by their position, or work in pieces already.
_WHOLE = (
    ops.rescale,
    ops.uniform,
    ops.linear_row_losses,
    ops.linear_logit_statistics,
    ops.embedding_gradient,
    *RESHARDS,
)


def work_in_pieces(step: Step, level: Level) -> None:
    """Afterwards only a piece of the values within such a stretch of nodes exists at once.

    A stretch is lowered as for an axis of the mesh, and then written out once for each of its ranks.
    """
    lengths = Lengths(step).names
    for function in step.functions() if level.pieces > 1 else ():
        if function is not step.prepare and not is_expert_layer(function) and not function.chunking:
            for stretch in list(_stretches(function, Strategies(level.pieces), lengths)):
                if sum(flops(node) != 0 for node in stretch.placements) > 1:
                    stretch.unroll(level.pieces)
            remove_dead_nodes(function.graph)


class _Stretch:
    """`placements` has the nodes that run on a piece, and `after` those that read their completed sums."""

    def __init__(self, lengths: set[str]) -> None:
        self._lengths = lengths
        self.placements: dict[fx.Node, Placement] = {}
        self.after: list[fx.Node] = []

    def split_of(self, value: fx.Node) -> Split | None:
        found = factored(spec_of(value)) if is_tensor(value) else ()
        splits = (
            Split(dim, outer, ((own, 1),)) for dim, outer, own in found if symbols_in(own) & self._lengths
        )
        return next(splits, None)

    def takes(self, node: fx.Node, strategies: Strategies) -> bool:
        """False if the stretch has to end before this node."""
        operands = operands_of(node)
        if not is_tensor(node) or has_effect(node) or node.target in _WHOLE:
            return False
        splits = [*map(self.split_of, operands), self.split_of(node)]
        reads_sums = any(self.placements.get(own) == PARTIAL or own in self.after for own in operands)
        if not any(splits):
            self.after += [node] if reads_sums else []
            return True
        slot, split = next((slot, own) for slot, own in enumerate(splits) if own)
        strategy = None if reads_sums else strategies.with_split(node, slot, split)
        if strategy is None or strategy.slots != (*splits[:-1], splits[-1] or PARTIAL):
            return False
        self.placements[node] = strategy.results[0]
        return True

    def unroll(self, count: int) -> None:
        body, given, results = self._lowered(count)
        graph, end = results[0].graph, max([*self.placements, *self.after]).next
        made: list[list[fx.Node]] = []
        with graph.inserting_before(end):
            for piece in range(count):
                values = {
                    own: self._piece_of(value, piece, count)
                    for own, value in zip(body.inputs, given, strict=True)
                }
                for node in body.graph.nodes:
                    if node.op == "call_function":
                        values[node] = _copied(graph, node, values, piece)
                made.append([values[own] for own in body.outputs])
            for result, pieces in zip(results, zip(*made, strict=True), strict=True):
                result.replace_all_uses_with(self._joined(result, list(pieces), count))
        for node in self.after:
            end.prepend(node)

    def _lowered(self, count: int) -> tuple[Function, list[fx.Node], list[fx.Node]]:
        inside, body = self.placements, Function("piece")
        given = list(
            dict.fromkeys(own for node in inside for own in node.all_input_nodes if own not in inside)
        )
        results = [node for node in inside if any(user not in inside for user in node.users)]
        copies = {value: add_input(body.graph, value.name, value.meta["spec"]) for value in given}
        for node in inside:
            copies[node] = copy_node(body.graph, node, copies.__getitem__)
            copies[node].meta.pop("overwrites", None)
        for node, copy in copies.items():
            place(copy, PIECE, [inside.get(node) or self.split_of(node)])
        body.graph.output(tuple(copies[node] for node in results))
        lower_function(body, count, PIECE)
        return body, given, results

    def _piece_of(self, value: fx.Node, piece: int, count: int) -> fx.Node:
        if (split := self.split_of(value)) is None:
            return value
        ((length, _),) = split.blocks
        first, size = first_unit(length, count, piece), own_units(length, count, piece)
        apart = _reshaped(value, split, [split.outer, length], 1)
        spec = _resized(spec_of(apart), split.dim + 1, [size], 1)
        taken = add_node(
            value.graph, aten.slice.Tensor, (apart, split.dim + 1, first, first + size, 1), spec, value
        )
        return _reshaped(taken, split, [split.outer * size], 2)

    def _joined(self, like: fx.Node, pieces: list[fx.Node], count: int) -> fx.Node:
        graph, spec = like.graph, spec_of(like)
        if not isinstance(split := self.placements[like], Split):
            return reduce(lambda total, addend: _added(total, addend, spec), pieces)
        ((length, _),) = split.blocks
        apart = [
            _reshaped(own, split, [split.outer, own_units(length, count, piece)], 1)
            for piece, own in enumerate(pieces)
        ]
        whole = _resized(spec, split.dim, [split.outer, length], 1)
        joined = add_node(graph, aten.cat.default, (apart, split.dim + 1), whole, like)
        return add_node(graph, aten.view.default, (joined, list(spec.shape)), spec, like)


def _stretches(function: Function, strategies: Strategies, lengths: set[str]) -> Iterator[_Stretch]:
    stretch = _Stretch(lengths)
    for node in function.graph.nodes:
        if node.op != "call_function" or not stretch.takes(node, strategies):
            yield stretch
            stretch = _Stretch(lengths)


def _copied(graph: fx.Graph, node: fx.Node, values: dict[fx.Node, fx.Node], piece: int) -> fx.Node:
    copy, ranks = copy_node(graph, node, values.__getitem__), {str(RANK_ON[PIECE]): piece}
    parts = copy.args, copy.kwargs, spec_of(copy).placed(PIECE, None)
    copy.args, copy.kwargs, copy.meta["spec"] = map_sizes(parts, lambda size: substitute(size, ranks))
    return copy


def _added(total: fx.Node, addend: fx.Node, spec: TensorSpec) -> fx.Node:
    """A matmul adds onto the earlier pieces' sum, in place."""
    if addend.target is not ops.matmul or addend.args[2] is not None or len(addend.users):
        return add_node(total.graph, aten.add.Tensor, (total, addend), spec, addend)
    addend.update_arg(2, total)
    addend.meta["overwrites"] = 2
    return addend


def _resized(spec: TensorSpec, dim: int, sizes: list[Size], replaced: int) -> TensorSpec:
    return TensorSpec((*spec.shape[:dim], *sizes, *spec.shape[dim + replaced :]), spec.dtype)


def _reshaped(value: fx.Node, split: Split, sizes: list[Any], replaced: int) -> fx.Node:
    spec = _resized(spec_of(value), split.dim, sizes, replaced)
    return add_node(value.graph, aten.view.default, (value, list(spec.shape)), spec, value)
