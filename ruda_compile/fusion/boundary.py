"""Decides how each tensor reaches the nodes that stay: as views of which buffer."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.fusion.arrays import Array
from ruda_compile.fusion.indexing import Shape, matching_runs, strides_of
from ruda_compile.fusion.lowering import LoweredGraph, is_fusible, is_view
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.support.torch_private import OpOverload

aten = torch.ops.aten


@dataclass(frozen=True)
class Route:
    """`source` is stored contiguously, and `views` of it give the argument."""

    source: fx.Node
    views: tuple[fx.Node, ...]


def separate_transposes(graph: fx.Graph) -> None:
    """Where a permute leads to a copy, split it into one that keeps rows whole and one that turns them.

    The copy can then be made between the two, and read and write memory in order.
    """
    for node in graph.nodes:
        if not is_view(node) or all(is_fusible(user) or _needs_contiguous(user) for user in node.users):
            continue
        chain = _views_down_to(node)
        if not _fits(chain[0], chain[1:], contiguous=False):
            for view in chain[1:]:
                if view.target is aten.permute.default:
                    _split_permute(view)


def _split_permute(node: fx.Node) -> None:
    source, dims = arguments(node)
    shape, last = spec_of(source).shape, len(dims) - 1
    dims = [dim % len(dims) for dim in dims]
    order = [*(dim for dim in dims if dim != last), last]
    if dims and order not in (dims, sorted(dims)):
        spec = TensorSpec(tuple(shape[dim] for dim in order), spec_of(source).dtype)
        with node.graph.inserting_before(node):
            rows = add_node(node.graph, aten.permute.default, (source, order), spec, like=node)
        node.args = (rows, [order.index(dim) for dim in dims])


def _views_down_to(node: fx.Node) -> list[fx.Node]:
    """A node that is no view, and then the views of it that end with `node`."""
    chain = [node]
    while is_view(chain[-1]):
        chain.append(arguments(chain[-1])[0])
    return chain[::-1]


def plan_routes(graph: LoweredGraph) -> dict[fx.Node, dict[fx.Node, Route]]:
    """For each external node, the route of each of its tensor arguments."""
    routes: dict[fx.Node, dict[fx.Node, Route]] = {node: {} for node in graph.external}
    stored: set[Array] = set()
    # Readers that take any strides come last, to share what the others had stored.
    for node in sorted(graph.external, key=lambda node: not _needs_contiguous(node)):
        for argument in node.all_input_nodes:
            if argument in graph.arrays:
                route = routes[node][argument] = _route(argument, _needs_contiguous(node), graph, stored)
                stored.add(graph.arrays[route.source])
    return routes


def _needs_contiguous(node: fx.Node) -> bool:
    """Another function takes its arguments for buffers. So do ATen's inner kernels, whose wrappers copy."""
    if isinstance(node.target, OpOverload):
        return node.target.__name__.startswith(("_", "native_", "view_as_complex")) and not is_fusible(node)
    return node.op == "output" or isinstance(node.target, Function) or node.target is ops.save


def _route(argument: fx.Node, contiguous: bool, graph: LoweredGraph, stored: set[Array]) -> Route:
    chain = _views_down_to(argument)
    fitting = [at for at in range(len(chain)) if _fits(chain[at], chain[at + 1 :], contiguous)]
    arrays = [graph.arrays[node] for node in chain]
    at = next((at for at in fitting if arrays[at].kind == "buffer" or arrays[at] in stored), None)
    if at is None:
        earliest = _last_row_permute(chain) if arrays[0].kind != "buffer" else 0
        at = next(at for at in fitting if at >= earliest)
    return Route(chain[at], tuple(chain[at + 1 :]))


def _last_row_permute(chain: list[fx.Node]) -> int:
    """Writing rows in another order costs a kernel nothing, unlike a transpose or an expansion."""
    last = 0
    for at, node in enumerate(chain[1:], start=1):
        if node.target is aten.permute.default:
            dims = arguments(node)[1]
            if not dims or dims[-1] % len(dims) != len(dims) - 1:
                break
            last = last if _fits(chain[at - 1], [node], contiguous=True) else at
        elif node.target is not aten.view.default:
            break
    return last


def _fits(source: fx.Node, views: list[fx.Node], contiguous: bool) -> bool:
    """Whether strides over a contiguous `source` can express the views."""
    if contiguous and any(_selects(view) for view in views) and not _is_split_matmul(source):
        return False
    shape = spec_of(source).shape
    strides = strides_of(shape)
    for view in views:
        after = _strides_after(view, shape, strides)
        if after is None:
            return False
        shape, strides = spec_of(view).shape, after
    dims = zip(shape, strides, strides_of(shape), strict=True)
    return not contiguous or all(size == 1 or stride == dense for size, stride, dense in dims)


def _is_split_matmul(source: fx.Node) -> bool:
    """A small slice would keep a large buffer alive, but a merged projection's gradient leaves whole."""
    parts = [
        user for user in source.users if _selects(user) and set(user.users) == {source.graph.output_node()}
    ]
    return (
        len(parts) == len(source.users)
        and sum(spec_of(part).numel for part in parts) == spec_of(source).numel
    )


def _selects(view: fx.Node) -> bool:
    return view.target is aten.slice.Tensor and spec_of(view) != spec_of(arguments(view)[0])


def _strides_after(view: fx.Node, shape: Shape, strides: Shape) -> Shape | None:
    new_shape, args = spec_of(view).shape, arguments(view)
    if view.target is aten.permute.default:
        return tuple(strides[dim] for dim in args[1])
    if view.target is aten.expand.default:
        added = len(new_shape) - len(shape)
        return (0,) * added + tuple(0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True))
    if view.target is aten.slice.Tensor:
        sliced, step = args[1] % len(shape), args[4] if len(args) > 4 else 1
        return tuple(stride * step if dim == sliced else stride for dim, stride in enumerate(strides))
    if 0 in shape:
        return strides_of(new_shape)
    result: list[Size] = [0] * len(new_shape)
    for dims, new_dims in matching_runs(shape, new_shape):
        if any(strides[a] != strides[b] * shape[b] for a, b in pairwise(dims)):
            return None
        stride = strides[dims[-1]] if dims else 1
        for dim in reversed(new_dims):
            result[dim], stride = stride, stride * new_shape[dim]
    return tuple(result)
