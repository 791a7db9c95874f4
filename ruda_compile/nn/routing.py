"""Which experts a token goes to, how much each counts, and the loss that spreads tokens evenly."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ruda_compile.errors import RudaError

Squash = Literal["softmax", "sigmoid"]


@dataclass(frozen=True)
class Routing:
    """`selection` picks a token's `top_k` experts, and `weighting`, independently, gives their weights.

    Sigmoid selection may split the experts into equal `groups`, rank those by their best score or by the sum
    of their best two, and pick within the first `selected_groups` (default: all). The weights are divided by
    their sum if `renormalize`, then multiplied by `scale`.
    """

    top_k: int
    selection: Squash
    weighting: Squash
    renormalize: bool
    scale: float = 1.0
    groups: int = 1
    selected_groups: int | None = None
    group_score: Literal["best", "best_two"] = "best"

    def check(self, experts: int) -> None:
        """Refuse options that do not fit a layer of this many experts."""
        for option, allowed in _CHOICES.items():
            if getattr(self, option) not in allowed:
                raise RudaError(f"{option} is {getattr(self, option)!r}. Choose from {allowed}.")
        if not (isinstance(self.scale, int | float) and 0 < self.scale < math.inf):
            raise RudaError(f"scale is {self.scale!r}. Give a finite number above 0.")
        _check_count("groups", self.groups, experts)
        if self.groups > 1 and self.selection == "softmax":
            raise RudaError('Only selection="sigmoid" works in groups. Choose it, or leave groups at 1.')
        if experts % self.groups:
            raise RudaError(f"{experts} experts do not make {self.groups} equal groups. Choose a divisor.")
        if self.group_score == "best_two" and experts < 2 * self.groups:
            raise RudaError('group_score="best_two" needs two experts in each group. Use fewer groups.')
        _check_count("selected_groups", self._open_groups, self.groups)
        _check_count("top_k", self.top_k, self._open_groups * experts // self.groups)

    def select(self, logits: Tensor, correction_bias: Tensor | None = None) -> Tensor:
        """[T, top_k]: the experts for `logits` [T, E], best first. Ties go to the lower index."""
        scores = _squashed(logits.detach(), self.selection)
        if correction_bias is not None:
            scores = scores + correction_bias.detach()
        if self._open_groups < self.groups:
            grouped = scores.unflatten(1, (self.groups, -1))
            leaders = grouped.gather(2, best_first(grouped, 2 if self.group_score == "best_two" else 1))
            is_open = _chosen(best_first(leaders.sum(2), self._open_groups), self.groups)
            scores = grouped.masked_fill(~is_open.unsqueeze(2), -math.inf).flatten(1)
        return best_first(scores, self.top_k)

    def weigh(self, logits: Tensor, selected: Tensor) -> Tensor:
        """[T, top_k]: the weights of the `selected` experts, in float32 or wider."""
        weights = _squashed(logits, self.weighting).gather(1, selected)
        return (weights / weights.sum(1, keepdim=True) if self.renormalize else weights) * self.scale

    @property
    def _open_groups(self) -> int:
        return self.groups if self.selected_groups is None else self.selected_groups


_CHOICES = {
    "selection": ("softmax", "sigmoid"),
    "weighting": ("softmax", "sigmoid"),
    "renormalize": (True, False),
    "group_score": ("best", "best_two"),
}


def best_first(scores: Tensor, count: int) -> Tensor:
    """Where the `count` largest of the last dimension are. Unlike in `topk`, the lower index wins a tie."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def expert_loads(selected_experts: Tensor, experts: int, valid: Tensor | None = None) -> Tensor:
    """[experts]: how many of the `valid` tokens selected each expert."""
    chosen = _chosen(selected_experts, experts)
    return (chosen if valid is None else chosen & valid.reshape(-1, 1).bool()).sum(0)


def balancing_loss(
    router_logits: Tensor, selected_experts: Tensor, valid: Tensor | None = None, scores: Squash = "softmax"
) -> Tensor:
    """E * the sum over experts of (share of tokens that selected it) * (its mean probability).

    It is `top_k` for an even spread, as transformers' is, and 0 with no `valid` token. Sigmoid `scores` are
    scaled to sum to 1 for each token. In a compiled step both means are over all ranks and micro-batches.
    """
    if scores not in _CHOICES["weighting"]:
        raise RudaError(f"scores is {scores!r}. Choose from {_CHOICES['weighting']}.")
    experts = router_logits.shape[1]
    valid = torch.ones_like(selected_experts[:, 0]) if valid is None else valid
    valid = valid.reshape(-1, 1).bool()
    probabilities = _squashed(torch.where(valid, router_logits, 0), scores)
    if scores == "sigmoid":
        probabilities = probabilities / probabilities.sum(1, keepdim=True)
    tokens = valid.sum().clamp(min=1).to(probabilities.dtype)
    shares = expert_loads(selected_experts, experts, valid) / tokens
    return experts * (shares * (probabilities * valid).sum(0) / tokens).sum()


def _squashed(logits: Tensor, squash: Squash) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits.softmax(-1) if squash == "softmax" else logits.sigmoid()


def _chosen(indices: Tensor, size: int) -> Tensor:
    """[T, size]: whether each position is among a row's `indices` [T, k]."""
    return (indices.unsqueeze(1) == torch.arange(size, device=indices.device).unsqueeze(1)).any(2)


def _check_count(option: str, value: object, most: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or not 1 <= value <= most:
        raise RudaError(f"{option} is {value!r}. Give a whole number from 1 to {most}.")
