"""Finds out whether a model takes `position_ids` that restart for the starts of packed documents."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from ruda_compile.batches.packed import Marks
from ruda_compile.capture.model_copy import ModelCopy
from ruda_compile.capture.python_state import Snapshot
from ruda_compile.capture.slots import Walk
from ruda_compile.hf import models
from ruda_compile.hf.models import takes
from ruda_compile.hf.positions import asks_for_flash_attention, is_stock_decoder, looks_for_documents


class PositionReading:
    def __init__(self, copy: ModelCopy) -> None:
        self._copy, self._model = copy, copy.model

    def marks(self, batch: Mapping[str, Any]) -> Marks:
        """What in this batch's positions begins a document."""
        if batch.get("position_ids") is None and batch.get("decoder_position_ids") is None:
            return "nothing"
        if self._marks != "breaks":
            return self._marks
        # transformers reads them only without a cache or a mask, and flash attention drops a full mask.
        mask, flash = batch.get("attention_mask"), asks_for_flash_attention(self._model)
        unmasked = mask is None or (flash and isinstance(mask, Tensor) and bool(mask.all()))
        return "breaks" if unmasked and batch.get("past_key_values") is None else "nothing"

    @cached_property
    def _marks(self) -> Marks:
        inner: Any = models.unwrapped(self._model)
        if type(inner).__module__.startswith("ruda_compile.nn"):
            return "restarts"
        if not models.is_pretrained_or_wraps_one(inner):
            return "nothing"
        with self._copy.weightless():
            before = Snapshot(Walk(inner, {}, None))
            try:
                if looks_for_documents(inner):
                    return "breaks"
            finally:
                before.restore()
        # Positions can mean nothing else to a decoder that does not take them.
        unread = not takes(inner, "position_ids") and not takes(inner, "decoder_position_ids")
        return "restarts" if unread and is_stock_decoder(inner) else "nothing"
