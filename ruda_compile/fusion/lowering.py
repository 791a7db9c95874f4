"""Turns the nodes of a graph into lazy arrays."""

from collections.abc import Callable
from typing import Any

from torch import fx

from ruda_compile.fusion import movement, reductions
from ruda_compile.fusion.arrays import Array
from ruda_compile.fusion.pointwise import lower_pointwise
from ruda_compile.ir.graph import has_effect
from ruda_compile.ir.loops import COMPUTE_DTYPES
from ruda_compile.ir.specs import is_tensor, spec_of
from ruda_compile.support.torch_private import OpOverload

_RULES = {**movement.RULES, **reductions.RULES}


def is_view(node: fx.Node) -> bool:
    """Whether the node only reads its argument in another order."""
    return node.op == "call_function" and node.target in movement.VIEWS and is_tensor(node)


def is_fusible(node: fx.Node) -> bool:
    """Whether a generated kernel can compute the node. Views can."""
    return _lower(node, _buffer) is not None


def operator_name(node: fx.Node) -> str:
    name: str = getattr(node.target, "__name__", "")
    return name.split(".")[0]


class LoweredGraph:
    """An array for each tensor of a graph. Nodes that compute the same thing share one."""

    def __init__(self, graph: fx.Graph) -> None:
        self.arrays: dict[fx.Node, Array] = {}
        # The nodes that stay, the output among them.
        self.external: list[fx.Node] = []
        # Every array that is not a buffer, after its inputs.
        self.computed: dict[Array, None] = {}
        known: dict[tuple[Any, ...], Array] = {}
        for node in graph.nodes:
            array = _lower(node, self.arrays.__getitem__)
            if array is not None:
                array = known.setdefault(self._meaning(node), array)
                self.arrays[node] = array
                self.add(array, node)
                continue
            if node.op != "placeholder":
                self.external.append(node)
            if is_tensor(node):
                self.arrays[node] = _buffer(node)

    def add(self, array: Array, node: fx.Node) -> None:
        if array.kind != "buffer" and array not in self.computed:
            for source in array.inputs:
                self.add(source, node)
            array.node = node
            self.computed[array] = None

    def _meaning(self, node: fx.Node) -> tuple[Any, ...]:
        text = repr(fx.node.map_arg((node.args, node.kwargs), lambda source: id(self.arrays[source])))
        return node.target, spec_of(node), text


def _buffer(node: fx.Node) -> Array:
    array = Array("buffer", spec_of(node).shape, spec_of(node).dtype)
    array.node = node
    return array


def _lower(node: fx.Node, array_of: Callable[[fx.Node], Any]) -> Array | None:
    tensors = (node, *node.all_input_nodes)
    if node.op != "call_function" or has_effect(node) or not all(map(is_tensor, tensors)):
        return None
    if not is_view(node) and any(spec_of(tensor).dtype not in COMPUTE_DTYPES for tensor in tensors):
        return None
    rule = _RULES.get(node.target)
    is_aten = isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims")
    if rule is None and not is_aten:
        return None
    args: Any = fx.node.map_arg(node.args, array_of)
    kwargs: Any = fx.node.map_arg(node.kwargs, array_of)
    if rule is None:
        return lower_pointwise(operator_name(node), spec_of(node), args, dict(kwargs))
    return rule(spec_of(node), *args, **kwargs)
