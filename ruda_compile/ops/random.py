"""Random numbers as a pure function of a seed and a position, so that no dropout mask is stored."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ruda_compile.ir import random
from ruda_compile.ops.base import Op


@Op
def draw_seed() -> Tensor:
    """A fresh non-negative int64 scalar. At run time it differs by rank and follows `torch.manual_seed`."""
    return torch.randint(2**62, ())


@draw_seed.shape
def _() -> Tensor:
    return torch.empty((), dtype=torch.int64)


@Op
def uniform(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """float32 values in [0, 1), each a hash of `seed` and its own row-major position."""
    position = torch.arange(math.prod(shape), device=seed.device).reshape(tuple(shape))
    return random.uniform_at(seed, position)


@uniform.shape
def _(seed: Tensor, shape: Sequence[int]) -> Tensor:
    return seed.new_empty(shape, dtype=torch.float32)


@Op
def uniform_at(seed: Tensor, positions: Tensor) -> Tensor:
    """The values that `uniform` has at those row-major positions."""
    return random.uniform_at(seed, positions)
