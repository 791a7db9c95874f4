"""Adds nodes to a finished graph by writing them as torch code."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import fx

from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import copy_node
from ruda_compile.ir.specs import TensorSpec, spec_of
from ruda_compile.tracing.replay import trace_function


def spliced(before: fx.Node, code: Callable[..., Any], *args: Any) -> fx.Node:
    """The result of `code(*args)`, with the source line of `before`. Arguments are nodes, or hashable."""
    function = _traced(code, *(spec_of(own) if isinstance(own, fx.Node) else own for own in args))
    copies = dict(zip(function.inputs, (own for own in args if isinstance(own, fx.Node)), strict=True))
    with before.graph.inserting_before(before):
        for node in function.graph.nodes:
            if node.op == "call_function":
                copies[node] = copy_node(before.graph, node, copies.__getitem__)
                copies[node].meta.update({key: before.meta.get(key, "") for key in ("module", "source")})
    return copies[function.outputs[0]]


@lru_cache(maxsize=256)
def _traced(code: Callable[..., Any], *args: Any) -> Function:
    def call(*tensors: Any) -> Any:
        given = iter(tensors)
        return code(*(next(given) if isinstance(own, TensorSpec) else own for own in args))

    return trace_function(call, [own for own in args if isinstance(own, TensorSpec)])
