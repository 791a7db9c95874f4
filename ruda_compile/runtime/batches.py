"""What must hold for any batch, whatever the model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import BatchError, UnsupportedError
from ruda_compile.ir.batch import row_count

_PACKING_KEYS = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k")
_PACKED = "Packed documents ({}) are not supported yet. Give each document its own padded row."


def micro_batches(window: Any) -> list[dict[str, Any]]:
    single = isinstance(window, Mapping | Tensor | str) or not isinstance(window, Iterable)
    return [checked_batch(batch) for batch in ([window] if single else window)]


def checked_batch(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise BatchError(
            f"A batch is a dict of tensors, as model(**batch) takes, not a {type(batch).__name__}."
        )
    for key, value in batch.items():
        if not isinstance(key, str) or not (
            value is None or isinstance(value, Tensor | bool | int | float | str)
        ):
            raise BatchError(
                f"Batch entry {key!r} is a {type(value).__name__}. Make it a tensor, or leave it out."
            )
        if key in _PACKING_KEYS and value is not None:
            raise UnsupportedError(_PACKED.format(key))
    if batch.get("loss_weights") is not None:
        raise UnsupportedError(
            "Per-token loss_weights are not supported yet. Set labels to -100 to drop tokens."
        )
    if batch and not any(isinstance(value, Tensor) and value.dim() for value in batch.values()):
        raise BatchError(
            "The batch has no tensor with rows. Give its tensors a first dimension that counts them."
        )
    if _positions_restart(batch):
        raise UnsupportedError(_PACKED.format("position_ids that restart"))
    return dict(batch)


def is_empty(batch: Mapping[str, Any]) -> bool:
    tokens = batch.get("input_ids")
    return row_count(batch) == 0 or (isinstance(tokens, Tensor) and tokens.numel() == 0)


def _positions_restart(batch: Mapping[str, Any]) -> bool:
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if not isinstance(positions, Tensor) or positions.dim() != 2 or not positions.numel():
        return False
    positions = positions.cpu()
    fits = isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape[1] == positions.shape[1]
    fits = fits and len(positions) in (1, len(mask))  # type: ignore[arg-type]
    # Collators fill the positions of padding with anything.
    visible = mask.cpu() != 0 if fits else torch.ones_like(positions, dtype=torch.bool)  # type: ignore[union-attr]
    highest = torch.where(visible, positions, -1).cummax(1).values
    return bool((visible[:, 1:] & (positions[:, 1:] <= highest[:, :-1])).any())
