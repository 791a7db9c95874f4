"""A trainer's evaluation and prediction, on the shards and with each sample counted once."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.distributed.control import connect
from ruda_compile.integrations.base import Batch, TrainerBase
from ruda_compile.integrations.loaders import Share, gather_uneven, is_dealt
from ruda_compile.objectives.losses import LossTerms
from ruda_compile.program.program import Program


class Evaluating(TrainerBase):
    # The samples of all ranks: in the evaluation so far, and in the batch whose loss is yet to be gathered.
    _samples_seen = _samples_of_loss = 0

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        self.model.eval()
        is_temporary = not self.is_in_train and self._compile_for(dataloader)
        self._samples_seen = self._samples_of_loss = 0
        if is_dealt(dataloader):
            self.gather_function = self._gather
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            if is_temporary:
                self._compiled = None
        return output._replace(num_samples=self._samples_seen or output.num_samples)

    def prediction_step(
        self, model: Program, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        has_loss = self._has_loss(inputs)
        if isinstance(inputs, Share):
            samples = sum(connect().all_gather(inputs.samples, "an evaluation's batch"))
            self._samples_seen, self._samples_of_loss = self._samples_seen + samples, samples * has_loss
        inputs = self._prepare_inputs(inputs)
        with torch.no_grad():
            loss = self._run(model, [inputs]) if has_loss else None
            if prediction_loss_only:
                return loss, None, None
            predictions, labels = self._predictions(model, inputs, ignore_keys)
        return loss, predictions, self._prepare_input(labels)

    def _predictions(self, program: Program, inputs: Batch, ignore_keys: list[str] | None) -> tuple[Any, Any]:
        has_loss = self._has_loss(inputs)
        if has_loss and self._objective() is not None:
            outputs = program.infer_with(self._outputs_of_loss, inputs)
        else:
            outputs = program.infer(inputs)
        if ignore_keys is None:
            config = getattr(self.model, "config", None)
            ignore_keys = getattr(config, "keys_to_ignore_at_inference", ["cache", "past_key_values"])
        if isinstance(outputs, Mapping):
            outputs = tuple(value for key, value in outputs.items() if key not in (*ignore_keys, "loss"))
        elif has_loss:
            outputs = outputs[1:]
        labels = tuple(inputs[name] for name in self.label_names) if has_loss else None
        return _alone(outputs), _alone(labels)

    @cached_property
    def _outputs_of_loss(self) -> Any:
        return partial(_outputs, self.compute_loss)

    def _has_loss(self, inputs: Batch) -> bool:
        if self.label_names:
            return all(inputs.get(name) is not None for name in self.label_names)
        return bool(inputs.get("return_loss", self.can_return_loss))

    def _compile_for(self, dataloader: Any) -> bool:
        """True if the program can only predict, for want of labels, and so is of no later use."""
        if self._compiled is None or not self._compiled.stands_for(self.model):
            example = self._first_batch(dataloader)
            if not self._has_loss(example):
                self._compiled = self._new_program(self.model, example, _any_loss)
                return True
        self._compile(partial(self._first_batch, dataloader))
        return False

    def _gather(self, values: Any) -> Any:
        """Trainer first gathers a batch's loss, repeated for each sample that a full batch would have."""
        samples, self._samples_of_loss = self._samples_of_loss, 0
        return values[:1].repeat(samples) if samples else gather_uneven(self.accelerator, values)


def _alone(values: Any) -> Any:
    return values[0] if isinstance(values, tuple) and len(values) == 1 else values


def _outputs(compute_loss: Any, model: nn.Module, /, **inputs: Any) -> Any:
    return compute_loss(model, inputs, return_outputs=True, num_items_in_batch=1)[1]


def _any_loss(model: nn.Module, batch: Batch) -> LossTerms:
    """`compile` needs a loss, from whose graph it splits the parameters."""
    outputs = model(**batch)
    if isinstance(outputs, Mapping):
        outputs = tuple(outputs.values())
    return LossTerms((outputs if isinstance(outputs, Tensor) else outputs[0]).float())
