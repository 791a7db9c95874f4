"""Direct preference optimisation (Rafailov et al., 2023), with the sigmoid loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ruda_compile import ops
from ruda_compile.errors import BatchError, RudaError
from ruda_compile.ir.batch import IGNORED_LABEL
from ruda_compile.objectives.losses import LossTerms

SIDES = ("chosen", "rejected")
REFERENCE_LOG_PROBS = "reference_log_probs"


@dataclass(frozen=True)
class DPO:
    """A sample is a pair: `chosen_ids`, `chosen_labels`, `rejected_ids` and `rejected_labels`, padded on the
    right. The labels of prompts and padding are -100.

    The reference is the first that there is of: the batch's `reference_log_probs` [pairs, 2]; the `reference`
    of a module that also has a `policy`; a peft model with its adapter switched off.
    """

    beta: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.beta, int | float) or not 0 < self.beta < math.inf:
            raise RudaError(f"beta is {self.beta!r}, but it must be a positive number, such as 0.1.")

    def __call__(self, model: Any, batch: Mapping[str, Any]) -> LossTerms:
        reference = _reference_log_probs(model, batch)
        return self.loss(pair_log_probs(getattr(model, "policy", model), batch), reference)

    def loss(self, policy: Tensor, reference: Tensor) -> LossTerms:
        """From each model's log-probabilities [pairs, 2]."""
        chosen, rejected = (policy - reference).unbind(1)
        return LossTerms(-functional.logsigmoid(self.beta * (chosen - rejected)))


def pair_log_probs(model: Any, batch: Mapping[str, Any]) -> Tensor:
    """[pairs, 2]: the log-probability of each chosen answer, and of each rejected one."""
    keys = [(f"{side}_ids", f"{side}_labels") for side in SIDES]
    if lacking := [key for pair in keys for key in pair if batch.get(key) is None]:
        raise BatchError(f"DPO needs {' and '.join(lacking)} in the batch.")
    return torch.stack([_log_probs(model, batch[ids], batch[labels]) for ids, labels in keys], 1)


def _log_probs(model: Any, tokens: Tensor, labels: Tensor) -> Tensor:
    # No mask is needed: a causal model's answer never sees the padding to its right.
    output = model(input_ids=tokens)
    logits = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != labels.shape:
        raise BatchError("DPO needs a causal model that returns logits, with one label for each position.")
    targets = functional.pad(labels, (0, 1), value=IGNORED_LABEL)[:, 1:]
    losses: Tensor = ops.cross_entropy(logits.flatten(0, 1), targets.flatten(), IGNORED_LABEL, 0.0, None)
    return -losses.view(labels.shape).sum(1)


def _reference_log_probs(model: Any, batch: Mapping[str, Any]) -> Tensor:
    given: Tensor | None = batch.get(REFERENCE_LOG_PROBS)
    if given is not None:
        if given.dim() != 2 or given.shape[1] != len(SIDES):
            raise BatchError(f"{REFERENCE_LOG_PROBS} must have two columns: the chosen and the rejected.")
        return given
    with torch.no_grad():
        if hasattr(model, "policy") and hasattr(model, "reference"):
            return pair_log_probs(model.reference, batch)
        if hasattr(model, "disable_adapter"):
            with model.disable_adapter():
                return pair_log_probs(model, batch)
    raise RudaError(
        f"DPO has no reference. Put {REFERENCE_LOG_PROBS} into the batch, compile a module with a `policy` "
        "and a `reference`, or compile a peft model."
    )
