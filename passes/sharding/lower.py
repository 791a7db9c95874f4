"""Turns the step on whole values into the program of one rank on an axis."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.axes import named_arguments, worked_dims
from ruda_compile.analysis.sharding_rules import RESHARDS, kind_of
from ruda_compile.analysis.strategies import slice_bounds
from ruda_compile.analysis.verifier import verify_shardings
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, remove_dead_nodes
from ruda_compile.ir.sharding import (
    PARTIAL,
    RANK_ON,
    TENSOR,
    Shape,
    Split,
    blocks_between,
    first_unit,
    local_shape,
    local_size,
    own_units,
    unrolled,
)
from ruda_compile.ir.sizes import Size, product
from ruda_compile.ir.specs import TensorSpec, arguments, placement_of, spec_of
from ruda_compile.ir.step import Step

aten = torch.ops.aten


def lower_shardings(step: Step, axis: str = TENSOR) -> None:
    """Afterwards every shape is that of this rank's part, and each reshard is a collective or a copy."""
    if (parts := step.layout.group_size(axis)) > 1:
        verify_shardings(step, "reshard" if axis == TENSOR else axis, axis)
        for function in step.functions():
            if function is not step.prepare:
                lower_function(function, parts, axis)


def lower_function(function: Function, parts: int, axis: str = TENSOR) -> None:
    _Lowering(function.graph, axis, parts).run()


def drawn_by_position(
    draw: fx.Node, full: Shape, part: Callable[[fx.Node, int], fx.Node] = lambda line, dim: line
) -> fx.Node:
    """`ops.uniform` of the `full` shape, at the `part` of the positions along each dimension."""

    def add(target: Any, args: Any, shape: Any, **options: Any) -> fx.Node:
        return add_node(draw.graph, target, args, TensorSpec(tuple(shape), torch.int64), draw, options)

    shape, covered = spec_of(draw).shape, list[Size]([1] * len(full))
    positions = add(aten.full.default, ([], 0), (), dtype=torch.int64)
    for dim, size in enumerate(full):
        column = [shape[dim] if at == dim else 1 for at in range(len(shape))]
        covered[dim] = shape[dim]
        line = add(aten.view.default, (part(add(aten.arange.default, (size,), [size]), dim), column), column)
        line = add(aten.mul.Tensor, (line, product(full[dim + 1 :])), column)
        positions = add(aten.add.Tensor, (positions, line), covered)
    return add_node(draw.graph, ops.uniform_at, (draw.args[0], positions), spec_of(draw), draw)


class _Lowering:
    """Most nodes only get local shapes. The methods here also rewrite the arguments that hold sizes."""

    def __init__(self, graph: fx.Graph, axis: str, parts: int) -> None:
        self._graph, self._axis, self._parts, self._rank = graph, axis, parts, RANK_ON[axis]
        self._full = {node: node.meta.get("spec") for node in graph.nodes}
        self._methods: dict[Any, Callable[[fx.Node], fx.Node | None]] = {
            ops.reshard: self._reshard,
            **dict.fromkeys(RESHARDS, self._reshard_of_other_axis),
            ops.uniform: self._uniform,
            ops.embedding_gradient: self._embedding_gradient,
            aten.embedding: self._embedding,
            aten.mean: self._mean,
            **dict.fromkeys((aten.view, aten.expand, aten.full), self._shaped),
            **dict.fromkeys((aten.slice, aten.slice_scatter), self._slice),
            **dict.fromkeys((aten.convolution, aten.convolution_backward), self._convolution),
            **dict.fromkeys((ops.linear_cross_entropy, ops.linear_row_losses), self._head),
        }

    def run(self) -> None:
        for node, spec in self._full.items():
            if spec is not None:
                node.meta["spec"] = fx.node.map_aggregate(spec, self._local)
        for node in list(self._graph.nodes):
            if method := self._methods.get(kind_of(node)):
                with self._graph.inserting_before(node):
                    made = method(node)
                if made is not None:
                    made.meta["spec"], self._full[made] = node.meta["spec"], self._full[node]
                    node.replace_all_uses_with(made)
        remove_dead_nodes(self._graph)

    def _local(self, spec: Any) -> Any:
        if not isinstance(spec, TensorSpec):
            return spec
        return replace(spec, shape=local_shape(spec.shape, spec.on(self._axis), self._parts, self._rank))

    def _add(self, like: fx.Node, target: Any, args: Any, shape: Any, of: Any, **options: Any) -> fx.Node:
        return add_node(self._graph, target, args, TensorSpec(tuple(shape), of), like, options)

    def _full_like(self, like: fx.Node, value: Any, dtype: torch.dtype) -> fx.Node:
        return self._add(like, aten.full.default, ([], value), (), dtype, dtype=dtype)

    def _reshard(self, node: fx.Node) -> fx.Node:
        (value,), spec = arguments(node), spec_of(node)
        actual, wanted = placement_of(value, self._axis), spec.on(self._axis)
        if (actual, wanted) == (None, PARTIAL):
            rank = self._full_like(node, self._rank, torch.int64)
            is_first = self._add(node, aten.eq.Scalar, (rank, 0), (), torch.bool)
            zero = self._full_like(node, 0, spec.dtype)
            return add_node(self._graph, aten.where.self, (is_first, value, zero), spec, node)
        exchanged = (tuple(wanted),) if isinstance(actual, Split) and isinstance(wanted, Split) else ()
        if exchanged:
            target = ops.all_to_all_along
        elif isinstance(actual, Split):
            target = ops.padded_part if wanted == PARTIAL else ops.all_gather_along
        elif isinstance(wanted, Split):
            target = ops.reduce_scatter_along if actual == PARTIAL else ops.own_part
        else:
            target = ops.all_reduce
        split = next((own for own in (actual, wanted) if isinstance(own, Split)), None)
        where = () if split is None else (tuple(split), list(self._full[node].shape))
        made = add_node(self._graph, target, (value, self._axis, *where, *exchanged), spec, node)
        made.meta["why"] = node.meta.get("why")
        return made

    def _reshard_of_other_axis(self, node: fx.Node) -> None:
        value, axis, (dim, outer, blocks), _ = arguments(node)
        full = spec_of(node if RESHARDS[node.target] else value)  # type: ignore[index]
        if isinstance(split := full.on(self._axis), Split) and split.dim == dim:
            # Its parts are still near-equal, with the longer ones last.
            units = sum(own_units(units, self._parts, self._rank) for units, _ in split.blocks)
            blocks = ((units, blocks[0][1]),)
        shape: Any = list(full.shape)
        node.args = value, axis, (dim, outer, blocks), shape

    def _shaped(self, node: fx.Node) -> None:
        if isinstance(placement_of(node, self._axis), Split):
            shape: Any = list(spec_of(node).shape)
            node.update_arg(0 if kind_of(node) is aten.full else 1, shape)

    def _slice(self, node: fx.Node) -> None:
        source, split = arguments(node)[0], placement_of(node.args[0], self._axis)
        if not isinstance(split, Split) or [split.dim] != worked_dims(node):
            return
        tensors = node.args[: 1 if kind_of(node) is aten.slice else 2]
        piece = node if len(tensors) == 1 else arguments(node)[1]
        start, _, step = slice_bounds(node, self._full[source].shape[split.dim])
        if step == 1:
            chosen = blocks_between(split, start, start + self._full[piece].shape[split.dim])
            assert chosen is not None
            start = local_size((unrolled(split) or ())[: chosen.start], self._parts, self._rank)
        stop = start + (spec_of(piece).shape[split.dim] - 1) * step + 1
        bounds: Any = split.dim, start, stop, step
        node.args, node.kwargs = (*tensors, *bounds), {}

    def _mean(self, node: fx.Node) -> fx.Node | None:
        source, spec = arguments(node)[0], spec_of(node)
        if spec.on(self._axis) != PARTIAL or placement_of(source, self._axis) == PARTIAL:
            return None
        shape = self._full[source].shape
        dims = worked_dims(node) or list(range(len(shape)))
        args = source, dims, len(spec.shape) == len(shape)
        total = add_node(self._graph, aten.sum.dim_IntList, args, spec, node, {"dtype": spec.dtype})
        return add_node(
            self._graph, aten.div.Tensor, (total, product(shape[dim] for dim in dims)), spec, node
        )

    def _uniform(self, node: fx.Node) -> fx.Node | None:
        """Each entry draws as at its place in the full tensor, so the backward may split it otherwise."""
        if not isinstance(split := placement_of(node, self._axis), Split):
            return None

        def own_part(line: fx.Node, dim: int) -> fx.Node:
            if dim != split.dim:
                return line
            args = line, self._axis, tuple(split._replace(dim=0)), list(spec_of(line).shape)
            return self._add(node, ops.own_part, args, [spec_of(node).shape[dim]], torch.int64)

        return drawn_by_position(node, self._full[node].shape, own_part)

    def _first_row(self, split: Any) -> Size | None:
        """Of this rank's range of a table, if its rows are split."""
        if not isinstance(split, Split) or split.dim != 0:
            return None
        ((units, inner),) = split.blocks
        return first_unit(units, self._parts, self._rank) * inner

    def _shifted(self, node: fx.Node, ids: fx.Node, first: Size) -> fx.Node:
        return add_node(self._graph, aten.sub.Tensor, (ids, first), spec_of(ids), node)

    def _embedding(self, node: fx.Node) -> fx.Node | None:
        (table, ids), spec = arguments(node)[:2], spec_of(node)
        if (first := self._first_row(placement_of(table, self._axis))) is None:
            return None
        ids, shape = self._shifted(node, ids, first), spec_of(ids).shape
        above = self._add(node, aten.ge.Scalar, (ids, 0), shape, torch.bool)
        below = self._add(node, aten.lt.Scalar, (ids, spec_of(table).shape[0]), shape, torch.bool)
        own = self._add(node, aten.logical_and.default, (above, below), shape, torch.bool)
        safe = self._add(node, aten.mul.Tensor, (ids, own), shape, spec_of(ids).dtype)
        rows = add_node(self._graph, aten.embedding.default, (table, safe), spec, node)
        own = self._add(node, aten.view.default, (own, [*shape, 1]), [*shape, 1], torch.bool)
        return add_node(
            self._graph, aten.where.self, (own, rows, self._full_like(node, 0, spec.dtype)), spec, node
        )

    def _embedding_gradient(self, node: fx.Node) -> None:
        if (first := self._first_row(placement_of(node, self._axis))) is not None:
            gradient, ids, _, skipped_id, addend = arguments(node)
            shifted = self._shifted(node, ids, first)
            rows: Any = spec_of(node).shape[0]
            node.args = gradient, shifted, rows, skipped_id - first, addend

    def _head(self, node: fx.Node) -> None:
        _, weight, _, labels = arguments(node)[:4]
        if isinstance(split := placement_of(weight, self._axis), Split):
            args = labels, self._axis, tuple(split), self._full[weight].shape[0]
            node.args = (*node.args, add_node(self._graph, ops.class_range, args, None, node))

    def _convolution(self, node: fx.Node) -> None:
        given = {formal.name: value for formal, value in named_arguments(node)}
        weight, split = given["weight"], placement_of(given["weight"], self._axis)
        if not isinstance(split, Split):
            return
        if given["groups"] != 1:
            each = self._full[weight].shape[0] // given["groups"]
            given["groups"] = spec_of(weight).shape[0] // each
        if given.get("bias_sizes"):
            given["bias_sizes"] = [spec_of(given["grad_output"]).shape[1]]
        node.args, node.kwargs = tuple(given.values()), {}
