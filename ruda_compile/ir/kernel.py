"""A fused kernel, and its reference implementation, with one [rows, columns] tensor for each value."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ruda_compile.ir.loops import (
    Store,
    Value,
    dtype_name,
    identity,
    post_order,
)
from ruda_compile.ir.random import uniform_at
from ruda_compile.ir.sizes import Size, evaluate


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """Takes its inputs and then the values of its size symbols. Equal when the descriptions are."""

    label: str
    input_dtypes: tuple[torch.dtype, ...]
    output_dtypes: tuple[torch.dtype, ...]
    output_shapes: tuple[tuple[Size, ...], ...]
    size_count: int
    rows: Size
    stores: tuple[Store, ...]

    @property
    def input_count(self) -> int:
        return len(self.input_dtypes)

    @cached_property
    def name(self) -> str:
        return f"{self.label}_{hashlib.sha256(self._listing.encode()).hexdigest()[:10]}"

    @property
    def __name__(self) -> str:
        return self.name

    @cached_property
    def values(self) -> list[Value]:
        """Every value, after its arguments."""
        return post_order(part for store in self.stores for part in (store.value, store.base))

    @cached_property
    def _listing(self) -> str:
        names: dict[Value, str] = {}
        lines = [f"in{n}: {dtype_name(dtype)}" for n, dtype in enumerate(self.input_dtypes)]
        for n, (dtype, shape) in enumerate(zip(self.output_dtypes, self.output_shapes, strict=True)):
            lines.append(f"out{n}: {dtype_name(dtype)}{list(shape)}")
        lines.append(f"for row < {self.rows}:")
        for value in self.values:
            names[value] = _describe(value, [names[arg] for arg in value.args])
            if value.args:
                lines.append(f"  v{len(lines)}: {dtype_name(value.dtype)} = {names[value]}")
                names[value] = f"v{len(lines) - 1}"
        for store in self.stores:
            target = f"out{store.output}[{names[store.base]} + column<{store.columns}>]"
            lines.append(f"  {target} {'+=' if store.summed else '='} {names[store.value]}")
        return "\n".join(f"  {line}" for line in lines)

    def __call__(self, *arguments: Any) -> tuple[torch.Tensor, ...]:
        return run_kernel(self, arguments[: self.input_count], arguments[self.input_count :])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and (self.label, self._listing) == (other.label, other._listing)

    def __hash__(self) -> int:
        return hash(self._listing)

    def __str__(self) -> str:
        return f"kernel {self.name}:\n{self._listing}"

    def __repr__(self) -> str:
        return self.name


def _describe(value: Value, args: list[str]) -> str:
    attribute = value.attribute
    match value.op:
        case "constant":
            return f"{attribute}{'i' if value.dtype == torch.int32 else ''}"
        case "size":
            return f"({attribute})"
        case "column":
            return f"column<{attribute}>"
        case "load":
            step = f" + {attribute.stride} * column<{attribute.columns}>" if attribute.stride else ""
            return f"in{attribute.input}[{args[0]}{step}]" + "".join(f" if {mask}" for mask in args[1:])
        case "reduce" | "fold":
            return f"{value.op}<{attribute.combine}, {attribute.extent}>({args[0]})"
        case "narrow":
            return f"narrow<{dtype_name(attribute)}>({args[0]})"
    return f"{value.op}({', '.join(args)})" if args else value.op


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
    "uniform": uniform_at,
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
