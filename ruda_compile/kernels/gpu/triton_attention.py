"""Generated attention, for what vendors lack: padding, documents, windows, soft caps and our dropout."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ruda_compile.kernels.gpu.grouped_matmul import hardware
from ruda_compile.kernels.gpu.tf32 import uses_tf32
from ruda_compile.kernels.gpu.tiling import ceil_div
from ruda_compile.toolchain.render import render
from ruda_compile.toolchain.triton_kernel import TritonKernel
from ruda_compile.toolchain.tuning import Tuner

HEAD_WIDTHS = (32, 64, 128, 256)
_PADDING = 128  # the largest block


class Blocks(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# A program's own block is a multiple of the one that it loops over. No block of queries in
# `key_value_gradients` is larger than any in `query_gradient`, which fills in the terms that it reads.
CANDIDATES = {
    "attention": [Blocks(128, 64, 8, 3), Blocks(64, 64, 4, 3)],
    "query_gradient": [Blocks(128, 32, 8, 4), Blocks(128, 64, 8, 3), Blocks(64, 64, 4, 2)],
    "key_value_gradients": [Blocks(32, 64, 4, 2), Blocks(64, 128, 8, 2)],
}
# For the widest heads, on a GPU with Hopper's shared memory.
WIDE_CANDIDATES = {
    "attention": [Blocks(128, 64, 8, 2), Blocks(128, 32, 8, 2)],
    "query_gradient": [Blocks(128, 32, 8, 2), Blocks(128, 16, 8, 2)],
    "key_value_gradients": [Blocks(32, 128, 8, 2), Blocks(16, 128, 8, 2)],
}
# For float32, which multiplies in registers, and for the widest heads on other GPUs.
_SMALL_BLOCKS = {
    32: Blocks(32, 32, 8, 1),
    64: Blocks(32, 32, 8, 1),
    128: Blocks(16, 16, 8, 1),
    256: Blocks(16, 16, 8, 2),
}


def attention_source() -> str:
    return _source(uses_tf32())


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_mask: Tensor | None,
    causal: bool,
    scale: float,
    starts: Tensor | None = None,
    stops: Tensor | None = None,
    cap: float | None = None,
    dropout: float | None = None,
    seeds: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Heads start at multiples of 8 elements, and are no wider than the last of `HEAD_WIDTHS`."""
    (batch, length, heads, _), value_width = query.shape, value.shape[3]
    query, key, value = _widened(query, key, value)
    result = query.new_empty(query.shape)
    statistics = query.new_empty((batch, heads, length), dtype=torch.float32)
    shared = _shared_arguments(query, key, value, key_mask, (starts, stops), scale, cap, dropout, seeds)
    _launch("attention", query, key, causal and stops is None, result, statistics, *shared)
    return result[..., :value_width].contiguous(), statistics


def masked_attention_backward(
    gradient: Tensor,
    result: Tensor,
    statistics: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_mask: Tensor | None,
    causal: bool,
    scale: float,
    starts: Tensor | None = None,
    stops: Tensor | None = None,
    cap: float | None = None,
    dropout: float | None = None,
    seeds: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length, heads, width), value_width = query.shape, value.shape[3]
    gradient, result, query, key, value = _widened(gradient, result, query, key, value)
    d_query, d_key, d_value = (part.new_empty(part.shape) for part in (query, key, value))
    padded = ceil_div(length, _PADDING) * _PADDING
    terms = query.new_empty((batch, heads, 2, padded), dtype=torch.float32), padded // 8
    saved = statistics.contiguous(), result.contiguous()
    shared = _shared_arguments(query, key, value, key_mask, (starts, stops), scale, cap, dropout, seeds)
    shared = *_strided(gradient), *shared
    _launch("query_gradient", query, key, causal and stops is None, d_query, *terms, *saved, *shared)
    # The sums of both gradients together would leave too few registers.
    apart = _takes_wide_blocks(query) or (dropout and query.shape[3] > 64)
    for results in [(d_key, None), (None, d_value)] if apart else [(d_key, d_value)]:
        _launch("key_value_gradients", query, key, causal and stops is None, *results, *terms, *shared)
    d_query, d_key = (part[..., :width].contiguous() for part in (d_query, d_key))
    return d_query, d_key, d_value[..., :value_width].contiguous()


def _widened(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors with zeros after each head, up to the first of `HEAD_WIDTHS` that holds them all."""
    width = next(width for width in HEAD_WIDTHS if all(part.shape[3] <= width for part in tensors))
    return [
        part if part.shape[3] == width else pad(part, (0, width - part.shape[3])).contiguous()
        for part in tensors
    ]


def _takes_wide_blocks(query: Tensor) -> bool:
    return query.itemsize == 2 and query.shape[3] > 128 and hardware(query.device).has_descriptors


def _strided(tensor: Tensor) -> Sequence[Any]:
    return tensor, *(stride // 8 for stride in tensor.stride()[:3])


def _shared_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_mask: Tensor | None,
    spans: Sequence[Tensor | None],
    scale: float,
    cap: float | None,
    dropout: float | None,
    seeds: Tensor | None,
) -> Sequence[Any]:
    batch, keys = key.shape[:2]
    padded = ceil_div(keys, _PADDING) * _PADDING
    key_bias = query.new_empty((batch, padded), dtype=torch.float32)
    extents = query.new_empty((batch, 2), dtype=torch.int32)
    visible = None if key_mask is None else key_mask.expand(batch, keys).contiguous().view(torch.uint8)
    spans = [None if own is None else own.int().expand(query.shape[:2]).contiguous() for own in spans]
    _kernel("describe_mask", False).launch((batch,), key_bias, extents, visible, padded // 8, keys)
    inputs = *_strided(query), *_strided(key), *_strided(value)
    return (
        *inputs,
        key_bias,
        extents,
        *spans,
        padded // 8,
        float(scale),
        cap and float(cap),
        dropout and float(dropout),
        None if seeds is None else seeds.expand(batch, query.shape[2], query.shape[1]).contiguous(),
        query.shape[1],
        keys,
    )


def _launch(name: str, query: Tensor, key: Tensor, causal: bool, *args: Any) -> None:
    (batch, queries, heads, width), (_, keys, key_heads, _) = query.shape, key.shape
    sizes = {"HEADS": heads, "GROUP": heads // key_heads, "D": width, "CAUSAL": int(causal)}
    kernel = _kernel(name, uses_tf32(query.dtype))
    tuner = _tuner(kernel, query.dtype, width, _takes_wide_blocks(query), heads, key_heads, causal)

    def launch(blocks: Blocks) -> None:
        if name == "key_value_gradients":
            programs = batch * key_heads * ceil_div(keys, blocks.keys)
        else:
            programs = batch * heads * ceil_div(queries, blocks.queries)
        options = {"num_warps": blocks.warps, "num_stages": blocks.stages}
        kernel.launch((programs,), *args, **sizes, QUERIES=blocks.queries, KEYS=blocks.keys, **options)

    launch(tuner.choose(query.device, launch))


@cache
def _source(tf32: bool) -> str:
    return render("triton/attention.py.j2", tf32=tf32)


@cache
def _kernel(name: str, tf32: bool) -> TritonKernel:
    return TritonKernel(_source(tf32), name)


@cache
def _tuner(
    kernel: TritonKernel, dtype: torch.dtype, width: int, wide: bool, *static: object
) -> Tuner[Blocks]:
    is_large = dtype.itemsize > 2 or width > 128
    candidates = [_SMALL_BLOCKS[width]] if is_large else CANDIDATES[kernel.name]
    identity = [kernel.source, kernel.name, dtype, width, *static]
    return Tuner(identity, WIDE_CANDIDATES[kernel.name] if wide else candidates)
