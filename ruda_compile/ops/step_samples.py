"""Operators between a micro-batch's samples and those of the whole step."""

from typing import Any

from torch import Tensor

from ruda_compile.ops.base import Op, effect


@Op
def among_step(x: Tensor, dim: int, first: int, total: int) -> Tensor:
    """`x` from `first` on among `total` samples of zeros. Its sum over the micro-batches is a gather."""
    placed = x.new_zeros(*x.shape[:dim], total, *x.shape[dim + 1 :])
    placed.narrow(dim, first, x.shape[dim]).copy_(x)
    return placed


@among_step.shape
def _(x: Tensor, dim: int, first: int, total: int) -> Tensor:
    return x.new_empty(*x.shape[:dim], total, *x.shape[dim + 1 :])


@among_step.gradient
def _(args: tuple[Any, ...], placed: Tensor, gradient: Tensor) -> dict[int, Tensor]:
    x, dim, first, _ = args
    return {0: own_samples(gradient, dim, first, x.shape[dim])}


@Op
def own_samples(x: Tensor, dim: int, first: int, count: int) -> Tensor:
    """The micro-batch's `count` among the samples of the whole step."""
    return x.narrow(dim, first, count).contiguous().clone()


own_samples.shape(among_step.shape_rule)


@own_samples.gradient
def _(args: tuple[Any, ...], own: Tensor, gradient: Tensor) -> dict[int, Tensor]:
    x, dim, first, _ = args
    return {0: among_step(gradient, dim, first, x.shape[dim])}


@Op
def of_step(x: Tensor) -> Tensor:
    """Marks a value that must be that of the whole step here. The `mixing` pass lowers it."""
    return x.clone()


@effect
def sum_over_ranks(sums: Tensor, place: str) -> Tensor:
    """Flat float64 `sums`, added over the ranks. Unlike `step_total`'s, they may flow back into samples.

    `place` tells the calls apart, so that ranks with different graphs add up the same thing.
    """
    return sums.clone()


@sum_over_ranks.gradient
def _(args: tuple[Any, ...], totals: Tensor, gradient: Tensor) -> dict[int, Tensor]:
    return {0: sum_over_ranks(gradient, f"the gradient of {args[1]}")}


# Their results are the same on every rank, whatever they are made from.
COMPLETED = (of_step, sum_over_ranks)
