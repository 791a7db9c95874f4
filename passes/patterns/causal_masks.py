"""Lets attention apply its mask and share key heads by itself."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, remove_dead_nodes
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Step, is_parameter
from ruda_compile.ops.finite_masks import average_where_blind
from ruda_compile.ops.sinks import sink_attention
from ruda_compile.passes.patterns.block_masks import is_mask
from ruda_compile.passes.patterns.scores import fill_of, permuted, viewed

aten = torch.ops.aten


def fold_causal_masks(step: Step) -> None:
    """Afterwards no attention reads a dense `attention_mask`, or keys that were repeated for each head."""
    for function in step.functions():
        for target in (ops.attention, sink_attention):
            for node in function.graph.find_nodes(op="call_function", target=target):
                _fold_repeated_heads(node)
                _fold_mask(node)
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


def _fold_mask(attention: fx.Node) -> None:
    given = ops.AttentionArguments.of(attention)
    query, key, value, mask = given[:4]
    is_finite = is_mask(mask)
    if _is(mask, aten.where.self):
        mask, seen, hidden = mask.args[0], *map(fill_of, mask.args[1:])
        is_finite = hidden == torch.finfo(spec_of(given.bias).dtype).min
        if seen != 0 or not (is_finite or hidden == -torch.inf):
            return
    if not is_mask(mask) or given.key_mask or given.starts or given.stops:
        return
    shape, _, causal, key_mask, padding, starts, stops = arguments(mask)
    if (
        list(shape) != [spec_of(query).shape[0], 1, spec_of(query).shape[1], spec_of(key).shape[1]]
        or (given.causal and not causal)
        # Its lowest number does not drown a score.
        or (is_finite and spec_of(given.bias).dtype == torch.float16)
    ):
        return
    given._replace(bias=None, key_mask=padding, causal=causal, starts=starts, stops=stops).put_in(attention)
    if is_finite and key_mask and attention.target is ops.attention:
        for result in [user for user in attention.users if user.args[1] == 0]:
            args = result, query, key, value, key_mask, causal, given.scale, starts, stops, *given[-3:]
            with attention.graph.inserting_after(result):
                filled = add_node(attention.graph, average_where_blind, args, spec_of(result), attention)
            result.replace_all_uses_with(filled, lambda user: user.target is not average_where_blind)


def _fold_repeated_heads(attention: fx.Node) -> None:
    def unrepeated(source: fx.Node) -> fx.Node:
        batch, groups, _, length, width = spec_of(source).shape
        return permuted(viewed(source, batch, groups, length, width), 0, 2, 1, 3)

    given = ops.AttentionArguments.of(attention)
    key, value = _before_repeat(given.key), _before_repeat(given.value)
    if key is not None and value is not None and spec_of(key).shape[:4] == spec_of(value).shape[:4]:
        with attention.graph.inserting_before(attention):
            given._replace(key=unrepeated(key), value=unrepeated(value)).put_in(attention)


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
