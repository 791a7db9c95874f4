"""Lazy tensors: functions from an index to a value."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch
from torch import fx

from ruda_compile.fusion.indexing import Index, Ranges, Shape, typical
from ruda_compile.fusion.values import Builder, Term
from ruda_compile.ir.loops import COMPUTE_DTYPES, Value
from ruda_compile.ir.sizes import Expr, Size, product

Element: TypeAlias = Callable[["Scope", Index], Term]


@dataclass(frozen=True)
class Reduction:
    """Combines an array's element over more dimensions, which follow its own in the element's index.

    The form is "row" when the reduced dimensions become a kernel's columns, "column" when they become its
    rows, and "fold" when each result has a loop of its own.
    """

    form: Literal["row", "column", "fold"]
    combine: str
    shape: Shape


@dataclass(eq=False)
class Array:
    """`element` is None for a buffer. A "pointwise" array reads its inputs at its own index."""

    kind: Literal["buffer", "view", "pointwise", "indexed"]
    shape: Shape
    dtype: torch.dtype
    inputs: Sequence[Array] = ()
    element: Element | None = None
    reduction: Reduction | None = None
    # Roughly the instructions of one element, and how often it evaluates each input.
    work: int = 1
    copies: int = 1
    # The inputs whose elements are each read many times, and not just along the last dimension.
    repeated: Sequence[Array] = ()
    node: fx.Node = field(init=False, repr=False)

    @property
    def is_column_sum(self) -> bool:
        return self.reduction is not None and self.reduction.form == "column"

    def retyped(self, shape: Shape, dtype: torch.dtype) -> Array:
        """The same computation, with a reshaped result that is stored as `dtype`."""
        element, rank = self.element, len(shape)
        assert element is not None

        def reshaped(scope: Scope, index: Index) -> Term:
            return element(scope, scope.ranges.reshape(index[:rank], shape, self.shape) + index[rank:])

        kind = self.kind if shape == self.shape else "indexed"
        return Array(kind, shape, dtype, self.inputs, reshaped, self.reduction, self.work, self.copies)

    @property
    def typical_numel(self) -> int:
        return typical(product(self.shape))

    @property
    def typical_bytes(self) -> int:
        return self.typical_numel * self.dtype.itemsize


class Scope:
    """Evaluates arrays inside one loop nest, down to the `stored` ones. Reads happen only under `mask`."""

    def __init__(self, builder: Builder, ranges: Ranges, stored: Container[Array]) -> None:
        self.builder, self.ranges, self.stored = builder, ranges, stored
        self.mask = builder.true
        self.inlined: dict[tuple[Array, Index, Value], Term] = {}

    def read(self, array: Array, index: Index) -> Term:
        index = tuple(0 if size == 1 else part for part, size in zip(index, array.shape, strict=True))
        if 0 in array.shape or self.mask is self.builder.false:
            return self.number(0, array.dtype)
        if array.element is None or array in self.stored:
            return Term(self.builder, self.builder.read(array, index, self.mask))
        key = array, index, self.mask
        if key not in self.inlined:
            self.inlined[key] = array.element(self, index)
        return self.inlined[key]

    def read_if(self, condition: Term, array: Array, index: Index) -> Term:
        """Where `condition` is false the index may be out of range, and the result means nothing."""
        outer = self.mask
        self.mask = self.builder.apply("and", outer, condition.value)
        result = self.read(array, index)
        self.mask = outer
        return result

    def broadcast(self, array: Array, index: Index) -> Term:
        return self.read(array, index[len(index) - len(array.shape) :])

    def number(self, number: Expr | float, dtype: torch.dtype) -> Term:
        if isinstance(number, Expr):
            return Term(self.builder, self.builder.index(number)).to(dtype)
        return Term(self.builder, self.builder.constant(number, COMPUTE_DTYPES[dtype]))

    def holds(self, size: Size) -> Term:
        """Whether `size` is at least 0."""
        return Term(self.builder, self.builder.holds(size, self.ranges))

    def within(self, part: Size, size: Size) -> Term:
        return self.holds(part) & self.holds(size - 1 - part)


def repeated_inputs(shape: Shape, inputs: Sequence[Array]) -> list[Array]:
    """The inputs that broadcasting to `shape` repeats along a dimension other than the last."""
    rows = product(shape[:-1])
    return [array for array in inputs if product(array.shape[:-1]) != rows]
