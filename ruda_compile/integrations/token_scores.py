"""What TRL's losses and logs read from a causal language model, without whole logits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from ruda_compile import ops
from ruda_compile.hf.conventions import text_setting
from ruda_compile.ir.batch import IGNORED_LABEL
from ruda_compile.objectives.losses import LossTerms

# A term of an objective whose name begins so has no gradient, and is logged beside the loss.
METRIC = "metric "
BALANCING = "aux_loss"


class TokenScores(NamedTuple):
    """Each is [sequences, length], with zeros where no target is `counted`. Only `losses` have a gradient."""

    losses: Tensor
    counted: Tensor
    entropy: Tensor
    is_top: Tensor
    mean_logit: Tensor
    log_collision: Tensor


def next_labels(labels: Tensor) -> Tensor:
    return functional.pad(labels, (0, 1), value=IGNORED_LABEL)[:, 1:]


def token_scores(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> TokenScores:
    rows, flat = logits.flatten(0, 1), targets.flatten()
    losses = ops.cross_entropy(rows, flat, IGNORED_LABEL, smoothing, None).view(targets.shape)
    statistics = ops.logit_statistics(rows, flat, IGNORED_LABEL).detach().view(*targets.shape, -1)
    return TokenScores(losses, targets != IGNORED_LABEL, *statistics.unbind(2))


def metric(name: str, values: Tensor, counted: Tensor | None = None) -> dict[str, LossTerms]:
    return {METRIC + name: LossTerms(values.detach(), valid=counted)}


def balancing_term(model: Any, outputs: Any, inputs: Mapping[str, Any], factor: float) -> dict[str, Tensor]:
    """TRL gives every mixture of experts Mixtral's balancing loss."""
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    if not factor or not (routers := outputs.router_logits):
        return {}
    chosen = text_setting(model.config, "num_experts_per_tok")
    loss = load_balancing_loss_func(routers, routers[0].shape[-1], chosen, inputs["attention_mask"])
    return {BALANCING: factor * loss}
