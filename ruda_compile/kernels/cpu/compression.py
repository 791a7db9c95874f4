"""Sinkhorn's iterations and sparse attention on the CPU."""

import ctypes
import struct

import torch
from torch import Tensor

from ruda_compile.kernels.compression import CompressionKernels, dense
from ruda_compile.kernels.cpu.units import CPU, Units
from ruda_compile.ops import accumulation_dtype
from ruda_compile.support.allocator import empty

_SIZES = struct.Struct("6q")  # `Sizes` in sparse.cpp.j2
_MOST_LANES = 16
_PRODUCTS_PER_THREAD = 1 << 18


class CpuCompression(CompressionKernels):
    _units: Units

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
        (rows, columns), threads = out.shape[-2:], torch.get_num_threads()
        scratch = empty((threads, steps + 3, rows * columns, _MOST_LANES), out.dtype, CPU)
        self._units.get("sinkhorn", out.dtype).sinkhorn(
            *(out.data_ptr(), None if gradient is None else gradient.data_ptr(), matrices.data_ptr()),
            *(out.numel() // (rows * columns), rows, columns, steps, first_dim == -2, eps, in_logs),
            *(scratch.data_ptr(), scratch.stride(0), threads),
        )

    def _chosen_dots(self, out: Tensor, queries: Tensor, table: Tensor, chosen: Tensor) -> None:
        queries, table = dense(queries, out.dtype), dense(table, out.dtype)
        operands = out, queries, table, chosen, table.new_zeros(table.shape[2])
        self._sparse(table).chosen_dots(_sizes(queries, table, chosen), *_addresses(*operands), _threads())

    def _chosen_sum(self, out: Tensor, weights: Tensor, table: Tensor, chosen: Tensor) -> None:
        acc_dtype = accumulation_dtype(out.dtype)
        weights, table = dense(weights, acc_dtype), dense(table, acc_dtype)
        wide = out if out.dtype == acc_dtype else empty(out.shape, acc_dtype, CPU)
        operands = _addresses(wide, weights, table, chosen)
        self._sparse(table).chosen_sum(_sizes(weights, table, chosen), *operands, _threads())
        if wide is not out:
            out.copy_(wide)

    def _chosen_outer(self, out: Tensor, weights: Tensor, values: Tensor, chosen: Tensor) -> None:
        weights, values = dense(weights, out.dtype), dense(values, out.dtype)
        threads = max(min(_threads(), weights.numel() * out.shape[2] // _PRODUCTS_PER_THREAD), 1)
        # Threads that share a row of the batch add to copies of its table.
        splits = -(-threads // len(out))
        copies = out if splits == 1 else empty((splits, *out.shape), out.dtype, CPU).zero_()
        operands = _addresses(copies, weights, values, chosen)
        self._sparse(out).chosen_outer(_sizes(weights, out, chosen), *operands, splits, threads)
        if copies is not out:
            torch.sum(copies, 0, out=out)

    def _choose_rows(
        self, out: Tensor, queries: Tensor, weights: Tensor, table: Tensor, filled: Tensor, counts: Tensor
    ) -> None:
        acc_dtype, threads = accumulation_dtype(table.dtype), _threads()
        queries, weights, table = (dense(part, acc_dtype) for part in (queries, weights, table))
        best_scores = empty((threads, out.shape[2]), acc_dtype, CPU)
        operands = _addresses(out, queries, weights, table, filled, counts, best_scores)
        self._sparse(table).choose_rows(_sizes(queries, table, out), *operands, threads)

    def _sparse(self, table: Tensor) -> ctypes.CDLL:
        return self._units.get("sparse", table.dtype)


def _threads() -> int:
    return torch.get_num_threads()


def _sizes(by_head: Tensor, table: Tensor, chosen: Tensor) -> bytes:
    return _SIZES.pack(*by_head.shape[:3], chosen.shape[2], *table.shape[1:])


def _addresses(*tensors: Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]
