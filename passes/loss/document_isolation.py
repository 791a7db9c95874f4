"""Proves that a packed sequence gives what its documents give alone."""

import operator
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.mixing import mixing_of
from ruda_compile.errors import DocumentsMixError
from ruda_compile.ir.batch import DOCUMENT_STARTS, LOSS_WEIGHTS
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import symbols_of, where
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.sizes import evaluate, product, symbols_in
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Step, batch_input, input_of
from ruda_compile.ops.sinks import sink_attention
from ruda_compile.support.torch_private import OpOverload

aten = torch.ops.aten

_TOKEN_BY_TOKEN = {
    operator.getitem,
    ops.routed_experts,
    ops.padding_mask,
    ops.window_edges,
    ops.uniform,
    ops.checked,
    ops.logit_statistics,
}
_SAME_PLACES = {aten.expand, aten.full}
_RESHAPES = (aten.view.default, aten._to_copy.default)


def keep_documents_apart(step: Step) -> None:
    """Raises `DocumentsMixError` unless a packed sequence's positions meet only in attention that knows its
    documents, and in a loss on the next label. The caller then runs each document as a sequence of its
    own."""
    starts = batch_input(step, DOCUMENT_STARTS)
    if starts is None:
        return
    rows, length = map(symbols_in, spec_of(starts).shape)
    if not length or any(guard.relation == "==" and length & symbols_in(guard.size) for guard in step.guards):
        raise DocumentsMixError("The model fixes the length of a sequence.")
    targets = _made_from_targets(step)
    for function in step.functions():
        for node in () if function is step.prepare else function.graph.nodes:
            sizes = [part.meta.get("spec") for part in (node, *node.all_input_nodes)]
            on_positions = node.op == "call_function" and length & symbols_of((sizes, node.args))
            if on_positions and node not in targets and not _keeps_positions_apart(node, rows, length):
                raise DocumentsMixError(f"{target_name(node.target)} {where(node)} may mix positions.")


def _made_from_targets(step: Step) -> set[fx.Node]:
    """The labels' own shifts and counts, which the check of the cross-entropy covers."""
    found: set[fx.Node] = set()
    for node in step.forward.graph.nodes:
        key = getattr(input_of(node), "key", None)
        sources = [source for source in node.all_input_nodes if symbols_of(source.meta["spec"])]
        if key in ("labels", LOSS_WEIGHTS) or (sources and all(source in found for source in sources)):
            found.add(node)
    return found


def _keeps_positions_apart(node: fx.Node, rows: set[str], length: set[str]) -> bool:
    target, args = node.target, arguments(node)
    if isinstance(target, Function) or target in _TOKEN_BY_TOKEN:
        return True
    if target in (ops.attention, sink_attention):
        bias, _, causal, _, *options = args[3 + (target is sink_attention) :]
        return bias is None and causal and any(options[:1])
    if target is ops.cross_entropy:
        return _is_next_label(args[1], args[2])
    if not isinstance(target, OpOverload):
        return False
    kind = target.overloadpacket
    if kind in _SAME_PLACES:
        return kind is not aten.full or not length & symbols_of(args[1])
    if not (rows | length) & symbols_of(node.meta["spec"]):
        return True  # a sum of the loss; the loss pass has seen that nothing feeds it back
    if kind is aten.view:
        return _outer_size(spec_of(args[0]).shape, length) == _outer_size(spec_of(node).shape, length)
    mixing = None if length & symbols_of((args, node.kwargs)) else mixing_of(node)
    return mixing is not None and not length & (mixing.meeting | mixing.moving)


def _outer_size(shape: Any, length: set[str]) -> Any:
    """The fixed size that comes before the positions. A reshape that keeps it keeps each position whole."""
    first, *others = [dim for dim, size in enumerate(shape) if length & symbols_in(size)] or [0]
    return object() if others else evaluate(product(shape[:first]), lambda _: 1)


def _is_next_label(node: fx.Node, ignore_index: int) -> bool:
    """Whether `node` is the labels moved left by one. A document's first label is already ignored."""
    while node.target in _RESHAPES:
        node = arguments(node)[0]
    if node.target is not aten.slice.Tensor or arguments(node)[1:3] != (1, 1):
        return False
    padded = arguments(node)[0]
    return (
        padded.target is aten.constant_pad_nd.default
        and getattr(input_of(padded.args[0]), "key", None) == "labels"
        and (list(padded.args[1]), *padded.args[2:]) == ([0, 1], ignore_index)
    )
