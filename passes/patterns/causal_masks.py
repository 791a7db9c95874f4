"""Lets attention apply causality and share key heads by itself."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_input, add_node, copy_function, remove_dead_nodes
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step, is_parameter
from ruda_compile.ops.sinks import sink_attention

aten = torch.ops.aten


def fold_causal_masks(step: Step) -> None:
    """Afterwards no attention reads a dense causal mask, or keys that were only repeated for each head.

    A block that was given such a mask takes the padding and the starts instead, and builds the mask only if
    it needs it.
    """
    rebuilt: dict[Any, Function] = {}
    for call in list(step.forward.calls()):
        _move_masks_inside(call, rebuilt)
    for function in step.functions():
        for node in function.graph.find_nodes(op="call_function", target=ops.attention):
            _fold_mask(node)
            _fold_repeated_heads(node)
        for node in function.graph.find_nodes(op="call_function", target=sink_attention):
            _fold_repeated_heads(node)
        remove_dead_nodes(function.graph)
    _drop_unused_arguments(step.forward)


def _is(node: Any, target: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is target


def _move_masks_inside(call: fx.Node, rebuilt: dict[Any, Function]) -> None:
    masks = {position: arg for position, arg in enumerate(arguments(call)) if _is(arg, ops.causal_mask)}
    if not masks:
        return
    forms = [
        (position, *fx.map_arg(mask.args, lambda part: part.meta["spec"])) for position, mask in masks.items()
    ]
    key = (call.target, *forms)
    if key not in rebuilt:
        rebuilt[key] = function = copy_function(call.target)  # type: ignore[arg-type]
        inputs = function.inputs
        for position, mask in masks.items():
            parts = [
                part and add_input(function.graph, name, spec_of(part))
                for name, part in zip(("key_mask", "padding", "starts"), mask.args[2:], strict=False)
            ]
            with function.graph.inserting_after(function.inputs[-1]):
                inside = add_node(function.graph, ops.causal_mask, (*mask.args[:2], *parts), spec_of(mask))
            inputs[position].replace_all_uses_with(inside)
            function.graph.erase_node(inputs[position])
    kept = [arg for position, arg in enumerate(call.args) if position not in masks]
    call.target = rebuilt[key]
    call.args = (*kept, *(part for mask in masks.values() for part in mask.args[2:] if part))


def _drop_unused_arguments(caller: Function) -> None:
    """What no block reads any more need not be computed. Parameters stay, since buckets are whole."""
    unused = {}
    for call in caller.calls():
        inputs = call.target.inputs  # type: ignore[union-attr]
        unused[call.target] = [node for node in inputs if not node.users and not is_parameter(node)]
        call.args = tuple(
            arg for arg, own in zip(call.args, inputs, strict=True) if own not in unused[call.target]
        )
    for node in (node for nodes in unused.values() for node in nodes):
        node.graph.erase_node(node)
    remove_dead_nodes(caller.graph)


def _fold_mask(attention: fx.Node) -> None:
    inputs, (bias, key_mask, _causal, scale, *starts) = attention.args[:3], arguments(attention)[3:]
    if not _is(bias, aten.where.self) or key_mask or any(starts):
        return
    mask, *fills = bias.args
    fills = [fill.args[1] if _is(fill, aten.full.default) else None for fill in fills]
    lengths = {spec_of(part).shape[1] for part in inputs}
    if _is(mask, ops.causal_mask) and fills == [0, -torch.inf] and lengths == {mask.args[1]}:
        attention.args = (*inputs, None, mask.args[3], True, scale, *filter(None, mask.args[4:]))


def _fold_repeated_heads(attention: fx.Node) -> None:
    query, key, value, *rest = arguments(attention)
    shared = [_before_repeat(part) for part in (key, value)]
    if shared[0] is None or shared[1] is None or spec_of(shared[0]).shape[:4] != spec_of(shared[1]).shape[:4]:
        return
    graph, parts = attention.graph, []
    with graph.inserting_before(attention):
        for source in filter(None, shared):
            (batch, groups, _, length, width), dtype = spec_of(source).shape, spec_of(source).dtype
            shape = (batch, groups, length, width)
            part = add_node(
                graph, aten.view.default, (source, list(shape)), TensorSpec(shape, dtype), attention
            )
            spec = TensorSpec((batch, length, groups, width), dtype)
            parts.append(add_node(graph, aten.permute.default, (part, [0, 2, 1, 3]), spec, attention))
    attention.args = (query, *parts, *rest)


def _before_repeat(node: fx.Node) -> fx.Node | None:
    """The [B, G, 1, S, D] tensor, if `node` is [B, S, G * n, D] with each of its heads n times in a row."""
    if not _is(node, aten.permute.default) or list(arguments(node)[1]) != [0, 2, 1, 3]:
        return None
    merged = arguments(node)[0]
    if not _is(merged, aten.view.default) or not _is(merged.args[0], aten.expand.default):
        return None
    repeated = merged.args[0]
    source: fx.Node = repeated.args[0]
    if len(spec_of(repeated).shape) != 5:
        return None
    batch, groups, repeats, length, width = spec_of(repeated).shape
    fits = spec_of(source).shape == (batch, groups, 1, length, width)
    return source if fits and spec_of(merged).shape == (batch, groups * repeats, length, width) else None
