"""What the subclasses of TRL's trainers share: the model's plain forward, and the logged metrics."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.distributed.control import connect
from ruda_compile.errors import UnsupportedError
from ruda_compile.hf.models import unwrapped
from ruda_compile.integrations.base import Batch
from ruda_compile.integrations.lending import CompiledModel
from ruda_compile.integrations.token_scores import BALANCING, METRIC
from ruda_compile.integrations.trainer import Trainer
from ruda_compile.runtime.loss import Loss

try:
    import trl
    from trl.trainer.utils import add_fused_lm_head  # noqa: F401  (older releases compute other metrics)
except ImportError as error:
    raise UnsupportedError(
        "ruda_compile.trl needs TRL 1.21 or a later 1.x. Install it with `pip install 'ruda-compile[trl]'`."
    ) from error

__all__ = ["TrlTrainer", "trl"]


class TrlTrainer(Trainer):
    def _new_program(self, model: nn.Module, example: Batch, objective: Any, **changes: Any) -> CompiledModel:
        _restore_forward(unwrapped(model))
        return super()._new_program(model, example, objective, **changes)

    def _has_loss(self, inputs: Batch) -> bool:
        return True

    def _balancing(self) -> float:
        return float(self.router_aux_loss_coef) if self.aux_loss_enabled else 0.0

    def _total(self, loss: Loss, inputs: Sequence[Batch]) -> Tensor:
        means = {name: term.global_mean() for name, term in loss.terms.items()}
        logged = self._metrics["train" if self.model.training else "eval"]
        for name, value in zip(means, torch.stack(list(means.values())).tolist(), strict=True):
            if name.startswith(METRIC):
                logged[name.removeprefix(METRIC)].append(value)
            elif name == BALANCING:
                logged[name].append(value / self._balancing())
        if self.model.training:
            masks = (each.get("attention_mask", torch.ones_like(each["input_ids"])) for each in inputs)
            own = sum(int(mask.sum()) for mask in masks)
            self._total_train_tokens += sum(connect().all_gather(own, "a step's tokens"))
        logged["num_tokens"] = [self._total_train_tokens]
        return torch.stack([mean for name, mean in means.items() if not name.startswith(METRIC)]).sum()


def _restore_forward(model: nn.Module) -> None:
    """TRL's chunked head is bound to the user's model, and the compiler fuses a head by itself."""
    patched = getattr(vars(model).get("forward"), "__func__", None)
    cells = dict(zip(patched.__code__.co_freevars, patched.__closure__ or (), strict=True)) if patched else {}
    if "original_forward" not in cells:
        return
    original = cells["original_forward"].cell_contents
    if inspect.ismethod(original) and original.__func__ is type(model).forward:
        del model.forward
    else:
        model.forward = original
        _restore_forward(model)
