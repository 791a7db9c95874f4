"""Runs linear layers that read one input as a single matmul."""

from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, in_order, remove_dead_nodes
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of, tensor_specs
from ruda_compile.ir.step import Step, input_of, is_parameter

aten = torch.ops.aten

_NARROWING = 4


class _Linear(NamedTuple):
    node: fx.Node
    rows: fx.Node
    weight: fx.Node
    bias: fx.Node | None


def merge_projections(step: Step) -> None:
    """Afterwards projections of one input whose weights are neighbours in a bucket share one matmul.

    A narrow projection of rows that were normalised only for it comes before the normalisation.
    """
    for function in step.functions():
        for product in function.graph.find_nodes(op="call_function", target=aten.mm.default):
            _normalise_afterwards(product)
        # In the step's own function, neighbours in the input list may still lie in different buckets.
        buckets = step.layout.bucket_of if function is step.forward else {}
        linears = {linear.weight: linear for linear in map(_as_linear, function.graph.nodes) if linear}

        sources = _gradient_sources(function)

        def kind(
            weight: fx.Node, linears: Any = linears, buckets: Any = buckets, sources: Any = sources
        ) -> Any:
            if weight not in linears:
                return weight
            node, rows, _, bias = linears[weight]
            bucket = buckets.get(getattr(input_of(weight), "key", None))
            trained = weight.meta["trainable"], bias and bias.meta["trainable"]
            # Or one that gets no gradient would get zeros from its neighbour's, and then weight decay.
            return rows, trained, any(trained) and sources[node], bucket and bucket.name

        for _, weights in groupby(function.inputs, kind):
            if len(run := list(weights)) > 1:
                _merge(function, [linears[weight] for weight in run])
        remove_dead_nodes(function.graph)


def _gradient_sources(function: Function) -> dict[fx.Node, int]:
    """For each node, a bit set of the function's results whose gradients would reach it."""
    sources = dict.fromkeys(function.graph.nodes, 0)
    for position, result in enumerate(function.outputs):
        if isinstance(result, fx.Node):
            sources[result] |= 1 << position
    for node in reversed(function.graph.nodes):
        floating = any(spec.dtype.is_floating_point for spec in tensor_specs(node.meta.get("spec")))
        for source in node.all_input_nodes if floating and node.target is not aten.detach.default else ():
            sources[source] |= sources[node]
    return sources


def _normalise_afterwards(product: fx.Node) -> None:
    """`(x * rsqrt(s)) @ w` becomes `(x @ w) * rsqrt(s)`, which spares writing and keeping a copy of `x`."""
    rows, matrix = arguments(product)
    scaled = arguments(rows)[0] if rows.target is aten.view.default else rows
    if scaled.target is not aten.mul.Tensor or len(rows.users) > 1 or len(scaled.users) > 1:
        return
    (x, factor), whole, result = arguments(scaled), spec_of(scaled), spec_of(product)
    if getattr(factor, "target", None) is not aten.rsqrt.default or spec_of(x) != whole:
        return
    (count, width), columns = spec_of(rows).shape, result.shape[1]
    is_narrow = isinstance(width, int) and isinstance(columns, int) and _NARROWING * columns <= width
    by_row = whole.shape[-1] == width and spec_of(factor) == TensorSpec((*whole.shape[:-1], 1), whole.dtype)
    if not is_narrow or not by_row or whole.dtype != ops.accumulation_dtype(whole.dtype):
        return

    def add(target: Any, args: tuple[Any, ...], *shape: Size) -> fx.Node:
        return add_node(product.graph, target, args, TensorSpec(shape, result.dtype), product)

    with product.graph.inserting_before(product):
        plain = add(aten.view.default, (x, [count, width]), count, width)
        parts = (
            add(aten.mm.default, (plain, matrix), count, columns),
            add(aten.view.default, (factor, [count, 1]), count, 1),
        )
        product.replace_all_uses_with(add(aten.mul.Tensor, parts, count, columns))
    product.graph.erase_node(product)


def _as_linear(node: fx.Node) -> _Linear | None:
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    *biases, rows, matrix = arguments(node)
    bias = biases[0] if biases else None
    if matrix.target is not aten.permute.default or not is_parameter(matrix.args[0]):
        return None
    plain_bias = bias is None or (is_parameter(bias) and spec_of(bias).shape == spec_of(node).shape[1:])
    return _Linear(node, rows, matrix.args[0], bias) if plain_bias else None


def _merge(function: Function, linears: list[_Linear]) -> None:
    graph, (_, rows, _, bias) = function.graph, linears[0]
    first = in_order(graph, (linear.node for linear in linears))[0]
    (count, width), dtype = spec_of(rows).shape, spec_of(first).dtype
    total = sum(spec_of(linear.weight).shape[0] for linear in linears)

    def add(target: Any, args: tuple[Any, ...], *shape: Size) -> fx.Node:
        return add_node(graph, target, args, TensorSpec(shape, dtype), first)

    with graph.inserting_before(first):
        weight = add(ops.stack_rows, tuple(linear.weight for linear in linears), total, width)
        operands = (rows, add(aten.permute.default, (weight, [1, 0]), width, total))
        if bias is None:
            merged = add(aten.mm.default, operands, count, total)
        else:
            biases = add(ops.stack_rows, tuple(linear.bias for linear in linears), total)
            merged = add(aten.addmm.default, (biases, *operands), count, total)
        modules = [linear.node.meta.get("module", "").rpartition(".") for linear in linears]
        name = modules[0][0] + modules[0][1] + "+".join(module[2] for module in modules)
        for node in (weight, operands[1], merged):
            node.meta["module"] = name
        start: Size = 0
        for linear in linears:
            size = spec_of(linear.weight).shape[0]
            linear.node.replace_all_uses_with(
                add(aten.slice.Tensor, (merged, 1, start, start + size, 1), count, size)
            )
            start = start + size
