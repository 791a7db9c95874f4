"""Reads a model's conventions from its layers: position limit, padding side and label shift."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ruda_compile.hf.bare import is_pretrained
from ruda_compile.hf.models import unwrapped

_SPARED = re.compile(r"(bias(\.weight)?|A_log)$")
_POSITION_SETTINGS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def text_setting(config: Any, name: str) -> int | None:
    """A size from the configuration. A plain module may have neither."""
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    value = getattr(config, name, None)
    return value if isinstance(value, int) and value > 0 else None


def position_limit(model: nn.Module) -> int | None:
    config = getattr(model, "config", None)
    limit = next(filter(None, (text_setting(config, name) for name in _POSITION_SETTINGS)), None)
    for module in model.modules():
        table = getattr(module, "position_embeddings", None)
        # RoBERTa and its kin count their positions on from the padding token.
        if (
            isinstance(table, nn.Embedding)
            and table.padding_idx is not None
            and table.num_embeddings == limit
        ):
            return limit - table.padding_idx - 1
    return limit


def reads_last_position(model: nn.Module) -> bool:
    """Whether it classifies by the sequence's last position, padding or not, as XLNet does."""
    return any(getattr(module, "summary_type", None) == "last" for module in model.modules())


def may_not_shift_labels(model: nn.Module) -> bool:
    """False for a model that leaves its loss to transformers' own, and for a plain module."""
    inner = unwrapped(model)
    if not is_pretrained(inner):
        return False
    with suppress(OSError, TypeError):
        source = inspect.getsource(inspect.unwrap(type(inner).forward))
        return "self.loss_function(" not in source or "shift_labels" in source
    return True


def undecayed(model: nn.Module) -> set[str]:
    """The names of norms, biases and other vectors, and of Mamba's rates, which decay would only distort."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() < 2 or "Norm" in type(module).__name__ or _SPARED.search(f"{path}.{name}")
    }


def usual_dtype(tensors: Iterable[Any]) -> torch.dtype | None:
    """The floating dtype that holds the most elements. fp8 is only ever stored, so it does not count."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
            counts[tensor.dtype] += torch.Size(tensor.shape).numel()
    return max(+counts, key=counts.__getitem__, default=None)


def token_list(setting: Any) -> list[int]:
    """A generation config holds no stop token, one, or several."""
    return [] if setting is None else list(setting) if isinstance(setting, list | tuple) else [setting]


def add_stop_tokens(settings: Any, stops: set[int]) -> None:
    """Generation has to end at the tokens with which the answers ended."""
    known = token_list(None if settings is None else settings.eos_token_id)
    if settings is not None and (new := sorted(stops - {*known})):
        settings.eos_token_id = known + new if known or len(new) > 1 else new[0]
        # Or else transformers would take the settings for a copy of config.json, and may make them anew.
        settings._from_model_config = False


def fill_pooler(model: Any) -> None:
    """A masked language model's weights may lack the pooler that its classifier has. Stored ones prevail."""
    pooler = getattr(model.base_model, "pooler", None)
    for part in pooler.modules() if isinstance(pooler, torch.nn.Module) else ():
        if isinstance(part, torch.nn.Linear):
            part.to_empty(device="cpu").reset_parameters()
