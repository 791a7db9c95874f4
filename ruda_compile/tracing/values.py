"""Evaluates the few tensors that a model may branch on, which are the same for every batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ruda_compile import ops
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.function import Function, interpret
from ruda_compile.ir.graph import ancestors, copy_node, in_order, symbols_of
from ruda_compile.ir.specs import arguments
from ruda_compile.ops.base import recording
from ruda_compile.support.torch_private import plain_kernels
from ruda_compile.tracing.source import model_line

aten = torch.ops.aten


def fixed_value(node: fx.Node, outside: Callable[[fx.Node], Tensor | None] | None = None) -> Any:
    """The number that `node` always holds, or None. `outside` gives the values that a plan can guard."""
    sources = ancestors(node)
    inputs = [source for source in in_order(node.graph, sources) if source.op == "placeholder"]
    if any("outside" not in source.meta for source in inputs) or any(
        symbols_of((source.args, source.meta["spec"])) for source in sources
    ):
        return None
    if any(source.target is ops.draw_seed for source in sources):
        return _fixed_draw(node)
    function = Function("value")
    copies: dict[fx.Node, fx.Node] = {}
    for source in in_order(node.graph, sources):
        copies[source] = copy_node(function.graph, source, copies.__getitem__)
    function.graph.output((copies[node],))
    token = recording.set(None)
    try:
        with plain_kernels():
            return interpret(function, [outside and outside(source) for source in inputs])[0].item()
    finally:
        recording.reset(token)


def _fixed_draw(node: fx.Node) -> bool:
    """LayerDrop compares a draw with its chance even when that is 0."""
    draw, chance = (*arguments(node), None, None)[:2]
    is_comparison = node.target is aten.lt.Scalar and getattr(draw, "target", None) is ops.uniform
    if is_comparison and isinstance(chance, int | float) and not 0 < chance < 1:
        return chance >= 1
    raise UnsupportedError(
        f"The model branches on a random draw at {model_line()}, as LayerDrop does, and a compiled step has "
        "one fixed path. Set that chance (such as `layerdrop` in the configuration) to 0."
    )
