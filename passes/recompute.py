"""Chooses what the forward keeps for the backward, and what the backward computes again."""

import operator
from collections.abc import Iterable

import networkx
import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.fusion import is_fusible, is_view
from ruda_compile.ir.graph import (
    Function,
    add_item,
    add_node,
    ancestors,
    arguments,
    copy_node,
    in_order,
    is_tensor,
    label_of,
    remove_dead_nodes,
    spec_of,
)
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.sizes import evaluate
from ruda_compile.ir.step import Step, input_of, is_parameter

aten = torch.ops.aten

# Fixed sizes, so that the choice is the same on every rank whatever its own batch.
_NOMINAL_SIZES = {"batch": 4, "tokens": 4096, "sent": 4096, "received": 4096, "pairs": 16384}
_NOMINAL_SIZE = 1024
# A reduction reads far more than it would cost to keep, and an embedding would gather its table again.
_ALWAYS_KEPT = {aten.sum, aten.mean, aten.amax, aten.amin, aten.any, aten.all, aten.embedding}
_FREE = (ops.stack_rows, ops.constant)


def recompute_cheap_values(step: Step) -> None:
    """Afterwards each forward saves the fewest bytes from which its backward's inputs follow cheaply.

    No parameter or view is saved. Products, attention, routing, exchanges and seeds are never repeated.
    """
    for function in step.functions():
        if function.backward is not None:
            _recompute(function, function.backward)


def _recompute(forward: Function, backward: Function) -> None:
    save = forward.outputs[-1]
    needed = list(arguments(save))
    kept = in_order(forward.graph, _cheapest_cut(needed))
    save.args = tuple(kept)

    graph = backward.graph
    parameters = {input_of(node): node for node in backward.inputs if is_parameter(node)}
    readers = [item for old in graph.find_nodes(op="call_function", target=ops.restore) for item in old.users]
    with graph.inserting_after(backward.inputs[-1]):
        restore = add_node(
            graph, ops.restore, (backward.inputs[0],), tuple(node.meta["spec"] for node in kept)
        )
    with graph.inserting_before(restore.next):
        copies = {node: add_item(restore, index) for index, node in enumerate(kept)}
    for node, item in copies.items():
        item.meta["label"] = label_of(node)
    copies |= {node: parameters[input_of(node)] for node in forward.inputs if is_parameter(node)}
    position = {node: index for index, node in enumerate(graph.nodes)}

    def first_use(item: fx.Node) -> fx.Node:
        return min(item.users, key=position.__getitem__)

    for item in sorted((item for item in readers if item.users), key=lambda item: position[first_use(item)]):
        value = needed[arguments(item)[1]]
        with graph.inserting_before(first_use(item)):
            for node in in_order(forward.graph, ancestors(value, stop=copies.__contains__) - copies.keys()):
                copies[node] = copy_node(graph, node, copies.__getitem__)
        item.replace_all_uses_with(copies[value])
    remove_dead_nodes(forward.graph)
    simplify(backward)


def _is_cheap(node: fx.Node) -> bool:
    if node.target in _FREE or node.target is ops.permute_rows or is_view(node):
        return True
    if node.op == "placeholder" or node.target is operator.getitem:
        return False
    return is_fusible(node) and getattr(node.target, "overloadpacket", None) not in _ALWAYS_KEPT


def _cheapest_cut(needed: list[fx.Node]) -> Iterable[fx.Node]:
    """A minimum cut between what cannot be repeated and what the backward reads; of equals, the latest."""
    flow = networkx.DiGraph()
    flow.add_nodes_from(["source", "sink"])
    region = ancestors(needed, stop=lambda node: not _is_cheap(node))
    nodes = [node for node in sorted(region) if not is_parameter(node)]
    for node in nodes:
        # An edge with no capacity is unbounded.
        if is_view(node) or node.target in _FREE:
            flow.add_edge((node, "in"), (node, "out"))
        else:
            flow.add_edge((node, "in"), (node, "out"), capacity=_nominal_bytes(node))
        if _is_cheap(node):
            flow.add_edges_from(((source, "out"), (node, "in")) for source in node.all_input_nodes)
        else:
            flow.add_edge("source", (node, "in"))
    flow.add_edges_from(((node, "out"), "sink") for node in needed)
    _, (early, _) = networkx.minimum_cut(flow, "source", "sink")
    cut = {node for node in nodes if (node, "in") in early and (node, "out") not in early}
    return cut & ancestors(needed, stop=cut.__contains__)


def _nominal_bytes(node: fx.Node) -> int:
    if not is_tensor(node):
        return 1
    return max(int(evaluate(spec_of(node).nbytes, lambda name: _NOMINAL_SIZES.get(name, _NOMINAL_SIZE))), 1)
