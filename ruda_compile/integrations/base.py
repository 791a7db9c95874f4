"""The part of a trainer that owns the program: its arguments, its data and its loss."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ruda_compile.errors import UnsupportedError
from ruda_compile.hf.models import unwrapped
from ruda_compile.integrations import arguments
from ruda_compile.integrations.lending import CompiledModel
from ruda_compile.integrations.loaders import dealt_loader, first_batch
from ruda_compile.ir.batch import IGNORED_LABEL
from ruda_compile.mesh import Mesh
from ruda_compile.objectives.losses import cross_entropy_terms
from ruda_compile.program.api import compile
from ruda_compile.program.program import Program
from ruda_compile.runtime.loss import Loss
from ruda_compile.support.patches import replaced

Batch = Mapping[str, Any]


class TrainerBase(transformers.Trainer):
    # The classes whose loss this one reproduces.
    _replaces: tuple[type, ...] = (transformers.Trainer,)

    def __init__(
        self,
        *args: Any,
        mesh: Mesh | Literal["auto"] | None = None,
        compile_options: Mapping[str, Any] | None = None,
        keep_sharded: bool = False,
        **kwargs: Any,
    ) -> None:
        if "objective" in (compile_options or {}):
            raise UnsupportedError("compile_options cannot hold an objective. Override compute_loss instead.")
        bases = type(self).__mro__
        for base in bases[bases.index(TrainerBase) + 1 :]:
            if "compute_loss" in vars(base) and base not in self._replaces:
                raise UnsupportedError(
                    f"{base.__name__}.compute_loss would never run, as it comes after ruda_compile's class "
                    f"among the bases of {type(self).__name__}. Put it first, so that it is traced."
                )
        self._compile_options = {"mesh": mesh, **(compile_options or {})}
        self._keep_sharded = keep_sharded or "weights" in self._compile_options
        self._compiled: CompiledModel | None = None
        super().__init__(*args, **kwargs)

    @property
    def program(self) -> Program | None:
        """The compiled model, from the first `train`, `evaluate` or `predict` on."""
        return None if self._compiled is None else self._compiled.program

    def create_accelerator_and_postprocess(self) -> None:
        arguments.join_ranks(self.args)
        arguments.check_arguments(self.args)
        super().create_accelerator_and_postprocess()

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only the shards go there."""

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> nn.Module:
        # Anything but `self.model` keeps accelerate from wrapping it.
        return model if self._compiled is None else self._compiled.program

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self.accelerator, "prepare", partial(dealt_loader, self.accelerator)):
            return super()._get_dataloader(*args, **kwargs)

    def _prepare_inputs(self, inputs: Batch) -> Batch:
        """They stay on the host, where the program reads the labels."""
        return inputs

    def _first_batch(self, loader: Any) -> Batch:
        return self._prepare_inputs(first_batch(loader))

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """As in one process. It is traced, and the compiler makes its sums and counts those of all ranks."""
        inputs = dict(inputs)
        if self.compute_loss_func is not None:
            labels = inputs.pop("labels", None)
            outputs = model(**inputs)
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=num_items_in_batch)
        elif self.label_smoother is not None and "labels" in inputs:
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            logits = outputs["logits"] if isinstance(outputs, Mapping) else outputs[0]
            if _is_causal(model):
                labels = nn.functional.pad(labels, (0, 1), value=IGNORED_LABEL)[..., 1:]
            rows, smoothing = logits.flatten(0, -2), self.label_smoother.epsilon
            loss = cross_entropy_terms(rows, labels.flatten(), IGNORED_LABEL, smoothing, None).mean()
        else:
            outputs = model(**inputs)
            loss = outputs["loss"] if isinstance(outputs, Mapping) else outputs[0]
        return (loss, outputs) if return_outputs else loss

    def _has_own_loss(self) -> bool:
        return not self.compute_loss.__module__.startswith(__package__)

    def _objective(self) -> Callable[..., Any] | None:
        """None is the model's own loss, of which the compiler knows most."""
        if not (self._has_own_loss() or self.compute_loss_func or self.label_smoother):
            return None
        counts = bool(self.model_accepts_loss_kwargs or self.compute_loss_func)
        objective = partial(_traced_loss, self.compute_loss, self.compute_loss_func, counts)
        # Under the user's name, it is guarded and checked as the user's code is.
        own = self.compute_loss if self._has_own_loss() else self.compute_loss_func or self.compute_loss
        return update_wrapper(objective, own, updated=())

    def _as_example(self, inputs: Batch) -> Batch:
        return self._as_micro_batch(inputs)

    def _as_micro_batch(self, inputs: Batch) -> Batch:
        """What the objective is given. It may be collective."""
        return inputs

    def _total(self, loss: Loss, inputs: Sequence[Batch]) -> Tensor:
        """What is logged for a step, or for a batch of an evaluation. It may be collective."""
        return loss.global_mean()

    def _run(self, method: Callable[[list[Batch]], Loss], inputs: Sequence[Batch]) -> Tensor:
        loss = method([self._as_micro_batch(each) for each in inputs])
        return self._total(loss, inputs).to(self.args.device)

    def _compile(self, example: Callable[[], Batch], refresh: bool = True) -> CompiledModel:
        """Collective. Afterwards the program has the model's present weights."""
        if self._compiled is not None and self._compiled.stands_for(self.model):
            if refresh:
                self._compiled.refresh()
            return self._compiled
        self._compiled = None
        self._keep_sharded |= any(each.is_meta for each in self.model.parameters())
        self._compiled = self._new_program(self.model, self._as_example(example()), self._objective())
        if self._keep_sharded or self.is_in_train:
            self._compiled.lend()
        return self._compiled

    def _new_program(self, model: nn.Module, example: Batch, objective: Any, **changes: Any) -> CompiledModel:
        parts: list[Any] = list(model.modules())
        for part in parts:
            if hasattr(type(part), "reset_kernels") and part.use_kernels:
                part.reset_kernels()  # the hub's kernels cannot be traced
        options = arguments.compile_options(self.args, model, self._compile_options | changes)
        return CompiledModel(model, compile(model, example, objective=objective, **options))


def count_targets(batch: Batch, shifted: bool) -> Tensor:
    """Trainer's `num_items_in_batch`. As a divisor, it becomes that of all ranks and micro-batches."""
    if "shift_labels" in batch:
        return (batch["shift_labels"] != IGNORED_LABEL).sum()
    return (batch["labels"][..., int(shifted) :] != IGNORED_LABEL).sum()


def _traced_loss(
    compute_loss: Callable[..., Any], guarded: Any, counts: bool, model: Any, batch: Batch
) -> Any:
    """`guarded` is only here so that the guards find it."""
    count = count_targets(batch, _is_causal(model)) if counts and "labels" in batch else None
    return compute_loss(model, dict(batch), num_items_in_batch=count)


def _is_causal(model: nn.Module) -> bool:
    return any(
        kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in type(unwrapped(model)).__mro__
    )
