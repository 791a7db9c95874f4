"""Functions: FX graphs whose nodes carry a shape and a dtype.

Every node is a placeholder, the output (a flat tuple), or a call of an ATen overload, an `Op`,
another `Function`, or `operator.getitem`. Graphs are functional and say nothing of strides: `view`
is a reshape of the row-major order. An argument that depends on the batch's shape is an `Expr`.

Keys of `node.meta`:
  spec    a `TensorSpec`, a tuple of specs, or None for a value that is not a tensor
  module  the path of the module that made the node, relative to its block
  source  the model's file and line
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ruda_compile.ir.sizes import Size, product


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[Size, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


@dataclass(eq=False, repr=False)
class Function:
    """A named graph. Calling one from another keeps repeated blocks as a single body."""

    name: str
    graph: fx.Graph = field(default_factory=fx.Graph)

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
        from ruda_compile.ir.interpreter import interpret  # it imports this module

        return interpret(self, inputs)

    def __repr__(self) -> str:
        return self.name


def spec_of(node: Any) -> TensorSpec:
    spec: TensorSpec = node.meta["spec"]
    return spec


def is_tensor(value: object) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta.get("spec"), TensorSpec)


def arguments(node: fx.Node) -> tuple[Any, ...]:
    """`node.args`, without FX's wide union type."""
    return node.args


def add_node(
    graph: fx.Graph,
    target: Callable[..., Any],
    args: tuple[Any, ...],
    spec: Any,
    like: fx.Node | None = None,
    kwargs: dict[str, Any] | None = None,
) -> fx.Node:
    """Add a call at the graph's insertion point, with the module and source line of `like`."""
    node = graph.create_node("call_function", target, args, kwargs, name=target.__name__.split(".")[0])
    node.meta["spec"] = spec
    if like is not None:
        node.meta.update({key: like.meta[key] for key in ("module", "source") if key in like.meta})
    return node


def add_item(node: fx.Node, index: int) -> fx.Node:
    """Add a node for one result of a call that has several."""
    return add_node(node.graph, operator.getitem, (node, index), node.meta["spec"][index], like=node)


def add_input(graph: fx.Graph, name: str, spec: Any) -> fx.Node:
    node = graph.create_node("placeholder", name, name=name)
    node.target = node.name
    node.meta["spec"] = spec
    return node


def remove_dead_nodes(graph: fx.Graph) -> None:
    """Drop every call whose result is unused, unless it is marked as having an effect."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not has_effect(node):
            graph.erase_node(node)


def has_effect(node: fx.Node) -> bool:
    return bool(node.meta.get("effect") or getattr(node.target, "has_effect", False))
