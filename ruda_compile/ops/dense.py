"""Matmuls and embedding gradients."""

import torch
from torch import Tensor

from ruda_compile.ops.base import Op, accumulation_dtype


@Op
def matmul(left: Tensor, right: Tensor, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`left [M, K] @ right [K, N] + addend`, as `dtype`. The addend is [N], [M, N] or None."""
    acc_dtype = accumulation_dtype(left.dtype)
    result = left.to(acc_dtype) @ right.to(acc_dtype)
    return (result if addend is None else result + addend).to(dtype)


@matmul.shape
def _(left: Tensor, right: Tensor, addend: object, dtype: torch.dtype) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1], dtype=dtype)


@Op
def stack_rows(*parts: Tensor) -> Tensor:
    """Parameters joined along their first dimension. Free when they are neighbours in a bucket."""
    return torch.cat(parts)


@stack_rows.gradient
def _(parts: tuple[Tensor, ...], results: object, gradient: Tensor) -> dict[int, Tensor]:
    return dict(enumerate(gradient.split([part.shape[0] for part in parts])))


@Op
def embedding_gradient(
    gradient: Tensor, ids: Tensor, rows: int, skipped_id: int, addend: Tensor | None
) -> Tensor:
    """[rows, H] in the accumulation dtype: `addend` or zeros, with `gradient[i]` added to row `ids[i]`.

    `skipped_id`, and any id outside the table, adds nothing.
    """
    acc_dtype = accumulation_dtype(gradient.dtype)
    table = gradient.new_zeros(rows, gradient.shape[1], dtype=acc_dtype) if addend is None else addend
    kept = (ids != skipped_id) & (ids >= 0) & (ids < rows)
    return table.index_add(0, ids[kept], gradient[kept].to(acc_dtype))


@embedding_gradient.shape
def _(gradient: Tensor, ids: Tensor, rows: int, *_: object) -> Tensor:
    return gradient.new_empty(rows, gradient.shape[1], dtype=accumulation_dtype(gradient.dtype))
