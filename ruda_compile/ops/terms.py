"""The parts of a loss that the loss pass completes over ranks and micro-batches."""

from typing import Any

import torch
from torch import Tensor

from ruda_compile.ops.base import accumulation_dtype, composite, effect


@composite
def loss_term(values: Tensor, normalizers: Tensor | None, valid: Tensor | None) -> Tensor:
    """The sum of `values` over that of `normalizers`, or else over a count; 0 where that divisor is 0."""
    total = values.sum(dtype=accumulation_dtype(values.dtype))
    if normalizers is None:
        return total / (max(values.numel(), 1) if valid is None else valid.sum().clamp(min=1))
    weight = normalizers.detach().sum(dtype=total.dtype)
    return total * torch.where(weight == 0, 0, 1 / weight)


@loss_term.shape
def _(values: Tensor, *_: object) -> Tensor:
    return values.new_empty((), dtype=accumulation_dtype(values.dtype))


@composite
def named_loss(value: Tensor, name: str) -> Tensor:
    """`value`, which `Loss.terms` lists under `name`."""
    return value.clone()


@effect
def step_total(sums: Tensor) -> Tensor:
    """Flat float64 `sums`, added over all ranks and micro-batches. Entry 0 is 1, and so counts them."""
    return sums.clone()


@step_total.gradient
def _(args: tuple[Any, ...], totals: Tensor, gradient: Tensor) -> dict[int, Tensor]:
    # Every micro-batch computes the same function of the totals, and the loss is their mean.
    return {0: gradient * totals[:1]}
