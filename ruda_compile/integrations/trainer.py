"""`rc.Trainer`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.integrations.arguments import ADAMW
from ruda_compile.integrations.base import Batch
from ruda_compile.integrations.checkpoints import Checkpointing
from ruda_compile.program.optimizer import AdamW
from ruda_compile.program.program import Program
from ruda_compile.support.patches import replaced


class Trainer(Checkpointing):
    """transformers' `Trainer`, with each step compiled and the model sharded over `mesh`.

    `compile_options` go to `rc.compile`. The model's weights move into `program` for `train`, and come back
    whole when it ends. With `keep_sharded`, or for a model on the meta device, they stay in the program.
    """

    optimizer: Any
    neftune_hook_handle: Any
    _created_lr_scheduler: bool
    # The latest optimizer that the trainer made itself. Unlike the user's, it is made anew for a new program.
    _own_optimizer: Any = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        except BaseException:
            # Several ranks need not have stopped at the same place, so they cannot gather anything.
            if self.args.world_size == 1:
                self._leave_training()
            raise
        finally:
            self.is_in_train = False

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, checkpoint: str | None) -> Any:
        if self.neftune_noise_alpha is not None:
            self.neftune_hook_handle.remove()
            self.neftune_hook_handle = self.model.get_input_embeddings().register_forward_hook(_add_noise)
        self.model.train()
        self._micro_batches: list[Batch] = []
        compiled = self._compile(partial(self._first_batch, train_dataloader))
        if self._created_lr_scheduler:
            self.lr_scheduler, self._created_lr_scheduler = None, False
        if self.optimizer is self._own_optimizer is not None and not compiled.is_updated_by(self.optimizer):
            self.optimizer = None
        compiled.lend()
        self.create_optimizer()
        compiled.redirect(self.optimizer)
        self.create_scheduler(num_training_steps=max_steps)
        self._load_optimizer_and_scheduler(checkpoint)
        handler = self.callback_handler
        handler.model = self.model_wrapped = compiled.program
        handler.optimizer, handler.lr_scheduler = self.optimizer, self.lr_scheduler
        handler.train_dataloader = train_dataloader
        return compiled.program, train_dataloader

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        if self.optimizer is not None or self._compiled is None or not self._compiled.stands_for(self.model):
            return super().create_optimizer(model)
        chosen = self.optimizer_cls_and_kwargs
        if chosen is None and self.args.optim in ADAMW:
            kind, settings = self.get_optimizer_cls_and_kwargs(self.args, self.model)
            # Trainer clips for itself, and skips no update.
            chosen = (AdamW, settings | {"skip_nonfinite": False}) if kind is torch.optim.AdamW else None
        with replaced(self, "optimizer_cls_and_kwargs", chosen):
            self._own_optimizer = super().create_optimizer(self._compiled.program)
        return self.optimizer

    def _get_num_items_in_batch(self, batch_samples: list[Batch], device: torch.device) -> None:
        """The program counts them."""

    def training_step(self, model: Program, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        """Collects a step's micro-batches and runs them with the last, which returns the step's loss."""
        self._micro_batches.append(self._prepare_inputs(inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        micro_batches, self._micro_batches = self._micro_batches, []
        self.model.train()
        model.train()
        if callable(getattr(self.optimizer, "train", None)):  # a schedule-free one
            self.optimizer.train()
        loss = self._run(model.step, micro_batches)
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            torch.cuda.empty_cache()
        return loss

    def _clip_grad_norm(self, model: Program) -> Tensor:
        return model.clip_grad_norm_(self.args.max_grad_norm)

    def _get_grad_norm(self, model: Program, grad_norm: Tensor | None = None) -> Tensor:
        return model.clip_grad_norm_(torch.inf) if grad_norm is None else grad_norm

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if not self.args.load_best_model_at_end or self.state.best_model_checkpoint is None:
            self._leave_training()
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._leave_training()

    def _leave_training(self) -> None:
        """Before `on_train_end`, whose callbacks often use the model on one rank alone."""
        if self._compiled is None or self._keep_sharded:
            return
        self._compiled.give_back()
        if self.args.world_size == 1:
            self.model.to(self.args.device)
        self.callback_handler.model = self.model_wrapped = self.model


def _add_noise(embedding: Any, inputs: Any, output: Tensor) -> Tensor:
    """NEFTune, written so that the length stays symbolic."""
    if not embedding.training:
        return output
    entries = torch.ones_like(output, dtype=torch.float32).sum((1, 2), keepdim=True)
    bound = (embedding.neftune_noise_alpha * entries.rsqrt()).to(output.dtype)
    return output + (2 * torch.rand_like(output) - 1) * bound
