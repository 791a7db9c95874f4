"""Splits each block's backward in two, so that a pipeline can fill its bubbles with the second part."""

import operator

from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import flops, is_expert_layer
from ruda_compile.fusion import is_view
from ruda_compile.ir.function import Function, is_chunked
from ruda_compile.ir.graph import add_input, add_item, add_node, ancestors, copy_node, has_effect, in_order
from ruda_compile.ir.levels import LEVELS, Level
from ruda_compile.ir.specs import arguments
from ruda_compile.ir.step import Step, is_parameter


def defer_weight_gradients(step: Step, level: Level = LEVELS[0]) -> None:
    """Afterwards the products that give only weights' gradients are calls of their own, marked `deferred`.

    Not where the level recomputes, since their operands would then be kept after all.
    """
    mesh, backward = step.layout.mesh, step.backward
    if mesh.pipeline == 1 or mesh.schedule != "interleaved" or backward is None or level.share:
        return
    gradients = set(backward.outputs[: len(step.differentiated)])
    halves: dict[tuple[Function, frozenset[int]], tuple[Function, Function, list[int]] | None] = {}
    # An expert layer's sizes are known only inside it.
    for call in [own for own in backward.calls() if not (is_expert_layer(own.target) or is_chunked(own))]:  # type: ignore[arg-type]
        final = (item for item in call.users if item in gradients and len(item.users) == 1)
        key = call.target, frozenset(arguments(item)[1] for item in final)
        if key not in halves:
            halves[key] = _split(*key)  # type: ignore[index,arg-type]
        if found := halves[key]:  # type: ignore[index]
            _call_both(call, *found)


def _split(function: Function, final: frozenset[int]) -> tuple[Function, Function, list[int]] | None:
    """The first part returns its state last. The second gives the results at the listed positions."""
    outputs, nodes = function.outputs, [node for node in function.graph.nodes if node.op != "output"]
    bound = [
        node
        for node in nodes
        if isinstance(node.target, Function) or (has_effect(node) and not _gathers(node))
    ]
    bound += [node for node in nodes if any(map(is_parameter, node.all_input_nodes))]
    urgent = ancestors([*bound, *(own for at, own in enumerate(outputs) if at not in final)])
    late: set[fx.Node] = set()
    for node in nodes:
        if node not in urgent and (flops(node) != 0 or not late.isdisjoint(node.all_input_nodes)):
            late.add(node)
    if not (positions := [at for at, own in enumerate(outputs) if own in late]):
        return None
    # A view is made again from its source, and what was gathered for these products alone is gathered late.
    again = late | {node for node in nodes if is_view(node) or (_gathers(node) and node not in urgent)}
    repeated = ancestors(list(late), stop=lambda node: node not in again)
    kept = in_order(function.graph, repeated - again)
    if any(map(is_parameter, kept)):
        return None
    early_outputs = [own for at, own in enumerate(outputs) if at not in positions]
    names = [*function.result_names]

    first = Function(
        function.name,
        result_names=(*(own for at, own in enumerate(names) if at not in positions), "deferred"),
    )
    copies: dict[fx.Node, fx.Node] = {}
    for node in in_order(function.graph, ancestors([*function.inputs, *bound, *early_outputs, *kept])):
        copies[node] = copy_node(first.graph, node, copies.__getitem__)
    state = add_node(first.graph, ops.save, tuple(copies[node] for node in kept), None)
    first.graph.output((*(copies[node] for node in early_outputs), state))

    second = Function(f"{function.name}_of_weights", result_names=tuple(names[at] for at in positions))
    given = add_input(second.graph, "deferred", None)
    restored = add_node(second.graph, ops.restore, (given,), tuple(node.meta["spec"] for node in kept))
    copies = {node: add_item(restored, index) for index, node in enumerate(kept)}
    for node in in_order(function.graph, repeated - copies.keys()):
        copies[node] = copy_node(second.graph, node, copies.__getitem__)
    second.graph.output(tuple(copies[outputs[at]] for at in positions))
    return first, second, positions


def _gathers(node: fx.Node) -> bool:
    return node.target is ops.all_gather_along


def _call_both(call: fx.Node, first: Function, second: Function, positions: list[int]) -> None:
    graph, specs = call.graph, call.meta["spec"]
    others = [at for at in range(len(specs)) if at not in positions]
    with graph.inserting_before(call):
        early = add_node(graph, first, arguments(call), (*(specs[at] for at in others), None), call)
        items = {at: add_item(early, index) for index, at in enumerate(others)}
        late = add_node(
            graph, second, (add_item(early, len(others)),), tuple(specs[at] for at in positions), call
        )
        items |= {at: add_item(late, index) for index, at in enumerate(positions)}
    late.meta["deferred"] = True
    for item in list(call.users):
        assert item.target is operator.getitem
        item.replace_all_uses_with(items[arguments(item)[1]])
        graph.erase_node(item)
    graph.erase_node(call)
