"""A run of nodes as one MLIR function."""

import operator
import subprocess
import sys
import textwrap
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from ruda_compile.errors import RudaError, UnsupportedError
from ruda_compile.inspection.mlir.fixed_forms import DECOMPOSITIONS, FIXED_FORMS
from ruda_compile.ir.specs import TensorSpec, spec_of
from ruda_compile.support.torch_private import FakeTensorMode, core_decompositions

_TO_BACKEND = "torchdynamo-export-to-torch-backend-pipeline"
_PIPELINES = {
    "linalg": "torch-backend-to-linalg-on-tensors-backend-pipeline",
    "stablehlo": "torch-backend-to-stablehlo-backend-pipeline",
}


class LoweringError(RudaError):
    """torch-mlir has no lowering for something in a region."""


class Region:
    """`nodes` in order. `kept` are values that are needed though no node reads them."""

    def __init__(self, nodes: Sequence[fx.Node], kept: set[fx.Node]) -> None:
        self.nodes, inside = nodes, set(nodes)
        read = (source for node in nodes for source in node.all_input_nodes if source not in inside)
        self.inputs = list(dict.fromkeys(read))
        self.outputs = [node for node in nodes if node in kept or not inside.issuperset(node.users)]

    def key(self) -> str:
        """Equal for regions that compute the same, as those of repeated blocks do."""
        numbers = {node: f"%{index}" for index, node in enumerate([*self.inputs, *self.nodes])}
        calls = [
            (node.target, fx.map_arg((node.args, node.kwargs), numbers.__getitem__)) for node in self.nodes
        ]
        return repr(([*map(spec_of, self.inputs)], calls, [numbers[node] for node in self.outputs]))

    def run(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values: dict[fx.Node, Any] = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = FIXED_FORMS.get(node.target, node.target)(*args, **kwargs)  # type: ignore[operator]
        return tuple(values[node] for node in self.outputs)

    def calls(self) -> list[list[fx.Node]]:
        """Each call, with the nodes that pick its results."""
        groups: list[list[fx.Node]] = []
        for node in self.nodes:
            if node.target is not operator.getitem:
                groups.append([])
            groups[-1].append(node)
        return groups


def lower(code: Callable[..., Any], specs: Sequence[TensorSpec], name: str, dialect: str) -> str:
    """`code` as the MLIR function `name`. Raises `LoweringError`."""
    torch_mlir = require_torch_mlir()
    context = torch_mlir.ir.Context()
    torch_mlir.dialects.torch.register_dialect(context)
    importer = torch_mlir.fx.FxImporter(context=context)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            examples = [torch.empty(spec.shape, dtype=spec.dtype) for spec in specs]  # type: ignore[arg-type]
            traced = make_fx(lambda *inputs: code(*inputs), _decompositions())(*examples)
        traced.graph.eliminate_dead_code()
        importer.import_stateless_graph(traced.graph, func_name=name)
    except Exception as error:
        raise LoweringError(f"{type(error).__name__}: {error}") from error
    text = str(importer.module)
    if dialect != "torch":
        text = run_passes(text, f"{_TO_BACKEND},{_PIPELINES[dialect]},symbol-dce")
    # Other tools do not know torch-mlir's own dialect, and a resource lies outside its function.
    if foreign := [word for word in ("tm_tensor.", "dense_resource") if word in text]:
        raise LoweringError(f"It needs {foreign[0]}")
    return textwrap.dedent("\n".join(text.strip().splitlines()[1:-1]))


def run_passes(text: str, pipeline: str) -> str:
    """In a process of its own, since some operators crash torch-mlir."""
    command = [sys.executable, "-m", "torch_mlir.tools.opt", "--mlir-print-local-scope"]
    command.append(f"--pass-pipeline=builtin.module({pipeline})")
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        raise LoweringError(done.stderr)
    return done.stdout


def require_torch_mlir() -> Any:
    try:
        import torch_mlir.fx
    except ImportError as error:
        raise UnsupportedError(
            f"MLIR comes from torch-mlir, which did not import ({error}). "
            'Run `pip install "ruda-compile[mlir]"`.'
        ) from None
    return torch_mlir


@cache
def _decompositions() -> dict[Any, Any]:
    return core_decompositions() | require_torch_mlir().fx.get_decomposition_table() | DECOMPOSITIONS
