"""The operators that change how a value lies on a mesh axis. `runtime.resharding` implements them.

`split` is an `ir.sharding.Split`, and `shape` is that of the full value.
"""

from typing import Any

from torch import Tensor

from ruda_compile.ops.base import Op, effect
from ruda_compile.ops.collectives import needs_ranks


@Op
def reshard(value: Tensor) -> Tensor:
    """The same value, placed as the node's own type says. Lowering replaces it by one of the others."""
    return value


@effect
def all_gather_along(part: Tensor, axis: str, split: Any, shape: list[int]) -> Tensor:
    """From split to replicated."""
    needs_ranks()


@effect
def reduce_scatter_along(addend: Tensor, axis: str, split: Any, shape: list[int]) -> Tensor:
    """From a partial sum to split."""
    needs_ranks()


@effect
def all_reduce(addend: Tensor, axis: str) -> Tensor:
    """From a partial sum to replicated."""
    needs_ranks()


@effect
def all_to_all_along(part: Tensor, axis: str, split: Any, shape: list[int], wanted: Any) -> Tensor:
    """From one split to the `wanted` one."""
    needs_ranks()


@Op
def own_part(full: Tensor, axis: str, split: Any, shape: list[int]) -> Tensor:
    """From replicated to split, with no communication."""
    needs_ranks()


@Op
def padded_part(part: Tensor, axis: str, split: Any, shape: list[int]) -> Tensor:
    """From split to a partial sum, with zeros for the other ranks' parts and no communication."""
    needs_ranks()


@effect
def class_range(labels: Tensor, axis: str, split: Any, classes: int) -> Any:
    """This rank's classes of a split head, with which its loss all-gathers two numbers for each label."""
    needs_ranks()
