"""Probes how a transformers model reads `position_ids`."""

import sys
from contextlib import suppress
from typing import Any, NoReturn

import torch

from ruda_compile.hf import models
from ruda_compile.support.patches import patched


class _LookedError(BaseException):
    """It is no `Exception`, so that the model's own handlers let it pass."""


def looks_for_documents(model: Any) -> bool:
    """Runs the model on no data, until it makes its causal mask from the positions."""

    def stop(*_: object) -> NoReturn:
        raise _LookedError

    masking = sys.modules.get("transformers.masking_utils")
    if masking is None or model.config.is_encoder_decoder:
        return False
    tokens = torch.zeros(1, 2, dtype=torch.int64, device="meta")
    try:
        with (
            models.traceable(model),
            patched(masking.__name__, find_packed_sequence_indices=stop),
            # It would look for the padding token among the tokens.
            patched(
                "transformers:PreTrainedModel", warn_if_padding_and_no_attention_mask=lambda *_, **__: None
            ),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            # A model that cannot run so is given its positions as they are, and then does what eager does.
            suppress(Exception),
        ):
            model.forward(input_ids=tokens, position_ids=tokens)
    except _LookedError:
        return True
    return False


def is_stock_decoder(model: Any) -> bool:
    if not type(model).__module__.startswith("transformers."):
        return False
    from transformers.models.auto import modeling_auto

    # A family such as RoFormer has a causal form too, but its other heads sit on an encoder.
    causal = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
        - modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    return bool(model.can_generate() or model.config.is_encoder_decoder or model.config.model_type in causal)


def asks_for_flash_attention(model: Any) -> bool:
    return "flash" in str(getattr(models.unwrapped(model).config, "_attn_implementation", ""))
