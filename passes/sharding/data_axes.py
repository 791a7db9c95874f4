"""Marks how each value lies on the axes whose ranks have different samples or different experts."""

import operator
from typing import Any

from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.sharding_rules import results_of
from ruda_compile.ir.function import Function
from ruda_compile.ir.sharding import PARTIAL, Placement, along
from ruda_compile.ir.sizes import symbols_in
from ruda_compile.ir.specs import TensorSpec, arguments, place, placement_of
from ruda_compile.ir.step import Step
from ruda_compile.ops.collectives import ROUTING_SYMBOLS
from ruda_compile.ops.step_samples import sum_over_ranks

# Stands for the replicas, data and expert axes at once, over all of which the samples are split.
DATA = "data"


def place_on_data_axes(step: Step) -> None:
    """No reshard follows from these: the loss pass has shown that samples meet only in sums."""
    mesh = step.layout.mesh
    if mesh.ranks == mesh.model_ranks and not any(own.degree > 1 for own in step.layout.ownerships):
        return
    samples = {*step.batch_symbols, *ROUTING_SYMBOLS}
    owned = {str(own.owned) for own in step.layout.ownerships if own.degree > 1}
    saved = {own.backward: own for own in step.functions() if own.backward}
    for function in step.functions():
        for node in function.graph.nodes if function is not step.prepare else ():
            if node.op != "output" and node.target is not operator.getitem:
                place(node, DATA, _placements(node, samples, saved.get(function)))
                if owned:
                    place(node, "expert", [_holding(spec, owned) for spec in results_of(node)])


def _placements(node: fx.Node, samples: set[str], forward: Function | None) -> list[Placement]:
    sources: Any = None
    if isinstance(node.target, Function):
        sources = node.target.outputs
    elif node.target is ops.restore and forward is not None:
        sources = arguments(forward.outputs[-1])
    if sources is not None:
        pairs = zip(results_of(node), sources, strict=True)
        return [_holding(spec, samples) or (placement_of(own, DATA) and PARTIAL) for spec, own in pairs]
    own = node.target not in (ops.step_total, sum_over_ranks) and any(
        placement_of(each, DATA) for each in node.all_input_nodes
    )
    return [_holding(spec, samples) or (PARTIAL if own else None) for spec in results_of(node)]


def _holding(spec: Any, names: set[str]) -> Placement:
    sizes = enumerate(spec.shape) if isinstance(spec, TensorSpec) else ()
    return next((along(dim, size) for dim, size in sizes if not symbols_in(size).isdisjoint(names)), None)
