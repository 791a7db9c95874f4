"""Values that come from outside a graph: constants, and what the forward keeps for the backward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ruda_compile.ops.base import Op


@dataclass(eq=False)
class Constant:
    """A tensor that the model holds or builds, and that is neither a parameter nor a buffer."""

    tensor: Tensor

    def __repr__(self) -> str:
        return f"Constant({list(self.tensor.shape)})"


@Op
def constant(holder: Constant) -> Tensor:
    return holder.tensor


@constant.shape
def _(holder: Constant) -> Tensor:
    return torch.empty(holder.tensor.shape, dtype=holder.tensor.dtype)


@Op
def save(*values: Any) -> list[Any]:
    return list(values)


@Op
def restore(saved: list[Any]) -> tuple[Any, ...]:
    """The saved values. The list is emptied, so that each one is freed after its last use."""
    values = tuple(saved)
    saved.clear()
    return values


@Op
def to_host(value: Any) -> Any:
    """A copy in host memory, which only `from_host` reads."""
    return value


@Op
def from_host(value: Any) -> Any:
    return value
