"""What each rank of `ruda-compile train` does."""

import math
import sys
import time
import warnings
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

from ruda_compile import AdamW, Mesh, Program, api
from ruda_compile.capture.huggingface import can_save_pretrained
from ruda_compile.cli.data.rows import Batch, Rows
from ruda_compile.cli.job import TrainingJob
from ruda_compile.cli.progress import Progress, say
from ruda_compile.cli.tasks import CLASSIFICATION
from ruda_compile.cli.train_options import learning_rate_at
from ruda_compile.errors import RudaError

_MOST_SKIPS_IN_A_ROW = 5


def train_rank(job: TrainingJob) -> None:
    progress = Progress(job.options.steps, sys.stdout if job.options.json else None)
    if dist.get_rank() != 0:
        transformers.logging.set_verbosity_error()  # rank 0 shows the same warnings
        warnings.simplefilter("ignore")
    if dist.get_rank() != 0 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    # Whatever a model prints must not land among the JSON lines.
    with redirect_stdout(sys.stderr), progress:
        trainer = _Trainer(job)
        trainer.train(progress)
        trainer.export()
    progress.summarise(job.out.path)


class _Trainer:
    def __init__(self, job: TrainingJob) -> None:
        self._job, self._options = job, job.options
        self._skips = 0
        model, self._data = job.build()
        self._is_transformers_model = can_save_pretrained(model)
        self._program = self._compile(model, self._data.rows)
        self._optimizer = AdamW(
            self._program,
            job.options.lr,
            weight_decay=job.options.weight_decay,
            max_grad_norm=job.options.clip or None,
        )

    def train(self, progress: Progress) -> None:
        options = self._options
        progress.start(0, "texts" if options.task == CLASSIFICATION else "tokens")
        for step in range(1, options.steps + 1):
            started = time.perf_counter()
            facts = self._step(step)
            seconds = time.perf_counter() - started
            if self._data.eval_rows and (step == options.steps or _is_due(step, options.eval_every)):
                facts |= self._evaluate(self._data.eval_rows)
            progress.record(facts, seconds)
            if progress.unheard:
                raise RudaError("Standard output was closed, so training stopped and nothing was saved.")

    def export(self) -> None:
        out, writes = self._job.out, dist.get_rank() == 0
        self._optimizer.state.clear()
        try:
            if writes:
                out.begin()
            dist.barrier()
            if self._is_transformers_model:
                self._program.save_pretrained(out.staging)
            else:
                # Copies, because safetensors refuses tied tensors.
                state = {name: tensor.clone() for name, tensor in self._program.full_state_dict().items()}
                if writes:
                    save_file(state, out.staging / "model.safetensors")
            if writes:
                self._data.tokenizer.save_pretrained(out.staging)
            dist.barrier()
            if writes:
                out.finish()
        except OSError as error:
            raise out.unwritable(error) from error

    def _compile(self, model: torch.nn.Module, rows: Rows) -> Program:
        options = self._options
        mesh = Mesh(data=options.ranks // options.expert_parallel, expert=options.expert_parallel)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        say(
            f"Compiling {options.model or 'the built-in MoE'} ({options.task}, {parameters:,} parameters) "
            f"for data={mesh.data} x expert={mesh.expert} ranks. "
            f"Data: {len(rows.store):,} tokens, in {len(rows):,} rows of up to {options.seq_len}."
        )
        first = rows.drawn(options.seed, 0, options.batch_size)
        example = (self._own_share(rows, first) or [rows.batch(first[:1])])[0]
        return api.compile(
            model.train(), example, mesh=mesh, target=options.target, precision=options.precision
        )

    def _own_share(self, rows: Rows, chosen: np.ndarray) -> list[Batch]:
        return rows.window(chosen, dist.get_rank(), dist.get_world_size(), self._options.micro_batch_size)

    def _step(self, step: int) -> dict[str, Any]:
        options, rows = self._options, self._data.rows
        _seed_dropout(options.seed, step)
        loss = self._program.step(
            self._own_share(rows, rows.drawn(options.seed, step - 1, options.batch_size))
        )
        mean, rate = float(loss.global_mean()), learning_rate_at(step, options)
        if not math.isfinite(mean):
            raise self._diverged(f"The loss is {mean}", step)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._skips = self._skips + 1 if self._optimizer.skipped else 0
        if self._skips == _MOST_SKIPS_IN_A_ROW:
            raise self._diverged(f"The gradients of {self._skips} steps in a row were not finite", step)
        facts = {"step": step, "loss": mean, "tokens": loss.global_count, "lr": rate}
        # JSON has no NaN.
        return facts | (
            {"skipped": True} if self._optimizer.skipped else {"grad_norm": self._optimizer.grad_norm}
        )

    def _diverged(self, cause: str, step: int) -> RudaError:
        return RudaError(f"{cause} at step {step}, so nothing was saved. Try a lower --lr.")

    def _evaluate(self, rows: Rows) -> dict[str, Any]:
        """The mean over all targets, not over batches. A balancing loss is no part of it."""
        total, weight, count = 0.0, 0.0, 0
        self._program.eval()
        with torch.no_grad():
            for chosen in rows.in_order(self._options.batch_size):
                loss = self._program(self._own_share(rows, chosen))
                total += float(loss.global_loss_sum)
                weight, count = weight + float(loss.global_weight), count + loss.global_count
        self._program.train()
        return {"eval_loss": total / weight if weight else 0.0, "eval_tokens": count}


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _seed_dropout(seed: int, step: int) -> None:
    """Ranks draw different masks, even after resuming on a mesh that the checkpoint has no generators for."""
    own = int(np.random.SeedSequence([seed, step, dist.get_rank()]).generate_state(1)[0])
    torch.default_generator.manual_seed(own)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(own)
