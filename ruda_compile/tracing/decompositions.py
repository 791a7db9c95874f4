"""Rules that apply below autograd, and leave only what fusion and the kernel libraries know."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ruda_compile import ops
from ruda_compile.support.torch_private import core_decompositions
from ruda_compile.tracing.rules import CAPTURE_RULES, Rules, registering
from ruda_compile.tracing.views import is_view_op

aten = torch.ops.aten

_SHORT_SIDE = 8
_NO_POSITION = 2**62
_USUAL_PADDING = 3

_OWN: Rules = {}
rule = registering(_OWN)


@cache
def decompositions() -> Rules:
    kept: tuple[Any, ...] = (
        aten.sum.default,
        aten.arange.default,
        aten.arange.start,
        aten.floor_divide.default,
    )
    kept += (aten.isin.Tensor_Tensor,)  # whose rule chooses by size
    core = {op: rule for op, rule in core_decompositions().items() if hasattr(op, "is_view")}
    wanted = {op: rule for op, rule in core.items() if not is_view_op(op) and op not in kept}
    own = {**CAPTURE_RULES, **_OWN}
    return wanted | {op: _or_else(rule, wanted[op]) if op in wanted else rule for op, rule in own.items()}


def _or_else(rule: Any, fallback: Any) -> Any:
    def either(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        return fallback(*args, **kwargs) if result is NotImplemented else result

    return either


def _wide(x: Tensor) -> Tensor:
    return x.to(ops.accumulation_dtype(x.dtype))


@rule(aten.mm.default)
def _mm(left: Tensor, right: Tensor) -> Any:
    return ops.matmul(left, right, None, left.dtype) if left.is_floating_point() else NotImplemented


@rule(aten.addmm.default)
def _addmm(addend: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if beta == 1 and alpha == 1 and addend.dim() == 1 and addend.shape[0] == right.shape[1]:
        return ops.matmul(left, right, addend, left.dtype)
    product = torch.mm(left, right) * alpha
    return product + addend * beta if beta else product


@rule(aten.bmm.default)
def _bmm(left: Tensor, right: Tensor) -> Any:
    """Outer matmuls, such as the rotary angles, and matmuls with two short sides are left to fusion."""
    rows, depth, columns = (
        size if isinstance(size, int) else math.inf for size in (*left.shape[1:], right.shape[2])
    )
    if depth == 1:
        return left * right
    if sorted((rows, depth, columns))[1] > _SHORT_SIDE or not left.is_floating_point():
        return NotImplemented
    if depth <= _SHORT_SIDE:
        return (_wide(left).unsqueeze(3) * _wide(right).unsqueeze(1)).sum(2).to(left.dtype)
    return (_wide(left).unsqueeze(2) * _wide(right).transpose(1, 2).unsqueeze(1)).sum(3).to(left.dtype)


def _with_position(extreme: Any) -> Any:
    """The rule for `max` or `min` along a dimension. The first of equals wins, and so does a NaN."""

    def split(x: Tensor, dim: int, keepdim: bool = False) -> Any:
        if not x.dim():
            return NotImplemented
        best, size = extreme(x, dim, keepdim=True), x.shape[dim]
        positions = torch.arange(size).view(size, *[1] * (x.dim() - 1 - dim % x.dim()))
        first = torch.where((x == best) | (x != x), positions, _NO_POSITION).amin(dim, keepdim=keepdim)
        return best if keepdim else best.squeeze(dim), first

    return split


_OWN[aten.max.dim], _OWN[aten.min.dim] = _with_position(torch.amax), _with_position(torch.amin)


@rule(aten.embedding_dense_backward.default)
def _embedding_backward(gradient: Tensor, ids: Tensor, rows: int, skipped: int, by_frequency: bool) -> Any:
    if by_frequency:
        return NotImplemented
    flat = gradient.reshape(-1, gradient.shape[-1])
    return ops.embedding_gradient(flat, ids.reshape(-1).long(), rows, skipped, None).to(gradient.dtype)


@rule(aten.convolution_backward.default)
def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    """With AVX-512, oneDNN writes outside its buffers where much padding meets a short input (torch 2.13).

    A split of a grouped convolution can meet that though eager does not, so the input is padded first.
    """
    bias_sizes, stride, padding, dilation, transposed, *rest = options
    if transposed or len(padding) < 2 or max(padding) <= _USUAL_PADDING:
        return NotImplemented
    ends = [own for own in reversed(padding) for _ in range(2)]
    options = bias_sizes, stride, [0] * len(padding), dilation, transposed, *rest
    d_x, *others = aten.convolution_backward(gradient, aten.constant_pad_nd(x, ends), weight, *options)
    return None if d_x is None else aten.constant_pad_nd(d_x, [-own for own in ends]), *others


@rule(aten.topk.default)
def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    suits = largest and x.is_floating_point() and dim in (-1, x.dim() - 1) and isinstance(k, int)
    return ops.topk(x, k) if suits else NotImplemented


@rule(aten._softmax.default)
def _softmax(x: Tensor, dim: int, to_float: bool) -> Tensor:
    wide = _wide(x)
    powers = (wide - wide.amax(dim, keepdim=True)).exp()
    return (powers / powers.sum(dim, keepdim=True)).to(wide.dtype if to_float else x.dtype)


@rule(aten._safe_softmax.default)
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row that is all -inf gives zeros."""
    wide = _wide(x)
    top = wide.amax(dim, keepdim=True)
    blind = top == -math.inf
    powers = (wide - torch.where(blind, 0, top)).exp()
    return (powers / torch.where(blind, 1, powers.sum(dim, keepdim=True))).to(dtype or x.dtype)


@rule(aten._log_softmax.default)
def _log_softmax(x: Tensor, dim: int, to_float: bool) -> Tensor:
    shifted = _wide(x) - _wide(x).amax(dim, keepdim=True)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(shifted.dtype if to_float else x.dtype)


@rule(aten._softmax_backward_data.default)
def _softmax_backward(gradient: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    gradient, result = _wide(gradient), _wide(result)
    return (result * (gradient - (gradient * result).sum(dim, keepdim=True))).to(dtype)


@rule(aten.native_layer_norm.default)
def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    dims = list(range(x.dim() - len(shape), x.dim()))
    mean = _wide(x).mean(dims, keepdim=True)
    centred = _wide(x) - mean
    inverse_deviation = ((centred * centred).mean(dims, keepdim=True) + eps).rsqrt()
    result = centred * inverse_deviation
    result = result if weight is None else result * weight
    return (result if bias is None else result + bias).to(x.dtype), mean, inverse_deviation


@rule(aten.var.correction)
def _variance(x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Tensor:
    dims = list(dim or range(x.dim()))
    centred = _wide(x) - _wide(x).mean(dims, keepdim=True)
    count = math.prod(x.shape[index] for index in dims) - (1 if correction is None else correction)
    return ((centred * centred).sum(dims, keepdim=keepdim) / count).to(x.dtype)


@rule(aten.linalg_vector_norm.default)
def _norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if order != 2 or not x.is_floating_point():
        return NotImplemented
    wide = _wide(x)
    return (wide * wide).sum(dim, keepdim=keepdim).sqrt().to(dtype or x.dtype)


@rule(aten.gelu.default)
def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    wide = _wide(x)
    if approximate == "tanh":
        curve = (math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * wide * wide)).tanh()
    else:
        curve = (wide * math.sqrt(0.5)).erf()
    return (0.5 * wide * (1 + curve)).to(x.dtype)


@rule(aten.silu.default)
def _silu(x: Tensor) -> Tensor:
    wide = _wide(x)
    return (wide * wide.sigmoid()).to(x.dtype)


@rule(aten.silu_backward.default)
def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    wide = _wide(x)
    gate = wide.sigmoid()
    return (_wide(gradient) * gate * (1 + wide * (1 - gate))).to(x.dtype)


@rule(aten.masked_fill.Scalar)
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, torch.full([], value, dtype=x.dtype), x)
