"""Sinkhorn's iterations on a batch of small matrices."""

from typing import Any

import torch
from torch import Tensor

from ruda_compile.ops.base import Op

# A kernel holds a whole matrix in registers or in the first-level cache.
LARGEST_SIDE = 16


@Op
def sinkhorn(matrices: Tensor, steps: int, first_dim: int, eps: float, in_logs: bool) -> Tensor:
    """Divides `matrices` [..., M, N] by their sums plus `eps`, `steps` times, along the two sides in turn.

    `first_dim` is -1 or -2. With `in_logs` the argument holds logarithms, and `eps` is 0; the result never
    does. The dtype is float32 or float64, and neither side exceeds `LARGEST_SIDE`.
    """
    for step in range(steps):
        dim = -3 - first_dim if step % 2 else first_dim
        matrices = matrices.log_softmax(dim) if in_logs else matrices / (matrices.sum(dim, True) + eps)
    return matrices.exp() if in_logs else matrices


@sinkhorn.shape
def _(matrices: Tensor, *_: object) -> Tensor:
    return matrices.new_empty(matrices.shape)


@sinkhorn.gradient
def _(args: tuple[Any, ...], results: object, gradient: Tensor) -> dict[int, Tensor]:
    return {0: sinkhorn_backward(gradient, *args)}


@Op
def sinkhorn_backward(
    gradient: Tensor, matrices: Tensor, steps: int, first_dim: int, eps: float, in_logs: bool
) -> Tensor:
    """The gradient of `matrices`. It repeats the iterations, so the forward keeps none of them."""
    with torch.enable_grad():
        matrices = matrices.detach().requires_grad_()
        again = sinkhorn.reference(matrices, steps, first_dim, eps, in_logs)
        return torch.autograd.grad(again, matrices, gradient)[0].contiguous()


@sinkhorn_backward.shape
def _(gradient: Tensor, *_: object) -> Tensor:
    return gradient.new_empty(gradient.shape)
