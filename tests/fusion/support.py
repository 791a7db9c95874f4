"""Traces torch code, fuses it, and runs the result on a target."""

import importlib
import operator

import torch

from ruda_compile.fusion import is_view
from ruda_compile.ir.function import Interpreter
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.sizes import evaluate, symbol
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.passes.fuse import fuse_function
from ruda_compile.tracing import trace_function

B, T = symbol("batch"), symbol("length")
# Outputs sit between guards, and start out holding something that no test computes.
_GUARD, _POISON = 64, 0x7B


def spec(*shape, dtype=torch.float32):
    return TensorSpec(shape, dtype)


def fused(code, specs):
    function = trace_function(code, specs, name="case", decompose=True)
    fuse_function(function)
    function.graph.lint()
    return function


def kernels(function):
    return [node.target for node in function.graph.nodes if isinstance(node.target, Kernel)]


def left_to_torch(function):
    calls = (node for node in function.graph.nodes if node.op == "call_function" and not is_view(node))
    return [n.target for n in calls if not isinstance(n.target, Kernel) and n.target is not operator.getitem]


def example(tensor_spec, sizes):
    shape = [evaluate(size, sizes.__getitem__) for size in tensor_spec.shape]
    if tensor_spec.dtype.is_floating_point:
        return torch.randn(shape).to(tensor_spec.dtype)
    return torch.randint(2 if tensor_spec.dtype == torch.bool else 5, shape).to(tensor_spec.dtype)


class TargetInterpreter(Interpreter):
    """Runs kernels on a target, or as their description. Views must need no copy."""

    def __init__(self, target, device, function):
        super().__init__()
        self.device, self.built = device, None
        if target != "description":
            self.built = importlib.import_module(f"ruda_compile.codegen.{target}.fused").load(
                kernels(function)
            )

    def call(self, node, args, kwargs):
        if is_view(node):
            return node.target(*args, **kwargs)
        if not isinstance(node.target, Kernel):
            results = super().call(node, args, kwargs)
            if isinstance(results, tuple):
                return tuple(part.contiguous() for part in results)
            return results.contiguous()
        inputs, sizes = args[: node.target.input_count], args[node.target.input_count :]
        assert all(tensor.is_contiguous() for tensor in inputs)
        if self.built is None:
            return node.target(*args)
        spaces, outputs = zip(*map(self._guarded, node.meta["spec"]), strict=True)
        self.built[node.target.name](*inputs, *outputs, *sizes)
        for space in spaces:
            assert (space[:_GUARD] == _POISON).all() and (space[-_GUARD:] == _POISON).all()
        return outputs

    def _guarded(self, tensor_spec):
        shape = [evaluate(size, self.sizes.__getitem__) for size in tensor_spec.shape]
        length = evaluate(tensor_spec.nbytes, self.sizes.__getitem__)
        space = torch.full((length + 2 * _GUARD,), _POISON, dtype=torch.uint8, device=self.device)
        return space, space[_GUARD:-_GUARD].view(tensor_spec.dtype).view(shape)

    def results(self, function, inputs):
        results = self.run(function, [tensor.to(self.device) for tensor in inputs])
        assert all(result.is_contiguous() for result in results)
        return [result.cpu() for result in results]


def assert_matches(actual, expected):
    """Within the rounding of the dtype, relative to the largest value, since sums cancel."""
    expected = expected if isinstance(expected, tuple | list) else [expected]
    for got, wanted in zip(actual, expected, strict=True):
        if not got.is_floating_point():
            torch.testing.assert_close(got, wanted)
            continue
        tolerance = {torch.float64: 1e-12, torch.float32: 1e-5}.get(got.dtype, 2 * torch.finfo(got.dtype).eps)
        finite = wanted[wanted.isfinite()].abs()
        scale = float(finite.max()) if finite.numel() else 0.0
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
