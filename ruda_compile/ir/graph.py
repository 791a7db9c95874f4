"""Builds and searches the FX graphs of functions.

Every node is a placeholder, the output (a flat tuple), or a call of an ATen overload, an `Op`,
another `Function`, or `operator.getitem`. Graphs are functional and say nothing of strides: `view`
is a reshape of the row-major order. An argument that depends on the batch's shape is an `Expr`.

Keys of `node.meta`:
  spec    a `TensorSpec`; a tuple of specs; a symbol, for an integer that sets it; or None for anything else
  input   on placeholders, an `ir.step.Input`
  module  the path of the module that made the node, relative to its block
  source  the model's file and line
  label   a name for the value in generated code
  overwrites  the position of an argument that nothing else reads, and whose buffer takes the result
  wanted  between `propagate` and `lower`, the placement in which the node takes each of its operands
  why     on a collective that a reshard became, the reason for it
"""

from __future__ import annotations

import keyword
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from ruda_compile.ir.function import Function
from ruda_compile.ir.sizes import Expr, symbols_in
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of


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


def add_input(graph: fx.Graph, name: str, spec: Any, feed: Any = None) -> fx.Node:
    """Add a placeholder after the last one."""
    earlier = graph.find_nodes(op="placeholder", sort=False)
    with graph.inserting_after(earlier[-1]) if earlier else graph.inserting_before(None):
        node = graph.create_node("placeholder", identifier(name), name=identifier(name))
    node.target = node.name
    node.meta["spec"] = spec
    if feed is not None:
        node.meta["input"] = feed
    return node


def identifier(text: str) -> str:
    """A plain ASCII name made from any text, safe to write into generated code."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", text)).strip("_").lower()
    return name if name.isidentifier() and not keyword.iskeyword(name) else f"x_{name}"


def copy_node(graph: fx.Graph, node: fx.Node, replacement: Callable[[fx.Node], Any]) -> fx.Node:
    if node.op == "placeholder":
        added = add_input(graph, node.name, node.meta["spec"])
    else:
        args, kwargs = fx.map_arg((node.args, node.kwargs), replacement)
        added = graph.create_node(node.op, node.target, args, kwargs, name=node.name)
    added.meta.update(node.meta)
    return added


def copy_function(function: Function) -> Function:
    """A copy that calls the same functions."""
    twin = Function(function.name, result_names=function.result_names, chunking=function.chunking)
    copies: dict[fx.Node, fx.Node] = {}
    for node in function.graph.nodes:
        copies[node] = copy_node(twin.graph, node, copies.__getitem__)
    return twin


def ancestors(values: Any, stop: Callable[[fx.Node], bool] = lambda node: False) -> set[fx.Node]:
    """The nodes in `values` and all that they are made from, up to the nodes where `stop` holds."""
    pending: list[fx.Node] = []
    fx.map_arg(values, pending.append)
    found: set[fx.Node] = set()
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += [] if stop(node) else node.all_input_nodes
    return found


def may_need_gradient(node: fx.Node) -> bool:
    def is_cut(source: fx.Node) -> bool:
        return source.target is torch.ops.aten.detach.default or (
            is_tensor(source) and not spec_of(source).dtype.is_floating_point
        )

    return any(source.meta.get("trainable") for source in ancestors(node, stop=is_cut))


def in_order(graph: fx.Graph, nodes: Iterable[fx.Node]) -> list[fx.Node]:
    chosen = set(nodes)
    return [node for node in graph.nodes if node in chosen]


def map_sizes(value: Any, change: Callable[[Expr], Any]) -> Any:
    """`value`, an argument list or a spec, with every symbolic size passed through `change`."""

    def visit(item: Any) -> Any:
        if isinstance(item, TensorSpec):
            return TensorSpec(map_sizes(item.shape, change), item.dtype, item.sharding)
        return change(item) if isinstance(item, Expr) else item

    return fx.node.map_aggregate(value, visit)


def symbols_of(value: Any) -> set[str]:
    """The symbols in an argument list or a spec."""
    found: set[str] = set()
    map_sizes(value, lambda size: found.update(symbols_in(size)))
    return found


def label_of(node: fx.Node) -> str:
    """A name for the value that says where in the model it comes from."""
    if "label" in node.meta or node.op == "placeholder":
        return str(node.meta.get("label", node.name))
    call, index = arguments(node) if node.target is operator.getitem else (node, 0)
    if isinstance(call.target, Function):
        return call.target.result_names[index] if call.target.result_names else "result"
    if hasattr(call.target, "reference") and call.target.__name__ != "matmul":
        return str(call.target.__name__)
    modules = [part for part in node.meta.get("module", "").split(".") if part and not part.isdigit()]
    return modules[-1] if modules else "value"


def where(node: fx.Node) -> str:
    """The place in the model that made `node`, for a message."""
    module, source = node.meta.get("module"), node.meta.get("source")
    return " ".join(filter(None, [module and f"in {module}", source and f"at {source}"])) or "in the model"


def remove_dead_nodes(graph: fx.Graph) -> None:
    """Drop every call whose result is unused, unless it is marked as having an effect."""
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and not has_effect(node):
            graph.erase_node(node)


def has_effect(node: fx.Node) -> bool:
    return bool(node.meta.get("effect") or getattr(node.target, "has_effect", False))
