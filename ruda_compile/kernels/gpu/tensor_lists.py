"""Describes many flat tensors to one launch, by a table of their addresses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ruda_compile.errors import GraphError
from ruda_compile.support.allocator import to_device

Item = TypeVar("Item")

_MOST_ROWS = 1024  # of one launch, whose grid has a limited height


class TensorList(NamedTuple):
    """Each row of `table` has its place in the caller's list, its number of elements, and its addresses."""

    table: Tensor
    like: Tensor
    longest: int
    aligned: int  # 1 if every address is a multiple of 16


def tensor_lists(rows: Sequence[Sequence[Tensor]]) -> Iterator[TensorList]:
    """The tensors of a row are contiguous and alike. Empty ones are left out."""
    entries = []
    for place, tensors in enumerate(rows):
        form = count, _, _, _ = _form(tensors[0])
        if not form[1] or any(_form(own) != form for own in tensors[1:]):
            raise GraphError(f"A GPU kernel needs contiguous tensors that are alike, and got {form}.")
        if count:
            addresses = [own.data_ptr() for own in tensors]
            aligned = int(not any(address % 16 for address in addresses))
            entries.append(((aligned, *form[2:]), [place, count, *addresses]))
    for alike in by_kind(entries, lambda entry: entry[0]):
        for start in range(0, len(alike), _MOST_ROWS):
            table = [row for _, row in alike[start : start + _MOST_ROWS]]
            like, longest = rows[table[0][0]][0], max(row[1] for row in table)
            placed = to_device(torch.tensor(table, device="cpu"), like.device)
            yield TensorList(placed, like, longest, alike[0][0][0])


def by_kind(items: Iterable[Item], kind: Callable[[Item], Iterable[object]]) -> Iterable[list[Item]]:
    groups: dict[object, list[Item]] = {}
    for item in items:
        groups.setdefault(tuple(kind(item)), []).append(item)
    return groups.values()


def _form(tensor: Tensor) -> tuple[int, bool, torch.dtype, torch.device]:
    return tensor.numel(), tensor.is_contiguous(), tensor.dtype, tensor.device
