"""Makes a model's own cross-entropy follow the batch's `loss_weights`."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.batch import LOSS_WEIGHTS
from ruda_compile.ir.graph import add_node, ancestors, where
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of
from ruda_compile.ir.step import Step, batch_input

aten = torch.ops.aten

_MOVES = {
    aten.view,
    aten.permute,
    aten.expand,
    aten.slice,
    aten.roll,
    aten.flip,
    aten.cat,
    aten.slice_scatter,
}
_IN_PLACE = {aten._to_copy, aten.masked_fill, aten.where, aten.clamp}
_WAY_OUT = "Give an objective, such as ruda_compile.CausalLM(), or one of your own that reads them."


def apply_loss_weights(step: Step) -> None:
    """Afterwards `loss_weights` that nothing read weigh each mean cross-entropy of `labels`, and divide it.

    They go through the same shifts and reshapes as the labels.
    """
    weights, labels = batch_input(step, LOSS_WEIGHTS), batch_input(step, "labels")
    if weights is None or weights.users or step.results is not None:
        return
    graph = step.forward.graph
    for term in graph.find_nodes(op="call_function", target=ops.loss_term):
        values, normalizers, valid = arguments(term)
        if values.target is not ops.cross_entropy or labels not in ancestors(values.args[1]) or not valid:
            continue

        def add(target: Any, *args: Any, values: fx.Node = values, **options: Any) -> fx.Node:
            return add_node(graph, target, args, spec_of(values), values, options)

        with graph.inserting_before(term):
            moved = _moved_like(values.args[1], labels, weights)
            moved = add(aten._to_copy.default, moved, dtype=spec_of(values).dtype)
            divisor = add(aten.mul.Tensor, moved, normalizers or valid)
            term.args = (add(aten.mul.Tensor, values, moved), divisor, valid)
    if not weights.users:
        raise UnsupportedError(
            f"The batch has loss_weights, but the loss is no mean cross-entropy of `labels`. {_WAY_OUT}"
        )


def _moved_like(node: fx.Node, labels: Any, weights: fx.Node) -> fx.Node:
    """The weight of each entry of `node`, which is made from `labels`; 0 where it is filled in."""
    if node is labels:
        return weights
    spec = TensorSpec(spec_of(node).shape, spec_of(weights).dtype)
    kind, args, target = getattr(node.target, "overloadpacket", None), arguments(node), node.target
    if labels not in ancestors(node):
        target, args = aten.full.default, (list(spec.shape), 0)
        return add_node(node.graph, target, args, spec, node, {"dtype": spec.dtype})
    if kind in _IN_PLACE:
        operands = args[1:] if kind is aten.where else args[:1]
        carriers = [part for part in operands if is_tensor(part) and labels in ancestors(part)]
        if len(carriers) == 1 and spec_of(carriers[0]).shape == spec.shape:
            return _moved_like(carriers[0], labels, weights)
    elif kind is aten.constant_pad_nd or kind in _MOVES:
        args = (*args[:2], 0) if kind is aten.constant_pad_nd else args
        moved = fx.map_arg(args, lambda part: _moved_like(part, labels, weights))
        return add_node(node.graph, target, moved, spec, node)  # type: ignore[arg-type]
    raise UnsupportedError(
        f"loss_weights cannot follow the labels through {target_name(target)} {where(node)}. {_WAY_OUT}"
    )
