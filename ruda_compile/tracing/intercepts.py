"""Catches the torch functions that must stay whole, before ATen takes them apart."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ruda_compile import ops
from ruda_compile.errors import BatchError, UnsupportedError
from ruda_compile.objectives.losses import cross_entropy_terms
from ruda_compile.ops.ctc import ctc
from ruda_compile.support.patches import patched
from ruda_compile.support.torch_private import FakeTensor, plain_kernels
from ruda_compile.tracing.recorder import outside_tensors
from ruda_compile.tracing.source import model_line


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() != 2:
        return NotImplemented
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    result = torch.mm(rows, weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return result.view(*input.shape[:-1], weight.shape[0])


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    plain = all(part.dim() == 4 and part.shape[0] == query.shape[0] for part in (query, key, value))
    plain = plain and key.shape[1] == value.shape[1] and query.shape[1] % key.shape[1] == 0
    if plain and attn_mask is not None:
        # A mask of other sizes must fail now, and not in the middle of a step.
        pairs = zip(reversed(attn_mask.shape), (key.shape[2], *reversed(query.shape[:3])), strict=False)
        plain = all(size == wanted or size == 1 for size, wanted in pairs)
    # A chance that changes from step to step is an input of the graph, and no plain float.
    drops = type(dropout_p) is float and 0 < dropout_p < 1
    if plain and (drops or not dropout_p) and not (attn_mask is not None and attn_mask.requires_grad):
        if attn_mask is not None:
            attn_mask = attn_mask.view(*[1] * (4 - attn_mask.dim()), *attn_mask.shape)
            attn_mask = _as_bias(attn_mask, query.dtype)
        inputs = (part.transpose(1, 2) for part in (query, key, value))
        dropout = (None, None, None, dropout_p, _seeds(query.shape[:3])) if drops else ()
        result, _ = ops.attention(*inputs, attn_mask, None, bool(is_causal), float(scale), *dropout)
        return result.transpose(1, 2)
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    scores = query @ key.transpose(-1, -2) * scale
    if is_causal:
        attn_mask = torch.arange(query.shape[-2])[:, None] >= torch.arange(key.shape[-2])
    if attn_mask is not None:
        scores = scores + _as_bias(attn_mask, query.dtype)
    return functional.dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_p) @ value


def _seeds(shape: torch.Size) -> Tensor:
    """48 random bits each. Every pass knows how to split and repeat such draws."""
    high, low = ((torch.rand(shape, dtype=torch.float32) * 2**24).long() for _ in range(2))
    return high * 2**32 + low


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.where(mask, torch.full([], 0, dtype=dtype), torch.full([], -math.inf, dtype=dtype))


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    unusual = size_average is not None or reduce is not None
    if input.dim() == target.dim() + 1:
        _check_classes(input, target)
    if not unusual and input.dim() == target.dim() >= 2 and target.is_floating_point():
        return _soft_cross_entropy(input, target, weight, reduction, label_smoothing)
    if unusual or input.dim() < 2 or input.dim() != target.dim() + 1:
        return NotImplemented
    logits = input.movedim(1, -1)
    if logits.shape[:-1] != target.shape:
        return NotImplemented
    rows = logits.reshape(-1, logits.shape[-1])
    terms = cross_entropy_terms(rows, target.reshape(-1).long(), ignore_index, label_smoothing, weight)
    if reduction == "none":
        return terms.values.view(target.shape)
    return terms.mean() if reduction == "mean" else terms.values.sum()


def _soft_cross_entropy(
    logits: Tensor, chances: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> Tensor:
    """ATen's own fixes the batch size in torch 2.11."""
    if logits.shape != chances.shape:
        raise ValueError(f"the target {list(chances.shape)} is not shaped as the logits {list(logits.shape)}")
    chances = chances * (1 - smoothing) + smoothing / logits.shape[1] if smoothing else chances
    terms = (logits.log_softmax(1) * chances).movedim(1, -1)
    values = -(terms if weight is None else terms * weight).sum(-1)
    return values if reduction == "none" else values.mean() if reduction == "mean" else values.sum()


def _check_classes(input: Tensor, target: Tensor, *_: Any, **__: Any) -> Any:
    """Eager's kernels check this, but the rules that tracing follows would round the labels."""
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise BatchError(f"The labels are {target.dtype}, but classes are whole numbers. Make them int64.")
    return NotImplemented


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """A mode does not see what a torch function calls, so the calls that matter are replaced by hand."""

    def linear(*args: Any, real: Any = functional.linear) -> Any:
        return real(*args) if (result := _linear(*args)) is NotImplemented else result

    with patched("torch.nn.functional", scaled_dot_product_attention=_attention, linear=linear):
        return functional.multi_head_attention_forward(*args, **kwargs)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """ATen would make it a batch norm over one sample."""
    if not use_input_stats or running_mean is not None:
        return NotImplemented
    result, shape = functional.layer_norm(input, input.shape[2:], eps=eps), [-1] + [1] * (input.dim() - 2)
    result = result if weight is None else result * weight.view(shape)
    return result if bias is None else result + bias.view(shape)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """ATen raises the norms to `eps` in place, unseen by autograd."""

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / (norm + (norm.clamp(min=eps) - norm).detach())

    first, second = map(unit, torch.broadcast_tensors(x1, x2))
    return (first * second).sum(dim)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Any:
    """ATen checks the classes only on tensors that have values."""
    if num_classes != -1:
        ops.checked(tensor, "a class of one_hot", 0, num_classes - 1, None)
    return NotImplemented


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """Bags of one length are a lookup and a reduction, so the table can be split and its gradient is rows."""
    if input.dim() != 2 or offsets is not None or max_norm is not None or scale_grad_by_freq:
        return NotImplemented
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        return NotImplemented
    rows = functional.embedding(input, weight)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(2)
    kept = (input != (-1 if padding_idx is None else padding_idx % weight.shape[0])).unsqueeze(2)
    if mode == "max":
        return torch.where(kept.any(1), rows.masked_fill(~kept, -math.inf).max(1).values, 0)
    total = rows.masked_fill(~kept, 0).sum(1)
    return total if mode == "sum" else total / kept.sum(1).clamp(min=1)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    if log_probs.dim() != 3:
        return NotImplemented
    steps, lengths = (
        own.long() if isinstance(own, Tensor) else torch.stack([torch.full([], size) for size in own])
        for own in (input_lengths, target_lengths)
    )
    scores = log_probs.to(ops.accumulation_dtype(log_probs.dtype))
    losses = ctc(scores, targets.long(), steps, lengths, blank, zero_infinity)
    if reduction == "none":
        return losses
    return (losses / lengths.clamp(min=1)).mean() if reduction == "mean" else losses.sum()


def _affine_grid(theta: Tensor, size: list[int], align_corners: bool | None = None) -> Tensor:
    """ATen's gradient fixes the batch size."""

    def centres(count: int) -> Tensor:
        doubled = 2 * torch.arange(count, dtype=theta.dtype) + 1 - count
        return doubled / (torch.sym_max(count - 1, 1) if align_corners else count)

    axes = torch.meshgrid(*map(centres, size[2:]), indexing="ij")
    points = torch.stack([*reversed(axes), torch.ones_like(axes[0])], -1)
    return (points.flatten(0, -2) @ theta.transpose(1, 2)).unflatten(1, tuple(size[2:]))


def _divided_size(input: Any, other: Any, rounding_mode: str | None = None, **others: Any) -> Any:
    """Models that are written for export divide sizes so. The result has to stay a size."""
    is_size = isinstance(input, torch.SymInt) and type(other) is int and other > 0 and not others
    return input // other if is_size and rounding_mode and input >= 0 else NotImplemented


def _refuse_gradient(*_: Any, **__: Any) -> Any:
    raise UnsupportedError(
        f"The forward takes a gradient itself at {model_line()}, and a compiled step has only first "
        "derivatives of its loss. Write that gradient out as a formula."
    )


def _refuse_hook(*_: Any) -> Any:
    raise UnsupportedError("Gradient hooks on tensors would never run. Use a torch.autograd.Function.")


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.scaled_dot_product_attention: _attention,
    functional.cross_entropy: _cross_entropy,
    functional.nll_loss: _check_classes,
    functional.multi_head_attention_forward: _multi_head_attention,
    functional.instance_norm: _instance_norm,
    functional.cosine_similarity: _cosine_similarity,
    functional.one_hot: _one_hot,
    functional.embedding_bag: _embedding_bag,
    functional.ctc_loss: _ctc_loss,
    functional.affine_grid: _affine_grid,
    torch.div: _divided_size,
    torch.autograd.grad: _refuse_gradient,
    torch.autograd.backward: _refuse_gradient,
    Tensor.backward: _refuse_gradient,
    Tensor.register_hook: _refuse_hook,
}
# These read a real tensor's memory, which no recorder sees.
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class Intercepts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS and not isinstance(args[0], FakeTensor) and (outside := outside_tensors.get()):
            with plain_kernels():
                return func(outside.bake(args[0]), *args[1:], **(kwargs or {}))
        replacement = _REPLACEMENTS.get(func)
        result = NotImplemented if replacement is None else replacement(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {})) if result is NotImplemented else result
