"""A linear head and its cross-entropy, a chunk of rows at a time, on any target's kernels."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ruda_compile.ops import accumulation_dtype
from ruda_compile.ops.logit_statistics import STATISTICS, logit_statistics
from ruda_compile.ops.loss import ClassRange, LossRule
from ruda_compile.support.allocator import empty, to_device

# Leaving out a smaller share of the rows saves less than gathering the others costs.
_LEAST_SKIPPED_SHARE = 1 / 32
# The statistics take several temporaries of their logits' size, so they go through smaller chunks.
_STATISTICS_PER_CHUNK = 8


class HeadLoss:
    """Rows that the host can see to be ignored, such as padding and prompts, never reach the matmuls.

    With `statistics`, each pass also takes those of its logits, in rows of weight 0 too.
    """

    def __init__(
        self,
        kernels: Any,  # a `KernelLibrary`
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        class_weights: Tensor | None,
        rule: LossRule,
        classes: ClassRange | None,
        row_weights: Tensor | None = None,
        statistics: bool = False,
    ) -> None:
        self.classes = classes
        self.kernels, self.weight, self.bias, self.rule = kernels, weight, bias, rule
        self.work, self.device = accumulation_dtype(hidden.dtype), hidden.device
        self.class_weights = None if class_weights is None else class_weights.to(self.work).contiguous()
        skips_weightless = row_weights is not None and row_weights.device == labels.device and not statistics
        if row_weights is not None and skips_weightless:
            labels = torch.where(row_weights != 0, labels, rule.ignore_index)
        self._selection: tuple[Tensor, Tensor] | None = None
        if labels.is_cpu:
            counted = labels != rule.ignore_index
            source = counted.nonzero().flatten()
            if len(source) < len(labels) * (1 - _LEAST_SKIPPED_SHARE):
                place = torch.where(counted, counted.cumsum(0) - 1, -1)[:, None]
                self._selection = to_device(source, self.device), to_device(place, self.device)
                hidden, labels = kernels.permute_rows(hidden, *self._selection), labels[source]
                row_weights = None if row_weights is None else row_weights[self._selection[0]]
        self.hidden, self.labels, self.row_weights = hidden, to_device(labels, self.device), row_weights
        self._all_labels = self.labels
        if row_weights is not None and not skips_weightless:
            self.labels = torch.where(row_weights != 0, self.labels, rule.ignore_index)
        self._losses = empty((len(hidden),), self.work, self.device)
        self._statistics = empty((len(hidden), len(STATISTICS) * statistics), self.work, self.device)

    def row_losses(self) -> Tensor:
        for _ in self._chunks(None):
            pass
        return self._for_every_row(self._losses)

    def statistics(self, alone: bool) -> Tensor:
        """From a pass `alone`, or else from the latest."""
        for _ in self._outputs() if alone else ():
            pass
        return self._for_every_row(self._statistics)

    def total(self, scale: Tensor | None, wanted: tuple[bool, bool, bool]) -> tuple[Tensor | None, ...]:
        """The weighted sum, and `scale` times the `wanted` gradients of hidden, weight and bias."""
        kernels, hidden, work = self.kernels, self.hidden, self.work
        seeds = torch.ones((), dtype=work, device=self.device) if scale is None else scale.to(work)
        seeds = (
            seeds.expand(len(hidden)).contiguous() if self.row_weights is None else seeds * self.row_weights
        )
        d_hidden = empty(hidden.shape, hidden.dtype, self.device) if wanted[0] else None
        d_weight = d_bias = None
        for span, d_logits in self._chunks(seeds if any(wanted) else None):
            if d_hidden is not None:
                kernels.matmul(d_logits, self.weight, None, hidden.dtype, out=d_hidden[span])
            if wanted[1]:
                d_weight = kernels.matmul(d_logits.T, hidden[span], d_weight, work, out=d_weight)
            if wanted[2]:
                d_bias = kernels.matmul(
                    d_logits.new_ones(1, len(d_logits)), d_logits, d_bias, work, out=d_bias
                )
        if d_hidden is not None and self._selection is not None:
            d_hidden = kernels.combine_rows(d_hidden, *self._selection)
        losses = self._losses if self.row_weights is None else self._losses * self.row_weights
        return losses.sum(), d_hidden, d_weight, None if d_bias is None else d_bias.view(-1)

    def _for_every_row(self, values: Tensor) -> Tensor:
        if self._selection is None:
            return values
        every_row = values.new_zeros(len(self._selection[1]), *values.shape[1:])
        return every_row.index_copy_(0, self._selection[0], values)

    def _outputs(self) -> Iterator[tuple[slice, Tensor]]:
        """The head's outputs, a chunk of rows at a time and in one buffer."""
        kernels, rows, classes, dtype = self.kernels, len(self.hidden), len(self.weight), self.hidden.dtype
        # Ranks that share the classes must cut the rows alike.
        most = classes if self.classes is None else len(self.classes.spans[-1])
        chunk = _chunk_rows(rows, kernels.logit_chunk_bytes // (most * dtype.itemsize))
        scratch = empty((chunk, classes), dtype, self.device)
        for start in range(0, max(rows, 1), chunk):
            span = slice(start, start + chunk)
            part = self.hidden[span]
            outputs = kernels.matmul(part, self.weight.T, self.bias, dtype, out=scratch[: len(part)])
            if self._statistics.numel():
                self._describe(outputs, self._all_labels[span], self._statistics[span])
            yield span, outputs

    def _describe(self, outputs: Tensor, *rest: Tensor) -> None:
        pieces = (each.split(max(len(outputs) // _STATISTICS_PER_CHUNK, 1)) for each in (outputs, *rest))
        for own, labels, place in zip(*pieces, strict=True):
            place.copy_(logit_statistics.reference(self.rule.logits(own), labels, self.rule.ignore_index))

    def _chunks(self, seeds: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Fills in the losses. Given `seeds`, each chunk is yielded as the gradient of the head's outputs."""
        kernels = self.kernels
        for span, logits in self._outputs():
            own_seeds = None if seeds is None else seeds[span]
            labels, losses = self.labels[span], self._losses[span]
            if self.classes is None:
                kernels.cross_entropy_rows(logits, labels, self.class_weights, self.rule, own_seeds, losses)
            else:
                losses.copy_(self._split_rows(self.classes, logits, labels, own_seeds))
            yield span, logits

    def _split_rows(
        self, classes: ClassRange, logits: Tensor, labels: Tensor, seeds: Tensor | None
    ) -> Tensor:
        """As `cross_entropy_rows`, with one all-gather of two numbers for each row."""
        rule, weights, count = self.rule, self.class_weights, classes.spans[-1].stop
        own, spread = 1 - rule.smoothing, rule.smoothing / count
        own_weights = None if weights is None else weights[classes.own]
        args = logits, labels - classes.own.start, own_weights, (own, spread, rule.logit_scale, rule.cap)
        statistics = empty((len(logits), 2), self.work, self.device)
        self.kernels.split_cross_entropy_rows(*args, None, statistics)
        log_totals, targets = classes.stacked(statistics).unbind(2)
        statistics[:, 0] = log_totals.logsumexp(0)
        statistics[:, 1] = rule.target_sums(labels, weights, count)
        counted = labels != rule.ignore_index
        if seeds is not None:
            self.kernels.split_cross_entropy_rows(*args, torch.where(counted, seeds, 0), statistics)
        return classes.partial(torch.where(counted, statistics.prod(1) - targets.sum(0), 0))


def _chunk_rows(rows: int, most: int) -> int:
    """Equal chunks, in whole tiles of 16 rows, of about `most` rows or fewer."""
    chunks = max(-(-rows // max(most // 16 * 16, 16)), 1)
    return max(-(-rows // (chunks * 16)) * 16, 16)
