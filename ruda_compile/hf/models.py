"""transformers' model switches, recorded outputs and KV cache counters."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.hf import models
from ruda_compile.hf.attention import plain_attention
from ruda_compile.hf.bare import is_pretrained
from ruda_compile.hf.indexers import indexers_sample_by_sample
from ruda_compile.hf.reversible import ordinary_layers
from ruda_compile.support.patches import replaced

_RECORDS_OUTPUTS = "transformers.utils.output_capturing"

# Attributes of a key-value cache that grow with each token.
CACHE_COUNTERS = frozenset({"cumulative_length"})


@contextmanager
def traceable(model: nn.Module) -> Iterator[None]:
    """Turn off what only costs time in a compiled step."""
    with ExitStack() as stack:
        parts = _pretrained_models(model)
        for config in {id(part.config): part.config for part in parts}.values():
            if getattr(config, "use_cache", False):
                stack.enter_context(replaced(config, "use_cache", False))
        stack.enter_context(plain_attention(model))
        stack.enter_context(indexers_sample_by_sample(parts))
        stack.enter_context(ordinary_layers(model))
        for module in model.modules() if parts else ():
            if getattr(module, "gradient_checkpointing", False):
                stack.enter_context(replaced(module, "gradient_checkpointing", False))
        for part in parts:
            # Without one, transformers warns and takes this.
            if getattr(part, "loss_type", "") is None:
                stack.enter_context(replaced(part, "loss_type", "ForCausalLM"))
        yield


def implied_inputs(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The balancing loss counts tokens in Python unless it has a mask, which would fix the batch's size."""
    asked, tokens = batch.get("output_router_logits"), batch.get("input_ids")
    if asked is None:
        asked = any(getattr(part.config, "output_router_logits", False) for part in _pretrained_models(model))
    if asked and tokens is not None and batch.get("attention_mask") is None:
        return {"attention_mask": torch.ones_like(tokens)}
    return {}


def recorded_outputs() -> dict[str, list[Any]]:
    """The lists to which transformers' hooks are adding hidden states, router logits and the like."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collected = capturing and capturing._active_collector.get()
    return {key: found for key, found in (collected or {}).items() if isinstance(found, list)}


def unwrapped(model: Any) -> nn.Module:
    """The model inside a peft wrapper."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def is_pretrained_or_wraps_one(model: nn.Module) -> bool:
    return is_pretrained(unwrapped(model))


def counts_positions_from_zero(model: nn.Module) -> bool:
    """RoBERTa and its kin start theirs after the padding token's id."""
    own_rule = any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules())
    return is_pretrained_or_wraps_one(model) and not own_rule


def padding_token(model: nn.Module) -> int:
    token = getattr(getattr(unwrapped(model), "config", None), "pad_token_id", None)
    return token if isinstance(token, int) and token >= 0 else 0


def encoder_of(model: nn.Module) -> Any:
    inner: Any = unwrapped(model)
    return inner.get_encoder() if is_pretrained(inner) and inner.config.is_encoder_decoder else None


def as_encoder_output(value: Any) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=value) if isinstance(value, Tensor) else value


def shortcuts() -> list[CodeType]:
    """transformers' attention drops the causal flag for one token, which is the same result."""
    module = sys.modules.get("transformers.integrations.sdpa_attention")
    return [module.sdpa_attention_forward.__code__] if module else []


def files_of(model: nn.Module) -> list[dict[str, Any]]:
    """The globals of transformers' files that define the model's parts."""
    names = {kind.__module__ for part in set(map(type, model.modules())) for kind in part.__mro__}
    return [vars(sys.modules[name]) for name in sorted(names) if name.startswith("transformers.models.")]


def _pretrained_models(model: nn.Module) -> list[Any]:
    return list(filter(is_pretrained, model.modules()))


def is_bookkeeping(key: Any, value: Any) -> bool:
    """transformers hooks a model at the first call that asks for hidden states or the like.

    With `_use_kernels`, each `train` or `eval` would put hub kernels into a copy, or fail on its device.
    """
    return key in ("_output_capturing_hooks_installed", "_use_kernels") or (
        callable(value) and getattr(value, "__module__", None) == _RECORDS_OUTPUTS
    )


def takes(model: nn.Module, keyword: str) -> bool:
    """Whether the forward names this argument."""
    return keyword in inspect.signature(models.unwrapped(model).forward).parameters
