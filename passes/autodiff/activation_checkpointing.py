"""Activation checkpointing: chooses what the forward saves and what the backward recomputes."""

import math
import operator
import statistics
from collections.abc import Iterable

import networkx
import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import flops, nominal, result_bytes
from ruda_compile.analysis.lengths import Lengths
from ruda_compile.analysis.pairwise import PairwiseWork
from ruda_compile.fusion import is_fusible, is_view
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import (
    add_item,
    add_node,
    ancestors,
    copy_function,
    copy_node,
    in_order,
    label_of,
    remove_dead_nodes,
)
from ruda_compile.ir.levels import LEVELS, Level
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.specs import arguments
from ruda_compile.ir.step import Step, input_of, is_parameter

aten = torch.ops.aten

# A reduction reads far more than it would cost to keep, and an embedding would gather its table again.
_ALWAYS_KEPT = {aten.sum, aten.mean, aten.amax, aten.amin, aten.any, aten.all, aten.embedding}
_FREE = (ops.stack_rows, ops.constant)
_MATMULS = (ops.matmul, ops.grouped_matmul, ops.attention, aten.bmm.default)


def recompute(step: Step, policy: Level = LEVELS[0]) -> None:
    """Afterwards each forward saves what minimises its bytes, at their price, plus the FLOPs repeated.

    No parameter or view is saved. Routing, seeds and buffer updates are never repeated, nor is any
    all-to-all but the dispatch of tokens. Values for pairs of positions always are, if they can be made a
    chunk at a time.
    """
    if step.backward is None:
        return
    calls = [call for call in step.forward.calls() if _callee(call).backward]
    checkpointed: dict[Function, Function] = {}
    for call in calls[: math.ceil(policy.share * len(calls))]:
        _use_twin(call, step.forward, checkpointed)
    priced = {*checkpointed.values(), *([step.forward] if policy.share == 1 else [])}
    lengths = Lengths(step)
    for function in step.functions():
        if function.backward is not None:
            unsaved = PairwiseWork(function, lengths).avoidable()
            unsaved |= _token_dispatches(function) if policy.repeats_dispatch else set()
            _recompute(function, function.backward, policy.price if function in priced else 0, unsaved)


def _token_dispatches(function: Function) -> set[fx.Node]:
    """The tokens as they are sent, and as they arrive."""
    exchanges = function.graph.find_nodes(op="call_function", target=ops.all_to_all)
    pairs = ((arguments(own)[0], own) for own in exchanges if own.args[2] == "dispatch")
    return {node for pair in pairs if pair[0].args[0] is function.inputs[0] for node in pair}


def _callee(call: fx.Node) -> Function:
    assert isinstance(call.target, Function)
    return call.target


def _use_twin(call: fx.Node, caller: Function, twins: dict[Function, Function]) -> None:
    """Point a call, and the call of its backward, at copies that other blocks do not share."""
    original = _callee(call)
    assert original.backward is not None and caller.backward is not None
    if original not in twins:
        twin = twins[original] = copy_function(original)
        twin.backward = copy_function(original.backward)
        for inner in [inner for inner in twin.calls() if _callee(inner).backward]:
            _use_twin(inner, twin, twins)
    (state,) = (item for item in call.users if item.args[1] == len(original.outputs) - 1)
    position = arguments(caller.outputs[-1]).index(state)
    (restore,) = caller.backward.graph.find_nodes(op="call_function", target=ops.restore)
    (restored,) = (item for item in restore.users if item.args[1] == position)
    call.target = twins[original]
    next(iter(restored.users)).target = twins[original].backward


def _recompute(forward: Function, backward: Function, price: float, unsaved: set[fx.Node]) -> None:
    save = forward.outputs[-1]
    needed = list(arguments(save))
    kept = in_order(forward.graph, _cheapest_cut(needed, price, unsaved))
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


def _is_matmul(node: fx.Node) -> bool:
    source = arguments(node)[0] if node.target is operator.getitem else node
    return source.target in _MATMULS and "overwrites" not in source.meta


def _cheapest_cut(needed: list[fx.Node], price: float, unsaved: set[fx.Node]) -> Iterable[fx.Node]:
    """A minimum cut between what cannot be repeated and what the backward reads; of equals, the latest.

    What is `unsaved` is not left to the costs.
    """

    def repeatable(node: fx.Node) -> bool:
        return node in unsaved or _is_cheap(node) or (price > 0 and _is_matmul(node))

    nodes = [
        node
        for node in sorted(ancestors(needed, lambda node: not repeatable(node)))
        if not is_parameter(node)
    ]
    matmuls = {node for node in nodes if node.target in _MATMULS and node not in unsaved}
    rates = [nominal(flops(node)) / nominal(result_bytes(node)) for node in matmuls]
    flops_per_byte = price * statistics.median_low(rates or [1])
    flow = networkx.DiGraph()
    flow.add_nodes_from(["source", "sink"])
    for node in nodes:
        # An edge with no capacity is unbounded.
        savable = not (is_view(node) or node.target in _FREE or isinstance(node.meta["spec"], tuple))
        savable &= node not in unsaved
        flow.add_edge(
            (node, "in"), (node, "out"), **({"capacity": nominal(result_bytes(node))} if savable else {})
        )
        if not repeatable(node):
            flow.add_edge("source", (node, "in"))
            continue
        flow.add_edges_from(((source, "out"), (node, "in")) for source in node.all_input_nodes)
        if node in matmuls:
            flow.add_edge("source", (node, "in"), capacity=math.ceil(nominal(flops(node)) / flops_per_byte))
    flow.add_edges_from(((node, "out"), "sink") for node in needed)
    _, (early, _) = networkx.minimum_cut(flow, "source", "sink")
    cut = {node for node in nodes if (node, "in") in early and (node, "out") not in early}
    return cut & ancestors(needed, stop=cut.__contains__)
