"""Describes an attention problem to the C++ kernel, and runs it."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ruda_compile.kernels.cpu.operands import cast, misfit
from ruda_compile.kernels.cpu.units import CPU, Units
from ruda_compile.ops import accumulation_dtype
from ruda_compile.support.allocator import empty

_PROBLEM = struct.Struct("59q2d")  # `Problem` in attention.cpp.j2
_ABSENT = (0, 0, 0, 0, 0)
_SCORES_PER_THREAD = 8192


class Attention:
    """One call's inputs, in the accumulation dtype."""

    def __init__(
        self,
        units: Units,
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
    ) -> None:
        (batches, queries, heads, channels), (_, keys, key_heads, value_channels) = query.shape, value.shape
        if key.shape != (batches, keys, key_heads, channels) or (
            value.shape[0] != batches or (heads % key_heads if key_heads else heads)
        ):
            raise misfit("attention", query, key, value)
        self._dtype, self._work, self._scale = query.dtype, accumulation_dtype(query.dtype), scale
        self._rates, causal = (cap or 0.0, dropout or 0.0), causal and stops is None
        self._kernels = units.get("attention", self._work)
        self._sizes = batches, queries, keys, heads, key_heads, channels, value_channels, causal
        self._result_shape = batches, queries, heads, value_channels
        self._statistics_shape = batches, heads, queries
        self._inputs = [cast(part, self._work) for part in (query, key, value)]
        if bias is not None:
            bias = cast(bias, self._work).expand(batches, heads, queries, keys).transpose(1, 2)
        if key_mask is not None:
            key_mask = cast(key_mask, torch.bool).expand(batches, keys).contiguous()
        edges = (
            None if own is None else cast(own, torch.int32).expand(batches, queries).contiguous()
            for own in (starts, stops)
        )
        if seeds is not None:
            seeds = cast(seeds, torch.int64).expand(self._statistics_shape).contiguous()
        self._bias, self._masks = bias, (key_mask, *edges, seeds)
        scores = batches * heads * queries * keys
        self._threads = max(min(torch.get_num_threads(), scores // _SCORES_PER_THREAD), 1)
        self._splits = _splits(batches * key_heads, self._threads)

    def forward(self) -> tuple[Tensor, Tensor]:
        result = empty(self._result_shape, self._work, CPU)
        statistics = empty(self._statistics_shape, self._work, CPU)
        self._run(statistics, [result, None, None, None, None])
        return cast(result, self._dtype), statistics

    def backward(self, gradient: Tensor, result: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if (
            not gradient.shape == result.shape == self._result_shape
            or statistics.shape != self._statistics_shape
        ):
            raise misfit("attention_backward", gradient, result, statistics, *self._inputs)
        query, key, value = self._inputs
        d_query = empty(query.shape, self._work, CPU)
        d_key, d_value = (
            empty((self._splits * part.shape[0], *part.shape[1:]), self._work, CPU).zero_()
            for part in (key, value)
        )
        if gradient.numel():
            tensors = [cast(result, self._work), cast(gradient, self._work), d_query, d_key, d_value]
            self._run(cast(statistics, self._work).contiguous(), tensors)
        else:
            d_query.zero_()
        return cast(d_query, self._dtype), self._join_splits(d_key), self._join_splits(d_value)

    def _join_splits(self, shares: Tensor) -> Tensor:
        if self._splits > 1:
            shares = shares.unflatten(0, (self._splits, -1))
            shares = torch.sum(shares, 0, out=empty(shares.shape[1:], self._work, CPU))
        return cast(shares, self._dtype)

    def _run(self, statistics: Tensor, tensors: Sequence[Tensor | None]) -> None:
        masks = (0 if mask is None else mask.data_ptr() for mask in self._masks)
        fields = [*self._sizes, self._splits, *masks, statistics.data_ptr()]
        for tensor in (*self._inputs, self._bias, *tensors):
            fields += _ABSENT if tensor is None else (tensor.data_ptr(), *tensor.stride())
        problem = _PROBLEM.pack(*fields, *self._rates)
        scratch = empty((self._threads, self._kernels.scratch_per_thread(problem)), self._work, CPU)
        self._kernels.attend(problem, self._scale, scratch.data_ptr(), self._threads)


def _splits(key_heads: int, threads: int) -> int:
    """Into how many tasks to cut each key head. Each needs its own key gradients, so few are best."""
    if key_heads == 0 or key_heads >= 4 * threads:
        return 1
    return min(threads // math.gcd(key_heads, threads), -(-4 * threads // key_heads))
