"""Samples a few elements of a tensor, to compare it between ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ENTRIES = 16


def sample(tensor: Tensor) -> list[float]:
    """Evenly spaced entries, and the mean magnitude."""
    flat = tensor.detach().reshape(-1)
    flat = (torch.view_as_real(flat).view(-1) if flat.is_complex() else flat).float().nan_to_num(0, 0, 0)
    return torch.cat([flat[:: len(flat) // _ENTRIES + 1], flat.abs().mean()[None]]).nan_to_num().tolist()


def are_close(ours: Sequence[float], theirs: Sequence[float], rounding: float) -> bool:
    bound = rounding * max(map(abs, ours))
    return len(ours) == len(theirs) and all(abs(a - b) <= bound for a, b in zip(ours, theirs, strict=True))
