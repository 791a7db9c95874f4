"""One vector for each sequence, from its visible tokens alone."""

import torch
from torch import Tensor

from ruda_compile.errors import RudaError
from ruda_compile.ops import accumulation_dtype

POOLINGS = ("mean", "max", "first", "last")


def pool(hidden: Tensor, mask: Tensor | None, kind: str = "mean") -> tuple[Tensor, Tensor]:
    """`hidden` [rows, length, width] as [rows, width], and each row's int64 count of visible tokens.

    `mask` [rows, length] is nonzero at visible tokens; the padding may lie on either side and hold anything.
    A row with no visible token gives zeros.
    """
    if kind not in POOLINGS:
        raise RudaError(f"There is no pooling {kind!r}. Choose one of {', '.join(POOLINGS)}.")
    visible = torch.ones_like(hidden[..., 0], dtype=torch.bool) if mask is None else mask != 0
    counts = visible.sum(1)
    if kind == "max":
        highest = torch.where(visible[..., None], hidden, -torch.inf).amax(1)
        return torch.where(counts[:, None] > 0, highest, 0), counts
    if kind != "mean":
        visible = visible & (visible.cumsum(1) == (1 if kind == "first" else counts[:, None]))
    total = torch.where(visible[..., None], hidden, 0).sum(1, dtype=accumulation_dtype(hidden.dtype))
    return (total / counts.clamp(min=1)[:, None] if kind == "mean" else total).to(hidden.dtype), counts
