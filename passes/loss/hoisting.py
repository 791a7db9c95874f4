"""Hoists work that needs only the batch into `Step.prepare`, which runs before any collective."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import ancestors, copy_node, in_order
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.step import Step, input_of
from ruda_compile.ops.step_samples import sum_over_ranks


def known_on_host(step: Step, value: Any) -> bool:
    """Whether `value` follows from the batch, outside values and buffers that never change.

    A second model's weights do not count: it is too dear to run on the host.
    """
    for node in ancestors(value):
        feed = input_of(node)
        if node.target is ops.draw_seed or isinstance(node.target, Function) or node.meta.get("weights"):
            return False
        if node.target in (ops.step_total, sum_over_ranks):
            return False
        fixed = feed and feed.kind == "buffer" and feed.key not in step.updated_buffers
        if feed and feed.kind not in ("batch", "outside") and not fixed:
            return False
    return True


def compute_on_host(step: Step, values: Sequence[Any]) -> None:
    """Append `values`, nodes of the forward or plain sizes, to the results of `step.prepare`."""
    if step.prepare is None:
        step.prepare = Function("prepare")
        step.prepare.graph.output(())
    graph = step.prepare.graph
    present = {input_of(node): node for node in step.prepare.inputs}
    copies: dict[fx.Node, fx.Node] = {}
    with graph.inserting_before(graph.output_node()):
        for node in in_order(step.forward.graph, ancestors(list(values))):
            copies[node] = present.get(input_of(node)) or copy_node(graph, node, copies.__getitem__)
    step.prepare.outputs = (*step.prepare.outputs, *fx.map_arg(list(values), copies.__getitem__))
    simplify(step.prepare)
