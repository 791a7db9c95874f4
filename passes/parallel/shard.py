"""Shards a step as FSDP does: all-gathers parameters and reduce-scatters gradients."""

import operator

from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_item, add_node
from ruda_compile.ir.layout import Layout
from ruda_compile.ir.step import Step, input_of, is_parameter


def shard_parameters(step: Step) -> None:
    """Afterwards neither entry function takes a parameter, and the backward returns none's gradient.

    Each gathers a bucket before its first use of it, so that it is freed after the last. Each bucket's
    gradients, tied ones included, leave in one reduce-scatter as soon as all are known.
    """
    if step.backward is not None:
        _reduce_gradients(step.backward, step.differentiated, step.layout)
        _gather_parameters(step.backward, step.layout)
    _gather_parameters(step.forward, step.layout)


def _gather_parameters(function: Function, layout: Layout) -> None:
    graph = function.graph
    placeholders = {
        getattr(input_of(node), "key", ""): node for node in function.inputs if is_parameter(node)
    }
    for bucket in layout.buckets:
        nodes = [placeholders[info.name] for info in bucket.parameters]
        users = [user for node in nodes for user in node.users]
        if not users:
            continue
        with graph.inserting_before(min(users)):
            pending = add_node(graph, ops.gather, (bucket.name,), None)
            full = add_node(graph, ops.wait, (pending,), tuple(info.local_spec for info in bucket.parameters))
            pending.meta["module"] = full.meta["module"] = bucket.name
            for index, (node, info) in enumerate(zip(nodes, bucket.parameters, strict=True)):
                if node.users:
                    item = add_item(full, index)
                    item.meta["label"] = info.name.removeprefix(f"{bucket.name}.")
                    node.replace_all_uses_with(item)
    for node in placeholders.values():
        graph.erase_node(node)


def _reduce_gradients(backward: Function, names: list[str], layout: Layout) -> None:
    graph = backward.graph
    gradients: dict[str, fx.Node] = dict(zip(names, backward.outputs, strict=False))
    backward.outputs = backward.outputs[len(names) :]
    for bucket in layout.buckets:
        present = [info.name for info in bucket.parameters if info.name in gradients]
        if not present:
            continue
        values = [gradients[name] for name in present]
        first_segment = graph.find_nodes(op="call_function", target=ops.begin_segment)[:1]
        after = max([*values, *backward.inputs, *first_segment]).next
        while after.target is operator.getitem:
            after = after.next
        with graph.inserting_before(after):
            pending = add_node(graph, ops.reduce_scatter, (bucket.name, present, values), None)
            pending.meta["module"] = bucket.name
            add_node(graph, ops.wait, (pending,), None, like=pending)
