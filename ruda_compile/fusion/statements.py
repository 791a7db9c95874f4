"""A statement is the loop nest that computes one stored array."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ruda_compile.fusion.arrays import Array, Scope
from ruda_compile.fusion.indexing import (
    COLUMN,
    STEP,
    Index,
    Ranges,
    Shape,
    coefficient,
    divisions_of,
    flatten,
    is_multiple,
    static_ratio,
    typical,
    variable_name,
)
from ruda_compile.fusion.values import Builder, Read
from ruda_compile.ir.loops import Loop, post_order
from ruda_compile.ir.sizes import Size, product, symbol

# Fewer columns than this do not fill a vector.
FEWEST_USEFUL_COLUMNS = 8


class Split(NamedTuple):
    """The first `depth` loops make the rows, except that `inner` steps of the last one go to the columns."""

    depth: int
    inner: int
    columns: Size


class Statement:
    """Dimension d of the array, and then of what it reduces, is counted by the variable `%d`."""

    def __init__(
        self, array: Array, required: bool, earlier: Mapping[Array, Statement], builder: Builder
    ) -> None:
        self.array, self.required, self._earlier = array, required, earlier
        self.number = len(earlier)
        self.is_empty = 0 in array.shape
        reduction = None if self.is_empty else array.reduction
        self.form = reduction.form if reduction else None
        self.shape = array.shape + (reduction.shape if reduction and self.form != "fold" else ())
        self.index: Index = tuple(
            0 if size == 1 else symbol(variable_name(dim)) for dim, size in enumerate(self.shape)
        )
        self._evaluate(builder)
        self._order_loops()
        self._splits: dict[Size, Split | None] = {}
        self._linear: dict[Size, bool] = {}

    def _evaluate(self, builder: Builder) -> None:
        array, index = self.array, self.index
        extents = {variable_name(dim): size for dim, size in enumerate(self.shape)}
        folded = array.reduction if self.form == "fold" else None
        self.ranges = Ranges(extents | ({STEP: product(folded.shape)} if folded else {}))
        scope = Scope(builder, self.ranges, self._earlier)
        if folded:
            index += self.ranges.unflatten(symbol(STEP), folded.shape)
        element = None if self.is_empty else array.element
        self.value = (element(scope, index) if element else scope.number(0, array.dtype)).value
        if folded:
            loop = Loop(folded.combine, product(folded.shape))
            self.value = builder.make("fold", self.value.dtype, (self.value,), loop)
        self.values = post_order([self.value])
        self.reads: list[Read] = list(dict.fromkeys(v.attribute for v in self.values if v.op == "read"))

    def _order_loops(self) -> None:
        """Rows follow the memory order of the largest input, so that a permute splits no kernel."""
        rank = len(self.array.shape)
        own, reduced = (
            [dim for dim in dims if self.shape[dim] != 1]
            for dims in (range(rank), range(rank, len(self.shape)))
        )
        # Whatever runs along a row must stay in the order of the result.
        if self.form == "column":
            outer, inner = self._in_memory_order(reduced), own
        elif self.form == "row":
            outer, inner = self._in_memory_order(own), reduced
        else:
            outer = self._in_memory_order([dim for dim in own if dim != rank - 1])
            inner = own[len(outer) :]
        self.loops = outer + inner
        self.sizes: Shape = tuple(self.shape[dim] for dim in self.loops)
        self.typical_size = typical(product(self.sizes))
        self.order = [dim for dim in self.loops if dim < rank]
        is_fixed = self.form in ("row", "column")
        self.fixed_rows = product(self.sizes[: len(outer)]) if is_fixed else None
        scattered = self.required and self.order != own
        self._least_depth = len(outer) if is_fixed or scattered else 0

    def _in_memory_order(self, dims: list[int]) -> list[int]:
        if len(dims) < 2:
            return dims
        for read in sorted(self.reads, key=lambda read: -read.array.typical_numel):
            producer = self._earlier.get(read.array)
            place = producer.place(read.position) if producer else self.address(read)
            strides = {dim: abs(typical(coefficient(place, variable_name(dim)))) for dim in dims}
            if all(strides.values()):
                return sorted(dims, key=lambda dim: -strides[dim])
        return dims

    @property
    def stored_shape(self) -> Shape:
        """An array that only kernels read is stored in the order it is computed in."""
        return self.array.shape if self.required else tuple(self.shape[dim] for dim in self.order)

    def place(self, index: Index) -> Size:
        """How many elements are computed before this one."""
        return flatten(tuple(index[dim] for dim in self.order), tuple(self.shape[dim] for dim in self.order))

    def offset(self, index: Index) -> Size:
        return (
            flatten(index[: len(self.array.shape)], self.array.shape) if self.required else self.place(index)
        )

    def address(self, read: Read) -> Size:
        producer = self._earlier.get(read.array)
        return producer.offset(read.position) if producer else flatten(read.position, read.array.shape)

    def split(self, rows: Size) -> Split | None:
        if rows not in self._splits:
            self._splits[rows] = self._find_split(rows)
        return self._splits[rows]

    def _find_split(self, rows: Size) -> Split | None:
        if self.fixed_rows not in (None, rows):
            return None
        for depth in range(self._least_depth, len(self.sizes) + 1):
            covered = product(self.sizes[:depth])
            inner = 1 if covered == rows else static_ratio(covered, rows)
            divisible = inner and depth > self._least_depth and is_multiple(self.sizes[depth - 1], inner)
            if inner and (inner == 1 or divisible):
                return Split(depth, inner, inner * product(self.sizes[depth:]))
        return None

    def columns(self, rows: Size) -> Size:
        return self._split(rows).columns

    def row_of(self, index: Index, rows: Size, ranges: Ranges) -> Size:
        depth, inner, _ = self._split(rows)
        return ranges.divide(
            flatten(tuple(index[dim] for dim in self.loops[:depth]), self.sizes[:depth]), inner
        )

    def bind(self, rows: Size, row: Size, column: Size, ranges: Ranges) -> dict[str, Size]:
        """The statement's variables at a row and a column."""
        depth, inner, _ = self._split(rows)
        shared, *rest = ranges.unflatten(column, (inner, *self.sizes[depth:]))
        outer: list[Size] = []
        if depth:
            outer += ranges.unflatten(row, (*self.sizes[: depth - 1], self.sizes[depth - 1] // inner))
            outer[-1] = outer[-1] * inner + shared
        return {variable_name(dim): part for dim, part in zip(self.loops, outer + rest, strict=True)}

    def _split(self, rows: Size) -> Split:
        split = self.split(rows)
        assert split is not None
        return split

    def is_linear(self, rows: Size) -> bool:
        """Whether no index divides the column, so that memory is read with constant strides."""
        if rows not in self._linear:
            ranges = Ranges({COLUMN: self.columns(rows)})
            bound = self.bind(rows, 0, symbol(COLUMN), ranges)
            moved = (ranges.substitute(size, bound) for size in self._polynomials)
            self._linear[rows] = not any(divisions_of(size, COLUMN) for size in moved)
        return self._linear[rows]

    @cached_property
    def _polynomials(self) -> list[Size]:
        plain = (value.attribute for value in self.values if value.op in ("index", "holds"))
        return list(dict.fromkeys((*map(self.address, self.reads), *plain)))

    @cached_property
    def row_choices(self) -> list[Size]:
        """The numbers of rows that the loops can be split into, fewest first."""
        if self.fixed_rows is not None:
            return [self.fixed_rows]
        choices = [product(self.sizes[:depth]) for depth in range(self._least_depth, len(self.sizes) + 1)]
        if len(choices) > 1:
            calls = (
                call
                for size in self._polynomials
                for call in divisions_of(size, variable_name(self.loops[-1]))
            )
            divisors = {call.right for call in calls if isinstance(call.right, int)}
            useful = (n for n in divisors if n >= FEWEST_USEFUL_COLUMNS and is_multiple(self.sizes[-1], n))
            choices[-1:-1] = [choices[-1] // divisor for divisor in sorted(useful, reverse=True)]
        return choices

    @cached_property
    def own_rows(self) -> Size:
        """The best split for the statement alone: the longest rows that are linear, or else its last loop."""
        choices = self.row_choices[:-1] or self.row_choices
        fallback = product(self.sizes[:-1]) if len(self.row_choices) > 1 else choices[0]
        return next(filter(self.is_linear, choices), fallback)


def build_statements(
    stored: Sequence[Array], required: Collection[Array], builder: Builder
) -> dict[Array, Statement]:
    statements: dict[Array, Statement] = {}
    for array in stored:
        statements[array] = Statement(array, array in required, statements, builder)
    return statements
