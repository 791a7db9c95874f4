"""Prepares attention with too few heads for the context axis to be split by its queries."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import heads_suffice
from ruda_compile.ir.graph import add_node
from ruda_compile.ir.sharding import RANK_ON, TENSOR, Split, canonical, within_parts
from ruda_compile.ir.sizes import substitute, symbols_in
from ruda_compile.ir.specs import TensorSpec, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.mesh import Mesh

aten = torch.ops.aten

# The queries are dealt in this many rounds, so no rank has more than a sixteenth too much causal work.
_ROUNDS = 16


def split_by_queries(step: Step) -> dict[fx.Node, tuple[int, Split]]:
    """Those calls, each with its queries' slot and split. Their causal limits become `stops`."""
    mesh, found = step.layout.mesh, {}
    for function in step.functions():
        for target in (ops.attention, ops.attention_backward):
            for node in function.graph.find_nodes(op="call_function", target=target):
                _, length, heads, _ = spec_of(ops.AttentionArguments.of(node).query).shape
                is_fixed = symbols_in(heads) <= {str(RANK_ON[TENSOR])}
                if length != 1 and is_fixed and not heads_suffice(_before_split(heads, mesh), mesh):
                    is_causal = spell_out_stops(node)
                    split = within_parts(1, 1, (length, 1), _ROUNDS if is_causal else 1)
                    found[node] = ops.query_position(target), canonical(split, mesh.context)
    return found


def _before_split(heads: Any, mesh: Mesh) -> int:
    return sum(int(str(substitute(heads, {str(RANK_ON[TENSOR]): rank}))) for rank in range(mesh.tensor))


def spell_out_stops(node: fx.Node) -> bool:
    """Afterwards what a query sees does not follow from its position. Returns whether the call is causal."""
    given = ops.AttentionArguments.of(node)
    if given.causal and given.stops is None:
        length = spec_of(given.query).shape[1]
        with node.graph.inserting_before(node):
            line, row = (TensorSpec(shape, torch.int32) for shape in ((length,), (1, length)))
            stops = add_node(node.graph, aten.arange.default, (length,), line, node, {"dtype": torch.int32})
            stops = add_node(node.graph, aten.add.Tensor, (stops, 1), line, node)
            stops = add_node(node.graph, aten.view.default, (stops, [1, length]), row, node)
        given._replace(stops=stops).put_in(node)
    return bool(given.causal)
