"""Checks the structure of a batch, and splits a step's input into micro-batches."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import BatchError
from ruda_compile.ir.batch import DOCUMENT_STARTS, LOSS_WEIGHTS, batch_size
from ruda_compile.support.timeouts import slow_work


def micro_batches(given: Any, gradients: bool) -> list[dict[str, Any]]:
    single = isinstance(given, Mapping | Tensor | str) or not isinstance(given, Iterable)
    with slow_work(excused=False):  # they may come from the user's data loader
        batches = map(checked_batch, [given] if single else given)
        if not (single or isinstance(given, list | tuple)):
            # It may fill the same tensors again for its next batch.
            batches = map(partial(_each_tensor, torch.clone), batches)
        return list(batches if gradients else map(detached, batches))


def detached(batch: Mapping[str, Any]) -> dict[str, Any]:
    return _each_tensor(Tensor.detach, batch)


def _each_tensor(function: Callable[[Tensor], Tensor], batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: function(value) if isinstance(value, Tensor) else value for key, value in batch.items()}


def divided(batch: Mapping[str, Any], most: int) -> list[dict[str, Any]] | None:
    """In near-equal parts of at most so many samples; None unless every tensor has one entry for each."""
    samples, tensors = (
        batch_size(batch),
        {key: own for key, own in batch.items() if isinstance(own, Tensor) and own.dim()},
    )
    if any(len(own) != samples for own in tensors.values()):
        return None
    pieces = [own.tensor_split(max(-(-samples // most), 1)) for own in tensors.values()]
    return [{**batch, **dict(zip(tensors, part, strict=True))} for part in zip(*pieces, strict=True)]


def as_mapping(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise BatchError(
            f"A batch is a dict of tensors, as model(**batch) takes, not a {type(batch).__name__}."
        )
    if DOCUMENT_STARTS in batch:
        raise BatchError(f"The batch key {DOCUMENT_STARTS!r} is reserved. Mark documents with cu_seqlens.")
    return dict(batch)


def checked_batch(batch: Any) -> dict[str, Any]:
    checked = as_mapping(batch)
    for key, value in checked.items():
        if not isinstance(key, str) or not (
            value is None or isinstance(value, Tensor | bool | int | float | str)
        ):
            raise BatchError(
                f"Batch entry {key!r} is a {type(value).__name__}. Make it a tensor, or leave it out."
            )
        if isinstance(value, Tensor) and (value.is_meta or value.is_nested or value.layout != torch.strided):
            raise BatchError(
                f"Batch entry {key!r} is a meta, nested or sparse tensor. Give a dense one that has values."
            )
    if checked and not any(isinstance(value, Tensor) and value.dim() for value in checked.values()):
        raise BatchError(
            "The batch has no tensor with samples. Give its tensors a first dimension that counts them."
        )
    if checked.get(LOSS_WEIGHTS) is not None:
        _check_weights(checked[LOSS_WEIGHTS], checked.get("labels"))
    return checked


def is_empty(batch: Mapping[str, Any]) -> bool:
    """A pair's source may be empty while its target is not."""
    keys = ("labels", "decoder_input_ids") if "decoder_cu_seqlens" in batch else ("input_ids",)
    tokens = [batch[key] for key in keys if isinstance(batch.get(key), Tensor)]
    return any(not part.numel() for part in tokens) or (batch_size(batch) == 0 and len(keys) == 1)


def _check_weights(weights: Any, labels: Any) -> None:
    if not isinstance(weights, Tensor) or weights.is_complex():
        raise BatchError(f"{LOSS_WEIGHTS} must be a tensor of real numbers with the labels' shape.")
    if isinstance(labels, Tensor):
        soft = labels.is_floating_point() and weights.shape == labels.shape[:-1]
        if weights.shape != labels.shape and not soft:
            raise BatchError(
                f"{LOSS_WEIGHTS} has shape {list(weights.shape)}, but labels has {list(labels.shape)}. "
                "Give one weight for each label."
            )
    values = weights.detach().cpu()
    if len(bad := values[~values.isfinite() | (values < 0)]):
        raise BatchError(
            f"{LOSS_WEIGHTS} holds {bad[0].item()}, but weights must be finite and not negative."
        )
