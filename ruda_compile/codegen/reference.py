"""A target that builds nothing: it runs a step's graphs node by node, on each operator's reference."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx

from ruda_compile import ops
from ruda_compile.codegen.context import Context
from ruda_compile.codegen.host import HostProgram
from ruda_compile.codegen.targets import Target
from ruda_compile.ir.function import Function, Interpreter


class _OnRank(Interpreter):
    """The collectives are those of a running rank."""

    def __init__(self, context: Context, sizes: Any = None) -> None:
        super().__init__(sizes or context.sizes)
        self._context = context

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if isinstance(node.target, Function):
            return _OnRank(self._context, self.sizes).run(node.target, args)
        if isinstance(node.target, ops.Op) and hasattr(self._context, node.target.__name__):
            return getattr(self._context, node.target.__name__)(*args)
        return super().call(node, args, kwargs)


def run_on_rank(function: Function, context: Context, *inputs: Any) -> Any:
    if function.graph.find_nodes(op="call_function", target=ops.begin_segment):
        return _OnRank(context).pausing(function, inputs, ops.begin_segment)
    return _OnRank(context).run(function, inputs)


class _Library:
    """The kernels that the runtime itself calls in a step."""

    logit_chunk_bytes = 0

    @staticmethod
    def sum_into(out: Tensor, parts: Sequence[Tensor]) -> None:
        wide = ops.accumulation_dtype(out.dtype)
        out.copy_(sum(part.to(wide).view(out.shape) for part in parts))  # type: ignore[arg-type]

    @staticmethod
    def copy_all(outs: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for out, source in zip(outs, sources, strict=True):
            out.copy_(source)

    @staticmethod
    def embedding_gradient(*args: Any, out: Tensor | None = None) -> Tensor:
        table: Tensor = ops.embedding_gradient(*args)
        return table if out is None else out.copy_(table)


class ReferenceTarget(Target):
    def __init__(self) -> None:
        self.name, self.library = "reference", _Library()  # type: ignore[assignment]

    def load(self, program: HostProgram, dtype: torch.dtype) -> Any:
        return SimpleNamespace(**{entry.name: partial(run_on_rank, entry) for entry in program.step.entries})
