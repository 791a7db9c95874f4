"""Decides how a model runs a packed batch: in its sequences as they are, or one document to a sequence."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from ruda_compile.batches.packed import Packed
from ruda_compile.batches.validation import is_empty
from ruda_compile.capture.model_copy import ModelCopy
from ruda_compile.capture.positions import PositionReading
from ruda_compile.capture.tasks import Objective
from ruda_compile.errors import CaptureError, DocumentsMixError
from ruda_compile.hf import models
from ruda_compile.hf.models import takes
from ruda_compile.ir.batch import IGNORED_LABEL
from ruda_compile.objectives.losses import CausalLM, CrossEntropyObjective

Made = TypeVar("Made")
_OPTIONAL = ("position_ids", "decoder_position_ids", "decoder_attention_mask")


class Packing:
    """Rows stay packed only where `passes.loss.document_isolation` proves that to be the same."""

    def __init__(self, copy: ModelCopy, objective: Objective | None) -> None:
        self._model = model = copy.model
        self._positions = PositionReading(copy)
        self._mixing: set[Any] = set()
        self._ignored = getattr(objective, "ignore_index", IGNORED_LABEL)
        self._masked = takes(model, "attention_mask")
        self._unread = {key for key in _OPTIONAL if not takes(model, key)}
        self._joinable = (
            models.counts_positions_from_zero(model)
            and takes(model, "position_ids")
            and (objective is None or isinstance(objective, CausalLM))
        )
        # Only a loss that is known to leave padding out may be given any.
        is_ours = type(model).__module__.startswith("ruda_compile.nn")
        known_model = is_ours or models.is_pretrained_or_wraps_one(model)
        built_in = isinstance(objective, CrossEntropyObjective)
        self._paddable = self._masked and (built_in or (objective is None and known_model))

    def documents_of(self, batch: Mapping[str, Any]) -> Packed | None:
        """The batch's documents, if it is packed for this model."""
        return Packed.of(batch, self._positions.marks(batch))

    def parts(
        self, batch: Mapping[str, Any], make: Callable[[Any], Made], empty_too: bool = True
    ) -> Iterator[Made]:
        """What `make` gives for each part of a loss's batch: all of it, or each group of its documents."""
        packed = self.documents_of(batch)
        if is_empty(batch) and not empty_too:
            return
        if packed is None:
            yield make(batch)
        elif together := self.together(packed, "loss", make):
            yield together
        else:
            yield from (make(part) for group, part in self.apart(packed) if empty_too or len(group))

    def together(self, packed: Packed, role: str, make: Callable[[dict[str, Any]], Made]) -> Made | None:
        """What `make` gives for the sequences as they are, or None. A kind that fails is tried once."""
        forms = tuple((key, getattr(value, "dtype", None)) for key, value in packed.entries.items())
        kind = role, self._model.training, forms
        joined = packed.joined(self._ignored) if self._joinable and kind not in self._mixing else None
        try:
            return None if joined is None else make(joined)
        except (DocumentsMixError, CaptureError):
            self._mixing.add(kind)
            return None

    def apart(self, packed: Packed, inference: bool = False) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Groups of documents, and each as a batch. A batch with no documents is one group of none."""
        padded = self._paddable or (inference and self._masked)
        fills = dict.fromkeys(("labels", "shift_labels"), self._ignored)
        fills |= dict.fromkeys(("input_ids", "decoder_input_ids"), models.padding_token(self._model))
        for group in packed.groups(padded, inference and padded) or [torch.zeros(0, dtype=torch.int64)]:
            batch = packed.as_sequences(group, fills, self._masked)
            yield group, {key: value for key, value in batch.items() if key not in self._unread}
