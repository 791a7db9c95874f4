"""Finds out whether a model takes `position_ids` that restart for the starts of packed documents."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor

from ruda_compile.capture import huggingface
from ruda_compile.capture.model_copy import ModelCopy
from ruda_compile.capture.python_state import Snapshot
from ruda_compile.capture.slots import Walk
from ruda_compile.capture.tasks import takes
from ruda_compile.runtime.documents import Marks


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
        mask, config = batch.get("attention_mask"), huggingface.unwrapped(self._model).config
        flash = "flash" in str(getattr(config, "_attn_implementation", ""))
        unmasked = mask is None or (flash and isinstance(mask, Tensor) and bool(mask.all()))
        return "breaks" if unmasked and batch.get("past_key_values") is None else "nothing"

    @cached_property
    def _marks(self) -> Marks:
        inner: Any = huggingface.unwrapped(self._model)
        library = type(inner).__module__
        if library.startswith("ruda_compile.nn"):
            return "restarts"
        if not huggingface.is_pretrained_or_wraps_one(inner):
            return "nothing"
        with self._copy.weightless():
            if _looks_for_documents(inner):
                return "breaks"
        # Positions can mean nothing else to a decoder that does not take them.
        unread = not takes(inner, "position_ids") and not takes(inner, "decoder_position_ids")
        return "restarts" if unread and library.startswith("transformers.") and _decodes(inner) else "nothing"


class _LookedError(BaseException):
    """It is no `Exception`, so that the model's own handlers let it pass."""


def _looks_for_documents(model: Any) -> bool:
    """Runs the model on no data, until it makes its causal mask from the positions."""

    def stop(*_: object) -> NoReturn:
        raise _LookedError

    masking = sys.modules.get("transformers.masking_utils")
    if masking is None or model.config.is_encoder_decoder:
        return False
    tokens = torch.zeros(1, 2, dtype=torch.int64, device="meta")
    before = Snapshot(Walk(model, {}, None))
    try:
        with (
            huggingface.traceable(model),
            mock.patch.object(masking, "find_packed_sequence_indices", stop),
            # It would look for the padding token among the tokens.
            mock.patch("transformers.PreTrainedModel.warn_if_padding_and_no_attention_mask"),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            # A model that cannot run so is given its positions as they are, and then does what eager does.
            suppress(Exception),
        ):
            model.forward(input_ids=tokens, position_ids=tokens)
    except _LookedError:
        return True
    finally:
        before.restore()
    return False


def _decodes(model: Any) -> bool:
    from transformers.models.auto import modeling_auto

    # A family such as RoFormer has a causal form too, but its other heads sit on an encoder.
    causal = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
        - modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    return bool(model.can_generate() or model.config.is_encoder_decoder or model.config.model_type in causal)
