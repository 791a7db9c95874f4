"""Rewrites the statements of one kernel in terms of a shared row and column."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

from ruda_compile.fusion.arrays import Array
from ruda_compile.fusion.indexing import (
    COLUMN,
    ROW,
    STEP,
    Ranges,
    coefficient,
    divisions_of,
)
from ruda_compile.fusion.statements import FEWEST_USEFUL_COLUMNS, Statement
from ruda_compile.fusion.values import Builder, Read
from ruda_compile.ir.loops import Loop, Value, identity
from ruda_compile.ir.sizes import Size, symbol, symbol_name

_MOST_PIECES = 6
_MOST_PERIODS = 4
_MOST_PIECED_VALUES = 1500


class Piece(NamedTuple):
    """A range of a row's `columns`, starting at `start`. `column` counts its `length` elements."""

    columns: Size
    start: int
    length: Size
    column: Size


class Write(NamedTuple):
    statement: Statement
    base: Size
    length: Size
    value: Value


class Assembly:
    """The writes of a kernel. Every length of loop has a column variable of its own.

    Rows are cut where a condition on the column changes. The halves of a `cat` then need no masks, and share
    what they have in common.
    """

    def __init__(
        self, members: Sequence[Statement], stored: Collection[Array], rows: Size, builder: Builder
    ) -> None:
        self.rows, self._stored, self._builder = rows, stored, builder
        self._members = {member.array: member for member in members}
        self._row: Size = 0 if rows == 1 else symbol(ROW)
        self._column_names: dict[Size, str] = {}
        self._extents = {ROW: rows, STEP: symbol("any number")}
        self.ranges = Ranges(self._extents)
        self._cuts: dict[Size, set[int]] = {}
        most_pieces = min(_MOST_PIECES, _MOST_PIECED_VALUES // sum(len(member.values) for member in members))
        while True:
            self._found: dict[Size, set[int]] = defaultdict(set)
            self._instances: dict[tuple[Statement, Size, Value], Value] = {}
            self.writes = [
                write for member in members if member.array in stored for write in self._write(member)
            ]
            wanted = {columns: cuts | self._cuts.get(columns, set()) for columns, cuts in self._found.items()}
            finer = self._cuts | {
                columns: cuts for columns, cuts in wanted.items() if len(cuts) < most_pieces
            }
            if finer == self._cuts:
                break
            self._cuts = finer

    def _pieces(self, columns: Size) -> list[Piece]:
        ends: list[Size] = [*sorted(self._cuts.get(columns, ())), columns]
        pieces = []
        for start, end in pairwise([0, *ends]):
            name = self._column_names.setdefault(end - start, f"{COLUMN}{len(self._column_names)}")
            self._extents[name] = end - start
            assert isinstance(start, int)
            pieces.append(Piece(columns, start, end - start, 0 if end - start == 1 else symbol(name)))
        return pieces

    def _write(self, statement: Statement) -> list[Write]:
        if statement.is_empty:
            return [Write(statement, 0, 1, statement.value)]
        writes = []
        for piece in self._pieces(1 if statement.form == "row" else statement.columns(self.rows)):
            column = piece.column + piece.start
            bound = statement.bind(self.rows, self._row, column, self.ranges)
            offset = self.ranges.substitute(statement.offset(statement.index), bound)
            value = self._element(statement, column, self._builder.true, piece)
            writes.append(Write(statement, offset - piece.column, piece.length, value))
        return writes

    def _element(self, statement: Statement, column: Size, mask: Value, piece: Piece) -> Value:
        if statement.form == "row" or statement.columns(self.rows) == 1:
            column, mask = 0, self._builder.true
        elif self.ranges.is_nonnegative(column) and self.ranges.is_nonnegative(
            statement.columns(self.rows) - 1 - column
        ):
            mask = self._builder.true
        key = statement, column, mask
        if key not in self._instances:
            is_reduced = statement.form == "row"
            self._instances[key] = (
                self._reduce(statement) if is_reduced else self._body(statement, column, mask, piece)
            )
        return self._instances[key]

    def _reduce(self, statement: Statement) -> Value:
        builder, reduction = self._builder, statement.array.reduction
        assert reduction is not None
        if statement.columns(self.rows) == 0:
            return builder.constant(identity(reduction.combine, statement.value.dtype), statement.value.dtype)

        def combine(values: Sequence[Value]) -> Value:
            return reduce(lambda left, right: builder.apply(reduction.combine, left, right), values)

        bodies = defaultdict(list)
        for piece in self._pieces(statement.columns(self.rows)):
            bodies[piece.length].append(
                self._body(statement, piece.column + piece.start, builder.true, piece)
            )
        totals = []
        for length, parts in bodies.items():
            body, loop = combine(parts), Loop(reduction.combine, length)
            totals.append(body if length == 1 else builder.make("reduce", body.dtype, (body,), loop))
        return combine(totals)

    def _body(self, statement: Statement, column: Size, mask: Value, piece: Piece) -> Value:
        builder = self._builder
        bound = statement.bind(self.rows, self._row, column, self.ranges)
        new: dict[Value, Value] = {}

        def move(size: Size) -> Size:
            for name in builder.gathered_in([size]):
                bound[name] = builder.variable_for(new[builder.gathered[name]])
            return self.ranges.substitute(size, bound)

        for value in statement.values:
            if value.op == "index":
                new[value] = builder.index(move(value.attribute))
            elif value.op == "holds":
                new[value] = builder.holds(move(value.attribute), self.ranges)
                if new[value].op == "holds":
                    self._cut_at_change(new[value].attribute, piece)
            elif value.op == "read":
                guard = builder.apply("and", mask, new[value.args[0]])
                new[value] = self._read(value, move(statement.address(value.attribute)), move, guard, piece)
            else:
                new[value] = builder.rebuild(value, tuple(new[arg] for arg in value.args))
        return new[statement.value]

    def _read(
        self, value: Value, offset: Size, move: Callable[[Size], Size], mask: Value, piece: Piece
    ) -> Value:
        builder = self._builder
        read: Read = value.attribute
        producer = self._members.get(read.array)
        if producer is None or mask is builder.false:
            self._cut_at_divisions(offset, piece)
            return builder.read(read.array, (offset,), mask)
        column = move(producer.place(read.position)) - self._row * producer.columns(self.rows)
        result = self._element(producer, column, mask, piece)
        # Later kernels see the rounded value, so this one must too.
        return builder.narrow(result, read.array.dtype) if read.array in self._stored else result

    def _cut_at_change(self, condition: Size, piece: Piece) -> None:
        name = symbol_name(piece.column)
        if name is not None:
            slope = coefficient(condition, name)
            level = condition - slope * piece.column
            if isinstance(slope, int) and isinstance(level, int) and slope:
                self._cut(piece, [-(level // slope) if slope > 0 else level // -slope + 1])

    def _cut_at_divisions(self, offset: Size, piece: Piece) -> None:
        name = symbol_name(piece.column)
        for call in divisions_of(offset, name) if name else ():
            level, period = call.left - piece.column, call.right
            if not (isinstance(level, int) and isinstance(period, int) and isinstance(piece.length, int)):
                continue
            if period >= FEWEST_USEFUL_COLUMNS and piece.length <= period * _MOST_PERIODS:
                self._cut(piece, range(-level % period, piece.length, period))

    def _cut(self, piece: Piece, places: Iterable[int]) -> None:
        if isinstance(piece.length, int):
            self._found[piece.columns].update(piece.start + at for at in places if 0 < at < piece.length)
