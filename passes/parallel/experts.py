"""Turns each expert layer into routing, all-to-alls and grouped matmuls."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ruda_compile import ops
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, remove_dead_nodes, where
from ruda_compile.ir.layout import Ownership
from ruda_compile.ir.sizes import symbol
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Input, Step, input_of
from ruda_compile.ops.collectives import received_pairs
from ruda_compile.ops.routing import run_local_experts
from ruda_compile.tracing import trace_function
from ruda_compile.tracing.shapes import SymbolicSizes


def distribute_experts(step: Step) -> None:
    """Afterwards each expert layer is a call of a function that touches only this rank's experts.

    That function has its own size symbols, so a rank with no rows runs it on zero tokens.
    """
    _check_expert_uses(step)
    for function in step.functions():
        for node in function.graph.find_nodes(op="call_function", target=ops.routed_experts):
            body, ownership, variant, *inputs = arguments(node)
            results = 3 if any(item.args[1] for item in node.users) else 1
            layer = _trace_layer(body, ownership, variant, [spec_of(part) for part in inputs], results)
            with function.graph.inserting_before(node):
                call = add_node(function.graph, layer, tuple(inputs), node.meta["spec"][:results], like=node)
            node.replace_all_uses_with(call)
            function.graph.erase_node(node)


def _trace_layer(
    body: Function, ownership: Ownership, variant: str, specs: list[TensorSpec], results: int
) -> Function:
    """The counts of rows come after the first of the `results`."""
    sizes = SymbolicSizes({})
    routed = [TensorSpec((symbol("tokens"), spec.shape[1]), spec.dtype) for spec in specs[:3]]
    names = ["hidden", "ids", "weights", *(node.name for node in body.inputs[3:])]
    local = partial(ops.routed_experts.reference, body, ownership, variant)
    code = local if ownership.degree == 1 else partial(_exchanged, body, ownership, variant, sizes)
    layer = trace_function(code, [*routed, *specs[3:]], "experts", names=names, sizes=sizes)
    layer.outputs = layer.outputs[:results]
    remove_dead_nodes(layer.graph)
    hidden, _, weights, *parameters = layer.inputs
    for node in parameters:
        node.meta["input"] = Input("parameter", node.name)
    # The backward all-to-alls must not depend on what one rank happens to need.
    hidden.meta["needs_gradient"] = weights.meta["needs_gradient"] = ownership.degree > 1
    return layer


def _exchanged(
    body: Function,
    ownership: Ownership,
    variant: str,
    sizes: SymbolicSizes,
    hidden: Tensor,
    ids: Tensor,
    weights: Tensor,
    *parameters: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """A token goes once to each rank that owns any of its experts, and comes back as their weighted sum."""
    bounds = torch.tensor(ownership.boundaries)
    chosen = ids[:, None, :]
    pairs_by_rank = ((chosen >= bounds[:-1, None]) & (chosen < bounds[1:, None])).sum(2)
    goes = pairs_by_rank > 0
    sent_pairs = pairs_by_rank.sum(0)
    counts = torch.stack([goes.sum(0), sent_pairs], 1)
    plan, sent, received, pairs = ops.all_to_all_counts(counts, variant)
    source, place, _ = ops.sort_pairs(
        torch.where(goes, torch.arange(ownership.degree), -1), ownership.degree, sent
    )

    def dispatch(rows: Tensor) -> Any:
        return ops.all_to_all(ops.permute_rows(rows, source, place), plan, "dispatch", received)

    hidden, ids, weights = dispatch(hidden), dispatch(ids), dispatch(weights)
    owned = sizes.symint(spec_of(body.inputs[2]).shape[0] - 1)
    result = run_local_experts(
        body, owned, hidden, ids - sizes.symint(ownership.first), weights, pairs, *parameters
    )
    output = ops.combine_rows(ops.all_to_all(result, plan, "return", sent), source, place)
    return output, sent_pairs, received_pairs(plan, counts)


def _check_expert_uses(step: Step) -> None:
    def check(node: fx.Node, name: str) -> None:
        for user in node.users:
            if isinstance(user.target, Function):
                check(user.target.inputs[user.args.index(node)], name)
            elif user.target is not ops.routed_experts:
                raise UnsupportedError(
                    f"{name} is read outside its expert layer ({where(user)}), but a rank holds only some of "
                    "the experts. Give that layer an expert degree of 1."
                )

    for node in step.forward.inputs:
        feed = input_of(node)
        ownership = step.layout.parameters[feed.key].ownership if feed and feed.kind == "parameter" else None
        if feed and ownership and ownership.degree > 1:
            check(node, feed.key)
