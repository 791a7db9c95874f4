"""The training loop, which each rank runs."""

import math
import shlex
import signal
import sys
import time
import warnings
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers

from ruda_compile import AdamW, CausalLM, Program
from ruda_compile.cli.data.rows import Batch, Rows
from ruda_compile.cli.options import flag_of, given_axes, mesh_of, options_for
from ruda_compile.cli.progress import Progress, say
from ruda_compile.cli.tasks import CAUSAL
from ruda_compile.cli.train.checkpoints import Checkpoints, on_first_rank
from ruda_compile.cli.train.job import TrainingJob, rows_in
from ruda_compile.cli.train.memory import Memory, out_of_memory_explained
from ruda_compile.cli.train.options import budget_of, learning_rate_at
from ruda_compile.cli.train.results import Result, largest_weight, require_shared
from ruda_compile.cli.train.resuming import Kept, SavedRun, saved_options
from ruda_compile.codegen.targets import target_named
from ruda_compile.distributed.consistency import require_equal
from ruda_compile.distributed.control import connect, on_every_rank
from ruda_compile.distributed.groups import own_device
from ruda_compile.errors import CheckpointError, RudaError, UsageError
from ruda_compile.hf.conventions import may_not_shift_labels, undecayed
from ruda_compile.hf.quantizing import packed_as_stored
from ruda_compile.program import api
from ruda_compile.program.automatic import planned_mesh

_MOST_SKIPS_IN_A_ROW = 5
# Of the largest weight. Past an overflow, a norm gives zeros, and the loss is finite again.
_MOST_GROWTH = 1e6
# A difference in one of these would go unnoticed.
_SHARED_OPTIONS = (
    *("seed", "batch_size", "steps", "epochs", "lr", "schedule", "warmup", "clip", "weight_decay"),
    *("decay_all", "lora_alpha", "lora_dropout", "keep_checkpoints"),
)


class _DivergedError(RudaError):
    """The weights are not worth saving."""


def train_rank(job: TrainingJob) -> int:
    """The signal that stopped the run, or 0."""
    json_stream = sys.stdout if job.options.json else None
    if dist.get_rank() != 0:
        transformers.logging.set_verbosity_error()  # rank 0 shows the same warnings
    if dist.get_rank() != 0 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    # Whatever a model prints must not land among the JSON lines.
    with (
        redirect_stdout(sys.stderr),
        job.interrupts.listening(),
        warnings.catch_warnings(),
        out_of_memory_explained(job.options),
    ):
        warnings.showwarning = lambda message, *_, **__: say(f"ruda-compile: warning: {message}")
        require_shared(job.out)
        trainer = _Trainer(job)
        with Progress(json_stream, trainer.keep_metrics) as progress:
            if stopped_by := trainer.run(progress):
                return stopped_by
    progress.summarise(job.out.path)
    return 0


class _Trainer:
    """`_done` steps have been taken, on the first `_position` rows of the endless list of epochs."""

    def __init__(self, job: TrainingJob) -> None:
        self._job, self._options, self._memory = job, job.options, Memory(job.options)
        options, saved = job.options, job.saved
        model, self._data = job.build()
        rows, eval_rows = self._data.rows, self._data.eval_rows
        self._digests = {"--data": rows.digest(), "--eval-data": eval_rows.digest() if eval_rows else ""}
        self._done, self._position = job.start
        self._skips = 0
        self._score: float | None = None
        self._losses: list[float] = []
        self._latest: list[Batch] = []
        self._require_one_run()
        self._memory.check_state(model)
        self._saves_frozen = not job.can_rebuild_frozen(model)
        if options.mesh:
            self._choose_mesh(model.train())
        self._mesh = mesh_of(options)
        self._program = self._compile(model.train())
        self._fit_micro_batch()
        groups = self._parameter_groups(set() if options.decay_all else undecayed(self._program))
        self._optimizer = AdamW(groups, options.lr, max_grad_norm=options.clip or None)
        self._checkpoints = Checkpoints(
            job.out, saved, options.keep_checkpoints, self._digests["--eval-data"]
        )
        self._result = Result(job, self._program, self._data.stops)
        self._result.check(self._checkpoints, self._saves_frozen)
        if saved is not None:
            try:
                self._program.load(job.out.checkpoint, self._optimizer)
            except CheckpointError as error:
                raise UsageError(f"{error}{job.out.way_to_earlier()}") from error
            say(f"Resuming after step {self._done} of {options.steps}.")
        self._sound_limit = _MOST_GROWTH * max(largest_weight(self._program), 1)
        # A run that is being replaced keeps its logs for as long as its weights are all that there is.
        self._unlogged: list[str] | None = []
        if not options.overwrite:
            self._start_logs()

    def run(self, progress: Progress) -> int:
        try:
            if stopped_by := self._train(progress):
                return stopped_by
            self._export()
        except RudaError as error:
            is_agreed = connect().world == 1 or vars(error).get("on_every_rank")
            if is_agreed and not isinstance(error, _DivergedError):
                with suppress(RudaError):
                    self._save()
            raise RudaError(f"{error} {self._way_back()}") from error
        return 0

    def keep_metrics(self, line: str) -> None:
        if self._unlogged is None:
            self._job.out.add_metrics(line)
        else:
            self._unlogged.append(line)

    def _train(self, progress: Progress) -> int:
        options, interrupts, eval_rows = self._options, self._job.interrupts, self._data.eval_rows
        if eval_rows and not self._done:
            progress.record({"step": 0, **self._evaluate(eval_rows)})
        progress.start(self._done, options.steps)
        interrupts.defer()
        for step in range(self._done + 1, options.steps + 1):
            started, last = time.perf_counter(), step == options.steps
            facts = self._step(step)
            seconds = time.perf_counter() - started
            saves = options.save_every and (last or _is_due(step, options.save_every))
            if eval_rows and (last or saves or _is_due(step, options.eval_every)):
                facts |= self._evaluate(eval_rows)
            try:
                if saves:
                    self._save()
            finally:
                progress.record(facts, seconds)
            if progress.unheard:
                interrupts.request(signal.SIGPIPE)
            if not last and (stopped_by := interrupts.agreed()):
                say(f"Stopped by {signal.Signals(stopped_by).name}. Saving; Ctrl-C again gives that up.")
                self._save()
                say(self._way_back())
                return stopped_by
        return 0

    def _export(self) -> None:
        checkpoints, best = self._checkpoints, self._checkpoints.best()
        if self._options.export_best and best is not None:
            say(f"The result is step {best.step}, whose evaluation loss was {best.score:.4f}.")
            self._program.load(self._job.out.path / best.name)
        elif checkpoints.step != self._done:
            self._check_sound()
        self._result.write()
        self._start_logs()
        if checkpoints.step != self._done:
            checkpoints.remove_all()  # resuming from one would replace the result with older weights

    def _require_one_run(self) -> None:
        """Under torchrun, each machine reads its own files and its own command line."""
        facts = {name: digest[:12] for name, digest in self._digests.items()} | {
            "saved step": str(self._done)
        }
        require_equal(
            connect(), facts | {flag_of(name): str(vars(self._options)[name]) for name in _SHARED_OPTIONS}
        )

    def _choose_mesh(self, model: torch.nn.Module) -> None:
        """For rows that are all as long as the longest."""
        options, rows, control = self._options, self._data.rows, connect()
        search = {
            "samples": self._job.batch_size,
            "fixed": given_axes(options),
            "rows": options.micro_batch_size,
        }
        device = own_device(target_named(options.target).device_type, control)
        settings = {"target": options.target, "precision": options.precision}
        source, example = packed_as_stored(model, self._job.weights), rows.batch(rows.longest(1))
        with control.without_timeout():
            mesh, size = planned_mesh(
                control, source, example, device, search, budget_of(options), **settings
            )
        vars(options).update(options_for(mesh), micro_batch_size=size)

    def _compile(self, model: torch.nn.Module) -> Program:
        options, rows, mesh = self._options, self._data.rows, self._mesh
        axes = " x ".join(f"{axis}={size}" for axis, size in mesh.sizes.items())
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        epochs = options.epochs or (self._position + (options.steps - self._done) * options.batch_size) / len(
            rows
        )
        say(
            f"Compiling {options.model or 'the built-in MoE'} ({options.task}, {options.precision}, "
            f"{trained:,} parameters to train) for {axes} ranks. Data: "
            f"{len(rows.store):,} tokens, in {len(rows):,} rows of up to {rows.length:,}; {options.steps:,} "
            f"steps of {self._job.batch_size} rows make {epochs:.3g} epochs."
        )
        if self._job.batch_size < (groups := mesh.ranks // (mesh.tensor * mesh.context)):
            say(f"A step has fewer rows than there are ranks. To keep all busy, use --batch-size {groups}.")
        first = rows.drawn(options.seed, 0, self._job.batch_size)
        example = (self._own_share(rows, first) or [rows.batch(first[:1])])[0]
        compiled = partial(
            api.compile,
            model,
            example,
            mesh=mesh,
            target=options.target,
            precision=options.precision,
            weights=self._job.weights,
            memory_budget=budget_of(options),
            timeout=options.timeout,
        )
        with torch.random.fork_rng([]):  # for the same first weights, if it has to be done again
            program = compiled()
        if options.task == CAUSAL and may_not_shift_labels(model) and _learns_own_input(program, example):
            del program
            return compiled(objective=CausalLM())
        return program

    def _fit_micro_batch(self) -> None:
        options = self._options
        if options.micro_batch_size is None and options.memory_budget is None:
            most = -(-self._job.batch_size // options.ranks)
            if (size := self._memory.fitted_micro_batch(self._program, self._data.rows, most)) < most:
                options.micro_batch_size = size

    def _parameter_groups(self, spared: set[str]) -> list[dict[str, Any]]:
        named = list(self._program.named_parameters())
        groups = {
            decays: [each for name, each in named if (name not in spared) == decays]
            for decays in (True, False)
        }
        self._decays = [decays for decays, members in groups.items() if members]
        return [{"params": groups[decays]} for decays in self._decays]

    def _own_share(self, rows: Rows, chosen: np.ndarray) -> list[Batch]:
        turn = self._mesh.turn_of(dist.get_rank())
        return rows.window(chosen, turn, self._mesh.ranks, self._options.micro_batch_size)

    def _step(self, step: int) -> dict[str, Any]:
        options, rows, optimizer = self._options, self._data.rows, self._optimizer
        _seed_dropout(options.seed, step)
        left = math.inf if options.epochs is None else rows_in(options.epochs, len(rows)) - self._position
        chosen = rows.drawn(options.seed, self._position, int(min(self._job.batch_size, left)))
        window = self._own_share(rows, chosen)
        loss = self._program.step(window)
        mean, rate = float(loss.global_mean()), learning_rate_at(step, options)
        if not math.isfinite(mean):
            raise _diverged(f"The loss is {mean} at step {step}")
        for group, decays in zip(optimizer.param_groups, self._decays, strict=True):
            group.update(lr=rate, weight_decay=options.weight_decay * decays)  # a checkpoint brings its own
        optimizer.step()
        optimizer.zero_grad()
        self._done, self._position, self._latest = step, self._position + len(chosen), window[:1]
        self._losses.append(mean)
        self._score, self._skips = None, self._skips + 1 if optimizer.skipped else 0
        if self._skips == _MOST_SKIPS_IN_A_ROW:
            raise _diverged(f"The gradients of {self._skips} steps in a row were not finite at step {step}")
        facts = {
            "step": step,
            "epoch": round(self._position / len(rows), 4),
            "loss": mean,
            "tokens": loss.global_count,
            "all_tokens": rows.token_count(chosen),
            "lr": rate,
            "peak_memory": self._memory.peak(),
        }
        # JSON has no NaN.
        return facts | ({"skipped": True} if optimizer.skipped else {"grad_norm": optimizer.grad_norm})

    def _evaluate(self, rows: Rows) -> dict[str, Any]:
        """The mean over all targets, not over batches. A balancing loss is no part of it."""
        total, weight, count = 0.0, 0.0, 0
        self._program.eval()
        try:
            for chosen in rows.in_order(self._job.batch_size):
                # A scheduler that has given notice will not wait for a long evaluation.
                if self._done < self._options.steps and self._job.interrupts.agreed():
                    return {}
                with torch.no_grad():
                    loss = self._program(self._own_share(rows, chosen))
                total += float(loss.global_loss_sum)
                weight, count = weight + float(loss.global_weight), count + loss.global_count
        finally:
            self._program.train()
        if not math.isfinite(total):
            raise _diverged(f"The evaluation loss is {total} at step {self._done}")
        self._score = total / weight if weight else 0.0
        return {"eval_loss": self._score, "eval_tokens": count}

    def _check_sound(self) -> None:
        """An update may be the one that diverges, which only the loss after it shows."""
        if (largest := largest_weight(self._program)) > self._sound_limit:
            raise _diverged(f"The weights have grown to {largest:.3g} in step {self._done}")
        if self._score is not None:
            return
        buffers = [(buffer, buffer.clone()) for buffer in self._program.buffers()]
        mean = float(self._program.step(self._latest).global_mean())
        self._optimizer.zero_grad()
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.copy_(before)
        if not math.isfinite(mean):
            raise _diverged(f"The loss is {mean} after step {self._done}")

    def _save(self) -> None:
        job = self._job

        def write(folder: Path, kept: list[Kept]) -> None:
            options, rows = saved_options(self._options), self._digests["--data"]
            run = SavedRun(self._done, self._position, rows, options, job.base, kept, job.migrated)
            self._program.save(folder, self._optimizer, run.as_extra(), frozen=self._saves_frozen)

        if self._done != self._checkpoints.step:
            self._check_sound()
            score = self._score if self._data.eval_rows else float(np.mean(self._losses))
            self._checkpoints.add(self._done, score, write)
            self._losses.clear()
            self._start_logs()

    def _start_logs(self) -> None:
        if self._unlogged is not None:
            out, lines = self._job.out, self._unlogged
            options = saved_options(self._options) | (
                {"classes": self._data.classes} if self._data.classes else {}
            )
            on_first_rank(out, lambda: out.start_logs(options, self._job.start[0]))
            self._unlogged = None
            for line in lines:
                self.keep_metrics(line)

    def _way_back(self) -> str:
        if not self._checkpoints.step:
            return "Nothing was saved."
        command = f"ruda-compile train --resume --out {shlex.quote(str(self._job.out.path))}"
        return f"Step {self._checkpoints.step} is saved. To go on from there: {command}"


def _learns_own_input(program: Program, example: Batch) -> bool:
    """Collective. BART's decoder and its kin do not shift their labels, so the first token has a loss."""
    tokens = example["input_ids"]
    batch = {key: each for key, each in example.items() if key != "cu_seqlens"} | {"labels": tokens}
    counts = connect().agree("compile", lambda: (None, program.forecast(batch).targets / tokens.numel()))[1]
    return bool(counts[0] >= 1 and counts[0] % 1 == 0)


def _diverged(cause: str) -> Exception:
    return on_every_rank(_DivergedError(f"{cause}. Try a lower --lr."))


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _seed_dropout(seed: int, step: int) -> None:
    """Ranks draw different masks, even after resuming on a mesh that the checkpoint has no generators for."""
    own = int(np.random.SeedSequence([seed, step, dist.get_rank()]).generate_state(1)[0])
    torch.default_generator.manual_seed(own)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(own)
