"""Joins micro-batches into the batch that one process would be given."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import BatchError
from ruda_compile.ir.batch import batch_size


def joined(batches: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Tensors are concatenated along their first dimension. All else must be the same in each."""
    first, *others = batches
    for other in others:
        if unpaired := first.keys() ^ other.keys():
            raise BatchError(f"only some have {min(unpaired)}. Give all of them the same entries")
    if others and any(key.endswith("cu_seqlens") for key in first):
        raise BatchError("they hold packed documents. Give each document a sequence of its own")
    sizes = [batch_size(batch) for batch in batches]
    return {key: _joined(key, [batch[key] for batch in batches], sizes) for key in first}


def _joined(key: str, values: list[Any], sizes: list[int]) -> Any:
    first = values[0]
    if not all(isinstance(own, Tensor) and own.dim() for own in values):
        if not all(_are_equal(first, own) for own in values):
            raise BatchError(f"they differ in {key}. Give it one value, or one for each sample")
        return first
    if len(forms := {(tuple(own.shape[1:]), own.dtype) for own in values}) > 1:
        found = " and ".join(f"{list(shape)} of {dtype}" for shape, dtype in sorted(forms, key=str)[:2])
        raise BatchError(f"a sample's {key} is {found}. Pad all of them to one shape")
    # As `position_ids` of [1, length] is.
    is_broadcast = max(sizes) > 1 and all(len(own) == 1 and _are_equal(first, own) for own in values)
    return first if is_broadcast else torch.cat([own.to(first.device) for own in values])


def _are_equal(first: Any, other: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(other, Tensor):
        return torch.equal(first, other.to(first.device))
    return type(first) is type(other) and first == other
