"""Takes gradients from before they were rounded to the compute dtype."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.graph import add_node
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of

aten = torch.ops.aten


class Widener:
    """Gives nodes of one graph in the accumulation dtype, with no conversion where the producer can do it."""

    def __init__(self) -> None:
        self._done: dict[fx.Node, fx.Node] = {}

    def widen(self, node: fx.Node) -> fx.Node:
        dtype = ops.accumulation_dtype(spec_of(node).dtype)
        if spec_of(node).dtype == dtype:
            return node
        if node not in self._done:
            self._done[node] = self._rebuild(node, dtype)
        return self._done[node]

    def _rebuild(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        args, options = arguments(node), None
        target: Any = node.target
        if target is aten._to_copy.default and spec_of(args[0]).dtype == dtype:
            return args[0]
        if target is ops.matmul:
            args = (*args[:3], dtype)
        elif target in (aten.view.default, aten.permute.default, aten.slice.Tensor):
            args = (self.widen(args[0]), *args[1:])
        elif target is aten.add.Tensor and is_tensor(args[1]) and not node.kwargs:
            args = (self.widen(args[0]), self.widen(args[1]))
        elif target is aten.sum.dim_IntList:
            options = {"dtype": dtype}
        else:
            target, args, options = aten._to_copy.default, (node,), {"dtype": dtype}
        graph = node.graph
        with graph.inserting_after(
            graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
        ):
            return add_node(graph, target, args, TensorSpec(spec_of(node).shape, dtype), node, options)
