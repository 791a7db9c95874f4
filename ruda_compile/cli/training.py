"""What each rank of `ruda-compile train` does."""

import math
import shlex
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers

from ruda_compile import AdamW, Mesh, Program, api
from ruda_compile.cli.data.rows import Batch, Rows
from ruda_compile.cli.job import TrainingJob
from ruda_compile.cli.progress import Progress, say
from ruda_compile.cli.resuming import SavedRun, checkpoint_folder, drop_checkpoint
from ruda_compile.cli.tasks import CLASSIFICATION
from ruda_compile.cli.train_options import learning_rate_at
from ruda_compile.errors import RudaError
from ruda_compile.runtime.agreement import require_equal
from ruda_compile.runtime.control import connect

_MOST_SKIPS_IN_A_ROW = 5
# A difference in one of these would go unnoticed.
_SHARED_OPTIONS = ("seed", "batch-size", "steps", "lr", "schedule", "warmup", "clip", "weight-decay")


def train_rank(job: TrainingJob) -> int:
    """The signal that stopped the run, or 0."""
    progress = Progress(job.options.steps, sys.stdout if job.options.json else None)
    if dist.get_rank() != 0:
        transformers.logging.set_verbosity_error()  # rank 0 shows the same warnings
    if dist.get_rank() != 0 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    # Whatever a model prints must not land among the JSON lines.
    with redirect_stdout(sys.stderr), progress, job.interrupts.listening(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"ruda-compile: warning: {message}")
        trainer = _Trainer(job)
        if stopped_by := trainer.train(progress):
            return stopped_by
        trainer.export()
    progress.summarise(job.out.path)
    return 0


class _Trainer:
    def __init__(self, job: TrainingJob) -> None:
        options = job.options
        self._job, self._options, self._skips = job, options, 0
        model, self._data = job.build()
        self._rows_digest = self._data.rows.digest()
        self._require_one_run()
        self._program = self._compile(model, self._data.rows)
        self._optimizer = AdamW(
            self._program, options.lr, weight_decay=options.weight_decay, max_grad_norm=options.clip or None
        )
        self._saved_step = 0
        if job.saved is not None:
            self._saved_step = self._program.load(checkpoint_folder(job.out), self._optimizer)["step"]
            say(f"Resuming after step {self._saved_step} of {options.steps}.")

    def train(self, progress: Progress) -> int:
        options, interrupts = self._options, self._job.interrupts
        progress.start(self._saved_step, "texts" if options.task == CLASSIFICATION else "tokens")
        interrupts.defer()
        for step in range(self._saved_step + 1, options.steps + 1):
            started, last = time.perf_counter(), step == options.steps
            facts = self._step(step)
            seconds = time.perf_counter() - started
            if self._data.eval_rows and (last or _is_due(step, options.eval_every)):
                facts |= self._evaluate(self._data.eval_rows)
            if options.save_every and (last or _is_due(step, options.save_every)):
                self._save(step)
            progress.record(facts, seconds)
            if progress.unheard:
                interrupts.request(signal.SIGPIPE)
            if not last and (stopped_by := interrupts.agreed()):
                say(f"Stopped by {signal.Signals(stopped_by).name}. Saving; Ctrl-C again gives that up.")
                self._save(step)
                say(self._way_back())
                return stopped_by
        return 0

    def export(self) -> None:
        out = self._job.out
        self._optimizer.state.clear()
        try:
            self._on_first_rank(out.begin)
            self._program.save_pretrained(out.staging, tokenizer=self._data.tokenizer, merge=self._job.merges)
            self._on_first_rank(out.finish)
        except RudaError as error:
            raise RudaError(f"{error} {self._way_back()}") from error
        if self._saved_step != self._options.steps:
            self._on_first_rank(lambda: drop_checkpoint(out))  # it is not of the weights that lie beside it

    def _require_one_run(self) -> None:
        """Under torchrun, each machine reads its own files and its own command line."""
        eval_rows = self._data.eval_rows
        facts = {
            "--data": self._rows_digest[:12],
            "--eval-data": eval_rows.digest()[:12] if eval_rows else "",
        }
        facts |= {f"--{name}": str(vars(self._options)[name.replace("-", "_")]) for name in _SHARED_OPTIONS}
        require_equal(connect(), facts)

    def _compile(self, model: torch.nn.Module, rows: Rows) -> Program:
        options = self._options
        mesh = Mesh(data=options.ranks // options.expert_parallel, expert=options.expert_parallel)
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        say(
            f"Compiling {options.model or 'the built-in MoE'} ({options.task}, {trained:,} parameters to "
            f"train) for data={mesh.data} x expert={mesh.expert} ranks. "
            f"Data: {len(rows.store):,} tokens, in {len(rows):,} rows of up to {options.seq_len}."
        )
        first = rows.drawn(options.seed, 0, options.batch_size)
        return api.compile(
            model.train(),
            (self._own_share(rows, first) or [rows.batch(first[:1])])[0],
            mesh=mesh,
            target=options.target,
            precision=options.precision,
            weights=self._job.weights,
            memory_budget=None if options.memory_budget is None else int(options.memory_budget * 2**30),
            timeout=options.timeout,
        )

    def _own_share(self, rows: Rows, chosen: np.ndarray) -> list[Batch]:
        return rows.window(chosen, dist.get_rank(), dist.get_world_size(), self._options.micro_batch_size)

    def _step(self, step: int) -> dict[str, Any]:
        options, rows, optimizer = self._options, self._data.rows, self._optimizer
        _seed_dropout(options.seed, step)
        chosen = rows.drawn(options.seed, step - 1, options.batch_size)
        loss = self._program.step(self._own_share(rows, chosen))
        mean, rate = float(loss.global_mean()), learning_rate_at(step, options)
        if not math.isfinite(mean):
            raise self._diverged(f"The loss is {mean}", step)
        for group in optimizer.param_groups:
            group.update(lr=rate, weight_decay=options.weight_decay)  # a checkpoint brings its own
        optimizer.step()
        optimizer.zero_grad()
        self._skips = self._skips + 1 if optimizer.skipped else 0
        if self._skips == _MOST_SKIPS_IN_A_ROW:
            raise self._diverged(f"The gradients of {self._skips} steps in a row were not finite", step)
        facts = {"step": step, "loss": mean, "tokens": loss.global_count, "lr": rate}
        # JSON has no NaN.
        return facts | ({"skipped": True} if optimizer.skipped else {"grad_norm": optimizer.grad_norm})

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

    def _save(self, step: int) -> None:
        if step != self._saved_step:
            self._on_first_rank(self._job.out.claim)
            extra = SavedRun.of(step, self._rows_digest, self._options).as_extra()
            self._program.save(checkpoint_folder(self._job.out), self._optimizer, extra)
            self._saved_step = step

    def _on_first_rank(self, action: Callable[[], None]) -> None:
        def work() -> tuple[None, None]:
            try:
                if dist.get_rank() == 0:
                    action()
            except OSError as error:
                raise self._job.out.unwritable(error) from error
            return None, None

        connect().agree("writing to --out", work)

    def _diverged(self, cause: str, step: int) -> RudaError:
        return RudaError(f"{cause} at step {step}. Try a lower --lr. {self._way_back()}")

    def _way_back(self) -> str:
        if not self._saved_step:
            return "Nothing was saved."
        command = f"ruda-compile train --resume --out {shlex.quote(str(self._job.out.path))}"
        return f"Step {self._saved_step} is saved. To go on from there: {command}"


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _seed_dropout(seed: int, step: int) -> None:
    """Ranks draw different masks, even after resuming on a mesh that the checkpoint has no generators for."""
    own = int(np.random.SeedSequence([seed, step, dist.get_rank()]).generate_state(1)[0])
    torch.default_generator.manual_seed(own)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(own)
