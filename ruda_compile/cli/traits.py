"""What a model's layers say about how it has to be fed and trained."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ruda_compile.capture.bare import is_pretrained
from ruda_compile.capture.huggingface import unwrapped
from ruda_compile.cli.options import DEFAULT_SEQ_LEN
from ruda_compile.errors import UsageError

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


def checked_seq_len(requested: int | None, model: nn.Module) -> int:
    positions = position_limit(model)
    if requested is None:
        return min(DEFAULT_SEQ_LEN, positions or DEFAULT_SEQ_LEN)
    if positions is not None and requested > positions:
        raise UsageError(
            f"--seq-len is {requested}, but the model has {positions} positions. Use {positions} or less."
        )
    return requested


def reads_last_position(model: nn.Module) -> bool:
    """Whether it classifies by the row's last position, padding or not, as XLNet does."""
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


def turn_off_layer_drop(model: nn.Module) -> bool:
    """A compiled step has one path. The configuration, which is saved, keeps its chance."""
    dropping = [module for module in model.modules() if vars(module).get("layerdrop")]
    for module in dropping:
        vars(module)["layerdrop"] = 0.0
    return bool(dropping)


def undecayed(model: nn.Module) -> set[str]:
    """The names of norms, biases and other vectors, and of Mamba's rates, which decay would only distort."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() < 2 or "Norm" in type(module).__name__ or _SPARED.search(f"{path}.{name}")
    }


def usual_dtype(tensors: Iterable[Any]) -> torch.dtype | None:
    """The floating dtype that holds the most elements."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        counts[tensor.dtype] += torch.Size(tensor.shape).numel() * tensor.dtype.is_floating_point
    return max(+counts, key=counts.__getitem__, default=None)
