"""Reads checkpoints in 8-bit and 4-bit floating point as float32 weights: block-scaled fp8, and MXFP4."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ruda_compile.errors import CheckpointError
from ruda_compile.storage.block_scales import grid_of, nibbles, scaled
from ruda_compile.storage.lazy import Lazy, reshaped, transposed

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))
_MX_BLOCK = (1, 32)


def decode_fp8(stored: Mapping[str, Lazy], settings: Mapping[str, Any]) -> dict[str, Lazy]:
    """Despite its name, `weight_scale_inv` multiplies. Only fp8 matmuls need activations' scales."""
    block = settings.get("weight_block_size", (128, 128))
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if block is not None and not (is_pair and all(isinstance(size, int) and size > 0 for size in block)):
        raise CheckpointError(f"weight_block_size is {block!r}, which is not two positive integers")
    result = {key: each for key, each in stored.items() if not key.endswith("activation_scale")}
    for key, values in stored.items():
        # DeepSeek-V4 has the second name, and its experts in MXFP4 as int8.
        names = [f"{key}_scale_inv", *([key.removesuffix("weight") + "scale"] * key.endswith(".weight"))]
        name = next((name for name in names if name in stored), None)
        if name is None and values.dtype in _FP8:
            raise CheckpointError(f"{key} is {values.dtype}, but there is no {names[0]}")
        if name is None or values.dtype.itemsize > 1:
            continue
        scales = result.pop(name)
        if values.dtype in _FP8 and len(values.shape) > 1:
            is_per_matrix = block is None or scales.numel == math.prod(values.shape[:-2])
            own = values.shape[-2:] if is_per_matrix else block
            if is_per_matrix and scales.numel == math.prod(values.shape[:-2]):
                scales = reshaped(scales, grid_of(values.shape, own))
            result[key] = _with_scales(key, values, scales, own)
        elif values.dtype == torch.int8 and len(values.shape) > 1:
            shape = (*values.shape[:-1], 2 * values.shape[-1])
            result[key] = _with_scales(
                key, nibbles(values, shape, _E2M1, high_first=False), scales, _MX_BLOCK
            )
        else:
            raise CheckpointError(f"{key} is {values.dtype} {list(values.shape)}, which is no fp8 matrix")
    if stray := [key for key in result if key.endswith("_scale_inv")]:
        raise CheckpointError(f"{stray[0]} belongs to no fp8 weight")
    return result


def decode_mxfp4(stored: Mapping[str, Lazy], settings: Mapping[str, Any]) -> dict[str, Lazy]:
    """gpt-oss stores [experts, outputs, inputs / 32, 16 bytes] for weights of [experts, inputs, outputs]."""
    result = dict(stored)
    for name in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]:
        blocks, scales = result.pop(f"{name}_blocks"), result.pop(f"{name}_scales", None)
        if scales is None:
            raise CheckpointError(f"{name}_blocks has no {name}_scales")
        is_stack = name.endswith(("gate_up_proj", "down_proj")) and blocks.shape[3:] == (16,)
        if not is_stack or (blocks.dtype, scales.dtype) != (torch.uint8, torch.uint8):
            raise CheckpointError(
                f"{name}_blocks is {blocks.dtype} {list(blocks.shape)} with scales in {scales.dtype}, which "
                "is not how gpt-oss stores its experts"
            )
        values = nibbles(blocks, (*blocks.shape[:2], blocks.shape[2] * 32), _E2M1, high_first=False)
        result[name] = transposed(_with_scales(name, values, scales, _MX_BLOCK))
    if stray := [key for key in result if key.endswith(("proj_scales", ".weight_scale"))]:
        raise CheckpointError(f"{stray[0]} belongs to no tensor of blocks")
    return result


def _with_scales(key: str, values: Lazy, scales: Lazy, block: tuple[int, ...]) -> Lazy:
    wanted = grid_of(values.shape, block)
    if scales.shape != wanted or not (scales.dtype.is_floating_point or scales.dtype == torch.uint8):
        raise CheckpointError(
            f"{key} is {list(values.shape)}, so blocks of {list(block)} need {list(wanted)} scales, but its "
            f"scales are {scales.dtype} {list(scales.shape)}"
        )
    if scales.dtype == torch.uint8:
        # The bytes are biased exponents.
        read, e8m0 = scales.read, torch.float8_e8m0fnu
        scales = Lazy(wanted, e8m0, lambda start, stop: read(start, stop).view(e8m0))
    return scaled(values, scales, block)
