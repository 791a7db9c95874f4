"""Stand for what a mask selects while a model is traced. No graph keeps them after capture."""

import torch
from torch import Tensor

from ruda_compile.ops.base import Op, effect

# The stem of the symbols that count the selected entries.
SELECTED = "selected_"


@Op
def coordinate(mask: Tensor, count: int, dim: int) -> Tensor:
    """[count]: the position along `dim` of each entry that is true."""
    return mask.nonzero()[:, dim]


@coordinate.shape
def _(mask: Tensor, count: int, dim: int) -> Tensor:
    return mask.new_empty(count, dtype=torch.int64)


@effect
def skips_when_empty(values: Tensor, are_ids: bool) -> None:
    """The model skips work where `values` are all zero, or for the ids that are not among them."""
