"""Replaces pointwise, indexing and reduction nodes with generated kernels."""

import torch
from torch import fx

from ruda_compile.fusion.arrays import Array
from ruda_compile.fusion.assembly import Assembly
from ruda_compile.fusion.boundary import Route, plan_routes, separate_transposes
from ruda_compile.fusion.encoding import encode
from ruda_compile.fusion.grouping import Unit, group_statements
from ruda_compile.fusion.legality import shared_rows
from ruda_compile.fusion.lowering import LoweredGraph
from ruda_compile.fusion.placement import place_units, stored_arrays
from ruda_compile.fusion.statements import Statement, build_statements
from ruda_compile.fusion.storage import choose_stored
from ruda_compile.fusion.values import Builder
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_item, add_node
from ruda_compile.ir.loops import COMPUTE_DTYPES
from ruda_compile.ir.sharding import Split
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of


def fuse_function(function: Function) -> None:
    """Afterwards every call is a `Kernel`, a view, or a node that was there before, in its old order.

    Kernels read contiguous buffers. Other nodes read views that strides can express, and the arguments of
    function calls and the outputs are contiguous.
    """
    graph = function.graph
    separate_transposes(graph)
    lowered, builder = LoweredGraph(graph), Builder()
    routes = plan_routes(lowered)
    reads = {node: [lowered.arrays[route.source] for route in routes[node].values()] for node in routes}
    required = {array for arrays in reads.values() for array in arrays if _needs_kernel(array)}
    statements = build_statements(choose_stored(list(lowered.computed), required), required, builder)
    for node, arrays in reads.items():
        reads[node] = [array for array in arrays if array.kind == "buffer" or array in required]

    buffers: dict[Array, fx.Node] = {}
    waiting: list[Unit] = []
    for unit in place_units(group_statements(graph.nodes, statements.values(), reads)):
        if unit.node is None:
            waiting.append(unit)
            continue
        with graph.inserting_before(unit.node):
            for kernel in waiting:
                _add_kernel(graph, kernel, builder, buffers)
            _reroute(unit.node, routes[unit.node], lowered, buffers)
        waiting.clear()

    for node, array in reversed(lowered.arrays.items()):
        if array.kind != "buffer" and not node.users:
            graph.erase_node(node)


def _needs_kernel(array: Array) -> bool:
    return array.kind != "buffer" and array.dtype in COMPUTE_DTYPES


def _add_kernel(graph: fx.Graph, unit: Unit, builder: Builder, buffers: dict[Array, fx.Node]) -> None:
    rows = shared_rows(unit.members)
    assert rows is not None
    assembly = Assembly(unit.members, set(stored_arrays(unit)), rows, builder)
    kernel, inputs, outputs, sizes = encode(assembly, builder.gathered)
    if not outputs:
        return  # it only fed a reduction over no entries
    args = (*(array.node if array.kind == "buffer" else buffers[array] for array in inputs), *sizes)
    specs = tuple(map(_stored_spec, outputs))
    call = add_node(graph, kernel, args, specs, like=unit.members[-1].array.node)
    call.meta["sources"] = _source_lines([member.array for member in unit.members], {*inputs})
    for position, output in enumerate(outputs):
        buffers[output.array] = add_item(call, position)


def _stored_spec(output: Statement) -> TensorSpec:
    """With the sharding of the value that it holds, whose dimensions may be stored in another order."""
    array, spec = output.array, TensorSpec(output.stored_shape, output.array.dtype)
    if spec_of(array.node).shape != array.shape:
        return spec
    for axis, placement in spec_of(array.node).sharding:
        if isinstance(placement, Split) and not output.required and output.shape == array.shape:
            # A dimension of 1, such as a rank's only key head, is not stored.
            is_stored = placement.dim in output.order
            placement = placement._replace(dim=output.order.index(placement.dim)) if is_stored else None
        spec = spec.placed(axis, placement)
    return spec


def _source_lines(arrays: list[Array], inputs: set[Array]) -> list[str]:
    """The model's lines behind all that a kernel computes from its `inputs`."""
    inside: set[Array] = set()
    while arrays:
        array = arrays.pop()
        if array not in inside and array not in inputs and array.kind != "buffer":
            inside.add(array)
            arrays += array.inputs
    nodes = sorted(array.node for array in inside if array.kind != "view" and hasattr(array, "node"))
    return list(dict.fromkeys(filter(None, (node.meta.get("source") for node in nodes))))


def _reroute(
    node: fx.Node, routes: dict[fx.Node, Route], lowered: LoweredGraph, buffers: dict[Array, fx.Node]
) -> None:
    replaced = {}
    for argument, route in routes.items():
        array = lowered.arrays[route.source]
        if array.kind == "buffer":
            continue
        if _needs_kernel(array):
            current = buffers[array]
        else:
            # No kernel holds this dtype, so ATen makes the copy.
            layout = {"memory_format": torch.contiguous_format}
            spec = spec_of(route.source)
            current = add_node(node.graph, torch.ops.aten.clone.default, (route.source,), spec, node, layout)
        for view in route.views:
            args = (current, *arguments(view)[1:])
            current = add_node(node.graph, view.target, args, spec_of(view), view, dict(view.kwargs))  # type: ignore[arg-type]
        replaced[argument] = current
    if replaced:
        node.args = fx.node.map_arg(node.args, lambda old: replaced.get(old, old))
        node.kwargs = fx.node.map_arg(node.kwargs, lambda old: replaced.get(old, old))
