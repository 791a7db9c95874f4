"""Checks the values that eager would raise on, and moves what follows from the batch alone to the host."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.bounds import REARRANGING, BoundsFinder
from ruda_compile.analysis.lengths import Lengths
from ruda_compile.analysis.requirements import INDEX, Requirement, requirements
from ruda_compile.analysis.sample_order import Offset, check_sample_order
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import (
    add_input,
    add_node,
    ancestors,
    copy_node,
    in_order,
    remove_dead_nodes,
    where,
)
from ruda_compile.ir.listing import comment
from ruda_compile.ir.sizes import terms_of
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import IndexCheck, Input, Step, input_of
from ruda_compile.ops.base import OwnFunction
from ruda_compile.ops.step_samples import sum_over_ranks
from ruda_compile.passes.loss.hoisting import compute_on_host, known_on_host
from ruda_compile.tracing.checking import with_checks

aten = torch.ops.aten


def check_batch_on_host(step: Step) -> None:
    """Afterwards each index, class, expert, divisor and probability is shown to be valid, or is checked.

    `step.prepare` gives the indices that follow from the batch, and whether there is any padding. So a bad
    token or label is found before any state changes. Other values go through `ops.checked` on the device.
    """
    for node, offset in check_sample_order(step, []).items() if step.results is None else ():
        _require_own_sample(node, offset)
    checker = _Checker(step)
    for function in step.functions():
        if function is not step.prepare:
            checker.check(function)
    graph = step.forward.graph
    masks = graph.find_nodes(op="call_function", target=ops.padding_mask)
    for position, mask in enumerate(mask for mask in masks if known_on_host(step, mask)):
        compute_on_host(step, [mask])
        mask.replace_all_uses_with(
            add_input(graph, "padding", mask.meta["spec"], Input("prepared", position))
        )
    remove_dead_nodes(graph)


def _require_own_sample(node: fx.Node, offset: Offset) -> None:
    def add(target: Any, shape: Any, *args: Any) -> fx.Node:
        return add_node(node.graph, target, args, TensorSpec(tuple(shape), torch.int64), node)

    shape = spec_of(offset.indices).shape
    line, column = [shape[offset.dim]], [shape[offset.dim], *[1] * (len(shape) - offset.dim - 1)]
    with node.graph.inserting_before(node):
        numbers = add(aten.floor_divide.default, line, add(aten.arange.default, line, *line), offset.run)
        starts = add(aten.view.default, column, add(aten.mul.Tensor, line, numbers, offset.stride), column)
        offsets = add(aten.sub.Tensor, shape, offset.indices, starts)
        add(ops.checked, shape, offsets, "an offset within its own sample", 0, offset.stride - 1, None)


class _Checker:
    def __init__(self, step: Step) -> None:
        self._step, self._bounds = step, BoundsFinder(step)
        self._on_host: set[Any] = set()

    def check(self, function: Function) -> None:
        for node in list(function.graph.nodes):
            if isinstance(node.target, OwnFunction):
                node.target = with_checks(node.target, comment(where(node)))
            kind = getattr(node.target, "overloadpacket", node.target)
            for required in requirements(kind, arguments(node), node.kwargs, spec_of):
                settled = self._holds(required) or self._check_on_host(function, node, required)
                if kind is ops.checked and settled:
                    function.graph.erase_node(node)
                elif kind is ops.checked:
                    node.update_arg(1, f"{required.what} {comment(where(node))}")
                elif not settled:
                    _check_on_device(node, required)
                if kind is ops.routed_experts and not self._holds(required):
                    _weigh_no_expert_by_zero(node, required.ignored)
        remove_dead_nodes(function.graph)

    def _holds(self, required: Requirement) -> bool:
        bounds = self._bounds.of(required.values)
        return bounds.nonzero if required.low is None else bounds.within(required.low, required.high)

    def _check_on_host(self, function: Function, node: fx.Node, required: Requirement) -> bool:
        step, (values, what, low, high, ignored) = self._step, required
        if low is None or spec_of(values).dtype.is_floating_point:
            return False
        if function is step.forward:
            if not known_on_host(step, values) or Lengths(step).is_squared(values):
                return False
            module, uses = node.meta.get("module"), [values]
        else:
            calls = [call for call in step.forward.calls() if call.target is function]
            module = ".".join(filter(None, [part.meta.get("module") for part in (*calls[:1], node)]))
            uses = self._outside(function, calls, values)
        if what == INDEX:
            what = f"{what} of {comment(module or 'the model')}"
        # The name of an embedding or of the loss says more than a line would.
        if node.target not in (aten.embedding.default, ops.cross_entropy) and node.meta.get("source"):
            what = f"{what} at {comment(node.meta['source'])}"
        for use in uses:
            if (use, low, high, ignored) not in self._on_host:
                self._on_host.add((use, low, high, ignored))
                keys = tuple(sorted(feed.key for feed in _feeds(use) if feed.kind == "batch"))
                step.checks.append(IndexCheck(keys, what, low, high + 1, ignored))
                compute_on_host(step, [use])
        return bool(uses)

    def _outside(self, block: Function, calls: list[fx.Node], values: fx.Node) -> list[fx.Node]:
        """A block's `values` for all its calls, as nodes of the forward; none if they must stay inside."""
        while getattr(values.target, "overloadpacket", None) in REARRANGING:
            values = arguments(values)[0]
        nodes = in_order(block.graph, ancestors(values))
        positions = [position for position, own in enumerate(block.inputs) if own in nodes]
        variants = {tuple(arguments(call)[at] for at in positions): call for call in calls}
        if (
            any(
                node.target in (ops.draw_seed, sum_over_ranks) or isinstance(node.target, Function)
                for node in nodes
            )
            # A table of all pairs of positions takes too long there, and a buffer would have to be fetched.
            or any(len(set(atoms)) < len(atoms) for atoms, _ in terms_of(spec_of(values).numel))
            or any(feed.kind != "batch" for feed in _feeds(list(variants)))
            or not known_on_host(self._step, list(variants))
        ):
            return []
        uses = []
        for call in variants.values():
            copies = dict(zip(block.inputs, arguments(call), strict=True))
            with call.graph.inserting_before(call):
                for node in nodes:
                    if node not in copies:
                        copies[node] = copy_node(call.graph, node, copies.__getitem__)
            uses.append(copies[values])
        return uses


def _weigh_no_expert_by_zero(layer: fx.Node, no_expert: int | None) -> None:
    """The routing kernels count on every pair having an expert."""
    ids, weights = arguments(layer)[4:6]
    with layer.graph.inserting_before(layer):
        spec = TensorSpec(spec_of(ids).shape, torch.bool)
        unused = add_node(layer.graph, aten.eq.Scalar, (ids, no_expert), spec, layer)
        for position, part in ((4, ids), (5, weights)):
            zeroed = add_node(layer.graph, aten.masked_fill.Scalar, (part, unused, 0), spec_of(part), layer)
            layer.update_arg(position, zeroed)


def _feeds(values: Any) -> list[Input]:
    return list(filter(None, map(input_of, ancestors(values))))


def _check_on_device(node: fx.Node, required: Requirement) -> None:
    values, what, *limits = required
    with node.graph.inserting_before(node):
        args = (values, f"{what} {comment(where(node))}", *limits)
        safe = add_node(node.graph, ops.checked, args, spec_of(values), node)
    # The first operand may be the same tensor, as in `x[x]`, and only a probability is checked there.
    first = 0 if node.target is aten.binary_cross_entropy.default else 1
    node.args = (
        *node.args[:first],
        *fx.map_arg(node.args[first:], lambda arg: safe if arg is values else arg),
    )
