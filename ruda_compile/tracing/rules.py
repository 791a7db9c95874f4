"""Operators that no graph keeps: each rule runs the simpler torch code that is recorded in its place."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ruda_compile import ops
from ruda_compile.support.torch_private import schema_of
from ruda_compile.tracing.moments import MOMENT_RULES

aten = torch.ops.aten
Rules = dict[Any, Callable[..., Any]]

CAPTURE_RULES: Rules = dict(MOMENT_RULES)


def registering(table: Rules) -> Callable[..., Any]:
    """A decorator factory that files a rule in `table` under each of the given overloads."""

    def rule(*overloads: Any) -> Callable[[Any], Any]:
        def register(function: Any) -> Any:
            table.update(dict.fromkeys(overloads, function))
            return function

        return register

    return rule


rule = registering(CAPTURE_RULES)


def _filled(shape: Any, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.full(shape, value, dtype=dtype or torch.get_default_dtype())


def _like(like: Tensor, shape: Any, value: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _filled(shape, value, dtype or like.dtype)


# A tensor that is made "like" another must not keep that one alive.
CAPTURE_RULES.update(
    {
        aten.empty.memory_format: lambda shape, **options: _filled(shape, 0, **options),
        aten.empty_strided.default: lambda shape, strides, **options: _filled(shape, 0, **options),
        aten.zeros.default: lambda shape, **options: _filled(shape, 0, **options),
        aten.ones.default: lambda shape, **options: _filled(shape, 1, **options),
        aten.scalar_tensor.default: lambda value, **options: _filled([], value, **options),
        aten.empty_like.default: lambda x, **options: _like(x, x.shape, 0, **options),
        aten.zeros_like.default: lambda x, **options: _like(x, x.shape, 0, **options),
        aten.ones_like.default: lambda x, **options: _like(x, x.shape, 1, **options),
        aten.full_like.default: lambda x, value, **options: _like(x, x.shape, value, **options),
        aten.new_empty.default: lambda x, shape, **options: _like(x, shape, 0, **options),
        aten.new_empty_strided.default: lambda x, shape, strides, **options: _like(x, shape, 0, **options),
        aten.new_zeros.default: lambda x, shape, **options: _like(x, shape, 0, **options),
        aten.new_ones.default: lambda x, shape, **options: _like(x, shape, 1, **options),
        aten.new_full.default: _like,
        aten.zero.default: lambda x: _like(x, x.shape, 0),
        aten.fill.Scalar: lambda x, value: _like(x, x.shape, value),
    }
)


@rule(aten.copy.default, aten.fill.Tensor)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape).clone()


@rule(aten.embedding.default)
def _dense_embedding(table: Tensor, ids: Tensor, *options: Any) -> Any:
    """Shards have dense gradients, so `sparse=True` is dropped."""
    if ids.dtype not in (torch.int32, torch.int64):  # torch 2.11 only finds this when the step runs
        raise TypeError(f"an embedding takes int64 or int32 ids, not {ids.dtype}")
    return aten.embedding.default(table, ids, *options[:2]) if options[2:] == (True,) else NotImplemented


@rule(aten._embedding_bag.default)
def _dense_bags(table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
    is_sparse = options[2:3] == (True,)
    return (
        aten._embedding_bag(table, ids, offsets, *options[:2], False, *options[3:])
        if is_sparse
        else NotImplemented
    )


@rule(aten.native_group_norm.default)
def _group_norm(x: Tensor, weight: Any, bias: Any, *sizes: Any) -> tuple[Tensor, ...]:
    """ATen's gradient would fix the length of a signal, or the size of an image."""
    *_, groups, eps = sizes
    wide = x.to(ops.accumulation_dtype(x.dtype)).unflatten(1, (groups, -1))
    dims, shape = list(range(2, wide.dim())), [-1] + [1] * (x.dim() - 2)
    mean = wide.mean(dims, keepdim=True)
    inverse_deviation = ((wide - mean).square().mean(dims, keepdim=True) + eps).rsqrt()
    result = ((wide - mean) * inverse_deviation).flatten(1, 2)
    result = result if weight is None else result * weight.reshape(shape)
    result = result if bias is None else result + bias.reshape(shape)
    return result.to(x.dtype), mean.flatten(1), inverse_deviation.flatten(1)


@rule(aten._conj.default)
def _conjugate_number(x: Any) -> Any:
    """Autograd passes a complex factor as it was written."""
    return NotImplemented if isinstance(x, Tensor) else torch.full([], x.conjugate())


@rule(aten._assert_async.default, aten._assert_async.msg)
def _assert(condition: Tensor, message: str = "") -> None:
    ops.checked(condition, f"the condition of an assertion{message and f' ({message})'}", None, None, None)


@rule(aten._is_all_true.default)
def _all_true(x: Tensor) -> Tensor:
    return x.all()


@rule(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def _count_nonzero(x: Tensor, dim: Any = None) -> Tensor:
    return (x != 0).sum(dim)


@rule(aten.index_put.default)
def _masked_write(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = values`, where `values` are the same for every chosen place and so need no count of them."""
    mask, before = indices[-1], len(indices) - 1
    if mask is None or mask.dtype != torch.bool or any(index is not None for index in indices[:-1]):
        return NotImplemented
    after = x.dim() - before - mask.dim()
    leading = values.shape[: max(values.dim() - after, 0)]
    if mask.shape != x.shape[before : before + mask.dim()] or any(size != 1 for size in leading):
        return NotImplemented
    values = values.reshape(values.shape[len(leading) :]).to(x.dtype)
    return torch.where(mask[(..., *[None] * after)], x + values if accumulate else values, x)


@rule(aten.rand.default)
def _rand(shape: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return ops.uniform(ops.draw_seed(), list(shape)).to(dtype or torch.get_default_dtype())


@rule(aten.randn.default)
def _randn(shape: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    radius = (-2 * (1 - _rand(shape, torch.float32)).log()).sqrt()
    return (radius * (2 * math.pi * _rand(shape, torch.float32)).cos()).to(dtype or torch.get_default_dtype())


@rule(aten.bernoulli.p, aten.bernoulli.Tensor, aten.bernoulli.default)
def _bernoulli(x: Tensor, chance: Any = None, generator: Any = None) -> Any:
    if generator is not None:
        return NotImplemented
    return (_rand(x.shape, torch.float32) < (x if chance is None else chance)).to(x.dtype)


@rule(aten.native_dropout.default)
def _dropout(x: Tensor, chance: float, train: bool | None) -> tuple[Tensor, Tensor]:
    chance = 0.0 if train is False else chance
    kept = _rand(x.shape, torch.float32) >= chance
    return x * kept * (1 / (1 - chance) if chance < 1 else 0), kept


@rule(aten.uniform.default)
def _uniform(x: Tensor, low: float = 0, high: float = 1, generator: Any = None) -> Any:
    return NotImplemented if generator else (_rand(x.shape, torch.float32) * (high - low) + low).to(x.dtype)


@rule(aten.normal_functional.default)
def _normal(x: Tensor, mean: float = 0, std: float = 1, generator: Any = None) -> Any:
    return NotImplemented if generator else _randn(x.shape, x.dtype) * std + mean


@rule(aten.exponential.default)
def _exponential(x: Tensor, rate: float = 1, generator: Any = None) -> Any:
    # Never 0, since callers take its logarithm for Gumbel noise.
    draws = _rand(x.shape, torch.float32).clamp(min=2**-25)
    return NotImplemented if generator else (-draws.log() / rate).to(x.dtype)


CAPTURE_RULES[aten.rand_like.default] = lambda x, dtype=None, **_: _rand(x.shape, dtype or x.dtype)
CAPTURE_RULES[aten.randn_like.default] = lambda x, dtype=None, **_: _randn(x.shape, dtype or x.dtype)
CAPTURE_RULES[aten.bernoulli_.float] = lambda x, chance=0.5, **kw: (
    NotImplemented if kw.get("generator") else x.copy_(_bernoulli(x, chance))
)


def _reduced_apart(loss: Any) -> Callable[..., Any]:
    """The loss pass must see a loss function's mean as an operator of its own."""
    position = [argument.name for argument in schema_of(loss).arguments].index("reduction")

    def split(*args: Any) -> Any:
        reduction = args[position] if len(args) > position else _MEAN
        if reduction == _NO_REDUCTION:
            return NotImplemented
        values = loss(
            *args[:position], *[None] * (position - len(args)), _NO_REDUCTION, *args[position + 1 :]
        )
        return values.mean() if reduction == _MEAN else values.sum()

    return split


_NO_REDUCTION, _MEAN = 0, 1
_POINTWISE_LOSSES = (
    aten.mse_loss,
    aten.smooth_l1_loss,
    aten.huber_loss,
    aten.soft_margin_loss,
    aten.binary_cross_entropy,
    aten.binary_cross_entropy_with_logits,
)
CAPTURE_RULES.update({loss.default: _reduced_apart(loss.default) for loss in _POINTWISE_LOSSES})


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def _nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    valid = target != ignored
    classes = torch.where(valid, target, 0).long()
    weights = valid.to(x.dtype) if weight is None else weight[classes] * valid
    dim = min(1, x.dim() - 1)
    values = torch.where(valid, -x.gather(dim, classes.unsqueeze(dim)).squeeze(dim) * weights, 0)
    total = weights.sum()
    if reduction == _NO_REDUCTION:
        return values, total
    return values.sum() / total if reduction == _MEAN else values.sum(), total
