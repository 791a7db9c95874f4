"""The loop-level IR of fused kernels, from which every target's source is generated.

A kernel runs over independent rows. Each `Value` is a scalar that depends on the row and perhaps on a
column. Buffers are flat, and sizes are polynomials in the kernel's own symbols `s0`, `s1`, ...

Operations, beside the pointwise ones:
  row             the row's number
  column          the column's number; the attribute is the number of columns
  step            the counter of the enclosing `fold`
  size, constant  the attribute
  load            `input[base + stride * column]`, or 0 where the mask is false; args are base and mask
  reduce          combines its argument over the columns of the row
  fold            combines its argument over `step`, for each element on its own; folds do not nest
  narrow          rounds or wraps as storing in the attribute's dtype would
  quotient        integer division of a non-negative index by a positive one
  divide_ints     integer division towards zero, which gives 0 for a divisor of 0
  uniform         `ops.uniform` of a seed at a position
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ruda_compile.ir.sizes import Size

# What each dtype that a kernel can hold is computed in.
COMPUTE_DTYPES = {
    torch.bool: torch.bool,
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32), torch.int32),
    torch.int64: torch.int64,
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float32),
    torch.float64: torch.float64,
}
# A GPU block keeps a row this long in registers. Only such rows have both reductions and column sums.
LONGEST_RESIDENT_ROW = 8192
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
ELEMENTARY_FUNCTIONS = frozenset(
    {"exp", "log", "tanh", "sigmoid", "erf", "sin", "cos", "sqrt", "rsqrt", "pow"}
)


class Access(NamedTuple):
    """The attribute of a load. `columns` is None when `stride` is 0."""

    input: int
    stride: int
    columns: Size | None


class Loop(NamedTuple):
    """The attribute of a reduce or a fold. `combine` is add, minimum or maximum."""

    combine: str
    extent: Size


class Value:
    """One operation. Equal operations in a kernel are one object."""

    __slots__ = ("args", "attribute", "columns", "dtype", "in_fold", "op", "stage")

    def __init__(
        self, op: str, dtype: torch.dtype, args: tuple[Value, ...] = (), attribute: Any = None
    ) -> None:
        self.op, self.dtype, self.args, self.attribute = op, dtype, args, attribute
        # The length of the column loop that the value varies in, or None if the row decides it.
        self.columns: Size | None = attribute if op == "column" else None
        # How many reductions must finish, one after another, before the value is known.
        self.stage: int = 0
        self.in_fold: bool = op == "step"
        if isinstance(attribute, Access):
            self.columns = attribute.columns
        for arg in args:
            self.columns = self.columns if arg.columns is None else arg.columns
            self.stage = max(self.stage, arg.stage)
            self.in_fold |= arg.in_fold
        if op == "reduce":
            self.columns, self.stage = None, self.stage + 1
        elif op == "fold":
            self.in_fold = False


@dataclass(frozen=True)
class Store:
    """`output[base + column] = value` for each of `columns`. With `summed`, the sum over all rows."""

    output: int
    base: Value
    columns: Size
    value: Value
    summed: bool = False


def post_order(roots: Iterable[Value]) -> list[Value]:
    """All that `roots` depend on, each after its arguments."""
    done: dict[Value, None] = {}
    pending = [(root, False) for root in roots][::-1]
    while pending:
        value, expanded = pending.pop()
        if expanded:
            done[value] = None
        elif value not in done:
            pending.append((value, True))
            pending.extend((arg, False) for arg in reversed(value.args))
    return list(done)


def identity(combine: str, dtype: torch.dtype) -> float:
    """What a reduction over nothing gives."""
    if combine == "add":
        return 0
    if dtype.is_floating_point:
        return math.inf if combine == "minimum" else -math.inf
    return torch.iinfo(dtype).max if combine == "minimum" else torch.iinfo(dtype).min


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
