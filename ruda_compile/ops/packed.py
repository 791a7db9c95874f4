"""Matrices stored in 4 bits. Unpacking is pointwise code, from which fusion makes the kernels."""

import torch
from torch import Tensor

from ruda_compile.ops.base import Op, composite

NF4_CODEBOOK = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


@Op
def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` after a trip through `dtype`. A fused kernel would skip two plain casts."""
    return values.to(dtype).to(values.dtype, copy=True)


@composite
def dequantize_nf4(
    codes: Tensor, scales: Tensor, shape: tuple[int, int], block_size: int, dtype: torch.dtype
) -> Tensor:
    """[..., *shape]: each codebook entry times its block's scale. Even elements are high nibbles."""
    stack, size = codes.shape[:-1], shape[0] * shape[1]
    if size % block_size or block_size % 8:
        places = torch.arange(size, device=codes.device)
        nibbles = codes.index_select(-1, places // 2).int() >> ((~places.int() & 1) * 4)
        factors = scales.index_select(-1, places // block_size)
    else:
        # Eight elements to a row of the kernel: one word, and one vector.
        parts = codes.reshape(*stack, size // block_size, block_size // 8, 1, 4).int().unbind(-1)
        words = parts[0] | (parts[1] << 8) | (parts[2] << 16) | (parts[3] << 24)
        nibbles, factors = words >> ((_lanes(codes) ^ 1) * 4), scales[..., None, None]
    return (_nf4_entries(nibbles) * factors).to(dtype).reshape(*stack, *shape)


@dequantize_nf4.shape
def _(codes: Tensor, scales: Tensor, shape: tuple[int, int], block_size: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], *shape), dtype=dtype)


@composite
def dequantize_awq(codes: Tensor, zeros: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., K, N]: (code - zero) * scale, rounded as the scales are.

    `codes` [..., K, N / 8] and `zeros` [..., groups, N / 8] hold a word's even columns in its low half.
    """
    *stack, inputs, words = codes.shape
    groups, lanes = scales.shape[-2], _lanes(codes)
    shifts = (lanes & 1) * 16 + (lanes >> 1) * 4
    levels = (codes.reshape(*stack, groups, inputs // groups, words, 1) >> shifts) & 15
    levels = levels - ((zeros.reshape(*stack, groups, 1, words, 1) >> shifts) & 15)
    values: Tensor = rounded(
        levels.float() * scales.reshape(*stack, groups, 1, words, 8).float(), scales.dtype
    )
    return values.to(dtype).reshape(*stack, inputs, 8 * words)


@dequantize_awq.shape
def _(codes: Tensor, zeros: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((*codes.shape[:-1], scales.shape[-1]), dtype=dtype)


def _nf4_entries(nibbles: Tensor) -> Tensor:
    """The codebook at the low four bits, as a tree of selections: a vector unit looks up lane by lane."""
    entries = [nibbles.new_full((), entry, dtype=torch.float32) for entry in NF4_CODEBOOK]
    for bit in (1, 2, 4, 8):
        clear = (nibbles & bit) == 0
        entries = [
            torch.where(clear, low, high) for low, high in zip(entries[::2], entries[1::2], strict=True)
        ]
    return entries[0]


def _lanes(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.int32, device=like.device)
