"""Overlaps communication with computation, by prefetching gathers and waiting late."""

import operator
from itertools import pairwise

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, ancestors
from ruda_compile.ir.specs import arguments
from ruda_compile.ir.step import Step

aten = torch.ops.aten
_REARRANGING = (aten.view.default, aten.permute.default, ops.stack_rows)


def overlap_communication(step: Step) -> None:
    """Afterwards a block's gathers start one block early, and its reductions are awaited one block late.

    An expert all-to-all starts as soon as its rows exist and is awaited at its first use; work that no
    exchange waits for, such as the experts' weight gradients, runs in between.
    """
    for function in step.functions():
        _input_gradients_first(function)
        for nodes in _segments(function):
            _prefetch_gathers(nodes)
        for nodes in _segments(function):
            _delay_reductions(nodes)
        _overlap_all_to_alls(function)


def _input_gradients_first(function: Function) -> None:
    """A weight's gradient reads a recomputed activation, which then shares a kernel with its own gradient."""
    products = function.graph.find_nodes(op="call_function", target=ops.matmul)
    for first, second in pairwise(products):
        transposed = arguments(first)[0]
        if transposed.target is aten.permute.default and transposed.args[0] is second.args[0]:
            operands = ancestors(second.args, stop=lambda node, first=first: node < first)  # type: ignore[misc]
            late = sorted(node for node in operands if not node < first)
            paused = function.graph.find_nodes(op="call_function", target=ops.begin_segment)
            if all(node.target in _REARRANGING for node in late) and not any(
                first < own < second for own in paused
            ):
                for node in (*late, second):
                    first.prepend(node)


def _bursts(nodes: list[fx.Node], start: ops.Op) -> list[list[fx.Node]]:
    """The calls of `start`, grouped where no computation lies between them."""
    groups: list[list[fx.Node]] = [[]]
    for node in nodes:
        if node.target is start:
            groups[-1].append(node)
        elif groups[-1] and node.target not in (ops.wait, operator.getitem, ops.gather, ops.reduce_scatter):
            groups.append([])
    return [group for group in groups if group]


def _segments(function: Function) -> list[list[fx.Node]]:
    """Each ends with the node at which it pauses or returns. Nothing is left under way across a pause."""
    segments: list[list[fx.Node]] = [[]]
    for node in function.graph.nodes:
        segments[-1].append(node)
        if node.target is ops.begin_segment:
            segments.append([])
    return segments


def _wait_of(start: fx.Node) -> fx.Node:
    return next(iter(start.users))


def _prefetch_gathers(nodes: list[fx.Node]) -> None:
    bursts = _bursts(nodes, ops.gather)
    waits = [_wait_of(burst[0]) for burst in bursts]
    for index, burst in enumerate(bursts):
        for start in burst:
            waits[max(index - 1, 0)].prepend(start)


def _delay_reductions(nodes: list[fx.Node]) -> None:
    bursts = _bursts(nodes, ops.reduce_scatter)
    for burst, following in pairwise([*bursts, nodes[-1:]]):
        for start in burst:
            following[0].prepend(_wait_of(start))


def _overlap_all_to_alls(function: Function) -> None:
    graph = function.graph
    exchanges = graph.find_nodes(op="call_function", target=ops.all_to_all)
    if not exchanges:
        return
    urgent = ancestors(exchanges)
    # What follows from the last all-to-alls goes to the very end, behind the work that can hide them.
    waiting = {node for node in exchanges if not urgent & node.users.keys()}
    spare: list[fx.Node] = []
    last: list[fx.Node] = []
    for node in graph.nodes:
        if node.op == "call_function" and node not in urgent:
            if waiting.intersection(node.all_input_nodes):
                waiting.add(node)
            (last if node in waiting else spare).append(node)
    for node in (*spare, *last):
        graph.output_node().prepend(node)
    for node in exchanges:
        with graph.inserting_before(node):
            pending = add_node(graph, ops.start_all_to_all, arguments(node)[:3], None, like=node)
        with graph.inserting_before(min(node.users, default=graph.output_node())):
            node.replace_all_uses_with(add_node(graph, ops.wait, (pending,), node.meta["spec"], like=node))
        graph.erase_node(node)
