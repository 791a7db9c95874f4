"""What the targets share in the kernels of hyper-connections and sparse attention."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ruda_compile.errors import GraphError
from ruda_compile.ops import accumulation_dtype
from ruda_compile.ops.sinkhorn import LARGEST_SIDE
from ruda_compile.support.allocator import empty

# The methods that each target's template of this name serves.
COMPRESSION_METHODS = {
    "sinkhorn": {"sinkhorn", "sinkhorn_backward"},
    "sparse": {"chosen_dots", "chosen_sum", "chosen_outer", "choose_rows"},
}


class CompressionKernels(ABC):
    """The operators of `ops.sinkhorn` and `ops.sparse`, as part of a `KernelLibrary`.

    A target implements the private methods. They get contiguous operands that fit together, and fill `out`,
    which is not empty.
    """

    @abstractmethod
    def _sinkhorn(
        self,
        out: Tensor,
        gradient: Tensor | None,
        matrices: Tensor,
        steps: int,
        first_dim: int,
        eps: float,
        in_logs: bool,
    ) -> None:
        """The backward, if there is a `gradient`."""

    @abstractmethod
    def _chosen_dots(self, out: Tensor, queries: Tensor, table: Tensor, chosen: Tensor) -> None: ...

    @abstractmethod
    def _chosen_sum(self, out: Tensor, weights: Tensor, table: Tensor, chosen: Tensor) -> None: ...

    @abstractmethod
    def _chosen_outer(self, out: Tensor, weights: Tensor, values: Tensor, chosen: Tensor) -> None:
        """`out` starts as zeros."""

    @abstractmethod
    def _choose_rows(
        self, out: Tensor, queries: Tensor, weights: Tensor, table: Tensor, filled: Tensor, counts: Tensor
    ) -> None: ...

    def sinkhorn(self, matrices: Tensor, steps: int, first_dim: int, eps: float, in_logs: bool) -> Tensor:
        return self.sinkhorn_backward(None, matrices, steps, first_dim, eps, in_logs)

    def sinkhorn_backward(
        self,
        gradient: Tensor | None,
        matrices: Tensor,
        steps: int,
        first_dim: int,
        eps: float,
        in_logs: bool,
    ) -> Tensor:
        fits = (
            matrices.dtype == accumulation_dtype(matrices.dtype) and max(matrices.shape[-2:]) <= LARGEST_SIDE
        )
        _require(fits and (gradient is None or gradient.shape == matrices.shape), "sinkhorn", matrices)
        out = empty(matrices.shape, matrices.dtype, matrices.device)
        if out.numel():
            gradient = None if gradient is None else dense(gradient, out.dtype)
            self._sinkhorn(out, gradient, dense(matrices), steps, first_dim, float(eps), in_logs)
        return out

    def chosen_dots(self, queries: Tensor, table: Tensor, chosen: Tensor) -> Tensor:
        fits = queries.shape[:2] == chosen.shape[:2] and _reads(queries, table)
        _require(fits, "chosen_dots", queries, table, chosen)
        out = empty((*queries.shape[:3], chosen.shape[2]), accumulation_dtype(table.dtype), table.device)
        if out.numel():
            self._chosen_dots(out, dense(queries), dense(table), dense(chosen, torch.int64))
        return out

    def chosen_sum(self, weights: Tensor, table: Tensor, chosen: Tensor) -> Tensor:
        _require(_weighs(weights, chosen) and len(table) == len(chosen), "chosen_sum", weights, table, chosen)
        out = empty((*weights.shape[:3], table.shape[2]), table.dtype, table.device)
        if out.numel():
            self._chosen_sum(out, dense(weights), dense(table), dense(chosen, torch.int64))
        return out

    def chosen_outer(self, weights: Tensor, values: Tensor, chosen: Tensor, rows: int) -> Tensor:
        fits = _weighs(weights, chosen) and weights.shape[:3] == values.shape[:3]
        _require(fits, "chosen_outer", weights, values, chosen)
        out = empty(
            (len(values), rows, values.shape[3]), accumulation_dtype(values.dtype), values.device
        ).zero_()
        if out.numel():
            self._chosen_outer(out, dense(weights), dense(values), dense(chosen, torch.int64))
        return out

    def choose_rows(
        self, queries: Tensor, weights: Tensor, table: Tensor, filled: Tensor, counts: Tensor, k: int
    ) -> Tensor:
        fits = weights.shape == queries.shape[:3] and counts.shape == queries.shape[1:2]
        fits = fits and filled.shape == table.shape[:2] and _reads(queries, table)
        _require(fits, "choose_rows", queries, weights, table, filled, counts)
        out = empty((*queries.shape[:2], k), torch.int64, table.device)
        if out.numel():
            visibility = dense(filled, torch.bool), dense(counts, torch.int64)
            self._choose_rows(out, dense(queries), dense(weights), dense(table), *visibility)
        return out


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor` as a contiguous one of `dtype`, copied only if it must be."""
    if tensor.is_contiguous() and dtype in (None, tensor.dtype):
        return tensor
    return empty(tensor.shape, dtype or tensor.dtype, tensor.device).copy_(tensor)


def _reads(queries: Tensor, table: Tensor) -> bool:
    return (queries.shape[0], queries.shape[3]) == (table.shape[0], table.shape[2])


def _weighs(weights: Tensor, chosen: Tensor) -> bool:
    return (*weights.shape[:2], weights.shape[3]) == chosen.shape


def _require(fits: bool, kernel: str, *operands: Tensor) -> None:
    if not fits:
        described = "; ".join(f"{operand.dtype}{list(operand.shape)}" for operand in operands)
        raise GraphError(f"The operands of the kernel {kernel} do not fit together: {described}.")
