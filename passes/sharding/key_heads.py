"""Repeats key heads that are too few for the tensor and context axes."""

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.costs import heads_suffice
from ruda_compile.ir.graph import add_item, add_node
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.mesh import Mesh

aten = torch.ops.aten


def repeat_key_heads(step: Step) -> None:
    """Afterwards attention has as few key heads as let every rank on those axes take its share."""
    mesh = step.layout.mesh
    for function in step.functions() if mesh.tensor * mesh.context > 1 else ():
        for target in (ops.attention, ops.attention_backward):
            for node in function.graph.find_nodes(op="call_function", target=target):
                heads, key_heads = (spec_of(part).shape[2] for part in ops.AttentionArguments.of(node)[:2])
                if (repeats := _repeats(heads, key_heads, mesh)) > 1:
                    _repeat(node, repeats)


def _repeats(heads: Size, key_heads: Size, mesh: Mesh) -> int:
    if not (isinstance(heads, int) and isinstance(key_heads, int)) or heads < mesh.tensor:
        return 1
    group, both = heads // key_heads, mesh.tensor * mesh.context
    parts = both if heads_suffice(heads, mesh) else mesh.tensor
    even = (count for count in range(1, group + 1) if group % count == 0 and key_heads * count % parts == 0)
    # Uneven shares of the heads cost a tensor axis less than gathering their keys would.
    return next(even, group if key_heads < parts or parts > mesh.tensor else 1)


def _repeat(node: fx.Node, repeats: int) -> None:
    graph, first = node.graph, ops.query_position(node.target)

    def add(target: object, source: fx.Node, shape: tuple[Size, ...], *options: object) -> fx.Node:
        spec = TensorSpec(shape, spec_of(source).dtype)
        return add_node(graph, target, (source, *(options or [list(shape)])), spec, node)  # type: ignore[arg-type]

    for position in (1, 2):
        part = arguments(node)[first + position]
        batch, length, heads, width = spec_of(part).shape
        by_head = (batch, length, heads, repeats, width)
        with graph.inserting_before(node):
            repeated = add(
                aten.expand.default, add(aten.view.default, part, (*by_head[:3], 1, width)), by_head
            )
            repeated = add(aten.view.default, repeated, (batch, length, heads * repeats, width))
        node.update_arg(first + position, repeated)
        if node.target is ops.attention:
            continue
        specs = list(node.meta["spec"])
        specs[position] = spec_of(repeated)
        node.meta["spec"] = tuple(specs)
        for gradient in [user for user in node.users if user.args[1] == position]:
            with graph.inserting_before(gradient):
                apart = add(aten.view.default, add_item(node, position), by_head)
                gradient.replace_all_uses_with(
                    add(aten.sum.dim_IntList, apart, spec_of(part).shape, [3], False)
                )
            graph.erase_node(gradient)
