"""What is particular to transformers: its masks, its switches and its folders."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType
from typing import Any
from unittest import mock

from torch import Tensor, nn

from ruda_compile import ops
from ruda_compile.errors import UnsupportedError


@contextmanager
def traceable(model: nn.Module, batch: Mapping[str, Any]) -> Iterator[None]:
    """Turn off what only costs time in a compiled step, and keep causal masks recognisable."""
    with ExitStack() as stack:
        parts = _pretrained_models(model)
        for config in {id(part.config): part.config for part in parts}.values():
            _refuse_balancing_loss(config, batch)
            if getattr(config, "use_cache", False):
                stack.enter_context(mock.patch.object(config, "use_cache", False))
            if config._attn_implementation not in ("eager", "sdpa", None):
                stack.enter_context(mock.patch.object(config, "_attn_implementation_internal", "sdpa"))
        for module in model.modules() if parts else ():
            if getattr(module, "gradient_checkpointing", False):
                stack.enter_context(mock.patch.object(module, "gradient_checkpointing", False))
        if parts:
            from transformers import masking_utils

            stack.enter_context(_whole_causal_masks(masking_utils))
            if "position_ids" not in batch:
                # The model's own positions never restart; it cannot see that while it is traced.
                stack.enter_context(
                    mock.patch.object(masking_utils, "find_packed_sequence_indices", _nothing)
                )
        yield


def shortcuts() -> list[CodeType]:
    """transformers' attention drops the causal flag for one token, which is the same result."""
    module = sys.modules.get("transformers.integrations.sdpa_attention")
    return [module.sdpa_attention_forward.__code__] if module else []


def save_pretrained(model: Any, state: dict[str, Tensor], path: Path) -> None:
    model.save_pretrained(path, state_dict=state)


def can_save_pretrained(model: nn.Module) -> bool:
    return model in _pretrained_models(model)


def _nothing(*_: object) -> None:
    return None


def _pretrained_models(model: nn.Module) -> list[Any]:
    modeling = sys.modules.get("transformers.modeling_utils")
    return [part for part in model.modules() if modeling and isinstance(part, modeling.PreTrainedModel)]


def _refuse_balancing_loss(config: Any, batch: Mapping[str, Any]) -> None:
    asked = batch.get("output_router_logits")
    if getattr(config, "output_router_logits", False) if asked is None else asked:
        raise UnsupportedError(
            "The load-balancing loss (output_router_logits=True) is not supported yet: taken rank by "
            "rank, it would change with the mesh. Set output_router_logits=False."
        )


@contextmanager
def _whole_causal_masks(masking_utils: Any) -> Iterator[None]:
    registry = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    dense_mask = registry["sdpa"]

    def mask(*args: Any, **options: Any) -> Any:
        key_mask, length = options.get("attention_mask"), options.get("q_length")
        plain = (
            options.get("mask_function") is masking_utils.causal_mask_function
            and all(isinstance(options.get(key, 0), int) and not options.get(key) for key in _OFFSETS)
            and options["kv_length"] == length
            and (key_mask is None or key_mask.shape[1] == length)
        )
        if not plain:
            return dense_mask(*args, **options)
        padding = None if key_mask is None else ops.padding_mask(key_mask)
        return ops.causal_mask(options["batch_size"], length, key_mask, padding)

    registry["sdpa"] = mask
    try:
        yield
    finally:
        del registry["sdpa"]


_OFFSETS = ("q_offset", "kv_offset")
