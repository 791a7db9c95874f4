"""Moves what can be learnt from the batch alone to the host."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.graph import add_input, ancestors, arguments, remove_dead_nodes, spec_of
from ruda_compile.ir.host import compute_on_host, known_on_host
from ruda_compile.ir.listing import comment
from ruda_compile.ir.step import IndexCheck, Input, Step, input_of

aten = torch.ops.aten


def check_batch_on_host(step: Step) -> None:
    """Afterwards `step.prepare` also gives the indices to check, and whether there is any padding.

    So a bad token or label is found before any state changes, and the device is never asked.
    """
    graph = step.forward.graph
    for node in graph.nodes:
        for indices, what, low, high, ignored in _index_uses(node):
            if known_on_host(step, indices):
                feeds = filter(None, map(input_of, ancestors(indices)))
                keys = tuple(sorted(feed.key for feed in feeds if feed.kind == "batch"))
                step.checks.append(IndexCheck(keys, what, low, high, ignored))
                compute_on_host(step, [indices])
    masks = graph.find_nodes(op="call_function", target=ops.padding_mask)
    for position, mask in enumerate(mask for mask in masks if known_on_host(step, mask)):
        compute_on_host(step, [mask])
        mask.replace_all_uses_with(
            add_input(graph, "padding", mask.meta["spec"], Input("prepared", position))
        )
    remove_dead_nodes(graph)


def _index_uses(node: fx.Node) -> list[tuple[fx.Node, str, Any, Any, int | None]]:
    args = arguments(node)
    table = f"an index of {comment(node.meta.get('module') or 'the model')}"
    if node.target is aten.embedding.default:
        return [(args[1], table, 0, spec_of(args[0]).shape[0], None)]
    if node.target is ops.cross_entropy:
        return [(args[1], "a class of the loss", 0, spec_of(args[0]).shape[1], args[2])]
    if node.target in (aten.gather.default, aten.index_select.default, aten.scatter.value, aten.scatter.src):
        return [(args[2], table, 0, spec_of(args[0]).shape[args[1]], None)]
    if node.target is aten.index.Tensor:
        pairs = zip(args[1], spec_of(args[0]).shape, strict=False)
        return [(index, table, -size, size, None) for index, size in pairs if index is not None]
    return []
