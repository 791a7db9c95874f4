"""Whether statements can share a kernel, and over which rows."""

from collections.abc import Sequence
from typing import NamedTuple

from ruda_compile.fusion.indexing import flatten, typical
from ruda_compile.fusion.statements import FEWEST_USEFUL_COLUMNS, Statement
from ruda_compile.fusion.values import Read
from ruda_compile.ir.loops import LONGEST_RESIDENT_ROW
from ruda_compile.ir.sizes import Size

_MOST_STATEMENTS = 32
_MOST_VALUES = 600
_MOST_COLUMN_SUMS = 4
# A value may be recomputed this often rather than stored.
_MOST_REPEATS = 4


class _Edge(NamedTuple):
    consumer: Statement
    producer: Statement
    read: Read


def shared_rows(members: Sequence[Statement]) -> Size | None:
    """The rows of a kernel that computes `members`, which come in order, or None if there is no good one.

    A member reads another only within its own row, so rows stay independent.
    """
    if len(members) == 1:
        return 0 if members[0].is_empty else members[0].own_rows
    producers = {member.array: member for member in members}
    edges = [
        _Edge(member, producers[read.array], read)
        for member in members
        for read in member.reads
        if read.array in producers
    ]
    if len(members) > _MOST_STATEMENTS or any(member.is_empty for member in members):
        return None
    if any(edge.consumer.form == "fold" or edge.producer.form == "column" for edge in edges):
        return None
    largest = max(members, key=lambda member: (member.fixed_rows is not None, member.typical_size))
    for rows in largest.row_choices:
        if (
            all(member.split(rows) for member in members)
            and _runs_well(members, largest, rows)
            and all(_stays_in_row(edge, rows) for edge in edges)
            and _value_count(members, edges, rows) <= _MOST_VALUES
        ):
            return rows
    return None


def _runs_well(members: Sequence[Statement], largest: Statement, rows: Size) -> bool:
    widths = [typical(member.columns(rows)) for member in members]
    narrowest = min(typical(largest.columns(largest.own_rows)), FEWEST_USEFUL_COLUMNS)
    if typical(largest.columns(rows)) < narrowest:
        return False
    for member, width in zip(members, widths, strict=True):
        if rows != member.own_rows and width > FEWEST_USEFUL_COLUMNS and not member.is_linear(rows):
            return False
    sums = sum(member.form == "column" for member in members)
    reduced = [width for member, width in zip(members, widths, strict=True) if member.form == "row"]
    if not reduced:
        return sums <= _MOST_COLUMN_SUMS
    if sums:
        is_static = all(isinstance(member.columns(rows), int) for member in members)
        return is_static and sums <= _MOST_COLUMN_SUMS and max(widths) <= LONGEST_RESIDENT_ROW
    # A row with a reduction belongs to one thread or block, which must not get a whole tensor to write.
    return max(widths) <= max(_MOST_REPEATS * max(reduced), min(typical(rows) * 16, LONGEST_RESIDENT_ROW))


def _stays_in_row(edge: _Edge, rows: Size) -> bool:
    consumer, producer, read = edge
    if not _is_once_a_row(producer, rows) and consumer.typical_size > _MOST_REPEATS * producer.typical_size:
        return False
    wanted = producer.row_of(read.position, rows, consumer.ranges)
    return wanted == consumer.row_of(consumer.index, rows, consumer.ranges)


def _is_once_a_row(statement: Statement, rows: Size) -> bool:
    return statement.form == "row" or statement.columns(rows) == 1


def _value_count(members: Sequence[Statement], edges: Sequence[_Edge], rows: Size) -> int:
    """An upper estimate: a member that is read at another column is computed again."""
    extra = dict.fromkeys(members, 0)
    for consumer, producer, read in reversed(edges):
        if not _is_once_a_row(producer, rows):
            own = flatten(tuple(consumer.index[dim] for dim in consumer.loops), consumer.sizes)
            extra[producer] += extra[consumer] + (producer.place(read.position) != own)
    return sum((1 + extra[member]) * len(member.values) for member in members)
