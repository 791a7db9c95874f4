"""A function, which is a named FX graph, and the interpreter that is its reference implementation."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ruda_compile.ir.chunking import CHUNK, Chunking
from ruda_compile.ir.sizes import Expr, evaluate, symbol_name
from ruda_compile.ir.specs import TensorSpec, arguments


@dataclass(eq=False, repr=False)
class Function:
    """A named graph. Calling one from another keeps repeated blocks as a single body."""

    name: str
    graph: fx.Graph = field(default_factory=fx.Graph)
    # After autodiff: the function that reads what this one saves.
    backward: Function | None = None
    # What callers name the results in generated code.
    result_names: tuple[str, ...] = ()
    # If it is set, a call runs the graph once for each chunk of the queries.
    chunking: Chunking | None = None

    @property
    def __name__(self) -> str:
        return self.name

    @property
    def inputs(self) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def outputs(self) -> tuple[Any, ...]:
        return tuple(arguments(self.graph.output_node())[0])

    @outputs.setter
    def outputs(self, values: tuple[Any, ...]) -> None:
        self.graph.output_node().args = (tuple(values),)

    def calls(self) -> Iterator[fx.Node]:
        """The nodes that call another function."""
        return (node for node in self.graph.nodes if isinstance(node.target, Function))

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return interpret(self, inputs)

    def __repr__(self) -> str:
        return self.name


def is_chunked(node: fx.Node) -> bool:
    """Whether it is a call that loops over chunks of the queries."""
    return isinstance(node.target, Function) and node.target.chunking is not None


class Interpreter:
    """Symbols take their values from `sizes`, or from the first tensor that has one as a dimension."""

    def __init__(self, sizes: Mapping[str, Any] | None = None) -> None:
        self.sizes = dict(sizes or {})

    def run(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        try:
            next(self.pausing(function, inputs, None))
        except StopIteration as end:
            results: tuple[Any, ...] = end.value
        return results

    def pausing(
        self, function: Function, inputs: Sequence[Any], after: object
    ) -> Generator[None, None, tuple[Any, ...]]:
        """Yields after each call of that target."""
        values: dict[fx.Node, Any] = dict(zip(function.inputs, inputs, strict=True))
        for node in function.graph.nodes:
            if node.op == "call_function":
                values[node] = self.apply(node, values)
            if node.op != "output":
                self._bind_sizes(node.meta["spec"], values[node])
            if node.target is after:
                yield
        return tuple(self._resolved(function.outputs, values))

    def apply(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        """Run one node on the `values` of its operands."""
        args, kwargs = self._resolved((node.args, node.kwargs), values)
        if not isinstance(node.target, Function) or node.target.chunking is None:
            return self.call(node, args, kwargs)

        def on_chunk(queries: int, *inputs: Any) -> Any:
            self.sizes[str(CHUNK)] = queries
            return self.call(node, inputs, kwargs)

        chunking = Chunking(*self._resolved(tuple(node.target.chunking), values))
        return chunking.run(on_chunk, args, lambda shape, dtype: torch.empty(shape, dtype=dtype))

    def size(self, size: Expr) -> Any:
        return evaluate(size, self.sizes.__getitem__)

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Callable[..., Any] = node.target  # type: ignore[assignment]
        if isinstance(target, Function):
            return type(self)(self.sizes).run(target, args)
        if target is torch.ops.aten.view.default:
            return args[0].reshape(args[1])
        return target(*args, **kwargs)

    def _resolved(self, arguments: Any, values: Mapping[fx.Node, Any]) -> Any:
        def resolve(argument: Any) -> Any:
            if isinstance(argument, Expr):
                return self.size(argument)
            return values[argument] if isinstance(argument, fx.Node) else argument

        return fx.node.map_aggregate(arguments, resolve)

    def _bind_sizes(self, spec: Any, value: Any) -> None:
        if isinstance(spec, tuple):
            for part, item in zip(spec, value, strict=True):
                self._bind_sizes(part, item)
        elif isinstance(spec, Expr):
            self.sizes[str(spec)] = value
        elif isinstance(spec, TensorSpec) and value is not None:
            for size, actual in zip(spec.shape, value.shape, strict=True):
                if name := symbol_name(size):
                    self.sizes[name] = actual


def interpret(
    function: Function, inputs: Sequence[Any], sizes: Mapping[str, int] | None = None
) -> tuple[Any, ...]:
    return Interpreter(sizes).run(function, inputs)
