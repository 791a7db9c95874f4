"""`ruda_compile.trl.DPOTrainer`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ruda_compile.errors import UnsupportedError
from ruda_compile.integrations.base import Batch
from ruda_compile.integrations.dpo_losses import DIVERGENCES, PAIR_LOSSES
from ruda_compile.integrations.dpo_objective import (
    REFERENCE,
    PreferenceLoss,
    answer_log_probs,
    as_pairs,
    model_inputs,
    reference_loss,
)
from ruda_compile.integrations.lending import CompiledModel
from ruda_compile.integrations.loaders import dealt_loader, gather_uneven
from ruda_compile.integrations.trl_base import TrlTrainer, trl
from ruda_compile.program.program import Program


class DPOTrainer(TrlTrainer, trl.DPOTrainer):
    """TRL's `DPOTrainer`, with the options of `rc.Trainer`.

    The reference model is a second program on the same mesh, or the policy's with its adapter switched off.
    """

    _replaces = (*TrlTrainer._replaces, trl.DPOTrainer)

    def __init__(self, model: Any = None, ref_model: Any = None, *args: Any, **kwargs: Any) -> None:
        self._reference: CompiledModel | None = None
        # Nobody else holds a reference model that TRL loads, so that one is never made whole again.
        self._returns_reference = ref_model is not None
        self._loss: PreferenceLoss | None = None
        super().__init__(model, ref_model, *args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        self._check_loss()
        super().create_accelerator_and_postprocess()
        # TRL would have it move the whole reference model to the device.
        self.accelerator.prepare_model = lambda model, **_: model

    def _check_loss(self) -> None:
        if self._has_own_loss() or type(self)._compute_loss is not trl.DPOTrainer._compute_loss:
            raise UnsupportedError(
                f"{type(self).__name__} overrides DPOTrainer's loss, which a compiled step would not call. "
                "Write it as an objective for rc.compile, as examples/dpo.py does."
            )
        for kind in set(self.loss_types) - {*PAIR_LOSSES, "sft"}:
            raise UnsupportedError(
                f"loss_type={kind!r} is not supported. Choose from {', '.join(PAIR_LOSSES)} and sft, which "
                "do not depend on how the pairs are split over ranks."
            )
        if self.f_divergence_type not in DIVERGENCES:
            raise UnsupportedError(
                f"f_divergence_type={self.f_divergence_type!r} is not supported. Choose from {DIVERGENCES}."
            )

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        raise UnsupportedError("DPOTrainer's loss is part of its compiled step. Call evaluate() for it.")

    def compute_ref_log_probs(self, model: Any, inputs: Batch) -> tuple[Tensor, Tensor]:
        """Collective."""
        program = self._compile(lambda: inputs, refresh=False).program
        adapters: AbstractContextManager[Any] = nullcontext()
        if self._reference is not None:
            program = self._reference.program
        elif configs := getattr(self.model, "peft_config", None):
            adapters = trl.trainer.utils.use_adapter(program, "ref" if "ref" in configs else None)
        pairs = as_pairs({key: value for key, value in inputs.items() if key not in REFERENCE})
        with adapters:
            chosen, rejected = program.infer_with(answer_log_probs, pairs, tail_weight=self.ld_alpha).T
        return chosen.contiguous(), rejected.contiguous()

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        """TRL passes them on through a file beside the dataset's own, which a dataset in memory lacks."""
        if getattr(dataset, "cache_files", True):
            return super()._precompute_ref_logps(dataset, name, batch_size)
        loader = dealt_loader(
            self.accelerator, DataLoader(dataset, batch_size, collate_fn=self.data_collator)
        )
        found = [gather_uneven(self.accelerator, self.compute_ref_log_probs(None, batch)) for batch in loader]
        for key, parts in zip(REFERENCE, zip(*found, strict=True), strict=True):
            dataset = dataset.add_column(key, torch.cat(parts).tolist())
        return dataset

    def _objective(self) -> PreferenceLoss:
        """Always one object, with the trainer's present settings, which a callback may have changed."""
        present = PreferenceLoss(
            kinds=tuple(self.loss_types),
            weights=tuple(self.loss_weights),
            beta=self.beta,
            smoothing=self.label_smoothing,
            tau=self.args.discopop_tau,
            divergence=self.f_divergence_type,
            alpha=self.f_alpha_divergence_coef,
            tail_weight=self.ld_alpha,
            weighted=self.use_weighting,
            balancing=self._balancing(),
        )
        self._loss = self._loss or present
        vars(self._loss).update(vars(present))
        return self._loss

    def _as_example(self, inputs: Batch) -> Batch:
        return as_pairs(inputs) | dict.fromkeys(REFERENCE, torch.zeros(len(inputs["input_ids"]) // 2))

    def _as_micro_batch(self, inputs: Batch) -> Batch:
        self._objective()
        if self.precompute_ref_logps:
            return as_pairs(inputs)
        return as_pairs(inputs) | dict(zip(REFERENCE, self.compute_ref_log_probs(None, inputs), strict=True))

    def _compile(self, example: Callable[[], Batch], refresh: bool = True) -> CompiledModel:
        compiled = super()._compile(example, refresh)
        if self.ref_model is None:
            return compiled
        if self._reference is None or not self._reference.stands_for(self.ref_model):
            self._reference = self._compile_reference(example(), compiled)
        elif refresh:
            self._reference.refresh()
        if self.is_in_train or self._keep_sharded or not self._returns_reference:
            self._reference.lend()
        return compiled

    def _compile_reference(self, inputs: Batch, policy: CompiledModel) -> CompiledModel:
        model = self.ref_model.requires_grad_(False)
        changes: dict[str, Any] = {"mesh": policy.mesh}
        if not any(each.is_meta for each in model.parameters()):
            changes["weights"] = None
        reference = self._new_program(model, self._as_example(inputs), reference_loss, **changes)
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, trl.SyncRefModelCallback):
                callback.ref_model = reference.program
        return reference

    def _leave_training(self) -> None:
        super()._leave_training()
        if self._reference is not None and self._returns_reference and not self._keep_sharded:
            self._reference.give_back()

    def _predictions(self, program: Program, inputs: Batch, ignore_keys: list[str] | None) -> tuple[Any, Any]:
        return program.infer(model_inputs(inputs)).logits, inputs["input_ids"]
