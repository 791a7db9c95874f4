"""Keeps values for pairs of positions, such as a position bias, from passing between blocks."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.lengths import Lengths
from ruda_compile.analysis.sharding_rules import kind_of
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import (
    add_input,
    add_item,
    add_node,
    ancestors,
    copy_function,
    copy_node,
    has_effect,
    label_of,
    may_need_gradient,
    remove_dead_nodes,
)
from ruda_compile.ir.specs import arguments, is_tensor, spec_of
from ruda_compile.ir.step import Step, is_parameter
from ruda_compile.support.torch_private import OpOverload

aten = torch.ops.aten

_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution)
# A value that each block adds to would otherwise be made from its beginning in all of them.
_MOST_NODES = 96


def make_biases_in_blocks(step: Step) -> None:
    """Afterwards a block makes such a mask or bias from what it follows from, if that takes no matmul.

    And it returns no such value that its caller does not read, as many do with attention's weights.
    """
    lengths, caller = Lengths(step), step.forward
    if not any(lengths.is_squared(own) for call in caller.calls() for own in (call, *call.all_input_nodes)):
        return
    rebuilt: dict[Any, Function] = {}
    for call in list(caller.calls()):
        _make_arguments_inside(call, lengths, rebuilt)
        for item in [item for item in call.users if lengths.is_squared(item)]:
            _make_result_outside(item, lengths, rebuilt)
    remove_dead_nodes(caller.graph)
    for block in dict.fromkeys(_callee(call) for call in caller.calls()):
        _drop_unread_results(block, [call for call in caller.calls() if call.target is block], lengths)


def _callee(call: fx.Node) -> Function:
    assert isinstance(call.target, Function)
    return call.target


def _recipe(values: list[fx.Node], lengths: Lengths) -> tuple[list[fx.Node], list[fx.Node]] | None:
    """The nodes that make the squared `values`, and the smaller values that those read."""

    def is_made(node: fx.Node) -> bool:
        return lengths.is_squared(node) or all(map(_is_repeatable, ancestors(node)))

    found = sorted(ancestors(values, stop=lambda node: not is_made(node)))
    nodes = [node for node in found if is_made(node)]
    sources = [node for node in found if node not in nodes]
    fits = len(nodes) <= _MOST_NODES * len(values) and all(map(_is_repeatable, nodes))
    return (nodes, sources) if fits and all(map(is_tensor, sources)) else None


def _is_repeatable(node: fx.Node) -> bool:
    if node.target is ops.checked:
        return arguments(node)[2] is not None and arguments(node)[4] is None
    if not isinstance(node.target, OpOverload):
        return node.target in (ops.attention_mask, ops.uniform)
    is_pure = not has_effect(node) and torch.Tag.nondeterministic_seeded not in node.target.tags
    return is_pure and is_tensor(node) and kind_of(node) not in _PRODUCTS


def _repeat(nodes: list[fx.Node], graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
    for node in nodes:
        if node.target is ops.checked:
            # The first check reports the fault.
            values, _, low, high, _ = arguments(node)
            args = copies[values], low, high
            copies[node] = add_node(graph, aten.clamp.default, args, spec_of(node), node)
        else:
            copies[node] = copy_node(graph, node, copies.__getitem__)


def _as_activation(value: fx.Node) -> fx.Node:
    """A weight is gathered only for the block that owns it, so others get a copy."""
    if not is_parameter(value):
        return value
    return add_node(value.graph, aten.add.Tensor, (value, 0), spec_of(value), value)


def _make_arguments_inside(call: fx.Node, lengths: Lengths, rebuilt: dict[Any, Function]) -> None:
    args = arguments(call)
    moved = [at for at, arg in enumerate(args) if lengths.is_squared(arg) and _recipe([arg], lengths)]
    if not moved or (recipe := _recipe([args[at] for at in moved], lengths)) is None:
        return
    nodes, sources = recipe
    numbers = {node: f"%{number}" for number, node in enumerate((*sources, *nodes))}
    form = (
        [(spec_of(own), may_need_gradient(own)) for own in sources],
        [(own.target, fx.map_arg((own.args, own.kwargs), numbers.__getitem__)) for own in nodes],
        [(at, numbers[args[at]]) for at in moved],
    )
    if (key := (call.target, repr(form))) not in rebuilt:
        block = rebuilt[key] = copy_function(_callee(call))
        inputs = block.inputs
        copies = {own: add_input(block.graph, label_of(own), spec_of(own)) for own in sources}
        for source, own in copies.items():
            own.meta["trainable"] = may_need_gradient(source)
        with block.graph.inserting_before(block.inputs[-1].next):
            _repeat(nodes, block.graph, copies)
        for node in nodes:
            copies[node].meta.pop("module", None)
        for at in moved:
            inputs[at].replace_all_uses_with(copies[args[at]])
            block.graph.erase_node(inputs[at])
    with call.graph.inserting_before(call):
        given = list(map(_as_activation, sources))
    call.target, call.args = rebuilt[key], (*(arg for at, arg in enumerate(args) if at not in moved), *given)


def _make_result_outside(item: fx.Node, lengths: Lengths, rebuilt: dict[Any, Function]) -> None:
    """The block also returns what that result follows from, and the caller makes it again."""
    call, index = arguments(item)
    block = _callee(call)
    if not item.users or (recipe := _recipe([block.outputs[index]], lengths)) is None:
        return
    nodes, sources = recipe
    given = {own: arg for own, arg in zip(block.inputs, call.args, strict=True) if not is_parameter(own)}
    returned = [own for own in sources if own not in given]
    if (block, index) not in rebuilt:
        wider = rebuilt[block, index] = copy_function(block)
        twins = dict(zip(block.graph.nodes, wider.graph.nodes, strict=True))
        with wider.graph.inserting_before(wider.graph.output_node()):
            wider.outputs = (*wider.outputs, *(_as_activation(twins[own]) for own in returned))
    call.target, call.meta["spec"] = rebuilt[block, index], (*call.meta["spec"], *map(spec_of, returned))
    with call.graph.inserting_before(item):
        copies = given | {own: add_item(call, at) for at, own in enumerate(returned, len(block.outputs))}
        _repeat(nodes, call.graph, copies)
    item.replace_all_uses_with(copies[block.outputs[index]])


def _drop_unread_results(block: Function, calls: list[fx.Node], lengths: Lengths) -> None:
    read = {item.args[1] for call in calls for item in call.users}
    kept = [at for at, own in enumerate(block.outputs) if at in read or not lengths.is_squared(own)]
    block.outputs = tuple(block.outputs[at] for at in kept)
    remove_dead_nodes(block.graph)
    for call in calls:
        call.meta["spec"] = tuple(call.meta["spec"][at] for at in kept)
        for item in list(call.users):
            item.update_arg(1, kept.index(arguments(item)[1]))
