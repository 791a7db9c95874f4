"""BatchNorm as sums over samples and arithmetic, which the passes can complete over ranks."""

from typing import Any

import torch
from torch import Tensor

from ruda_compile import ops


def batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    shape, wide = [-1] + [1] * (x.dim() - 2), x.to(ops.accumulation_dtype(x.dtype))
    if training:
        dims, running = [0, *range(2, x.dim())], (mean, variance)
        mean = wide.mean(dims)
        centred = wide - mean.reshape(shape)
        variance = centred.square().mean(dims)
        count = torch.full((), x.numel() // x.shape[1], dtype=torch.int64)
        for old, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if old is not None:
                old.copy_(old * (1 - momentum) + new.detach() * momentum)
    else:
        centred = wide - mean.reshape(shape)
    result = centred * (variance.reshape(shape) + eps).rsqrt()
    result = result if weight is None else result * weight.reshape(shape)
    result = result if bias is None else result + bias.reshape(shape)
    return result.to(x.dtype), wide.new_zeros(0), wide.new_zeros(0)
