"""A trainer's checkpoints: a folder that transformers loads, with the shards for resuming inside it."""

import warnings
from pathlib import Path
from typing import Any

import torch
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME

from ruda_compile.errors import CheckpointError, UnsupportedError
from ruda_compile.hf.conventions import usual_dtype
from ruda_compile.integrations.evaluation import Evaluating

SHARDS = "shards"


class Checkpointing(Evaluating):
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self._compiled is None or not self._compiled.is_lent:
            super().save_model(output_dir, _internal_call)
            return
        folder = Path(output_dir or self.args.output_dir)
        tokenizer = self.processing_class
        tokenizer = getattr(self.data_collator, "tokenizer", None) if tokenizer is None else tokenizer
        dtype = usual_dtype(each for each in self.model.parameters() if each.requires_grad)
        self._compiled.program.save_pretrained(folder, tokenizer=tokenizer, dtype=dtype)
        if self.args.should_save:
            torch.save(self.args, folder / TRAINING_ARGS_NAME)
        if (
            _internal_call
            and self.is_in_train
            and self.args.save_only_model
            and self.args.load_best_model_at_end
        ):
            self._save_shards(folder, None)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Save the model", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        self._save_shards(Path(output_dir), self.optimizer)

    def _save_shards(self, folder: Path, optimizer: Any) -> None:
        assert self._compiled is not None
        is_adapter = bool(getattr(self.model, "peft_config", None))
        self._compiled.program.save(folder / SHARDS, optimizer, frozen=not is_adapter)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Comes before the program exists. Shards are read later, and a plain model's weights here."""
        if Path(resume_from_checkpoint, SHARDS).is_dir():
            return
        if self._keep_sharded or any(each.is_meta for each in self.model.parameters()):
            raise CheckpointError(
                f"{resume_from_checkpoint} has no {SHARDS} folder, and the model is never whole. Start from "
                'its weights with compile_options={"weights": ...} instead.'
            )
        if self._compiled is not None:
            self._compiled.give_back()
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        if load_result.missing_keys and load_result.unexpected_keys:
            raise CheckpointError(
                f"The checkpoint has {load_result.unexpected_keys[0]} and no {load_result.missing_keys[0]}. "
                "Load it with from_pretrained, and train that model."
            )
        super()._issue_warnings_after_load(load_result)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or self._compiled is None:
            return
        shards, scheduler = Path(checkpoint, SHARDS), Path(checkpoint, SCHEDULER_NAME)
        if not scheduler.is_file():
            warnings.warn(
                f"{checkpoint} holds only weights, so the optimizer and the schedule start anew.",
                stacklevel=2,
            )
        if not shards.is_dir():  # transformers' own Trainer wrote it
            super()._load_optimizer_and_scheduler(checkpoint)
            self._compiled.redirect(self.optimizer)
        elif scheduler.is_file():
            self._compiled.program.load(shards, self.optimizer)
            self.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))
        else:
            self._compiled.program.load(shards)

    def _load_best_model(self) -> None:
        assert self._compiled is not None
        shards = Path(self.state.best_model_checkpoint, SHARDS)
        if shards.is_dir():
            self._compiled.program.load(shards)
        else:
            self._compiled.give_back()
            super()._load_best_model()
            self._compiled.refresh()
        # Rank 0 goes on to delete checkpoints.
        self.accelerator.wait_for_everyone()

    def _tune_save_checkpoint(self, checkpoint_dir: str) -> None:
        raise UnsupportedError("Ray Tune's checkpoints are not supported. Search with save_strategy='no'.")
