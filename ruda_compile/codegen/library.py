"""The hand-shaped kernels that every target provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ruda_compile.codegen.compression import CompressionKernels
from ruda_compile.memory import empty
from ruda_compile.ops import work_dtype


@dataclass(frozen=True)
class AdamWStep:
    """The scalars of one update. `step` counts from 1."""

    step: int
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    gradient_scale: float = 1.0


class KernelLibrary(CompressionKernels, ABC):
    """A method named like an operator in `ruda_compile.ops` computes that operator's meaning.

    Inputs may have any strides and any size may be 0. Results are contiguous. No index, however wrong,
    makes a kernel touch memory outside its tensors, and no method waits for the device. Making a library
    builds nothing; a kernel is built by `prepare`, or at its first use.
    """

    # The most logits that `linear_cross_entropy` holds at once.
    logit_chunk_bytes: int

    @abstractmethod
    def sources(self, methods: Sequence[str], dtype: torch.dtype) -> dict[str, str]:
        """`{file name: self-contained text}` of the kernels behind `methods`. Needs no device or compiler."""

    @abstractmethod
    def prepare(self, methods: Sequence[str], dtype: torch.dtype) -> None:
        """Build what `methods` need, so that a missing tool is reported before any rank communicates."""

    @abstractmethod
    def matmul(
        self,
        left: Tensor,
        right: Tensor,
        addend: Tensor | None,
        dtype: torch.dtype,
        out: Tensor | None = None,
    ) -> Tensor:
        """`out` is contiguous, and may be the addend itself."""

    @abstractmethod
    def embedding_gradient(
        self,
        gradient: Tensor,
        ids: Tensor,
        rows: int,
        skipped_id: int,
        addend: Tensor | None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`out` is None or the addend itself; only the rows that `ids` names are then touched."""

    @abstractmethod
    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        key_mask: Tensor | None,
        causal: bool,
        scale: float,
        starts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def attention_backward(
        self,
        gradient: Tensor,
        result: Tensor,
        statistics: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        key_mask: Tensor | None,
        causal: bool,
        scale: float,
        starts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    @abstractmethod
    def topk(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest of each row of the last dimension, best first, and their int64 positions."""

    @abstractmethod
    def sort_pairs(self, keys: Tensor, groups: int, pairs: int) -> tuple[Tensor, Tensor, Tensor]: ...

    @abstractmethod
    def permute_rows(self, tokens: Tensor, source: Tensor, place: Tensor) -> Tensor: ...

    @abstractmethod
    def combine_rows(self, rows: Tensor, source: Tensor, place: Tensor) -> Tensor: ...

    @abstractmethod
    def grouped_matmul(self, rows: Tensor, weights: Tensor, offsets: Tensor) -> Tensor: ...

    @abstractmethod
    def grouped_outer(self, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor: ...

    @abstractmethod
    def rescale(self, values: Tensor, ratio: Tensor) -> Tensor:
        """Works in place on contiguous `values`, and returns them."""

    @abstractmethod
    def cross_entropy_rows(
        self,
        logits: Tensor,
        labels: Tensor,
        scale: Tensor | None,
        ignore_index: int,
        smoothing: float,
        losses: Tensor,
    ) -> None:
        """Write each row's loss. Given a `scale`, contiguous `logits` become scale * their gradient."""

    @abstractmethod
    def sum_into(self, out: Tensor, parts: Sequence[Tensor]) -> None:
        """Write the sum of contiguous `parts`, added in order, as `out`'s dtype. A part may be `out`."""

    @abstractmethod
    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """The float64 scalar sum of the squares of one or more contiguous tensors."""

    @abstractmethod
    def adamw(
        self, parameter: Tensor, gradient: Tensor, mean: Tensor, square_mean: Tensor, scalars: AdamWStep
    ) -> None:
        """One `torch.optim.AdamW` update of contiguous tensors of one dtype, in place and in one pass."""

    def linear_cross_entropy(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        scale: Tensor,
        ignore_index: int,
        smoothing: float,
        wanted: tuple[bool, bool, bool],
    ) -> tuple[Tensor | None, ...]:
        rows, vocabulary = hidden.shape[0], weight.shape[0]
        dtype, work, device = hidden.dtype, work_dtype(hidden.dtype), hidden.device
        chunk = self._chunk_rows(rows, vocabulary * dtype.itemsize)
        scratch, losses = empty((chunk, vocabulary), dtype, device), empty((rows,), work, device)
        ones = torch.ones(1, max(rows, 1), dtype=dtype, device=device)
        d_hidden = empty(hidden.shape, dtype, device) if wanted[0] else None
        d_weight = d_bias = None
        for start in range(0, max(rows, 1), chunk):
            span = slice(start, start + chunk)
            part = hidden[span]
            logits = self.matmul(part, weight.T, bias, dtype, out=scratch[: len(part)])
            seed = scale if any(wanted) else None
            self.cross_entropy_rows(logits, labels[span], seed, ignore_index, smoothing, losses[span])
            if d_hidden is not None:
                self.matmul(logits, weight, None, dtype, out=d_hidden[span])
            if wanted[1]:
                d_weight = self.matmul(logits.T, part, d_weight, work, out=d_weight)
            if wanted[2]:
                d_bias = self.matmul(ones[:, : len(part)], logits, d_bias, work, out=d_bias)
        return losses.sum(), d_hidden, d_weight, None if d_bias is None else d_bias.view(-1)

    def _chunk_rows(self, rows: int, row_bytes: int) -> int:
        """Equal chunks, in whole tiles of 16 rows, of about `logit_chunk_bytes` or less."""
        most = max(self.logit_chunk_bytes // row_bytes // 16 * 16, 16)
        chunks = max(-(-rows // most), 1)
        return max(-(-rows // (chunks * 16)) * 16, 16)
