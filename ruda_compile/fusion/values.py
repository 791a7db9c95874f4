"""Makes values, sharing equal ones and folding the trivial ones.

Until a kernel is encoded, three operations of its own hold index polynomials:
  index  the polynomial in the attribute
  holds  whether that polynomial is at least 0
  read   an element of an array; the attribute is a `Read`, and the first argument the mask
A polynomial names a gathered value by a variable, and has that value as an argument.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ruda_compile.fusion.indexing import Index, Ranges, variable_name, variables_in
from ruda_compile.ir.loops import COMPARISONS, COMPUTE_DTYPES, Value
from ruda_compile.ir.sizes import Expr, Size, symbol

_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_NEUTRAL = {"mul": 1, "and": True, "or": False}


class Read(NamedTuple):
    array: Any  # an `arrays.Array`, which is itself made of values
    position: Index


class Builder:
    def __init__(self) -> None:
        self._values: dict[tuple[Any, ...], Value] = {}
        self._names: dict[Value, str] = {}
        self.gathered: dict[str, Value] = {}
        self.true, self.false = (self.constant(truth, torch.bool) for truth in (True, False))

    def make(self, op: str, dtype: torch.dtype, args: tuple[Value, ...] = (), attribute: Any = None) -> Value:
        # The text tells -0.0 from 0.0, and makes NaN equal to itself.
        key = op, dtype, args, repr(attribute) if op == "constant" else attribute
        if key not in self._values:
            self._values[key] = Value(op, dtype, args, attribute)
        return self._values[key]

    def constant(self, number: float, dtype: torch.dtype) -> Value:
        if dtype == torch.bool:
            number = bool(number)
        elif dtype.is_floating_point:
            number = ctypes.c_float(number).value if dtype == torch.float32 else float(number)
        else:
            number = (ctypes.c_int32 if dtype == torch.int32 else ctypes.c_int64)(int(number)).value
        return self.make("constant", dtype, (), number)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        if value.op == "constant" and (dtype.is_floating_point or not value.dtype.is_floating_point):
            return self.constant(value.attribute, dtype)
        if dtype == torch.bool:
            return self.apply("ne", value, self.constant(0, value.dtype))
        return self.make("cast", dtype, (value,))

    def narrow(self, value: Value, dtype: torch.dtype) -> Value:
        """`value` as it would be after a trip through memory of `dtype`."""
        if COMPUTE_DTYPES[dtype] == dtype or (value.op == "narrow" and value.attribute == dtype):
            return value
        if value.op == "constant":
            return self.constant(
                torch.tensor(value.attribute, dtype=value.dtype).to(dtype).item(), value.dtype
            )
        return self.make("narrow", value.dtype, (value,), dtype)

    def apply(self, op: str, *args: Value) -> Value:
        """A pointwise operation on values of one dtype, but for the condition of `where`."""
        dtype = args[-1].dtype
        if op == "where":
            if args[0].op == "constant" or args[1] is args[2]:
                return args[2] if args[0] is self.false else args[1]
            return self.make(op, dtype, args)
        if op in COMPARISONS:
            if dtype == torch.bool:
                args = tuple(self.cast(arg, torch.int32) for arg in args)
            return self.make(op, torch.bool, args)
        op = _ON_BOOLS.get(op, op) if dtype == torch.bool else op
        if op == "not" and dtype == torch.bool and args[0].op == "constant":
            return self.constant(not args[0].attribute, dtype)
        if op == "mul" or (op in _NEUTRAL and dtype == torch.bool):
            for known, other in (args, args[::-1]):
                if known.op == "constant" and known.attribute == _NEUTRAL[op]:
                    return other
                if known.op == "constant" and dtype == torch.bool:
                    return known
        return self.make(op, torch.float32 if op == "uniform" else dtype, args)

    def rebuild(self, value: Value, args: tuple[Value, ...]) -> Value:
        """The operation of `value` on other arguments."""
        if value.op == "cast":
            return self.cast(args[0], value.dtype)
        if value.op == "narrow":
            return self.narrow(args[0], value.attribute)
        if args and value.attribute is None:
            return self.apply(value.op, *args)
        return self.make(value.op, value.dtype, args, value.attribute)

    def variable_for(self, value: Value) -> Size:
        """An int64 value as a polynomial."""
        if value.op in ("constant", "index"):
            result: Size = value.attribute
            return result
        if value not in self._names:
            self._names[value] = variable_name(f"g{len(self._names):06}")
            self.gathered[self._names[value]] = value
        return symbol(self._names[value])

    def gathered_in(self, sizes: Iterable[Size]) -> list[str]:
        if not self.gathered:
            return []
        return sorted({name for size in sizes for name in variables_in(size) if name in self.gathered})

    def index(self, size: Size) -> Value:
        if isinstance(size, int):
            return self.constant(size, torch.int64)
        return self.make("index", torch.int64, self._arguments([size]), size)

    def holds(self, size: Size, ranges: Ranges) -> Value:
        size = ranges.coarsen(size)
        if ranges.is_nonnegative(size):
            return self.true
        if ranges.is_nonnegative(-1 - size):
            return self.false
        return self.make("holds", torch.bool, self._arguments([size]), size)

    def read(self, array: Any, position: Index, mask: Value) -> Value:
        dtype = COMPUTE_DTYPES[array.dtype]
        if mask is self.false:
            return self.constant(0, dtype)
        return self.make("read", dtype, (mask, *self._arguments(position)), Read(array, position))

    def _arguments(self, sizes: Iterable[Size]) -> tuple[Value, ...]:
        return tuple(self.gathered[name] for name in self.gathered_in(sizes))


class Term:
    """A value with Python's operators, for writing formulas. Numbers take the dtype of the other side."""

    __slots__ = ("builder", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value

    @property
    def is_float(self) -> bool:
        return self.value.dtype.is_floating_point

    def like(self, other: Term | Expr | float) -> Term:
        if isinstance(other, Term):
            return other
        if isinstance(other, Expr):
            return Term(self.builder, self.builder.index(other)).to(self.value.dtype)
        return Term(self.builder, self.builder.constant(other, self.value.dtype))

    def apply(self, op: str, *others: Term | Expr | float) -> Term:
        values = (self.like(other).value for other in others)
        return Term(self.builder, self.builder.apply(op, self.value, *values))

    def to(self, dtype: torch.dtype) -> Term:
        return Term(self.builder, self.builder.cast(self.value, COMPUTE_DTYPES[dtype]))

    def narrow(self, dtype: torch.dtype) -> Term:
        return Term(self.builder, self.builder.narrow(self.to(dtype).value, dtype))

    def choose(self, chosen: Term, otherwise: Term | float) -> Term:
        return self.apply("where", chosen, chosen.like(otherwise))

    def __add__(self, other: Term | Expr | float) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.apply("sub", other)

    def __mul__(self, other: Term | Expr | float) -> Term:
        return self.apply("mul", other)

    def __truediv__(self, other: Term | Expr | float) -> Term:
        return self.apply("div", other)

    def __lt__(self, other: Term | float) -> Term:
        return self.apply("lt", other)

    def __gt__(self, other: Term | float) -> Term:
        return self.like(other).apply("lt", self)

    def __and__(self, other: Term) -> Term:
        return self.apply("and", other)
