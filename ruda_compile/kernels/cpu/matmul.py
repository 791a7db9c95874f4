"""Dense and grouped matmuls, and the choice between our GEMM and torch's."""

import ctypes
import statistics
import threading
import time
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ruda_compile.kernels.cpu.operands import cast, indices, misfit, with_dense_rows
from ruda_compile.kernels.cpu.units import CPU, Unit, Units
from ruda_compile.ops import accumulation_dtype
from ruda_compile.support.allocator import empty
from ruda_compile.toolchain.cache import cached_file
from ruda_compile.toolchain.cpp import multiplies_bf16, toolchain_key

# Tokens, inputs and outputs of a linear layer whose weight, like a real one, is too large for the cache.
_TRIAL_SHAPE = (256, 768, 1024)
_TRIAL_ROUNDS = 3
# A trial repeats warm operands, which hides what the template gains from prefetching, and is noisy besides.
_LEAD_THAT_TORCH_NEEDS = 1.2
_NARROWEST_IN_A_BATCH = 16


def factor_dtype(dtype: torch.dtype) -> torch.dtype:
    """What the template multiplies. A format that the processor has no instruction for is widened first."""
    return dtype if dtype == torch.bfloat16 and multiplies_bf16() else accumulation_dtype(dtype)


class Matmuls(threading.local):
    """Each Python thread has its own packing buffers, because kernels run without the GIL."""

    def __init__(self, units: Units) -> None:
        self._units = units
        self._scratch: dict[tuple[torch.dtype, int], Tensor] = {}
        self._template_wins: dict[torch.dtype, bool] = {}
        self._factors = cache(factor_dtype)

    def matmul(
        self, left: Tensor, right: Tensor, addend: Tensor | None, dtype: torch.dtype, out: Tensor | None
    ) -> Tensor:
        (rows, depth), (right_depth, columns) = left.shape, right.shape
        shape, acc_dtype = (rows, columns), accumulation_dtype(left.dtype)
        if out is None:
            out = empty(shape, dtype, CPU)
        if depth != right_depth or out.shape != shape or out.dtype != dtype or not out.is_contiguous():
            raise misfit("matmul", left, right, addend, out)
        if addend is not None:
            addend = with_dense_rows(cast(addend, acc_dtype).expand(shape))
        factors = self._factors(left.dtype)
        result = out if dtype in (factors, acc_dtype) else empty(shape, acc_dtype, CPU)
        # torch has one dtype for operands and result. Packing cannot pay for itself with a vector.
        suits_torch = result.dtype == factors and (addend is None or addend.dtype == factors)
        by_torch = suits_torch and ((1 in shape and factors == acc_dtype) or not self.template_wins(factors))
        multiply = self.with_torch if by_torch else self.with_template
        multiply(cast(left, factors), cast(right, factors), addend, result)
        return out if result is out else out.copy_(result)

    def with_template(self, left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> None:
        kernels, scratch, threads = self._kernels(left.dtype)
        kernels.matmul(
            *(left.data_ptr(), *left.stride(), right.data_ptr(), *right.stride()),
            *((None, 0) if addend is None else (addend.data_ptr(), addend.stride(0))),
            *(*_destinations(out), *out.shape, left.shape[1], scratch, threads),
        )

    def with_torch(self, left: Tensor, right: Tensor, addend: Tensor | None, out: Tensor) -> None:
        with torch.no_grad():
            if addend is None:
                torch.mm(left, right, out=out)
            else:
                torch.addmm(out if addend.data_ptr() == out.data_ptr() else addend, left, right, out=out)

    def bmm(self, left: Tensor, right: Tensor) -> Tensor:
        (batches, rows, depth), columns = left.shape, right.shape[2]
        if right.shape[:2] != (batches, depth):
            raise misfit("bmm", left, right)
        shape, factors = (batches, rows, columns), self._factors(left.dtype)
        is_small = min(rows, columns, depth) < _NARROWEST_IN_A_BATCH or rows * columns * depth < 32**3
        suits_torch = is_small or batches < torch.get_num_threads() or not left.is_floating_point()
        # oneDNN packs small bf16 operands faster.
        if suits_torch or factors == torch.bfloat16 or not self.template_wins(factors):
            return torch.bmm(left, right, out=empty(shape, left.dtype, CPU))
        first, second, out = cast(left, factors), cast(right, factors), empty(shape, factors, CPU)
        kernels, scratch, threads = self._kernels(factors)
        kernels.batched_matmul(
            *(first.data_ptr(), *first.stride(), second.data_ptr(), *second.stride()),
            *(out.data_ptr(), *shape, depth, scratch, threads),
        )
        return cast(out, left.dtype)

    def grouped_matmul(self, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        (pairs, depth), (groups, weight_depth, columns) = rows.shape, weights.shape
        if depth != weight_depth or offsets.shape != (groups + 1,):
            raise misfit("grouped_matmul", rows, weights, offsets)
        factors = self._factors(rows.dtype)
        left, right, offsets = cast(rows, factors), cast(weights, factors), indices(offsets)
        out = empty((pairs, columns), factors, CPU)
        kernels, scratch, threads = self._kernels(factors)
        kernels.grouped_matmul(
            *(left.data_ptr(), *left.stride(), right.data_ptr(), *right.stride()),
            *(offsets.data_ptr(), groups, *_destinations(out), pairs, columns, depth, scratch, threads),
        )
        return cast(out, rows.dtype)

    def grouped_outer(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        (pairs, rows), (right_pairs, columns), groups = left.shape, right.shape, offsets.numel() - 1
        if pairs != right_pairs or groups < 0:
            raise misfit("grouped_outer", left, right, offsets)
        factors = self._factors(left.dtype)
        left, right, offsets = cast(left, factors), cast(right, factors), indices(offsets)
        out = empty((groups, rows, columns), accumulation_dtype(factors), CPU)
        kernels, scratch, threads = self._kernels(factors)
        kernels.grouped_outer(
            *(left.data_ptr(), *left.stride(), right.data_ptr(), *right.stride()),
            *(offsets.data_ptr(), groups, out.data_ptr(), rows, columns, pairs, scratch, threads),
        )
        return out

    def template_wins(self, dtype: torch.dtype) -> bool:
        """Measured once per machine and kept on disk, so that all ranks and later runs round alike."""
        if dtype not in self._template_wins:
            key = (
                f"faster gemm at {_TRIAL_SHAPE}",
                Unit("gemm", dtype).source(),
                str(torch.__version__),
                *toolchain_key(),
            )
            verdict = cached_file(key, ".txt", partial(self._write_winner, dtype))
            self._template_wins[dtype] = verdict.read_text() == "template"
        return self._template_wins[dtype]

    def _write_winner(self, dtype: torch.dtype, path: Path) -> None:
        tokens, inputs, outputs = _TRIAL_SHAPE
        shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
        x, weight, dy = (torch.ones(shape, dtype=dtype, device=CPU) for shape in shapes)
        leads, threads = [], torch.get_num_threads()
        # One thread's own clock is not disturbed by the ranks that are starting beside it.
        torch.set_num_threads(1)
        try:
            for left, right in (x, weight.T), (dy, weight), (dy.T, x):
                out = left.new_zeros(left.shape[0], right.shape[1])
                # Pairs of neighbouring runs see the same clock speed, which drifts on a shared machine.
                for _ in range(_TRIAL_ROUNDS):
                    start = time.thread_time()
                    self.with_template(left, right, None, out)
                    middle = time.thread_time()
                    self.with_torch(left, right, None, out)
                    leads.append((middle - start) / max(time.thread_time() - middle, 1e-9))
        finally:
            torch.set_num_threads(threads)
        path.write_text("torch" if statistics.median(leads) > _LEAD_THAT_TORCH_NEEDS else "template")

    def _kernels(self, dtype: torch.dtype) -> tuple[ctypes.CDLL, int, int]:
        """The library, the address of its packing buffers, and the number of threads that they serve."""
        kernels, threads = self._units.get("gemm", dtype), torch.get_num_threads()
        if (dtype, threads) not in self._scratch:
            shape = threads, kernels.scratch_per_thread()
            self._scratch[dtype, threads] = empty(shape, accumulation_dtype(dtype), CPU)
        return kernels, self._scratch[dtype, threads].data_ptr(), threads


def _destinations(out: Tensor) -> tuple[int, int | None]:
    """The template's `out` and `rounded`."""
    return out.data_ptr(), out.data_ptr() if out.itemsize == 2 else None
