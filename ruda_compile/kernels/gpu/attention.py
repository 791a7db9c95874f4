"""Sends each attention call to the fastest kernel that computes it.

All of them save the natural log-sum-exp of the scores, so a backward need not use its forward's kernel.
"""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.functional import pad

from ruda_compile import ops
from ruda_compile.kernels.gpu.decoding import attend_by_group, is_decoding
from ruda_compile.kernels.gpu.grouped_matmul import hardware
from ruda_compile.kernels.gpu.triton_attention import HEAD_WIDTHS, masked_attention, masked_attention_backward
from ruda_compile.ops.masks import visible_keys
from ruda_compile.support import torch_private

_SHORTEST_FOR_CUDNN = 256
_CALLS_TO_SETTLE = 512
_MOST_SHAPES = 256  # that have a graph, and that are counted


class PlannedShapes:
    """Decides which shapes get cuDNN, which is the fastest on Hopper but builds a graph for each.

    A job's first shape does, and so does each that keeps coming back, as padded lengths do. A passing length
    builds nothing.
    """

    def __init__(self) -> None:
        self._planned: set[object] = set()
        self._calls: dict[object, int] = {}  # the latest last

    def admits(self, shape: object) -> bool:
        self._calls[shape] = calls = self._calls.pop(shape, 0) + 1
        if len(self._calls) > _MOST_SHAPES:
            del self._calls[next(iter(self._calls))]
        if not self._planned or (calls >= _CALLS_TO_SETTLE and len(self._planned) < _MOST_SHAPES):
            self._planned.add(shape)
        return shape in self._planned


class GpuAttention:
    def __init__(self) -> None:
        self._shapes: dict[object, PlannedShapes] = {}

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        key_mask: Tensor | None,
        causal: bool,
        scale: float,
        starts: Tensor | None = None,
        stops: Tensor | None = None,
        cap: float | None = None,
        dropout: float | None = None,
        seeds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        args = query, key, value, bias, key_mask, causal, scale, starts, stops, cap, dropout, seeds
        if _is_for_reference(query, key, value, bias, cap or dropout):
            return ops.attention.reference(*args)
        if is_decoding(*args):
            return attend_by_group(self.forward, *args[:7])
        query, key, value = map(_aligned, (query, key, value))
        kernel = self.kernel_for(query, key, value, bias, key_mask, causal, starts, stops, cap or dropout)
        if kernel == "generated":
            return masked_attention(query, key, value, *args[4:])
        if kernel == "efficient":
            bias = _with_spans(bias, starts, stops, query, key)
            return _efficient(query, key, value, bias, key_mask, causal and stops is None, scale)
        inputs = _swapped(query, key, _as_wide_as(query, value))
        if kernel == "cudnn":
            result, statistics, *_ = torch_private.cudnn_attention(
                *inputs, None, True, 0.0, causal, scale=scale
            )
        else:
            result, statistics, *_ = torch_private.flash_attention(*inputs, 0.0, causal, scale=scale)
        return result.transpose(1, 2)[..., : value.shape[3]].contiguous(), statistics.view(result.shape[:3])

    def backward(
        self,
        gradient: Tensor,
        result: Tensor,
        statistics: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        key_mask: Tensor | None,
        causal: bool,
        scale: float,
        starts: Tensor | None = None,
        stops: Tensor | None = None,
        cap: float | None = None,
        dropout: float | None = None,
        seeds: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        options = key_mask, causal, scale, starts, stops, cap, dropout, seeds
        if _is_for_reference(query, key, value, bias, cap or dropout):
            saved = gradient, result, statistics, query, key, value
            return ops.attention_backward.reference(*saved, bias, *options)
        gradient, result, query, key, value = map(_aligned, (gradient, result, query, key, value))
        saved = gradient, result, statistics.contiguous(), query, key, value
        kernel = self.kernel_for(query, key, value, bias, key_mask, causal, starts, stops, cap or dropout)
        if kernel == "generated":
            return masked_attention_backward(*saved, *options)  # type: ignore[arg-type]
        if kernel == "efficient":
            bias = _with_spans(bias, starts, stops, query, key)
            return _efficient_backward(*saved, bias, key_mask, causal and stops is None, scale)
        gradient, result = (_as_wide_as(query, own).contiguous() for own in (gradient, result))
        inputs = _swapped(gradient, query, key, _as_wide_as(query, value), result)
        lengths, state = (None, None, query.shape[1], key.shape[1]), _unused_seeds(query.device)
        rest: Sequence[Any]
        if kernel == "cudnn":
            rest = saved[2].unsqueeze(3), *state, None, *lengths, 0.0, causal
            gradients = torch_private.cudnn_attention_backward(*inputs, *rest, scale=scale)
        else:
            rest = saved[2], *lengths, 0.0, causal, *state
            gradients = torch_private.flash_attention_backward(*inputs, *rest, scale=scale)
        d_query, d_key, d_value = _swapped(*gradients)
        return d_query.contiguous(), d_key.contiguous(), d_value[..., : value.shape[3]].contiguous()

    def kernel_for(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        key_mask: Tensor | None,
        causal: bool,
        starts: Tensor | None = None,
        stops: Tensor | None = None,
        cap_or_dropout: float | None = None,
    ) -> str:
        (batch, queries, heads, width), keys = query.shape, key.shape[1]
        if starts is not None or stops is not None or cap_or_dropout:
            # Only the generated kernel skips what lies outside the spans. A bias is quadratic as it is.
            return "generated" if _suits_generated(query, value, bias) else "efficient"
        if query.itemsize != 2 or bias is not None or value.shape[3] > width:
            return "efficient"
        # Beyond 192, other GPUs lack the shared memory for a fast backward.
        widest = 256 if hardware(query.device).has_descriptors else 192 if key_mask is None else 128
        if key_mask is not None:
            return "generated" if width <= widest and _suits_generated(query, value, bias) else "efficient"
        # Flash attention aligns a causal mask with the last key rather than the first.
        if width % 8 or width > widest or (causal and queries != keys):
            return "efficient"
        # cuDNN's backward scores the missing half of a last tile of keys as 0 unless a causal mask hides it.
        # Beside very negative scores that overflows, and the query's gradient is NaN (cuDNN 9.20, Hopper).
        half_tile = not causal and keys % 128 == 64
        if value.shape[3] == width <= 128 and min(queries, keys) >= _SHORTEST_FOR_CUDNN and not half_tile:
            layer = heads, key.shape[2], width, causal, query.dtype
            if layer not in self._shapes:
                self._shapes[layer] = PlannedShapes()
            if self._shapes[layer].admits((batch, queries, keys)) and _suits_cudnn(query, key, value, causal):
                return "cudnn"
        return "flash"


def _is_for_reference(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, cap_or_dropout: float | None
) -> bool:
    """No vendor's kernel has a soft cap, or draws the same on every mesh."""
    is_empty = not (query.numel() and key.numel() and value.numel())
    return is_empty or query.is_cpu or (bool(cap_or_dropout) and not _suits_generated(query, value, bias))


def _suits_generated(query: Tensor, value: Tensor, bias: Tensor | None) -> bool:
    widest = max(query.shape[3], value.shape[3])
    return bias is None and query.itemsize <= 4 and widest <= HEAD_WIDTHS[-1] and _has_triton()


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


@cache
def _is_hopper_or_later(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 9


def _suits_cudnn(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> bool:
    query, key, value = _swapped(query, key, value)
    parameters = SDPAParams(query, key, value, None, 0.0, causal, True)
    return _is_hopper_or_later(query.device) and can_use_cudnn_attention(parameters)


@cache
def _unused_seeds(device: torch.device) -> tuple[Tensor, Tensor]:
    """The backward kernels take the state of a dropout that is off."""
    state = torch.empty(2, dtype=torch.uint64, device=device)
    return state, state[1]


def _swapped(*tensors: Tensor) -> Sequence[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _aligned(tensor: Tensor) -> Tensor:
    """`tensor`, copied if that makes every head start at a multiple of 8 elements."""
    *outer, inner = tensor.stride()
    if inner == 1 and tensor.data_ptr() % 16 == 0 and all(stride and stride % 8 == 0 for stride in outer):
        return tensor
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _padded(tensor: Tensor, multiple: int, fill: float = 0.0) -> Tensor:
    missing = -tensor.shape[-1] % multiple
    return pad(tensor, (0, missing), value=fill).contiguous() if missing else tensor


def _as_wide_as(query: Tensor, tensor: Tensor) -> Tensor:
    """Flash attention has one width. Latent attention's values are narrower than its keys."""
    return _padded(tensor, query.shape[3])


def _with_spans(
    bias: Tensor | None, starts: Tensor | None, stops: Tensor | None, query: Tensor, key: Tensor
) -> Tensor | None:
    if starts is None and stops is None:
        return bias
    seen = visible_keys(query.shape[1], key.shape[1], None, False, starts, stops, key.device)
    return torch.where(seen, key.new_zeros(()) if bias is None else bias, -torch.inf)


def _efficient_inputs(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, key_mask: Tensor | None
) -> Sequence[Any]:
    """The memory-efficient kernel wants a key head for each query head, and one bias with aligned rows."""
    (batch, queries, heads, _), (_, keys, key_heads, _) = query.shape, key.shape
    if key_heads != heads:
        key, value = (part.repeat_interleave(heads // key_heads, 2) for part in (key, value))
    if key_mask is not None:
        bias = torch.where(key_mask[:, None, None, :], 0.0 if bias is None else bias, -torch.inf)
    if bias is not None:
        aligned = query.new_empty((*bias.shape[:3], keys + -keys % 16))[..., :keys]
        bias = aligned.copy_(bias).expand(batch, heads, queries, keys)
    return *_swapped(*(_padded(part, 8) for part in (query, key, value))), bias


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    inputs = _efficient_inputs(query, key, value, bias, key_mask)
    result, statistics, *_ = torch_private.efficient_attention(*inputs, True, 0.0, causal, scale=scale)
    result, statistics = result.transpose(1, 2)[..., : value.shape[3]], statistics[..., : query.shape[1]]
    return result.contiguous(), statistics.contiguous()


def _efficient_backward(
    gradient: Tensor,
    result: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    gradient, result = _swapped(_padded(gradient, 8).contiguous(), _padded(result, 8).contiguous())
    inputs = _efficient_inputs(query, key, value, bias, key_mask)
    saved = result, _padded(statistics, 32, torch.inf), *_unused_seeds(query.device)
    wanted = [True, True, True, False]
    formed = torch_private.efficient_attention_backward(
        gradient, *inputs, *saved, 0.0, wanted, causal, scale=scale
    )

    def like(part: Tensor, original: Tensor) -> Tensor:
        part = part.transpose(1, 2)[..., : original.shape[3]]
        if part.shape[2] != original.shape[2]:
            part = part.unflatten(2, (original.shape[2], -1)).sum(3)
        return part.contiguous()

    return like(formed[0], query), like(formed[1], key), like(formed[2], value)
