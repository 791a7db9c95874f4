"""BatchNorm and variances as sums and arithmetic, which the passes can complete over ranks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ruda_compile import ops

aten = torch.ops.aten


def _batch_norm(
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


def _without_running_statistics(x: Tensor, weight: Any, bias: Any, *options: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *options)


def _in_eval_mode(*args: Any) -> Any:
    given: list[Any] = [*args[:5], False, *args[5:]]
    return _batch_norm(*given)


def _spread(
    root: bool, with_mean: bool, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    """torch's own gradient would fix the number of entries, so it serves only where that is fixed anyway."""
    dims, correction = list(dim or range(x.dim())), 1 if correction is None else correction
    count = math.prod(x.shape[index] for index in dims)
    if isinstance(count, int) or correction % 1 or x.is_complex():
        return NotImplemented
    wide = x.to(ops.accumulation_dtype(x.dtype))
    mean = wide.mean(dims, keepdim=True)
    spread = (wide - mean).square().sum(dims, keepdim=keepdim) / (count - int(correction))
    if root:  # with a gradient of 0 at 0, as torch's has
        spread = torch.where(spread == 0, 0, torch.where(spread == 0, 1, spread).sqrt())
    return (spread.to(x.dtype), mean.reshape(spread.shape).to(x.dtype)) if with_mean else spread.to(x.dtype)


MOMENT_RULES: dict[Any, Callable[..., Any]] = {
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten._native_batch_norm_legit.no_stats: _without_running_statistics,
    aten._native_batch_norm_legit_no_training.default: _in_eval_mode,
    aten.var.correction: partial(_spread, False, False),
    aten.std.correction: partial(_spread, True, False),
    aten.var_mean.correction: partial(_spread, False, True),
    aten.std_mean.correction: partial(_spread, True, True),
}
