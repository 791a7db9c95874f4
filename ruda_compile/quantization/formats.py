"""The two packed forms of a matrix [outputs, inputs]. A stack of experts packs each matrix alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ruda_compile.errors import RudaError
from ruda_compile.ops.packed import NF4_CODEBOOK, dequantize_awq, dequantize_nf4
from ruda_compile.storage.lazy import Lazy

# The shape and dtype of each part.
Parts = dict[str, tuple[tuple[int, ...], torch.dtype]]

_ENCODED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class NF4:
    """Blocks run through the flattened matrix. Each has its largest magnitude as its scale."""

    block_size: int

    def parts(self, outputs: int, inputs: int) -> Parts:
        size = outputs * inputs
        return {
            "codes": ((-(-size // 2),), torch.uint8),
            "scales": ((-(-size // self.block_size),), torch.float32),
        }

    def decode(self, parts: Mapping[str, Tensor], shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        matrix: Tensor = dequantize_nf4(parts["codes"], parts["scales"], shape, self.block_size, dtype)
        return matrix

    def encode(self, matrix: Lazy, name: str) -> dict[str, Lazy]:
        """A range of either part reads only the blocks that it covers."""
        size = self.block_size

        def blocks(first: int, stop: int) -> Tensor:
            values = matrix.read(first * size, min(stop * size, matrix.numel)).float()
            if not values.isfinite().all():
                raise RudaError(f"{name} holds NaN or infinity, which NF4 cannot. Check the weights.")
            return functional.pad(values, (0, -len(values) % size)).view(-1, size)

        def part(key: str, per_block: int, make: Callable[[Tensor], Tensor]) -> Lazy:
            shape, dtype = self.parts(*matrix.shape)[key]

            def read(start: int, stop: int) -> Tensor:
                covering = range(start // per_block, -(-stop // per_block), -(-_ENCODED_AT_ONCE // size))
                made = [make(blocks(at, min(at + covering.step, covering.stop))) for at in covering]
                joined = torch.cat([torch.empty(0, dtype=dtype, device="cpu"), *made])
                return joined[start % per_block :][: stop - start]

            return Lazy(shape, dtype, read)

        return {"codes": part("codes", size // 2, _nf4_codes), "scales": part("scales", 1, _nf4_scales)}


def _nf4_scales(blocks: Tensor) -> Tensor:
    return blocks.abs().amax(1)


def _nf4_codes(blocks: Tensor) -> Tensor:
    """The nearest entry of the codebook, and the lower of two equally near."""
    codebook, scales = blocks.new_tensor(NF4_CODEBOOK), _nf4_scales(blocks)[:, None]
    ratios = blocks / scales.masked_fill(scales == 0, 1)
    codes = torch.bucketize(ratios, (codebook[:-1] + codebook[1:]) / 2, out_int32=True).view(-1, 2)
    return (codes[:, 0] * 16 + codes[:, 1]).to(torch.uint8)


@dataclass(frozen=True)
class AWQ:
    """Each output has a scale and a zero for every `group_size` inputs. It is read, never made."""

    group_size: int
    scale_dtype: torch.dtype

    def parts(self, outputs: int, inputs: int) -> Parts:
        groups = inputs // self.group_size
        return {
            "codes": ((inputs, outputs // 8), torch.int32),
            "zeros": ((groups, outputs // 8), torch.int32),
            "scales": ((groups, outputs), self.scale_dtype),
        }

    def decode(self, parts: Mapping[str, Tensor], shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        matrix: Tensor = dequantize_awq(parts["codes"], parts["zeros"], parts["scales"], dtype)
        return matrix.transpose(-1, -2)
