"""DPO as an objective. A sample is a pair, so that its two answers are always on one rank."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import BatchError
from ruda_compile.integrations.base import Batch
from ruda_compile.integrations.dpo_losses import PAIR_LOSSES, Pairs, scores_under
from ruda_compile.integrations.token_scores import (
    TokenScores,
    balancing_term,
    metric,
    next_labels,
    token_scores,
)
from ruda_compile.ir.batch import IGNORED_LABEL
from ruda_compile.objectives.losses import LossTerms

REFERENCE = ("ref_chosen_logps", "ref_rejected_logps")
_REJECTED = "rejected_"


def as_pairs(inputs: Batch) -> dict[str, Any]:
    """TRL's collator gives all the chosen sequences, and then all the rejected ones."""
    pairs, count = dict(inputs), len(inputs["input_ids"]) // 2
    for key, value in inputs.items():
        if key in REFERENCE or not isinstance(value, Tensor) or not value.dim():
            continue
        if len(value) != 2 * count:
            raise BatchError(
                f"{key} has {len(value)} entries for {count} pairs. DPOTrainer needs one for each chosen and "
                "each rejected sequence."
            )
        pairs[key], pairs[_REJECTED + key] = value[:count], value[count:]
    return pairs


def answer_log_probs(model: Any, /, *, tail_weight: float | None, **pairs: Any) -> Tensor:
    """[pairs, 2], as a reference model gives them."""
    return _summed(_run(model, pairs)[0], tail_weight)


def reference_loss(model: Any, pairs: Batch) -> LossTerms:
    """`compile` needs a loss, from whose graph it splits the parameters."""
    return LossTerms(answer_log_probs(model, tail_weight=None, **pairs))


@dataclass
class PreferenceLoss:
    """`tail_weight` is TRL's `ld_alpha`, and `weighted` its `use_weighting`."""

    kinds: tuple[str, ...]
    weights: tuple[float, ...]
    beta: float
    smoothing: float
    tau: float
    divergence: str
    alpha: float
    tail_weight: float | None
    weighted: bool
    balancing: float

    def __call__(self, model: Any, batch: Batch) -> dict[str, Any]:
        routing = {"output_router_logits": True} if self.balancing else {}
        tokens, inputs, outputs = _run(model, {**batch, **routing})
        log_probs = _summed(tokens, self.tail_weight)
        ratios = log_probs - torch.stack([batch[key] for key in REFERENCE], 1)
        lengths = inputs["completion_mask"].sum(1).view(-1, 2)
        scores = scores_under(self.divergence, ratios, self.alpha)
        pairs = Pairs(ratios, scores, lengths, self.beta, self.smoothing, self.tau)
        terms = self._losses(pairs, tokens) | balancing_term(model, outputs, inputs, self.balancing)
        terms |= metric("entropy", tokens.entropy, tokens.counted)
        terms |= metric("mean_token_accuracy", tokens.is_top[:, 0], tokens.counted[:, 0])
        for index, side in enumerate(("chosen", "rejected")):
            terms |= metric(f"logits/{side}", tokens.mean_logit[:, index], tokens.counted[:, index])
            terms |= metric(f"rewards/{side}", self.beta * ratios[:, index])
            terms |= metric(f"logps/{side}", log_probs[:, index])
        terms |= metric("rewards/accuracies", (pairs.chosen > pairs.rejected).to(ratios.dtype))
        return terms | metric("rewards/margins", pairs.chosen - pairs.rejected)

    def _losses(self, pairs: Pairs, tokens: TokenScores) -> dict[str, Any]:
        factors = _likelihood_weights(tokens) if self.weighted else None
        terms: dict[str, Any] = {}
        for index, (kind, weight) in enumerate(zip(self.kinds, self.weights, strict=True)):
            if kind == "sft":
                term = LossTerms(tokens.losses[:, 0], valid=tokens.counted[:, 0]).mean()
                term = term if factors is None else term * factors.mean()
            else:
                losses = PAIR_LOSSES[kind](pairs)
                term = LossTerms(losses if factors is None else losses * factors).mean()
            terms[f"{kind} {index}"] = weight * term
        return terms


def _run(model: Any, pairs: Batch) -> tuple[TokenScores, dict[str, Any], Any]:
    """One forward of both answers. The scores are [pairs, 2, length]."""
    inputs = {
        key: torch.stack([value, pairs[_REJECTED + key]], 1).flatten(0, 1)
        if _REJECTED + key in pairs
        else value
        for key, value in pairs.items()
        if key not in REFERENCE and not key.startswith(_REJECTED)
    }
    outputs = model(**model_inputs(inputs))
    labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, IGNORED_LABEL)
    scores = token_scores(outputs.logits, next_labels(labels))
    return TokenScores(*(each.view(-1, 2, each.shape[1]) for each in scores)), inputs, outputs


def model_inputs(inputs: Batch) -> dict[str, Any]:
    kept = {key: value for key, value in inputs.items() if key not in ("completion_mask", *REFERENCE)}
    return kept | {"use_cache": False}


def _summed(tokens: TokenScores, tail_weight: float | None) -> Tensor:
    """`tail_weight` scales the tokens by which an answer is longer than the other."""
    if tail_weight is None:
        return -tokens.losses.sum(2)
    places = tokens.counted.cumsum(2)
    in_tail = places > places[:, :, -1:].amin(1, keepdim=True)
    return -torch.where(in_tail, tail_weight * tokens.losses, tokens.losses).sum(2)


def _likelihood_weights(tokens: TokenScores) -> Tensor:
    """Of weighted preference optimisation: how likely the policy is to give both answers itself."""
    aligned = -(tokens.losses.detach() + tokens.log_collision).sum(2)
    return (aligned / tokens.counted.sum(2).clamp(min=1)).sum(1).exp()
