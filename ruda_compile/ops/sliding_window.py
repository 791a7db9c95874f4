"""The first key that each query sees under a sliding window."""

import torch
from torch import Tensor

from ruda_compile.ops.base import composite


@composite
def window_starts(rows: int, length: int, window: int, document_starts: Tensor | None) -> Tensor:
    """int32 [rows, length]: the first of the `window` keys up to each query, within its document."""
    starts = (torch.arange(length) - (window - 1)).clamp(min=0).to(torch.int32).expand(rows, length)
    return starts.clone() if document_starts is None else torch.maximum(starts, document_starts)


@window_starts.shape
def _(rows: int, length: int, *_: object) -> Tensor:
    return torch.empty(rows, length, dtype=torch.int32)
