"""A step as one FX graph, with every call replaced by the nodes that it runs."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ruda_compile import ops
from ruda_compile.ir.graph import Function, arguments, copy_node, map_sizes, spec_of
from ruda_compile.ir.sizes import Size, substitute, symbol_name
from ruda_compile.ir.step import Step

# From an expert layer's tokens and top-k, the values of the sizes that only its routing decides.
Routing = Callable[[Size, Size], dict[str, Size]]


def flat_graph(step: Step, routing: Routing | None = None) -> fx.Graph:
    """`prepare`, `forward` and `backward` in turn. The backward reads the forward's nodes directly."""
    graph = fx.Graph()
    results: list[Any] = []
    for entry in step.entries:
        saved = [results.pop()] if entry is step.backward else []
        inputs = [copy_node(graph, node, lambda node: node) for node in entry.inputs[len(saved) :]]
        results += _Inliner(graph, routing, "").run(entry, [*saved, *inputs])
    graph.output(tuple(results))
    return graph


class _Inliner:
    def __init__(self, graph: fx.Graph, routing: Routing | None, path: str) -> None:
        self.graph, self.routing, self.path = graph, routing, path
        self.values: dict[fx.Node, Any] = {}
        self.sizes: dict[str, Size] = {}

    def run(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        for node, given in zip(function.inputs, inputs, strict=True):
            self._stand_for(node, given)
        for node in function.graph.nodes:
            if node.target is ops.exchange_counts and self.routing:
                self.sizes |= self.routing(*spec_of(inputs[1]).shape)
            if node.op == "call_function":
                self._inline(node)
        return tuple(fx.map_arg(function.outputs, self.values.__getitem__))

    def _stand_for(self, node: fx.Node, value: Any) -> None:
        self.values[node] = value
        if isinstance(value, fx.Node):
            shapes = (getattr(part.meta["spec"], "shape", ()) for part in (node, value))
            self.sizes |= {
                name: size for own, size in zip(*shapes, strict=False) if (name := symbol_name(own))
            }

    def _inline(self, node: fx.Node) -> None:
        module = ".".join(filter(None, [self.path, node.meta.get("module")]))
        args: Any = fx.map_arg(arguments(node), self.values.__getitem__)
        if isinstance(node.target, Function):
            self.values[node] = _Inliner(self.graph, self.routing, module).run(node.target, args)
        elif node.target in (ops.save, ops.restore):
            self.values[node] = args if node.target is ops.save else args[0]
        elif node.target is operator.getitem and isinstance(args[0], tuple):
            self._stand_for(node, args[0][args[1]])
        else:
            copy = self.values[node] = copy_node(self.graph, node, self.values.__getitem__)
            copy.args, spec = map_sizes(
                (copy.args, node.meta["spec"]), lambda size: substitute(size, self.sizes)
            )
            copy.meta.update(spec=spec, module=module)
