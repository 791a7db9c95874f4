"""The form of a batch: its keys, dtypes and symbolic shapes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ruda_compile.ir.sizes import Size, evaluate, symbol, terms_of
from ruda_compile.ir.specs import TensorSpec

IGNORED_LABEL = -100
LOSS_WEIGHTS = "loss_weights"
# int32, for each token of a packed sample: where its document starts. The model never sees this entry.
DOCUMENT_STARTS = "document starts"
# How the symbols begin that count entries which the samples choose by their values, as a mask does.
COUNTED = "rows_chosen"
# The names that processors give to images, videos and sounds, and to what describes them.
MEDIA_KEY = re.compile(r"pixel|image|video|audio|feature|grid|patch|spatial|target_sizes|aspect_ratio|vision")
_NO_MEDIA: Mapping[str, int] = MappingProxyType({})


def batch_size(batch: Mapping[str, Any]) -> int:
    """The first dimension of the main tensor: `input_ids`, or else the first tensor that has one."""
    tensors = [batch.get("input_ids"), *batch.values()]
    return next((len(value) for value in tensors if isinstance(value, Tensor) and value.dim()), 0)


def is_batch_symbol(name: str) -> bool:
    """Whether `BatchForm` gives this name to a first dimension, or it is `COUNTED`."""
    return name.startswith(("batch", "rows"))


@dataclass(frozen=True)
class Number:
    """Any value of this type."""

    kind: type


@dataclass(frozen=True)
class BatchForm:
    """A `TensorSpec` for each tensor, and a `Number` or the value itself for each other entry."""

    entries: dict[str, Any]
    # The keys of the tensors that need a gradient.
    differentiable: frozenset[str] = frozenset()

    @staticmethod
    def of(
        batch: Mapping[str, Any], media: Mapping[str, int] = _NO_MEDIA
    ) -> tuple[BatchForm, dict[str, int]]:
        """The most general form that is worth trying, and its symbols' values in `batch`.

        Equal sizes at one position share a symbol. A size of 1 may broadcast, so it stays 1 unless it counts
        the samples. Each of the `media` has one symbol of its own, which counts groups of so many rows.
        """
        names: dict[tuple[int | str, int], str] = {(0, batch_size(batch)): "batch"}

        def size(key: str, position: int, value: int) -> Size:
            if position if key in media else value == 1 and (position, value) not in names:
                return value
            stem, unit = ("rows", "length", "size")[min(position, 2)], media.get(key, 1)
            taken = sum(name.startswith(stem) for name in names.values())
            place = key if key in media else position, value // unit
            return unit * symbol(names.setdefault(place, f"{stem}_{taken + 1}" if taken else stem))

        entries = {
            key: TensorSpec(tuple(size(key, *pair) for pair in enumerate(value.shape)), value.dtype)
            if isinstance(value, Tensor)
            else value
            for key, value in batch.items()
        }
        return BatchForm(entries, _needing_gradients(batch)), {
            name: value for (_, value), name in names.items()
        }

    def places(self) -> dict[str, tuple[str, int, int]]:
        """For each symbol: an entry, a dimension whose size is a multiple of it, and that factor."""
        return {
            name: (key, dim, factor)
            for key, entry in self.entries.items()
            for dim, size in enumerate(getattr(entry, "shape", ()))
            for name, factor in _multiple(size)
        }

    def bind(self, batch: Mapping[str, Any]) -> dict[str, int] | None:
        """The symbols' values if `batch` has this form."""
        if batch.keys() != self.entries.keys() or _needing_gradients(batch) != self.differentiable:
            return None
        pairs: list[tuple[Size, int]] = []
        for key, entry in self.entries.items():
            value = batch[key]
            if isinstance(entry, Number):
                if type(value) is not entry.kind:
                    return None
            elif not isinstance(entry, TensorSpec):
                if type(value) is not type(entry) or value != entry:
                    return None
            elif isinstance(value, Tensor) and value.dtype == entry.dtype and value.dim() == len(entry.shape):
                pairs += zip(entry.shape, value.shape, strict=True)
            else:
                return None
        sizes = {name: actual // factor for size, actual in pairs for name, factor in _multiple(size)}
        return sizes if all(evaluate(size, sizes.__getitem__) == actual for size, actual in pairs) else None

    def contrast(self, batch: Mapping[str, Any]) -> str:
        """Why `batch` does not have this form, in words."""
        ours = {key: entry for key, entry in self.entries.items() if isinstance(entry, TensorSpec)}
        theirs = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
        found = [f"it lacks {key}" for key in ours if key not in theirs]
        found += [f"it adds {key}" for key in batch if key not in self.entries]
        found += [
            f"{key} is {value.dtype}, not {ours[key].dtype}"
            for key, value in theirs.items()
            if key in ours and value.dtype != ours[key].dtype
        ]
        shapes = ", ".join(f"{key} {list(value.shape)}" for key, value in theirs.items())
        return "; ".join([*found, f"its shapes are {shapes}"])


def outline_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    """All that a trace takes from a batch, as JSON."""
    return {
        key: [list(value.shape), str(value.dtype).removeprefix("torch."), value.requires_grad]
        if isinstance(value, Tensor)
        else value
        for key, value in batch.items()
    }


def stand_in_for(outline: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: torch.empty(entry[0], dtype=getattr(torch, entry[1]), device="meta", requires_grad=entry[2])
        if isinstance(entry, list)
        else entry
        for key, entry in outline.items()
    }


def _needing_gradients(batch: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(key for key, value in batch.items() if isinstance(value, Tensor) and value.requires_grad)


def _multiple(size: Size) -> list[tuple[str, int]]:
    """The symbol and the factor, if the size is no more than that."""
    terms = terms_of(size)
    if len(terms) != 1 or len(terms[0][0]) != 1 or not isinstance(name := terms[0][0][0], str):
        return []
    return [(name, terms[0][1])]
