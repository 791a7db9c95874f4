"""Makes functions from torch code, and runs a function again under a recorder."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ruda_compile.ir.function import Function, Interpreter
from ruda_compile.ir.graph import symbols_of
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.sizes import Expr, evaluate, symbol
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ops import Op
from ruda_compile.tracing.decompositions import decompositions
from ruda_compile.tracing.intercepts import Intercepts
from ruda_compile.tracing.recorder import Recorder
from ruda_compile.tracing.rules import CAPTURE_RULES
from ruda_compile.tracing.shapes import SymbolicSizes


class Replay(Interpreter):
    """Records each node again, keeping its module and source line."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def size(self, size: Expr) -> Any:
        def value_of(name: str) -> Any:
            return self.sizes[name] if name in self.sizes else self.recorder.sizes.symint(symbol(name))

        return evaluate(size, value_of, torch.sym_min, torch.sym_max)

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        origin: dict[str, str] = {key: node.meta[key] for key in ("module", "source") if key in node.meta}
        self.recorder.origin = lambda: origin
        target = node.target
        if isinstance(target, Function):
            return self.call_function(node, target, args)
        if isinstance(target, Op) and target.composite and not self.recorder.keep_detach:
            return target.reference(*args)
        if target is torch.ops.aten.view.default and symbols_of(node.args[1]):
            # `reshape` would compare sizes to avoid this copy, which no graph keeps, and leave guards behind.
            return args[0].clone(memory_format=torch.contiguous_format).view(args[1])
        return super().call(node, args, kwargs)

    def call_function(self, node: fx.Node, function: Function, args: Sequence[Any]) -> tuple[Any, ...]:
        return Replay(self.recorder).run(function, args)


def trace_function(
    code: Callable[..., Any],
    specs: Sequence[TensorSpec],
    name: str | None = None,
    *,
    names: Sequence[str] | None = None,
    sizes: SymbolicSizes | None = None,
    decompose: bool = False,
) -> Function:
    """The graph of `code`, as capture would give it; with `decompose`, as it would be after autodiff."""
    rules = decompositions() if decompose else CAPTURE_RULES
    recorder = Recorder(name or code.__name__, sizes or SymbolicSizes({}), rules, keep_detach=not decompose)
    inputs = [recorder.example(spec) for spec in specs]
    labels = [*(names or inspect.signature(code).parameters), *["input"] * len(specs)]
    for label, value in zip(labels, inputs, strict=False):
        recorder.add_input(label, value.requires_grad_(value.is_floating_point() and not decompose))
    with recorder.active(), Intercepts(), torch.enable_grad():
        result = code(*inputs)
    function = recorder.finish(result if isinstance(result, tuple | list) else [result])
    simplify(function)
    return function
