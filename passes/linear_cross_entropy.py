"""Joins the head and the loss, so that the logits are never whole."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.graph import (
    TensorSpec,
    add_input,
    add_item,
    add_node,
    ancestors,
    arguments,
    remove_dead_nodes,
    spec_of,
)
from ruda_compile.ir.step import Input, Step, input_of

aten = torch.ops.aten


def fuse_linear_cross_entropy(step: Step) -> None:
    """Afterwards a summed cross-entropy whose logits only come from a linear layer is one operator."""
    graph = step.forward.graph
    scale = None
    for loss in graph.find_nodes(op="call_function", target=ops.cross_entropy):
        logits, labels, ignore_index, smoothing, class_weights = arguments(loss)
        total, (head, moves) = _sum_of(loss), _head_of(logits)
        if total is None or head is None or class_weights is not None:
            continue
        *biases, hidden, matrix = arguments(head)
        bias = biases[0] if biases else None
        dtype = ops.work_dtype(spec_of(hidden).dtype)
        if spec_of(total).dtype != dtype:
            continue
        scale = scale or add_input(graph, "scale", TensorSpec((), dtype), Input("scale"))
        with graph.inserting_before(total):
            for move in moves:
                hidden = _same_move(move, hidden)
            spec = TensorSpec(spec_of(matrix).shape[::-1], spec_of(matrix).dtype)
            weight = add_node(graph, aten.permute.default, (matrix, [1, 0]), spec, head)
            wanted = tuple(_needs_gradient(step, part) for part in (hidden, weight, bias))
            gradients = (spec_of(hidden), TensorSpec(spec.shape, dtype), TensorSpec(spec.shape[:1], dtype))
            specs = (
                spec_of(total),
                *(part if keep else None for part, keep in zip(gradients, wanted, strict=True)),
            )
            args = (hidden, weight, bias, labels, scale, ignore_index, smoothing, wanted)
            total.replace_all_uses_with(
                add_item(add_node(graph, ops.linear_cross_entropy, args, specs, head), 0)
            )
    remove_dead_nodes(graph)


def _sum_of(node: fx.Node) -> fx.Node | None:
    while len(node.users) == 1:
        node = next(iter(node.users))
        if getattr(node.target, "overloadpacket", None) is aten.sum and spec_of(node).shape == ():
            return node
        if node.target is not aten.view.default:
            break
    return None


def _head_of(node: fx.Node) -> tuple[fx.Node | None, list[fx.Node]]:
    """The product that makes the logits, and the views of their rows between it and the loss."""
    moves: list[fx.Node] = []
    while len(node.users) == 1:
        args = arguments(node)
        has_bias = node.target is aten.addmm.default and not node.kwargs
        if node.target is aten.mm.default or (has_bias and spec_of(args[0]).shape == spec_of(node).shape[1:]):
            return node, moves
        if node.target in (aten.view.default, aten.slice.Tensor):
            if spec_of(args[0]).shape[-1:] != spec_of(node).shape[-1:]:
                break
            moves.insert(0, node)
        elif node.target is not aten._to_copy.default or spec_of(node).dtype != ops.work_dtype(
            spec_of(args[0]).dtype
        ):
            break
        node = args[0]
    return None, []


def _same_move(move: fx.Node, hidden: fx.Node) -> fx.Node:
    shape = (*spec_of(move).shape[:-1], spec_of(hidden).shape[-1])
    options = (list(shape),) if move.target is aten.view.default else move.args[1:]
    target: Any = move.target
    return add_node(move.graph, target, (hidden, *options), TensorSpec(shape, spec_of(hidden).dtype), move)


def _needs_gradient(step: Step, value: fx.Node | None) -> bool:
    sources = ancestors(value, stop=lambda node: node.target is aten.detach.default)
    return any(
        feed.kind == "parameter" and feed.key in step.trainable
        for feed in filter(None, map(input_of, sources))
    )
