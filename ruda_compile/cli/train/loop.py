"""The training loop, which each rank runs."""

import json
import math
import secrets
import shlex
import signal
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ruda_compile.checkpoint.background import PendingSave
from ruda_compile.checkpoint.saving import checkpoint_bytes
from ruda_compile.cli.data.rows import Batch, Rows
from ruda_compile.cli.options import flag_of, mesh_of
from ruda_compile.cli.progress import Progress, say
from ruda_compile.cli.tasks import DPO
from ruda_compile.cli.train.checkpoints import Checkpoints, on_first_rank
from ruda_compile.cli.train.counters import without_counters
from ruda_compile.cli.train.dpo import log_ratios, reward_facts
from ruda_compile.cli.train.expert_loads import load_facts
from ruda_compile.cli.train.job import TrainingJob, rows_in
from ruda_compile.cli.train.memory import Memory
from ruda_compile.cli.train.results import Result, largest_weight, require_shared
from ruda_compile.cli.train.resuming import Found, Kept, SavedRun, saved_options
from ruda_compile.cli.train.runner import Runner, as_a_rank
from ruda_compile.cli.train.trackers import Trackers
from ruda_compile.cli.train.updates import Updates
from ruda_compile.cli.train.utilization import total_peak_flops
from ruda_compile.distributed.consistency import require_equal
from ruda_compile.distributed.control import connect, on_every_rank
from ruda_compile.errors import RudaError

_MOST_SKIPS_IN_A_ROW = 5
# Of the largest weight. Past an overflow, a norm gives zeros, and the loss is finite again.
_MOST_GROWTH = 1e6
# A difference in one of these would go unnoticed.
_SHARED_OPTIONS = (
    *("seed", "batch_size", "steps", "epochs", "lr", "schedule", "warmup", "clip", "weight_decay"),
    *(
        "decay_all",
        "lora_alpha",
        "lora_dropout",
        "keep_checkpoints",
        "optimizer",
        "beta",
        "report_to",
        "peak_tflops",
    ),
)


class _DivergedError(RudaError):
    """The weights are not worth saving."""


def train_rank(job: TrainingJob) -> int:
    """The signal that stopped the run, or 0."""
    json_stream = sys.stdout if job.options.json else None
    with as_a_rank(job), Trackers() as trackers:
        require_shared(job.out)
        trainer = _Trainer(job, trackers)
        with Progress(json_stream, trainer.keep_metrics) as progress:
            if stopped_by := trainer.run(progress):
                return stopped_by
    progress.summarise(job.out.path)
    return 0


class _Trainer:
    """`_done` steps have been taken, on the first `_position` rows of the endless list of epochs."""

    def __init__(self, job: TrainingJob, trackers: Trackers) -> None:
        self._job, self._options, self._memory = job, job.options, Memory(job.options)
        options, saved = job.options, job.saved
        model, self._data = job.build()
        rows, eval_rows = self._data.rows, self._data.eval_rows
        self._digests = {"--data": rows.digest(), "--eval-data": eval_rows.digest() if eval_rows else ""}
        self._done, self._position = job.start
        self._skips = 0
        self._score: float | None = None
        self._losses: dict[int, float] = {}  # since the newest checkpoint
        self._latest: list[Batch] = []
        self._require_one_run()
        self._saves_frozen = not job.can_rebuild_frozen(model)
        self._runner = Runner(job, model, rows, self._memory, lambda: self._announce(model))
        self._program = self._runner.program
        self._runner.fit_micro_batch()
        self._updates = Updates(self._program, options)
        self._optimizer = self._updates.optimizer
        self._checkpoints = Checkpoints(
            job.out, saved, options.keep_checkpoints, self._digests["--eval-data"]
        )
        self._result = Result(job, self._program, self._data.stops)
        self._result.check(self._checkpoints, self._saves_frozen)
        self._id: str = (saved and saved.id) or on_first_rank(job.out, lambda: secrets.token_hex(6))
        self._trackers, self._peak_flops = trackers, 0.0
        if job.flops is not None:
            device = next(self._program.parameters()).device
            self._peak_flops = total_peak_flops(device, options.precision, options.peak_tflops)
        described = (options.report_to, job.out.path, self._id, self._done, saved_options(options))
        on_first_rank(job.out, lambda: trackers.start(*described))
        self._fingerprint = self._fill_reference() if options.task == DPO else []
        if saved is not None:
            self._runner.load(job.out.checkpoint, self._optimizer, job.out.way_to_earlier())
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
            if is_agreed:
                with suppress(RudaError):
                    self._finish_save()
            if is_agreed and not isinstance(error, _DivergedError):
                with suppress(RudaError):
                    self._save()
            raise RudaError(f"{error} {self._way_back()}") from error
        return 0

    def keep_metrics(self, facts: dict[str, Any]) -> None:
        self._trackers.log(facts)
        if self._unlogged is None:
            self._job.out.add_metrics(json.dumps(facts))
        else:
            self._unlogged.append(json.dumps(facts))

    def _train(self, progress: Progress) -> int:
        options, interrupts, eval_rows = self._options, self._job.interrupts, self._data.eval_rows
        if eval_rows and not self._done:
            progress.record({"step": 0, **self._evaluate(eval_rows)})
        progress.start(self._done, options.steps)
        interrupts.defer()
        for step in range(self._done + 1, options.steps + 1):
            last = step == options.steps
            facts, seconds = self._step(step)
            saves = options.save_every and (last or _is_due(step, options.save_every))
            if eval_rows and (last or saves or _is_due(step, options.eval_every)):
                facts |= self._evaluate(eval_rows)
            try:
                if saves:
                    self._save(wait=last or not self._saves_in_background)
                elif self._checkpoints.is_written():
                    self._finish_save()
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
        self._finish_save()
        checkpoints, best = self._checkpoints, self._checkpoints.best()
        if self._options.export_best and best is not None:
            say(f"The result is step {best.step}, whose evaluation loss was {best.score:.4f}.")
            self._runner.load(self._job.out.path / best.name)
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

    def _announce(self, model: torch.nn.Module) -> None:
        options, rows, mesh = self._options, self._data.rows, mesh_of(self._options)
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

    def _fill_reference(self) -> list[float]:
        """Before a checkpoint replaces the first weights. Gives their fingerprint."""
        job, options, reference = self._job, self._options, self._runner.reference
        rows, eval_rows, size = self._data.rows, self._data.eval_rows, job.batch_size
        if job.saved is not None:
            reference.require_same(job.saved.reference, options.precision)
        # In the batches of the first epoch, so that a model that has not moved gives the very same values.
        end = self._position + (options.steps - self._done) * size
        starts = range(self._position // size * size if end <= len(rows) else 0, min(end, len(rows)), size)
        batches = [rows.drawn(options.seed, start, min(size, len(rows) - start)) for start in starts]
        reference.fill(rows, batches, job.out, self._id)
        if eval_rows:
            reference.fill(eval_rows, list(eval_rows.in_order(size)), job.out, self._id)
        return job.saved.reference if job.saved else reference.fingerprint

    def _step(self, step: int) -> tuple[dict[str, Any], float]:
        """Its figures, and its seconds."""
        options, rows, optimizer = self._options, self._data.rows, self._optimizer
        started = time.perf_counter()
        _seed_dropout(options.seed, step)
        left = math.inf if options.epochs is None else rows_in(options.epochs, len(rows)) - self._position
        chosen = rows.drawn(options.seed, self._position, int(min(self._job.batch_size, left)))
        window = self._runner.own_share(rows, chosen)
        loss = self._runner.step(window)
        mean = float(loss.global_mean())
        if not math.isfinite(mean):
            raise _diverged(f"The loss is {mean} at step {step}")
        rate = self._updates.apply(step)
        self._done, self._position, self._latest = step, self._position + len(chosen), window[:1]
        self._losses[step] = mean
        self._score, self._skips = None, self._skips + 1 if optimizer.skipped else 0
        if self._skips == _MOST_SKIPS_IN_A_ROW:
            raise _diverged(f"The gradients of {self._skips} steps in a row were not finite at step {step}")
        facts: dict[str, Any] = {
            "step": step,
            "epoch": round(self._position / len(rows), 4),
            "loss": mean,
            "tokens": loss.global_count,
            "all_tokens": rows.token_count(chosen),
            "lr": rate,
            "peak_memory": self._memory.peak(),
        }
        # JSON has no NaN.
        facts |= {"skipped": True} if optimizer.skipped else {"grad_norm": optimizer.grad_norm}
        if len(terms := loss.terms) > 1:
            facts["terms"] = {name: float(term.global_mean()) for name, term in terms.items()}
        if options.task == DPO:
            facts |= reward_facts(log_ratios(self._program, rows, chosen), options.beta)
        if options.report_to:
            facts |= load_facts(self._program)
        seconds = time.perf_counter() - started
        if self._job.flops is not None:
            facts["mfu"] = self._job.flops.count(rows.lengths(chosen)) / (seconds * self._peak_flops)
        return facts, seconds

    def _evaluate(self, rows: Rows) -> dict[str, Any]:
        def is_stopped() -> bool:
            """A scheduler that has given notice will not wait for a long evaluation."""
            return self._done < self._options.steps and bool(self._job.interrupts.agreed())

        if facts := self._runner.evaluate(rows, is_stopped):
            if not math.isfinite(loss := facts["eval_loss"]):
                raise _diverged(f"The evaluation loss is {loss} at step {self._done}")
            self._score = loss
        return facts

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

    def _save(self, wait: bool = True) -> None:
        job = self._job

        def write(folder: Path, kept: list[Kept]) -> PendingSave | None:
            options, rows = saved_options(self._options), self._digests["--data"]
            found = Found(self._data.classes, sorted(self._data.stops), self._data.template)
            described = (self._done, self._position, rows, options, job.base, kept, job.migrated)
            extra = SavedRun(*described, id=self._id, found=found, reference=self._fingerprint).as_extra()
            with without_counters(self._program):
                return self._program.save(
                    folder, self._optimizer, extra, frozen=self._saves_frozen, wait=wait
                )

        self._finish_save()
        if self._done != self._checkpoints.step:
            self._check_sound()
            score = self._score if self._data.eval_rows else float(np.mean([*self._losses.values()]))
            self._checkpoints.begin(self._done, score, write)
            if wait:
                self._finish_save()

    def _finish_save(self) -> None:
        if self._checkpoints.finish():
            self._losses = {
                step: loss for step, loss in self._losses.items() if step > self._checkpoints.step
            }
            self._start_logs()

    @cached_property
    def _saves_in_background(self) -> bool:
        options, rows = self._options, self._data.rows
        writers = options.ranks // self._runner.mesh.replicas
        copy = checkpoint_bytes(self._program, self._saves_frozen, options.ranks) // writers
        samples = options.micro_batch_size or -(-self._job.batch_size // options.ranks)
        if not (
            fits := self._memory.has_room_on_host(copy, self._program, rows.batch(rows.longest(samples)))
        ):
            say("Training waits for each checkpoint, since host memory has no room for a copy of it.")
        return fits

    def _start_logs(self) -> None:
        if self._unlogged is not None:
            out, lines = self._job.out, self._unlogged
            options = saved_options(self._options) | (
                {"classes": self._data.classes} if self._data.classes else {}
            )
            on_first_rank(out, lambda: out.start_logs(options, self._job.start[0]))
            self._unlogged = None
            for line in lines:
                out.add_metrics(line)

    def _way_back(self) -> str:
        if not self._checkpoints.step:
            return "Nothing was saved."
        command = f"ruda-compile train --resume --out {shlex.quote(str(self._job.out.path))}"
        return f"Step {self._checkpoints.step} is saved. To go on from there: {command}"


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
