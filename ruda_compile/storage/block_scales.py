"""Decodes narrow values and the scales of their blocks, reading only what a range covers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ruda_compile.storage.lazy import Lazy, by_blocks


def grid_of(shape: Sequence[int], block: Sequence[int]) -> tuple[int, ...]:
    """The shape of the scales of a matrix or a stack of them. The last blocks may be short."""
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


def scaled(values: Lazy, scales: Lazy, block: Sequence[int]) -> Lazy:
    """Each value times its block's scale, in float32. `scales` has the elements of `grid_of`."""
    (height, width), (grid_height, grid_width) = values.shape[-2:], grid_of(values.shape, block)[-2:]

    def read_block(rows: range, columns: range) -> Tensor:
        own = torch.arange(rows.start, rows.stop, device="cpu")
        down = own // height * grid_height + own % height // block[0]
        across = torch.arange(columns.start, columns.stop, device="cpu") // block[1]
        top, bottom, left, right = int(down[0]), int(down[-1]), int(across[0]), int(across[-1])
        factors = scales.read(top * grid_width + left, bottom * grid_width + right + 1).float()
        factors = factors.view(bottom - top + 1, -1)[down - top][:, across - left]
        flat = values.read(rows.start * width + columns.start, (rows.stop - 1) * width + columns.stop)
        return flat.float().view(len(rows), -1) * factors

    return by_blocks(values.shape, torch.float32, len(values.shape) - 1, read_block)


def nibbles(packed: Lazy, shape: Sequence[int], codebook: Sequence[float], *, high_first: bool) -> Lazy:
    """The entries of `codebook` that the bytes of `packed` name, two in each."""
    table = torch.tensor(codebook, dtype=torch.float32, device="cpu")
    byte = torch.arange(256, device="cpu")
    high, low = table[byte >> 4], table[byte & 15]
    pairs = torch.stack((high, low) if high_first else (low, high), 1)

    def read(start: int, stop: int) -> Tensor:
        codes = packed.read(start // 2, -(-stop // 2)).view(torch.uint8)
        return pairs.index_select(0, codes.int()).view(-1)[start % 2 :][: stop - start]

    return Lazy(tuple(shape), torch.float32, read)
