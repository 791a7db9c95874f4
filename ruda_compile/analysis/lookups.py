"""Which dimension of an operator's first operand each of its indices points into."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

aten = torch.ops.aten

# Each takes (table, dim, index, ...). The first kind has an index of the table's own rank.
BY_ELEMENT = {aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce}
_BY_SLICE = {aten.index_select, aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce}
BAGS = {aten._embedding_bag, aten._embedding_bag_forward_only}
WRITES = {*BY_ELEMENT, *_BY_SLICE, aten.index_put, aten.put} - {aten.gather, aten.index_select}


class Lookup(NamedTuple):
    """`indices` point into the table's `dims`, taken as one. With `wraps`, they may count from the end."""

    indices: Any
    dims: range
    wraps: bool = False


def lookups(kind: Any, args: Sequence[Any], spec: Callable[[Any], Any]) -> list[Lookup]:
    """For a call of the ATen operator `kind`. `spec` gives an operand's `shape` and `dtype`."""
    if kind is aten.embedding or kind in BAGS:
        return [Lookup(args[1], range(1))]
    if kind in (aten.take, aten.put):
        return [Lookup(args[1], range(len(spec(args[0]).shape)), True)]
    if kind in BY_ELEMENT or kind in _BY_SLICE:
        dims = range(len(spec(args[0]).shape))
        return [Lookup(args[2], dims[args[1] :][:1], kind is aten.index_fill)]
    found, dim = [], 0
    for index in args[1] if kind in (aten.index, aten.index_put) else ():
        count = len(spec(index).shape) if index is not None and is_mask(spec(index)) else 1
        found += [] if index is None else [Lookup(index, range(dim, dim + count), True)]
        dim += count
    return found


def is_mask(index: Any) -> bool:
    """Whether an operand of `index` or `index_put` with this spec chooses by truth, not by position."""
    return index.dtype in (torch.bool, torch.uint8)
