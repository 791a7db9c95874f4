"""A step as one FX graph, with every call replaced by the nodes that it runs.

Keys of `node.meta`, beside those of `ir.graph`:
  module   here the whole path
  origin   the node of a function that this one is a copy of
  phase    the entry function that runs the node
  block    the path of the repeated block that the node lies in, or ""
  held     values that a caller keeps alive until this node, the last of its call, has run
  chunks   how often the node runs, if it stands for one chunk of the queries
  routing  on `all_to_all_counts`, the [tokens, top-k] of its expert layer
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from torch import fx

from ruda_compile import ops
from ruda_compile.ir.chunking import CHUNK
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, copy_node, map_sizes
from ruda_compile.ir.sizes import Size, substitute, symbol, symbol_name
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.ops.chunks import put_chunk, room_for_chunks, take_chunk


def flat_graph(step: Step, in_chunks: bool = False) -> fx.Graph:
    """`prepare`, `forward` and `backward` in turn. The backward reads the forward's nodes directly.

    Each call of an expert layer gets symbols of its own for the sizes that routing decides. What runs on
    chunks of the queries takes them all at once, or with `in_chunks` the longest chunk.
    """
    graph = fx.Graph()
    results: list[Any] = []
    for entry, phase in ((step.prepare, "prepare"), (step.forward, "forward"), (step.backward, "backward")):
        if entry is not None:
            saved = [results.pop()] if entry is step.backward else []
            inputs = [copy_node(graph, node, lambda node: node) for node in entry.inputs[len(saved) :]]
            results += _Inliner(graph, phase, "", "", in_chunks).run(entry, [*saved, *inputs])
    graph.output(tuple(results))
    return graph


class _Inliner:
    def __init__(self, graph: fx.Graph, phase: str, block: str, path: str, in_chunks: bool) -> None:
        self.graph, self.phase, self.block, self.path = graph, phase, block, path
        self.in_chunks, self.marks = in_chunks, dict[str, Any]()
        self.values: dict[fx.Node, Any] = {}
        self.sizes: dict[str, Size] = {}
        self.resized = cache(lambda size: substitute(size, self.sizes))

    def run(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        for node, given in zip(function.inputs, inputs, strict=True):
            self._stand_for(node, given)
        for node in function.graph.nodes:
            if node.target is ops.all_to_all_counts:
                number = len(self.graph.find_nodes(op="call_function", target=node.target, sort=False))
                self._bind({str(size): symbol(f"{size}_{number}") for size in node.meta["spec"][1:]})
                self._inline(node)
                self.values[node].meta["routing"] = spec_of(inputs[1]).shape
                self.values[node].meta["owned"] = spec_of(inputs[3]).shape[0]
            elif node.op == "call_function":
                self._inline(node)
        return tuple(fx.map_arg(function.outputs, self.values.__getitem__))

    def run_chunked(self, call: fx.Node, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        chunking = function.chunking
        assert chunking is not None
        self._bind({str(CHUNK): chunking.longest if self.in_chunks else chunking.length})
        if not self.in_chunks:
            return self.run(function, inputs)

        def add(target: ops.Op, spec: TensorSpec, *args: fx.Node) -> fx.Node:
            node = add_node(self.graph, target, args, map_sizes(spec, self.resized), call)
            node.meta.update(module=self.path, origin=call, phase=self.phase, block=self.block)
            return node

        specs = call.meta["spec"]
        rooms = [
            add(room_for_chunks, spec if cut else replace(spec, dtype=ops.accumulation_dtype(spec.dtype)))
            for spec, cut in zip(specs, chunking.results, strict=True)
        ]
        given = [
            add(take_chunk, spec_of(own), value) if cut else value
            for own, value, cut in zip(function.inputs, inputs, chunking.inputs, strict=True)
        ]
        self.marks = {"chunks": chunking.count}
        parts = self.run(function, given)
        results = tuple(add(put_chunk, *own) for own in zip(specs, rooms, parts, strict=True))
        for result, room in zip(results, rooms, strict=True):
            result.meta |= {"overwrites": 0} if spec_of(result) == spec_of(room) else {}
        results[-1].meta["held"] = [*given, *parts]
        return results

    def _bind(self, sizes: dict[str, Size]) -> None:
        if not sizes.items() <= self.sizes.items():
            self.sizes |= sizes
            self.resized.cache_clear()

    def _stand_for(self, node: fx.Node, value: Any) -> None:
        self.values[node] = value
        if isinstance(value, fx.Node) and str(CHUNK) not in self.sizes:
            shapes = (getattr(part.meta["spec"], "shape", ()) for part in (node, value))
            self._bind({name: size for own, size in zip(*shapes, strict=False) if (name := symbol_name(own))})

    def _inline(self, node: fx.Node) -> None:
        module = ".".join(filter(None, [self.path, node.meta.get("module")]))
        args: Any = fx.map_arg(arguments(node), self.values.__getitem__)
        if isinstance(node.target, Function):
            callee = _Inliner(self.graph, self.phase, self.block or module, module, self.in_chunks)
            run = callee.run if node.target.chunking is None else partial(callee.run_chunked, node)
            self.values[node] = run(node.target, args)
            if last := next(iter(reversed(self.graph.nodes)), None):
                last.meta["held"] = [*last.meta.get("held", ()), *(a for a in args if isinstance(a, fx.Node))]
        elif node.target in (ops.save, ops.restore):
            self.values[node] = args if node.target is ops.save else args[0]
        elif node.target is operator.getitem and isinstance(args[0], tuple):
            self._stand_for(node, args[0][args[1]])
        else:
            kwargs = fx.map_arg(node.kwargs, self.values.__getitem__)
            args, spec = map_sizes((args, node.meta["spec"]), self.resized)
            copy = self.values[node] = self.graph.create_node(node.op, node.target, args, kwargs, node.name)
            copy.meta.update(node.meta, spec=spec, module=module, origin=node)
            copy.meta.update(self.marks, phase=self.phase, block=self.block)
