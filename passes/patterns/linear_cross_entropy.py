"""Joins the head and the loss, so that the logits are never whole."""

import math
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.graph import add_input, add_item, add_node, ancestors, remove_dead_nodes
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of
from ruda_compile.ir.step import Input, Step, input_of
from ruda_compile.passes.loss.hoisting import compute_on_host, known_on_host
from ruda_compile.passes.patterns.scores import viewed

aten = torch.ops.aten

# The ignore index of a loss that has none. As an index it would not pass the batch checks.
_NO_LABEL = -(2**31)


@dataclass
class _Head:
    """Logits `outer * tanh(inner * x)` if `capped`, else `inner * x`; x is `product` plus `bias`, moved."""

    product: Any = None
    bias: fx.Node | None = None
    moves: list[fx.Node] = field(default_factory=list)
    inner: float = 1.0
    outer: float = 1.0
    capped: bool = False

    def rule(self, ignore_index: int, smoothing: float) -> tuple[Any, ...]:
        return ignore_index, smoothing, self.inner * self.outer, abs(self.outer) * self.capped


def fuse_linear_cross_entropy(step: Step) -> None:
    """Afterwards a cross-entropy whose logits only come from a linear layer is one operator with it.

    A bias, a scale and a soft cap may lie between them. A loss that is linear in the rows' losses gets its
    gradients in the forward; any other makes the logits again in the backward. `logit_statistics` of the
    same logits is fused with the head too.
    """
    graph, on_host = step.forward.graph, cache(partial(_from_host, step))
    for picked in graph.find_nodes(op="call_function", target=aten.gather.default):
        _as_cross_entropy(picked)
    for statistics in graph.find_nodes(op="call_function", target=ops.logit_statistics):
        if (head := _head_of(arguments(statistics)[0])) is not None:
            _fuse_statistics(statistics, head, on_host(arguments(statistics)[1]))
    for loss in graph.find_nodes(op="call_function", target=ops.cross_entropy):
        head = _head_of(arguments(loss)[0])
        if head is not None and not _needs_gradient(arguments(loss)[4]):
            _fuse(step, loss, head, on_host(arguments(loss)[1]))
    remove_dead_nodes(graph)


def _fuse(step: Step, loss: fx.Node, head: _Head, labels: fx.Node) -> None:
    graph = step.forward.graph
    ignore_index, smoothing, class_weights = arguments(loss)[2:]
    dtype, rule = spec_of(loss).dtype, head.rule(ignore_index, smoothing)
    width, classes = spec_of(arguments(head.product)[-1]).shape
    total = _weighted_sum_of(step, loss)

    def add(target: Any, args: tuple[Any, ...], spec: Any, **options: Any) -> fx.Node:
        return add_node(graph, target, args, spec, head.product, options)

    with graph.inserting_before(total or loss):
        operands = _operands(head)
        args = *operands, labels, class_weights, rule
        if total is None:
            loss.replace_all_uses_with(add(ops.linear_row_losses, args, spec_of(loss)))
            return
        summed, row_weights = arguments(total)[0], None
        if any(node.target is not aten.view.default for node in ancestors(summed) - ancestors(loss)):
            row_weights = _flat(summed)
        wanted = tuple(_needs_gradient(part) for part in operands)
        gradients = spec_of(operands[0]), TensorSpec((classes, width), dtype), TensorSpec((classes,), dtype)
        specs = (
            spec_of(total),
            *(part if keep else None for part, keep in zip(gradients, wanted, strict=True)),
        )
        fused = add(ops.linear_cross_entropy, (*args, row_weights, _scale(step, dtype), wanted), specs)
        total.replace_all_uses_with(add_item(fused, 0))
    # What multiplied the losses, applied to ones, gives their weights.
    with graph.inserting_before(loss):
        loss.replace_all_uses_with(
            add(aten.full.default, (list(spec_of(loss).shape), 1), spec_of(loss), dtype=dtype)
        )


def _fuse_statistics(statistics: fx.Node, head: _Head, labels: fx.Node) -> None:
    graph, ignore_index = statistics.graph, arguments(statistics)[2]
    with graph.inserting_before(statistics):
        args = *_operands(head), labels, head.rule(ignore_index, 0.0)
        fused = add_node(graph, ops.linear_logit_statistics, args, spec_of(statistics), head.product)
    statistics.replace_all_uses_with(fused)
    graph.erase_node(statistics)


def _operands(head: _Head) -> tuple[Any, ...]:
    """Adds the hidden states [N, H], the weight [V, H] and the bias [V] at the graph's insertion point."""
    hidden, matrix = arguments(head.product)[-2:]
    for move in head.moves:
        hidden = _same_move(move, hidden)
    spec = TensorSpec(spec_of(matrix).shape[::-1], spec_of(matrix).dtype)
    weight = add_node(matrix.graph, aten.permute.default, (matrix, [1, 0]), spec, head.product)
    return hidden, weight, head.bias and _flat(head.bias)


def _flat(value: fx.Node) -> fx.Node:
    return viewed(value, spec_of(value).numel)


def _as_cross_entropy(picked: fx.Node) -> None:
    """Respell `logits.log_softmax(-1).gather(-1, labels[..., None])`, as preference losses write it."""
    source, dim, index = arguments(picked)[:3]
    if source.target is not aten._log_softmax.default or len(source.users) != 1:
        return
    (*rows, classes), logits, spec = spec_of(source).shape, arguments(source)[0], spec_of(picked)
    on_classes = {dim, arguments(source)[1]} <= {-1, len(rows)} and spec.shape == (*rows, 1)
    if not on_classes or _head_of(logits) is None:
        return

    def add(target: Any, args: tuple[Any, ...], shape: tuple[Any, ...], dtype: torch.dtype) -> fx.Node:
        return add_node(picked.graph, target, args, TensorSpec(shape, dtype), picked)

    count, acc_dtype = spec.numel, ops.accumulation_dtype(spec.dtype)
    with picked.graph.inserting_before(picked):
        logits = add(aten.view.default, (logits, [count, classes]), (count, classes), spec_of(logits).dtype)
        labels = add(aten.view.default, (index, [count]), (count,), spec_of(index).dtype)
        losses = add(ops.cross_entropy, (logits, labels, _NO_LABEL, 0.0, None), (count,), acc_dtype)
        result = add(aten.neg.default, (losses,), (count,), acc_dtype)
        result = add(aten.view.default, (result, list(spec.shape)), spec.shape, acc_dtype)
        if acc_dtype != spec.dtype:
            result = add(aten._to_copy.default, (result,), spec.shape, spec.dtype)
            result.kwargs = {"dtype": spec.dtype}
    picked.replace_all_uses_with(result)
    picked.graph.erase_node(picked)
    picked.graph.erase_node(source)


def _weighted_sum_of(step: Step, node: fx.Node) -> fx.Node | None:
    """The sum of all of `node`, each entry times a factor that needs no gradient, if that is its only use."""
    spec = spec_of(node)
    while len(node.users) == 1:
        value, node = node, next(iter(node.users))
        if getattr(node.target, "overloadpacket", None) is aten.sum:
            return node if spec_of(node) == TensorSpec((), spec.dtype) else None
        others = [source for source in node.all_input_nodes if source is not value]
        if not _scales(node, value) or _needs_gradient(others):
            break
        if (spec_of(node).numel, spec_of(node).dtype) != (spec.numel, spec.dtype):
            break
    return None


def _scales(node: fx.Node, value: fx.Node) -> bool:
    """Whether each entry of `node` is that of `value` times something else."""
    kind, args = getattr(node.target, "overloadpacket", None), arguments(node)
    if sum(arg is value for arg in args) != 1 or node.kwargs:
        return False
    if kind is aten.where:
        return _constant(args[2 if args[1] is value else 1]) == 0
    if kind is aten.masked_fill:
        return args[0] is value and _constant(args[2]) == 0
    return kind in (aten.view, aten.neg, aten.mul) or (kind is aten.div and args[0] is value)


def _constant(value: Any) -> float | None:
    if isinstance(value, fx.Node) and value.target in (aten.full.default, aten.scalar_tensor.default):
        value = arguments(value)[value.target is aten.full.default]
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _head_of(node: fx.Node) -> _Head | None:
    head = _Head()
    while sum(user.target is not ops.logit_statistics for user in node.users) == 1:
        if node.op != "call_function":
            break
        kind, args, spec = getattr(node.target, "overloadpacket", None), arguments(node), spec_of(node)
        if kind is aten.mm or (kind is aten.addmm and _takes_bias(head, node, args[0])):
            head.product = node
            return head if 0 < head.inner * head.outer < math.inf else None
        if not args or not is_tensor(args[0]):
            break
        if kind in (aten.view, aten.slice, aten.permute):
            if not _moves_whole_rows(node):
                break
            head.moves.insert(0, node)
        elif kind is aten._to_copy:
            if spec.dtype != ops.accumulation_dtype(spec_of(args[0]).dtype):
                break
        elif spec != spec_of(args[0]) or node.kwargs or head.bias is not None:
            break
        elif kind in (aten.mul, aten.div) and (factor := _constant(args[1])):
            head.inner *= factor if kind is aten.mul else 1 / factor
        elif kind is aten.tanh and not head.capped:
            head.capped, head.outer, head.inner = True, head.inner, 1.0
        elif not (kind is aten.add and _takes_bias(head, node, args[1])):
            break
        node = args[0]
    return None


def _takes_bias(head: _Head, node: fx.Node, bias: Any) -> bool:
    if head.bias is not None or node.kwargs or not is_tensor(bias):
        return False
    spec, classes = spec_of(bias), spec_of(node).shape[-1]
    if spec.shape[-1:] == (classes,) and spec.numel == classes and spec.dtype == spec_of(node).dtype:
        head.bias = bias
    return head.bias is not None


def _moves_whole_rows(move: fx.Node) -> bool:
    source, options = arguments(move)[:2]
    last = len(spec_of(source).shape) - 1
    if move.target is aten.view.default:
        return spec_of(source).shape[-1:] == spec_of(move).shape[-1:]
    return bool(
        options[-1] in (-1, last) if move.target is aten.permute.default else options not in (-1, last)
    )


def _same_move(move: fx.Node, hidden: fx.Node) -> fx.Node:
    shape = (*spec_of(move).shape[:-1], spec_of(hidden).shape[-1])
    options = (list(shape),) if move.target is aten.view.default else move.args[1:]
    target: Any = move.target
    return add_node(move.graph, target, (hidden, *options), TensorSpec(shape, spec_of(hidden).dtype), move)


def _scale(step: Step, dtype: torch.dtype) -> fx.Node:
    found = (node for node in step.forward.inputs if input_of(node) == Input("scale"))
    return next(found, None) or add_input(step.forward.graph, "scale", TensorSpec((), dtype), Input("scale"))


def _from_host(step: Step, labels: fx.Node) -> fx.Node:
    """Labels that stay on the host let ignored rows be left out without waiting for the device."""
    if step.prepare is None or not known_on_host(step, labels):
        return labels
    position = len(step.prepare.outputs) - 2 * len(step.terms) - len(step.checks)
    compute_on_host(step, [labels])
    return add_input(
        step.forward.graph, "targets", spec_of(labels), Input("prepared", position, stays_on_host=True)
    )


def _needs_gradient(values: Any) -> bool:
    sources = ancestors(values, stop=lambda node: node.target is aten.detach.default)
    return any(source.meta.get("trainable") for source in sources)
