"""The meaning of a kernel description, computed slowly with one [rows, columns] tensor for each value."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_compile.ir.loops import Kernel, Value, identity, post_order
from ruda_compile.ir.sizes import Size, evaluate
from ruda_compile.ops.random import _LOW_WORD, _scramble


def _uniform(seed: Tensor, position: Tensor) -> Tensor:
    word = _scramble((position ^ seed) & _LOW_WORD)
    word = _scramble(word ^ (((position >> 32) + (seed >> 32)) & _LOW_WORD))
    return (word >> 8).to(torch.float32) * 2.0**-24


def _divide_ints(left: Tensor, right: Tensor) -> Tensor:
    safe = torch.where((right == 0) | (right == -1), 1, right)
    return torch.where(safe == right, torch.div(left, safe, rounding_mode="trunc"), left * right)


# The other operations have torch's name.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "quotient": _divide_ints,
    "divide_ints": _divide_ints,
    "uniform": _uniform,
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.sum,
    "minimum": torch.amin,
    "maximum": torch.amax,
}


def run_kernel(kernel: Kernel, inputs: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """Raises IndexError if the kernel would touch memory outside a buffer."""
    run = _Run(kernel, inputs, sizes)
    outputs = tuple(
        torch.zeros([run.size(size) for size in shape], dtype=dtype, device=run.device)
        for shape, dtype in zip(kernel.output_shapes, kernel.output_dtypes, strict=True)
    )
    if not run.rows:
        return outputs
    run.compute([value for value in kernel.values if not value.in_fold])
    for store in kernel.stores:
        output = outputs[store.output].view(-1)
        result = run.known[store.value].expand(run.rows, run.size(store.columns))
        offsets = run.known[store.base] + run.count(store.columns)
        if store.summed:
            result = result.sum(0, keepdim=True)
        output[offsets.expand_as(result)] = result.to(output.dtype)
    return outputs


class _Run:
    def __init__(self, kernel: Kernel, inputs: Sequence[Tensor], sizes: Sequence[int]) -> None:
        self.inputs = [tensor.reshape(-1) for tensor in inputs]
        self.sizes = {f"s{number}": size for number, size in enumerate(sizes)}
        self.device = inputs[0].device if inputs else None
        self.rows = self.size(kernel.rows)
        self.known: dict[Value, Tensor] = {}
        self.step = 0

    def size(self, size: Size) -> int:
        return int(evaluate(size, self.sizes.__getitem__))

    def count(self, size: Size) -> Tensor:
        return torch.arange(self.size(size), device=self.device)[None]

    def compute(self, values: Sequence[Value]) -> None:
        for value in values:
            self.known[value] = self._result(value).to(value.dtype)

    def _scalar(self, number: Any, dtype: torch.dtype) -> Tensor:
        return torch.tensor([[number]], dtype=dtype, device=self.device)

    def _result(self, value: Value) -> Tensor:
        if value.op == "fold":
            return self._fold(value)
        args, attribute = [self.known[arg] for arg in value.args], value.attribute
        match value.op:
            case "row":
                return self.count(self.rows).T
            case "column":
                return self.count(attribute)
            case "step":
                return self._scalar(self.step, value.dtype)
            case "size":
                return self._scalar(self.size(attribute), value.dtype)
            case "constant":
                return self._scalar(attribute, value.dtype)
            case "cast":
                return args[0]
            case "narrow":
                return args[0].to(attribute)
            case "load":
                return self._load(value, *args)
            case "reduce":
                terms = args[0].expand(self.rows, self.size(attribute.extent))
                start = self._scalar(identity(attribute.combine, value.dtype), value.dtype)
                terms = torch.cat([terms, start.expand(self.rows, 1)], 1)
                return _REDUCTIONS[attribute.combine](terms, 1, keepdim=True)
        return (_FUNCTIONS.get(value.op) or getattr(torch, value.op))(*args)

    def _load(self, value: Value, offsets: Tensor, mask: Tensor | None = None) -> Tensor:
        source = self.inputs[value.attribute.input]
        if value.attribute.stride:
            offsets = offsets + value.attribute.stride * self.count(value.attribute.columns)
        offsets, mask = torch.broadcast_tensors(
            offsets, self._scalar(True, torch.bool) if mask is None else mask
        )
        wanted = offsets[mask]
        if ((wanted < 0) | (wanted >= len(source))).any():
            raise IndexError(f"The kernel reads outside its input {value.attribute.input}.")
        return source.new_zeros(offsets.shape).masked_scatter(mask, source[wanted])

    def _fold(self, value: Value) -> Tensor:
        body = [part for part in post_order(value.args) if part.in_fold]
        total = self._scalar(identity(value.attribute.combine, value.dtype), value.dtype)
        for step in range(self.size(value.attribute.extent)):
            self.step = step
            self.compute(body)
            total = getattr(torch, value.attribute.combine)(total, self.known[value.args[0]])
        return total
