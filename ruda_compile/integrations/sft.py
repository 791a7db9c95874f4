"""`ruda_compile.trl.SFTTrainer`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ruda_compile.errors import BatchError
from ruda_compile.integrations.base import Batch, count_targets
from ruda_compile.integrations.token_scores import METRIC, balancing_term, metric, next_labels, token_scores
from ruda_compile.integrations.trl_base import TrlTrainer, trl
from ruda_compile.objectives.losses import CausalLM, LossTerms
from ruda_compile.program.program import Program

_TARGETS = ("labels", "shift_labels")


@dataclass(frozen=True)
class SupervisedLoss(CausalLM):
    """With `dynamic`, each token's loss is weighted by its probability, as in dynamic fine-tuning."""

    dynamic: bool = False
    balancing: float = 0.0
    function: Callable[..., Tensor] | None = field(default=None, repr=False)

    def __call__(self, model: Any, batch: Batch) -> dict[str, Any]:
        return self.with_outputs(model, batch)[0]

    def with_outputs(self, model: Any, batch: Batch) -> tuple[dict[str, Any], Any]:
        if not any(key in batch for key in _TARGETS):
            raise BatchError("SFTTrainer needs `labels` in the batch. Make the collator add them.")
        outputs = model(**_model_inputs(batch))
        targets = batch["shift_labels"] if "shift_labels" in batch else next_labels(batch["labels"])
        scores = token_scores(outputs.logits, targets, self.label_smoothing)
        losses = scores.losses * (-scores.losses.detach()).exp() if self.dynamic else scores.losses
        loss: Any = LossTerms(losses, valid=scores.counted)
        if self.function is not None:
            loss = self.function(outputs, batch.get("labels"), num_items_in_batch=count_targets(batch, True))
        terms = {"loss": loss} | balancing_term(model, outputs, batch, self.balancing)
        terms |= metric("entropy", scores.entropy, scores.counted)
        return terms | metric("mean_token_accuracy", scores.is_top, scores.counted), outputs


class SFTTrainer(TrlTrainer, trl.SFTTrainer):
    """TRL's `SFTTrainer`, with the options of `rc.Trainer`."""

    _replaces = (*TrlTrainer._replaces, trl.SFTTrainer)

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """For a subclass to build on."""
        terms, outputs = self._supervised_loss().with_outputs(model, inputs)
        parts = (part for name, part in terms.items() if not name.startswith(METRIC))
        loss = sum(part.mean() for part in parts)
        return (loss, outputs) if return_outputs else loss

    def _objective(self) -> Any:
        return super()._objective() if self._has_own_loss() else self._supervised_loss()

    def _supervised_loss(self) -> SupervisedLoss:
        dynamic = self.args.loss_type == "dft"
        return SupervisedLoss(
            label_smoothing=0.0 if dynamic else self.args.label_smoothing_factor,
            dynamic=dynamic,
            balancing=self._balancing(),
            function=self.compute_loss_func,
        )

    def _balancing(self) -> float:
        """As in TRL, the losses that replace its own have none."""
        smooths = self.label_smoother is not None and self.args.loss_type == "nll"
        return 0.0 if smooths or self.compute_loss_func else super()._balancing()

    def _as_micro_batch(self, inputs: Batch) -> Batch:
        return {**inputs, "output_router_logits": True} if self._balancing() else inputs

    def _predictions(self, program: Program, inputs: Batch, ignore_keys: list[str] | None) -> tuple[Any, Any]:
        return program.infer(_model_inputs(inputs)).logits, inputs.get("labels")


def _model_inputs(batch: Batch) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key not in _TARGETS} | {"use_cache": False}
