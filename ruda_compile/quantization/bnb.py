"""Reads bitsandbytes' 4-bit checkpoints, with or without double quantisation, as float32 weights."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import CheckpointError
from ruda_compile.ops.packed import NF4_CODEBOOK
from ruda_compile.storage.block_scales import nibbles, scaled
from ruda_compile.storage.lazy import Lazy, reshaped, transposed

_STATE = ".quant_state.bitsandbytes__"
_FP4_CODEBOOK = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_CODEBOOKS = {"nf4": NF4_CODEBOOK, "fp4": _FP4_CODEBOOK}


@dataclass(frozen=True, eq=False)
class FourBit(Lazy):
    """A decoded weight that remembers its flat codes and scales, so that a packed layer can take those.

    If it `is_transposed`, they are those of its transpose.
    """

    kind: str
    block_size: int
    codes: Lazy
    scales: Lazy
    is_transposed: bool = False

    def fits_nf4(self, block_size: int, is_transposed: bool) -> bool:
        """Our NF4 starts a new block with each matrix of a stack."""
        is_aligned = len(self.shape) == 2 or math.prod(self.shape[-2:]) % block_size == 0
        return is_aligned and (self.kind, self.block_size, self.is_transposed) == (
            "nf4",
            block_size,
            is_transposed,
        )

    def flipped(self) -> "FourBit":
        dense = transposed(self)
        return replace(self, shape=dense.shape, read=dense.read, is_transposed=not self.is_transposed)


def joined(join: Callable[[Sequence[Lazy]], Lazy], parts: Sequence[Lazy]) -> Lazy:
    """`join(parts)`, which keeps their codes if it moves whole rows and each row is whole blocks."""
    dense, own = join(parts), [part for part in parts if isinstance(part, FourBit)]
    if len(own) < len(parts) or len({(part.kind, part.block_size) for part in own}) > 1:
        return dense
    width, size = dense.shape[-1], own[0].block_size
    # A stack along a new last dimension also has the parts' width, if there are as many parts.
    is_by_rows = join([reshaped(part, (*part.shape[:-1], 0)) for part in own]).shape[-1] == 0
    if not is_by_rows or width % size or any(part.shape[-1] != width for part in own):
        return dense
    codes = join([reshaped(part.codes, (*part.shape[:-1], width // 2)) for part in own])
    scales = join([reshaped(part.scales, (*part.shape[:-1], width // size)) for part in own])
    return replace(own[0], shape=dense.shape, read=dense.read, codes=codes, scales=scales)


def decode_bitsandbytes(stored: Mapping[str, Lazy], settings: Mapping[str, Any]) -> dict[str, Lazy]:
    """Each weight's own record says how it is stored, so layers may differ from `settings` and each other."""
    if settings.get("load_in_8bit") or any(key.endswith(".SCB") for key in stored):
        raise CheckpointError("they are in 8 bits (LLM.int8), and only 4 bits are read")
    result = dict(stored)
    for record in [key for key in stored if _STATE in key]:
        key = record.partition(_STATE)[0]
        try:
            state = json.loads(result.pop(record).full().numpy().tobytes())
            result[key] = _weight(key, state, result)
        except KeyError as error:
            raise CheckpointError(f"{key} lacks {error.args[0]}") from error
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"{record} does not describe its tensors ({error})") from error
    if stray := [key for key in result if key.endswith(".absmax")]:
        raise CheckpointError(f"{stray[0]} has no quant_state beside it")
    return result


def _weight(key: str, state: Mapping[str, Any], tensors: dict[str, Lazy]) -> FourBit:
    """Takes the weight's statistics out of `tensors`."""
    kind, size, shape = state["quant_type"], state["blocksize"], tuple(state["shape"])
    if kind not in _CODEBOOKS or size < 2 or size % 2:
        raise ValueError(f"{kind} in blocks of {size} is not a known format")
    count, codes, scales = math.prod(shape), _as_bytes(tensors[key]), tensors.pop(f"{key}.absmax")
    tensors.pop(f"{key}.quant_map", None)  # bitsandbytes' kernels do not read it either
    if "nested_offset" in state or f"{key}.nested_absmax" in tensors:
        scales = _unnested(
            scales, tensors.pop(f"{key}.nested_absmax"), tensors.pop(f"{key}.nested_quant_map"), state
        )
    _expect("weight", codes, -(-count // 2), torch.uint8)
    _expect("absmax", scales, -(-count // size), torch.float32)
    dense = scaled(nibbles(codes, (1, count), _CODEBOOKS[kind], high_first=True), scales, (1, size))
    return FourBit(shape, dense.dtype, dense.read, kind, size, codes, scales)


def _unnested(codes: Lazy, scales: Lazy, codebook: Lazy, state: Mapping[str, Any]) -> Lazy:
    """Double quantisation stores the scales, less their mean, as 8-bit codes with scales of their own."""
    size, offset = state["nested_blocksize"], float(state["nested_offset"])
    if state["nested_dtype"] != "float32" or size < 1:
        raise ValueError(f"its scales are nested as {state['nested_dtype']} in blocks of {size}")
    _expect("absmax", codes, codes.numel, torch.uint8)
    _expect("nested_absmax", scales, -(-codes.numel // size), torch.float32)
    _expect("nested_quant_map", codebook, 256, torch.float32)
    values = Lazy((1, codes.numel), torch.float32, lambda *span: codebook.full()[codes.read(*span).int()])
    centred = scaled(values, scales, (1, size))
    return Lazy((codes.numel,), torch.float32, lambda *span: centred.read(*span) + offset)


def _as_bytes(source: Lazy) -> Lazy:
    """`bnb_4bit_quant_storage` may declare the codes to be of any dtype."""
    size = source.dtype.itemsize

    def read(start: int, stop: int) -> Tensor:
        return source.read(start // size, -(-stop // size)).view(torch.uint8)[start % size :][: stop - start]

    return Lazy((source.nbytes,), torch.uint8, read)


def _expect(name: str, found: Lazy, count: int, dtype: torch.dtype) -> None:
    if (found.numel, found.dtype) != (count, dtype):
        raise ValueError(f"{name} has {found.numel} of {found.dtype}, not {count} of {dtype}")
