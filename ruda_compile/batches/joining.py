"""Joins micro-batches into the batch that one process would be given."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import BatchError
from ruda_compile.ir.batch import MEDIA_KEY, batch_size

AMBIGUOUS = (
    "{} is the same in every micro-batch, so it may be one table and not more samples. Keep a table in a "
    "buffer of the model"
)


def is_table(value: Any, batch: Mapping[str, Any]) -> bool:
    """Whether it may be rows of their own, such as hard negatives, or a table, such as prototypes."""
    is_floating = isinstance(value, Tensor) and value.is_floating_point()
    return is_floating and value.dim() > 0 and len(value) not in (1, batch_size(batch))


def joined(batches: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Tensors are concatenated along their first dimension. All else must be the same in each."""
    first, *others = batches
    every = {key: value for batch in reversed(batches) for key, value in batch.items()}
    # Only some samples may have images.
    media = {key for key, own in every.items() if isinstance(own, Tensor) and MEDIA_KEY.search(key)}
    lacking = {key for key in media if "input_ids" in first and any(key not in own for own in batches)}
    for other in others:
        if unpaired := (first.keys() ^ other.keys()) - lacking:
            raise BatchError(f"only some have {min(unpaired)}. Give all of them the same entries")
    if others and any(key.endswith("cu_seqlens") for key in first):
        raise BatchError("they hold packed documents. Give each document a sequence of its own")
    same = {key for key in first.keys() - lacking if all(_are_equal(first[key], own[key]) for own in others)}
    for key in same if len(same) < len(first) else ():
        if is_table(first[key], first):
            raise BatchError(AMBIGUOUS.format(key))
    return {
        key: value
        if key in same and _is_broadcast(value, batches)
        else _concatenated(key, [batch[key] for batch in batches if key in batch])
        for key, value in {**first, **every}.items()
    }


def _is_broadcast(value: Any, batches: Sequence[Mapping[str, Any]]) -> bool:
    """As a setting is, or `position_ids` of [1, length]. The size of one image, [1, 3], is not."""
    if not isinstance(value, Tensor) or not value.dim():
        return True
    shapes = (own.shape for batch in batches for own in batch.values() if isinstance(own, Tensor))
    most = max(map(batch_size, batches))
    lengths = {shape[1:2] for shape in shapes if shape[:1] == (most,)}
    return len(value) == 1 < most and (value.numel() == 1 or value.shape[1:2] in lengths)


def _concatenated(key: str, values: list[Any]) -> Tensor:
    if not all(isinstance(own, Tensor) and own.dim() for own in values):
        raise BatchError(f"they differ in {key}. Give it one value, or one for each sample")
    if len(forms := {(tuple(own.shape[1:]), own.dtype) for own in values}) > 1:
        found = " and ".join(f"{list(shape)} of {dtype}" for shape, dtype in sorted(forms, key=str)[:2])
        raise BatchError(f"a sample's {key} is {found}. Pad all of them to one shape")
    return torch.cat([own.to(values[0].device) for own in values])


def _are_equal(first: Any, other: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(other, Tensor):
        return torch.equal(first, other.to(first.device))
    return type(first) is type(other) and first == other
