"""The loss of each preference pair, for every `loss_type` of TRL in which pairs do not meet."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus


class Pairs(NamedTuple):
    """Tensors are [pairs, 2], with the chosen answer first.

    `ratios` are the answers' log-probabilities less the reference's, and `scores` those under the divergence.
    """

    ratios: Tensor
    scores: Tensor
    lengths: Tensor
    beta: float
    smoothing: float
    tau: float

    @property
    def margin(self) -> Tensor:
        return self.beta * (self.scores[:, 0] - self.scores[:, 1])

    @property
    def gap_per_token(self) -> Tensor:
        means = self.scores / self.lengths.clamp(min=1)
        return means[:, 0] - means[:, 1]

    @property
    def chosen(self) -> Tensor:
        return self.beta * self.ratios[:, 0]

    @property
    def rejected(self) -> Tensor:
        return self.beta * self.ratios[:, 1]


def scores_under(divergence: str, ratios: Tensor, alpha: float) -> Tensor:
    """The derivative of the divergence's generator, at each answer's ratio of probabilities."""
    if divergence == "forward_kl":
        return -torch.expm1(-ratios)
    if divergence == "js_divergence":
        return logsigmoid(ratios) + math.log(2)
    if divergence == "alpha_divergence" and abs(alpha - 1) >= 1e-6:
        return torch.expm1(((alpha - 1) * ratios).clamp(max=80)) / (alpha - 1)
    return ratios


def _exo(pairs: Pairs) -> Tensor:
    """The divergence of the model's preference from the smoothed label."""
    sides = (pairs.margin, 1 - pairs.smoothing), (-pairs.margin, pairs.smoothing)
    first, second = (margin.sigmoid() * (logsigmoid(margin) - math.log(label)) for margin, label in sides)
    return first + second


def _robust(pairs: Pairs) -> Tensor:
    noise = pairs.smoothing
    return (noise * logsigmoid(-pairs.margin) - (1 - noise) * logsigmoid(pairs.margin)) / (1 - 2 * noise)


def _discopop(pairs: Pairs) -> Tensor:
    blend = (pairs.margin / pairs.tau).sigmoid()
    return blend * (-pairs.margin).exp() - (1 - blend) * logsigmoid(pairs.margin)


def _udpo(pairs: Pairs) -> Tensor:
    odds = pairs.smoothing / (1 - pairs.smoothing)
    likelihood = logsigmoid(pairs.margin)
    if odds:
        likelihood = likelihood + softplus(math.log(odds) - pairs.margin)
    return likelihood * (math.sqrt(odds) + 1) / (math.sqrt(odds) - 1)


DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")
PAIR_LOSSES: dict[str, Callable[[Pairs], Tensor]] = {
    "sigmoid": lambda pairs: -logsigmoid(pairs.margin),
    "sigmoid_norm": lambda pairs: -logsigmoid(pairs.beta * pairs.gap_per_token),
    "hinge": lambda pairs: (1 - pairs.margin).relu(),
    "ipo": lambda pairs: (pairs.gap_per_token - 0.5 / pairs.beta).square(),
    "exo_pair": _exo,
    "nca_pair": lambda pairs: (
        -logsigmoid(pairs.chosen) - (logsigmoid(-pairs.chosen) + logsigmoid(-pairs.rejected)) / 2
    ),
    "robust": _robust,
    "bco_pair": lambda pairs: -(logsigmoid(pairs.chosen) + logsigmoid(-pairs.rejected)),
    "sppo_hard": lambda pairs: (
        ((pairs.chosen - 0.5).square() + (pairs.rejected + 0.5).square()) / pairs.beta**2
    ),
    "apo_zero": lambda pairs: (-pairs.chosen).sigmoid() + pairs.rejected.sigmoid(),
    "apo_down": lambda pairs: pairs.chosen.sigmoid() + (pairs.rejected - pairs.chosen).sigmoid(),
    "discopop": _discopop,
    "udpo": _udpo,
}
