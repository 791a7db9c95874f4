"""The hash from which every target draws its random numbers."""

import torch
from torch import Tensor

_LOW_WORD = 0xFFFFFFFF


def _scramble(word: Tensor) -> Tensor:
    """A bijection on 32-bit words in which every input bit reaches every output bit."""
    word = ((word ^ (word >> 16)) * 0x7FEB352D) & _LOW_WORD
    word = ((word ^ (word >> 15)) * 0x846CA68B) & _LOW_WORD
    return word ^ (word >> 16)


def uniform_at(seed: Tensor, position: Tensor) -> Tensor:
    word = _scramble((position ^ seed) & _LOW_WORD)
    word = _scramble(word ^ (((position >> 32) + (seed >> 32)) & _LOW_WORD))
    return (word >> 8).to(torch.float32) * 2.0**-24
