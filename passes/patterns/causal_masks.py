"""Lets attention apply its mask and share key heads by itself."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, remove_dead_nodes
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step, is_parameter
from ruda_compile.ops.finite_masks import average_where_blind
from ruda_compile.ops.sinks import sink_attention
from ruda_compile.passes.patterns.block_masks import is_mask

aten = torch.ops.aten


def fold_causal_masks(step: Step) -> None:
    """Afterwards no attention reads a dense `attention_mask`, or keys that were repeated for each head."""
    for function in step.functions():
        for target, first in ((ops.attention, 0), (sink_attention, 1)):
            for node in function.graph.find_nodes(op="call_function", target=target):
                _fold_repeated_heads(node, first)
                _fold_mask(node, first)
        remove_dead_nodes(function.graph)
    _drop_unused_arguments(step.forward)


def _is(node: Any, target: Any) -> bool:
    return isinstance(node, fx.Node) and node.target is target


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


def _fold_mask(attention: fx.Node, first: int) -> None:
    query, key, value, mask, given, flagged, scale, *options = arguments(attention)[first:]
    is_finite = is_mask(mask)
    if _is(mask, aten.where.self):
        mask, *fills = mask.args
        if [fill.args[1] if _is(fill, aten.full.default) else None for fill in fills] != [0, -torch.inf]:
            return
    if not is_mask(mask) or given or any(options[:2]):
        return
    shape, dtype, causal, key_mask, padding, starts, stops = arguments(mask)
    if (
        list(shape) != [spec_of(query).shape[0], 1, spec_of(query).shape[1], spec_of(key).shape[1]]
        or (flagged and not causal)
        or dtype == torch.float16  # whose lowest number does not drown a score
    ):
        return
    rest = [starts, stops, *(options[2:] or [None])]
    used = max((at + 1 for at, own in enumerate(rest) if own is not None), default=0)
    attention.args = (*attention.args[: first + 3], None, padding, causal, scale, *rest[:used])
    if is_finite and key_mask and attention.target is ops.attention:
        for result in [user for user in attention.users if user.args[1] == 0]:
            args = result, query, key, value, key_mask, causal, scale, *rest
            with attention.graph.inserting_after(result):
                filled = add_node(attention.graph, average_where_blind, args, spec_of(result), attention)
            result.replace_all_uses_with(filled, lambda user: user.target is not average_where_blind)


def _fold_repeated_heads(attention: fx.Node, first: int) -> None:
    key, value, *rest = arguments(attention)[first + 1 :]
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
    attention.args = (*attention.args[: first + 1], *parts, *rest)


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
