"""The hand-written kernels of the CPU target."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_compile.kernels.compression import COMPRESSION_METHODS
from ruda_compile.kernels.cpu.attention import Attention
from ruda_compile.kernels.cpu.compression import CpuCompression
from ruda_compile.kernels.cpu.matmul import Matmuls, factor_dtype
from ruda_compile.kernels.cpu.operands import indices, misfit, with_dense_rows
from ruda_compile.kernels.cpu.units import CPU, ELEMENTS, Unit, Units
from ruda_compile.kernels.gpu.decoding import attend_by_group, is_decoding
from ruda_compile.kernels.library import AdamWStep, KernelLibrary, Update
from ruda_compile.ops import accumulation_dtype
from ruda_compile.ops.loss import LossRule
from ruda_compile.support.allocator import empty

_HEADS = {"linear_cross_entropy", "linear_row_losses", "loss_with_statistics"}
# The methods that each template serves, slowest to build first.
_METHODS = {
    "attention": {"attention", "attention_backward"},
    "gemm": {"matmul", "bmm", "grouped_matmul", "grouped_outer", *_HEADS},
    **COMPRESSION_METHODS,
    "sums": {"rescale", "sum_into", "sum_squares"},
    "loss": {"cross_entropy_rows", *_HEADS},
    "split_loss": {"split_cross_entropy_rows"},
    "rows": {"sort_pairs", "permute_rows", "combine_rows", "embedding_gradient", *_HEADS},
    "adamw": {"adamw"},
}
# The other templates are built for the accumulation dtype, which is also that of shards and gradients.
_READS_COMPUTE_DTYPE = {"loss", "split_loss", "rows"}
_FORMATS = {dtype: number for number, dtype in enumerate(ELEMENTS)}


class CpuLibrary(CpuCompression, KernelLibrary):
    logit_chunk_bytes = 32 << 20

    def __init__(self) -> None:
        self._units = Units()
        self._matmuls = Matmuls(self._units)
        # Sorting and permuting ignore the element type, so they use whichever build is at hand.
        self._rows_dtype = torch.float32

    def sources(self, methods: Sequence[str], dtype: torch.dtype) -> dict[str, str]:
        return {unit.file_name: unit.source() for unit in _units_behind(methods, dtype)}

    def prepare(self, methods: Sequence[str], dtype: torch.dtype) -> None:
        units = _units_behind(methods, dtype)
        self._units.load(units)
        if Unit("rows", dtype) in units:
            self._rows_dtype = dtype
        if {"matmul", "bmm", *_HEADS}.intersection(methods):
            self._matmuls.template_wins(factor_dtype(dtype))

    def matmul(
        self,
        left: Tensor,
        right: Tensor,
        addend: Tensor | None,
        dtype: torch.dtype,
        out: Tensor | None = None,
    ) -> Tensor:
        return self._matmuls.matmul(left, right, addend, dtype, out)

    def bmm(self, left: Tensor, right: Tensor) -> Tensor:
        return self._matmuls.bmm(left, right)

    def grouped_matmul(self, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
        return self._matmuls.grouped_matmul(rows, weights, offsets)

    def grouped_outer(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
        return self._matmuls.grouped_outer(left, right, offsets)

    def attention(self, *args: Any) -> tuple[Tensor, Tensor]:
        if is_decoding(*args):
            return attend_by_group(self.attention, *args[:7])
        return Attention(self._units, *args).forward()

    def attention_backward(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        return Attention(self._units, *args[3:]).backward(*args[:3])

    def embedding_gradient(
        self,
        gradient: Tensor,
        ids: Tensor,
        rows: int,
        skipped_id: int,
        addend: Tensor | None,
        out: Tensor | None = None,
    ) -> Tensor:
        gradient, ids = with_dense_rows(gradient), indices(ids)
        (count, columns), acc_dtype = gradient.shape, accumulation_dtype(gradient.dtype)
        if out is None:
            out = empty((rows, columns), acc_dtype, CPU)
            out = out.zero_() if addend is None else out.copy_(addend)
        if ids.numel() != count or out.shape != (rows, columns) or not _is_dense(out, acc_dtype):
            raise misfit("embedding_gradient", gradient, ids, out)
        self._units.get("rows", gradient.dtype).add_rows(
            *(gradient.data_ptr(), gradient.stride(0), ids.data_ptr(), count, skipped_id),
            *(out.data_ptr(), rows, columns, torch.get_num_threads()),
        )
        return out

    def topk(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        # Only torch's own kernel breaks ties as eager does, and a tie decides where a token goes.
        best, positions = torch.topk(values, k)
        return best.contiguous(), positions.contiguous()

    def sort_pairs(self, keys: Tensor, groups: int, pairs: int) -> tuple[Tensor, Tensor, Tensor]:
        keys = indices(keys)
        source, place, offsets = (
            empty(shape, torch.int64, CPU) for shape in ((pairs,), keys.shape, (groups + 1,))
        )
        self._units.get("rows", self._rows_dtype).sort_pairs(
            keys.data_ptr(),
            keys.numel(),
            groups,
            pairs,
            source.data_ptr(),
            place.data_ptr(),
            offsets.data_ptr(),
        )
        return source, place, offsets

    def permute_rows(self, tokens: Tensor, source: Tensor, place: Tensor) -> Tensor:
        tokens, source = with_dense_rows(tokens), indices(source)
        (count, columns), pairs, size = tokens.shape, source.numel(), tokens.element_size()
        out = empty((pairs, columns), tokens.dtype, CPU)
        self._units.get("rows", self._rows_dtype).permute_rows(
            *(tokens.data_ptr(), tokens.stride(0) * size, count, source.data_ptr(), place.shape[1]),
            *(out.data_ptr(), pairs, columns * size, torch.get_num_threads()),
        )
        return out

    def combine_rows(self, rows: Tensor, source: Tensor, place: Tensor) -> Tensor:
        rows, place = with_dense_rows(rows), indices(place)
        (pairs, columns), (tokens, choices) = rows.shape, place.shape
        out = empty((tokens, columns), rows.dtype, CPU)
        self._units.get("rows", rows.dtype).combine_rows(
            *(rows.data_ptr(), rows.stride(0), pairs, place.data_ptr(), choices),
            *(out.data_ptr(), tokens, columns, torch.get_num_threads()),
        )
        return out

    def cross_entropy_rows(
        self,
        logits: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        rule: LossRule,
        seeds: Tensor | None,
        losses: Tensor,
    ) -> None:
        (rows, classes), labels, acc_dtype = logits.shape, indices(labels), accumulation_dtype(logits.dtype)
        if seeds is None:
            logits = with_dense_rows(logits)
        vectors = (losses, rows), (seeds, rows), (class_weights, classes)
        fits = _all_fit(vectors, acc_dtype)
        if not fits or labels.numel() != rows or (seeds is not None and not logits.is_contiguous()):
            raise misfit("cross_entropy_rows", logits, labels, class_weights, seeds, losses)
        self._units.get("loss", logits.dtype).cross_entropy_rows(
            *(logits.data_ptr(), logits.stride(0), labels.data_ptr(), rows, classes, _address(class_weights)),
            *(*rule, _address(seeds), losses.data_ptr(), torch.get_num_threads()),
        )

    def split_cross_entropy_rows(
        self,
        logits: Tensor,
        labels: Tensor,
        class_weights: Tensor | None,
        factors: tuple[float, float, float, float],
        seeds: Tensor | None,
        statistics: Tensor,
    ) -> None:
        (rows, classes), labels, acc_dtype = logits.shape, indices(labels), accumulation_dtype(logits.dtype)
        vectors = (statistics, 2 * rows), (seeds, rows), (class_weights, classes)
        if not _all_fit(vectors, acc_dtype) or labels.numel() != rows or not logits.is_contiguous():
            raise misfit("split_cross_entropy_rows", logits, labels, class_weights, seeds, statistics)
        self._units.get("split_loss", logits.dtype).split_cross_entropy_rows(
            *(logits.data_ptr(), labels.data_ptr(), rows, classes, _address(class_weights), *factors),
            *(_address(seeds), statistics.data_ptr(), torch.get_num_threads()),
        )

    def rescale(self, values: Tensor, ratio: Tensor) -> Tensor:
        if (factor := ratio.item()) != 1:
            self._scaled_sum(values, [values], factor)
        return values

    def sum_into(self, out: Tensor, parts: Sequence[Tensor]) -> None:
        self._scaled_sum(out, parts, 1.0)

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        threads = torch.get_num_threads()
        operands = [self._flat_operands("sum_squares", [tensor]) for tensor in tensors]
        partial_sums = (ctypes.c_double * threads)()
        sums = [kernels.sum_squares(flat, partial_sums, threads) for kernels, flat in operands]
        return torch.tensor(sums, dtype=torch.float64, device=CPU)

    def adamw(self, updates: Sequence[Update], scalars: AdamWStep, first: int = 0) -> None:
        # Checked apart from the kernels, each of which empties the caches and so makes Python slow.
        calls = [self._adamw_call(own, scalars, index) for index, own in enumerate(updates, first)]
        decay, threads = 1 - scalars.lr * scalars.weight_decay, torch.get_num_threads()
        for kernel, *args in calls:
            kernel(*args, decay, scalars.beta1, scalars.beta2, scalars.eps, threads)

    def _adamw_call(self, tensors: Update, scalars: AdamWStep, index: int) -> tuple[Any, ...]:
        count, dtype = tensors[0].numel(), tensors[0].dtype
        if not _all_fit([(own, count) for own in tensors], dtype):
            raise misfit("adamw", *tensors)
        addresses = map(Tensor.data_ptr, (*tensors, scalars.factors(tensors[0])[index]))
        return self._units.get("adamw", dtype).adamw, *addresses, count

    def _scaled_sum(self, out: Tensor, parts: Sequence[Tensor], ratio: float) -> None:
        if any(part.numel() != out.numel() for part in parts):
            raise misfit("sum_into", out, *parts)
        kernels, flats = self._flat_operands("sum_into", [out, *parts])
        kernels.scaled_sum(flats, len(parts), ratio, torch.get_num_threads())

    def _flat_operands(self, kernel: str, tensors: Sequence[Tensor]) -> tuple[ctypes.CDLL, bytes]:
        """The build that is wide enough for all `tensors`, and their array of `Flat` for it."""
        fields: list[int] = []
        work = torch.float32
        for tensor in tensors:
            if tensor.dtype not in _FORMATS or not tensor.is_contiguous():
                raise misfit(kernel, tensor)
            if tensor.dtype == torch.float64:
                work = torch.float64
            fields += tensor.data_ptr(), _FORMATS[tensor.dtype], tensor.numel()
        return self._units.get("sums", work), struct.pack(f"{len(fields)}q", *fields)


def _units_behind(methods: Sequence[str], dtype: torch.dtype) -> list[Unit]:
    dtypes = dict.fromkeys(_READS_COMPUTE_DTYPE, dtype) | {"gemm": factor_dtype(dtype)}
    return [
        Unit(template, dtypes.get(template, accumulation_dtype(dtype)))
        for template, served in _METHODS.items()
        if served.intersection(methods)
    ]


def _is_dense(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype and tensor.is_contiguous()


def _all_fit(vectors: Sequence[tuple[Tensor | None, int]], dtype: torch.dtype) -> bool:
    return all(part is None or (part.numel() == size and _is_dense(part, dtype)) for part, size in vectors)


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
