"""The built-in objectives. An objective is any callable `(model, batch)`; these also run in eager."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ruda_compile import ops
from ruda_compile.errors import BatchError, RudaError
from ruda_compile.ir.batch import IGNORED_LABEL, LOSS_WEIGHTS


class LossTerms(NamedTuple):
    """A sum of `values` over all ranks' rows, divided by the sum of `normalizers`, or else by a count.

    The count is that of true entries in `valid`, or of all entries. `valid` only counts: the objective itself
    zeroes what it leaves out of `values` and `normalizers`. All three have one shape.
    """

    values: Tensor
    normalizers: Tensor | None = None
    valid: Tensor | None = None

    def mean(self) -> Tensor:
        """The loss of these rows alone, as one process computes it."""
        self._check()
        result: Tensor = ops.loss_term(*self)
        return result

    def _check(self) -> None:
        for name, part in self._asdict().items():
            if part is None and name != "values":
                continue
            fits = isinstance(part, Tensor) and (
                part.dtype == torch.bool if name == "valid" else part.is_floating_point()
            )
            if not fits:
                raise RudaError(
                    f"LossTerms.{name} must be a {'boolean' if name == 'valid' else 'floating'} tensor, "
                    f"not {getattr(part, 'dtype', type(part).__name__)}."
                )
            if part.shape != self.values.shape:
                raise RudaError(
                    f"LossTerms.{name} has {part.dim()} dimensions or other sizes than `values`, which has "
                    f"{self.values.dim()}. Give them one shape."
                )


@dataclass(frozen=True)
class CrossEntropyObjective:
    """Cross-entropy of the model's logits. The batch's `loss_weights` and `class_weights` multiply each
    target's loss, and the sum of their products then divides."""

    label_smoothing: float = 0.0
    ignore_index: int = IGNORED_LABEL
    class_weights: Sequence[float] | Tensor | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.label_smoothing, int | float) or not 0 <= self.label_smoothing <= 1:
            raise RudaError(f"label_smoothing is {self.label_smoothing!r}, but it must be from 0 to 1.")
        if not isinstance(self.ignore_index, int):
            raise RudaError(f"ignore_index is {self.ignore_index!r}, but it must be a whole number.")
        if self.class_weights is not None:
            weights = torch.as_tensor(self.class_weights, dtype=torch.float64)
            if weights.dim() != 1 or not ((weights >= 0) & weights.isfinite()).all():
                raise RudaError("class_weights must be one finite, non-negative number for each class.")
            object.__setattr__(self, "class_weights", tuple(weights.tolist()))

    def __call__(self, model: Any, batch: Mapping[str, Any]) -> LossTerms | dict[str, Any]:
        inputs = dict(batch)
        labels, weights = inputs.pop("labels", None), inputs.pop(LOSS_WEIGHTS, None)
        if labels is None:
            raise BatchError(f"{type(self).__name__} needs `labels` in the batch.")
        output = model(**inputs, **self._extra_inputs(model, inputs, labels))
        logits = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
        terms = self._terms(logits[0] if isinstance(logits, tuple) else logits, labels, weights, inputs)
        balancing = getattr(output, "aux_loss", None)
        if isinstance(balancing, Tensor) and hasattr(model, "router_aux_loss_coef"):
            return {"loss": terms, "aux_loss": model.router_aux_loss_coef * balancing}
        return terms

    def _extra_inputs(self, model: Any, inputs: dict[str, Any], labels: Tensor) -> dict[str, Any]:
        return {}

    def _terms(self, logits: Tensor, labels: Tensor, weights: Any, inputs: dict[str, Any]) -> LossTerms:
        if logits.shape[:-1] != labels.shape:
            raise BatchError(
                f"{type(self).__name__} needs one label for each row of logits, but the logits have "
                f"{logits.dim()} dimensions and other sizes than the labels, which have {labels.dim()}."
            )
        return cross_entropy_terms(
            logits.reshape(-1, logits.shape[-1]),
            labels.reshape(-1),
            self.ignore_index,
            self.label_smoothing,
            self._class_weights(logits),
            None if weights is None else weights.reshape(-1),
        )

    def _class_weights(self, logits: Tensor) -> Tensor | None:
        if self.class_weights is None:
            return None
        if len(self.class_weights) != logits.shape[-1]:
            raise RudaError(
                f"There are {len(self.class_weights)} class_weights, but {logits.shape[-1]} classes."
            )
        return torch.tensor(
            self.class_weights, dtype=ops.accumulation_dtype(logits.dtype), device=logits.device
        )


@dataclass(frozen=True)
class CausalLM(CrossEntropyObjective):
    """Position t predicts label t + 1; without `shift`, label t."""

    shift: bool = True

    def _terms(self, logits: Tensor, labels: Tensor, weights: Any, inputs: dict[str, Any]) -> LossTerms:
        if self.shift:
            labels = functional.pad(labels, (0, 1), value=self.ignore_index)[..., 1:]
            weights = None if weights is None else functional.pad(weights, (0, 1))[..., 1:]
        return super()._terms(logits, labels, weights, inputs)


@dataclass(frozen=True)
class Seq2SeqLM(CrossEntropyObjective):
    """Decoder position t predicts label t. Decoder inputs that the batch lacks are made from the labels."""

    def _extra_inputs(self, model: Any, inputs: dict[str, Any], labels: Tensor) -> dict[str, Any]:
        if any(inputs.get(key) is not None for key in ("decoder_input_ids", "decoder_inputs_embeds")):
            return {}
        inputs.pop("decoder_input_ids", None)
        if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
            raise BatchError("Seq2SeqLM needs `decoder_input_ids` in the batch for this model.")
        usual = labels.masked_fill(labels == self.ignore_index, IGNORED_LABEL)
        return {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(usual)}


@dataclass(frozen=True)
class SequenceClassification(CrossEntropyObjective):
    """One class, or one row of probabilities, for each sequence. A row that is all padding is left out."""

    def _terms(self, logits: Tensor, labels: Tensor, weights: Any, inputs: dict[str, Any]) -> LossTerms:
        mask = inputs.get("attention_mask")
        seen = None if mask is None else (mask != 0).sum(1) > 0
        if not labels.is_floating_point():
            labels = labels.reshape(-1)
            labels = labels if seen is None else torch.where(seen, labels, self.ignore_index)
            return super()._terms(logits, labels, weights, inputs)
        values = functional.cross_entropy(
            logits.to(ops.accumulation_dtype(logits.dtype)),
            labels,
            self._class_weights(logits),
            reduction="none",
            label_smoothing=self.label_smoothing,
        )
        valid = torch.ones_like(values, dtype=torch.bool) if seen is None else seen
        if weights is None:
            return LossTerms(torch.where(valid, values, 0), None, valid)
        weights = torch.where(valid, weights.to(values.dtype), 0)
        return LossTerms(torch.where(valid, values * weights, 0), weights, valid)


def cross_entropy_terms(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    smoothing: float,
    class_weights: Tensor | None,
    weights: Tensor | None = None,
) -> LossTerms:
    """Of `logits` [N, classes], with a `weights` [N] for each target."""
    valid = labels != ignore_index
    values = ops.cross_entropy(logits, labels, ignore_index, smoothing, class_weights)
    normalizers = None if class_weights is None else class_weights[labels.clamp(0, len(class_weights) - 1)]
    if weights is not None:
        weights = weights.to(values.dtype)
        values, normalizers = values * weights, weights if normalizers is None else normalizers * weights
    return LossTerms(values, None if normalizers is None else torch.where(valid, normalizers, 0), valid)
