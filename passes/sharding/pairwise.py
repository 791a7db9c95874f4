"""Prepares the work on pairs of positions to be split, over ranks or into chunks."""

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.lengths import Lengths
from ruda_compile.analysis.pairwise import PairwiseWork
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, copy_node, remove_dead_nodes
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.passes.sharding.lower import drawn_by_position
from ruda_compile.passes.sharding.queries import spell_out_stops

aten = torch.ops.aten


def prepare_pairwise_work(step: Step) -> None:
    """Afterwards a node that makes or reads a squared value knows a query's position only from operands."""
    lengths = Lengths(step)
    for function in step.functions():
        if function is not step.prepare and (
            squared := set(filter(lengths.is_squared, function.graph.nodes))
        ):
            for node in sorted(squared.union(*(own.users for own in squared))):
                with function.graph.inserting_before(node):
                    _make_splittable(node)
            remove_dead_nodes(function.graph)


def _make_splittable(node: fx.Node) -> None:
    if node.target in (ops.attention, ops.attention_backward):
        spell_out_stops(node)
    elif node.target is ops.uniform:
        node.replace_all_uses_with(drawn_by_position(node, spec_of(node).shape))
    elif node.target is aten.repeat.default:
        node.replace_all_uses_with(_expanded(node))
    elif node.target is aten.any.default:
        # A count can be a partial sum.
        graph, (flags,), scalar = node.graph, arguments(node), TensorSpec((), torch.float32)
        args = flags, list(range(len(spec_of(flags).shape))), False
        count = add_node(graph, aten.sum.dim_IntList, args, scalar, node, {"dtype": torch.float32})
        node.replace_all_uses_with(add_node(graph, aten.ne.Scalar, (count, 0), spec_of(node), node))


def _expanded(repeat: fx.Node) -> fx.Node:
    """The same, with the copies in dimensions of their own until the last reshape."""
    (source, counts), spec = arguments(repeat), spec_of(repeat)
    sizes = (*[1] * (len(counts) - len(spec_of(source).shape)), *spec_of(source).shape)
    steps = (
        (aten.view.default, [own for size in sizes for own in (1, size)]),
        (aten.expand.default, [own for pair in zip(counts, sizes, strict=True) for own in pair]),
        (aten.view.default, list(spec.shape)),
    )
    made: fx.Node = source
    for target, shape in steps:
        made = add_node(repeat.graph, target, (made, shape), TensorSpec(tuple(shape), spec.dtype), repeat)
    return made


def separate_regions(function: Function, lengths: Lengths) -> None:
    """Afterwards no two regions share a squared value, as two attentions do their mask."""
    graph = function.graph
    for region in PairwiseWork(function, lengths).regions():
        end = region.nodes[-1].next
        copies = {own: own for node in region.nodes for own in node.all_input_nodes}
        with graph.inserting_before(end):
            for node in region.nodes:
                copies[node] = copy_node(graph, node, copies.__getitem__)
        replace_from({node: copies[node] for node in region.nodes if not lengths.is_squared(node)}, end)
    remove_dead_nodes(graph)


def replace_from(values: dict[fx.Node, fx.Node], end: fx.Node) -> None:
    """Their replacements lie just before `end`, so what read them earlier moves there too."""
    early: set[fx.Node] = set()
    pending = [user for value in values if is_tensor(value) for user in value.users]
    while pending:
        if (node := pending.pop()) < end and node not in early:
            early.add(node)
            pending += node.users
    for node in sorted(early):
        end.prepend(node)
    for value, replacement in values.items():
        if is_tensor(value):
            value.replace_all_uses_with(replacement)
