"""Random numbers as a pure function of a seed and a position, so that no dropout mask is stored."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ruda_compile.ops.base import Op

_LOW_WORD = 0xFFFFFFFF


@Op
def draw_seed() -> Tensor:
    """A fresh non-negative int64 scalar. At run time it differs by rank and follows `torch.manual_seed`."""
    return torch.randint(2**62, ())


@draw_seed.shape
def _() -> Tensor:
    return torch.empty((), dtype=torch.int64)


def _scramble(word: Tensor) -> Tensor:
    """A bijection on 32-bit words in which every input bit reaches every output bit."""
    word = ((word ^ (word >> 16)) * 0x7FEB352D) & _LOW_WORD
    word = ((word ^ (word >> 15)) * 0x846CA68B) & _LOW_WORD
    return word ^ (word >> 16)


@Op
def uniform(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """float32 values in [0, 1), each a hash of `seed` and its own row-major position."""
    position = torch.arange(math.prod(shape), device=seed.device).reshape(tuple(shape))
    word = _scramble((position ^ seed) & _LOW_WORD)
    word = _scramble(word ^ (((position >> 32) + (seed >> 32)) & _LOW_WORD))
    return (word >> 8).to(torch.float32) * 2.0**-24


@uniform.shape
def _(seed: Tensor, shape: Sequence[int]) -> Tensor:
    return seed.new_empty(shape, dtype=torch.float32)
