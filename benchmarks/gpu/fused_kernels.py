"""The bandwidth of generated streaming kernels in bf16, against a copy.

    python -m benchmarks.gpu.fused_kernels

Each input counts as read once and each output as written once. Errors are against eager in float32.
"""

import importlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from benchmarks.gpu.timing import copy_bandwidth, relative_error, seconds
from ruda_compile.ir.function import Function, Interpreter
from ruda_compile.ir.kernel import Kernel
from ruda_compile.ir.sizes import Size, evaluate, symbol
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.passes.fuse import fuse_function
from ruda_compile.tracing import trace_function

TARGETS = ("triton", "cuda")
_HEAD = 128


def rms_norm(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    wide = x.float()
    scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * (wide * scale).to(x.dtype), scale


def residual_and_rms_norm(x: Tensor, update: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    total = x + update
    return total, *rms_norm(total, weight)


def rms_norm_backward(gradient: Tensor, x: Tensor, scale: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    inner, normal = gradient.float() * weight, x * scale
    d_x = scale * (inner - normal * (inner * normal).mean(-1, keepdim=True))
    return d_x.to(x.dtype), (gradient * normal).flatten(0, -2).sum(0)


def swiglu(gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return (torch.nn.functional.silu(gate) * up,)


def swiglu_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    sigmoid = gate.sigmoid()
    return gradient * up * sigmoid * (1 + gate * (1 - sigmoid)), gradient * gate * sigmoid


def rotary(query: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    query = query.transpose(1, 2)
    first, second = query.chunk(2, -1)
    return ((query * cos + torch.cat([-second, first], -1) * sin).transpose(1, 2),)


def head_norm_and_rotary(query: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    normal, scale = rms_norm(query, weight)
    return *rotary(normal, cos, sin), scale


def softmax(scores: Tensor) -> tuple[Tensor, ...]:
    return (scores.softmax(-1),)


def bias_gradient(gradient: Tensor) -> tuple[Tensor, ...]:
    return (gradient.sum((0, 1), dtype=torch.float32),)


@dataclass(frozen=True)
class Case:
    name: str
    code: Callable[..., tuple[Tensor, ...]]
    specs: tuple[TensorSpec, ...]
    sizes: dict[str, int]

    def fused(self) -> Function:
        function = trace_function(self.code, self.specs, self.name, decompose=True)
        fuse_function(function)
        return function

    def inputs(self, device: torch.device) -> list[Tensor]:
        shapes = ([evaluate(size, self.sizes.__getitem__) for size in spec.shape] for spec in self.specs)
        return [
            torch.randn(shape, device=device).to(spec.dtype)
            for shape, spec in zip(shapes, self.specs, strict=True)
        ]


def cases(toy: bool) -> Iterator[Case]:
    """8,192 tokens of width 2,048, unless `toy`."""
    batch, length, width = symbol("batch"), symbol("length"), 256 if toy else 2048
    sizes = {"batch": 2, "length": 3} if toy else {"batch": 4, "length": 2048}

    def bf16(*shape: Size) -> TensorSpec:
        return TensorSpec(shape, torch.bfloat16)

    tokens, weight, table = bf16(batch, length, width), bf16(width), bf16(length, _HEAD)
    heads = bf16(batch, length, width // _HEAD, _HEAD)
    token_scales, head_scales = (TensorSpec((*x.shape[:-1], 1), torch.float32) for x in (tokens, heads))
    for name, code, *specs in (
        ("rms_norm", rms_norm, tokens, weight),
        ("residual_and_rms_norm", residual_and_rms_norm, tokens, tokens, weight),
        ("rms_norm_backward", rms_norm_backward, tokens, tokens, token_scales, weight),
        ("head_norm_backward", rms_norm_backward, heads, heads, head_scales, bf16(_HEAD)),
        ("swiglu", swiglu, tokens, tokens),
        ("swiglu_backward", swiglu_backward, tokens, tokens, tokens),
        ("rotary", rotary, heads, table, table),
        ("head_norm_and_rotary", head_norm_and_rotary, heads, bf16(_HEAD), table, table),
        ("softmax", softmax, tokens),
        ("softmax_of_symbolic_rows", softmax, bf16(batch, length, length)),
        ("bias_gradient", bias_gradient, tokens),
    ):
        yield Case(name, code, tuple(specs), sizes)  # type: ignore[arg-type]


class Launches(Interpreter):
    """Runs a fused function once, keeping each kernel with its arguments."""

    def __init__(self, target: str) -> None:
        super().__init__()
        self.load = importlib.import_module(f"ruda_compile.codegen.{target}.fused").load
        self.calls: list[partial[None]] = []

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        kernel = node.target
        if not isinstance(kernel, Kernel):
            return super().call(node, args, kwargs)
        outputs = tuple(
            args[0].new_full(
                [evaluate(size, self.sizes.__getitem__) for size in spec.shape], torch.nan, dtype=spec.dtype
            )
            for spec in node.meta["spec"]
        )
        inputs, sizes = args[: kernel.input_count], args[kernel.input_count :]
        self.calls.append(partial(self.load([kernel])[kernel.name], *inputs, *outputs, *sizes))
        self.calls[-1]()
        return outputs

    def repeat(self) -> None:
        for call in self.calls:
            call()


def measure(case: Case, target: str, device: torch.device, bandwidth: float) -> dict[str, Any]:
    inputs, launches = case.inputs(device), Launches(target)
    results = launches.run(case.fused(), inputs)
    expected = case.code(*(tensor.float() for tensor in inputs))
    errors = [relative_error(got, wanted) for got, wanted in zip(results, expected, strict=True)]
    moved = sum(tensor.nbytes for tensor in (*inputs, *results))
    taken = seconds(launches.repeat, device)
    # A short transfer never reaches the steady rate, so a copy of the same bytes is timed too.
    source, copy = (torch.empty(moved // 8, device=device) for _ in range(2))
    return {
        "name": case.name,
        "target": target,
        "kernels": len(launches.calls),
        "error": float(torch.tensor(errors).max()),
        "microseconds": taken * 1e6,
        "gigabytes_per_second": moved / taken / 1e9,
        "share_of_copy": moved / taken / bandwidth,
        "share_of_equal_copy": seconds(partial(copy.copy_, source), device) / taken,
        "copy_gigabytes_per_second": bandwidth / 1e9,
    }


def run(device: torch.device, toy: bool) -> list[dict[str, Any]]:
    """On the CPU, the caller turns on Triton's interpreter and the CUDA emulator."""
    torch.manual_seed(0)
    bandwidth = copy_bandwidth(device, toy)
    return [measure(case, target, device, bandwidth) for case in cases(toy) for target in TARGETS]


if __name__ == "__main__":
    for row in run(torch.device("cuda", 0), toy=False):
        print(json.dumps(row))
