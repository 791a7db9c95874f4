"""Compiles a job's model, and runs rows of its data on it."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers

from ruda_compile import CausalLM, Loss, Program
from ruda_compile.cli.data.rows import Batch, Rows
from ruda_compile.cli.options import given_axes, mesh_of, options_for
from ruda_compile.cli.progress import say
from ruda_compile.cli.tasks import CAUSAL, DPO
from ruda_compile.cli.train import dpo
from ruda_compile.cli.train.counters import counters_of, without_counters
from ruda_compile.cli.train.expert_loads import count_expert_loads
from ruda_compile.cli.train.job import TrainingJob
from ruda_compile.cli.train.memory import Memory, out_of_memory_explained
from ruda_compile.cli.train.options import budget_of
from ruda_compile.codegen.targets import target_named
from ruda_compile.distributed.control import connect
from ruda_compile.distributed.groups import own_device
from ruda_compile.errors import CheckpointError, UsageError
from ruda_compile.hf.conventions import may_not_shift_labels
from ruda_compile.hf.quantizing import packed_as_stored
from ruda_compile.program import api
from ruda_compile.program.automatic import planned_mesh


@contextmanager
def as_a_rank(job: TrainingJob) -> Iterator[None]:
    """Only rank 0 speaks, and only on standard error."""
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
        yield


class Runner:
    """Every method but `own_share` is collective. Its micro-batches have room for the longest of `rows`."""

    def __init__(
        self,
        job: TrainingJob,
        model: torch.nn.Module,
        rows: Rows,
        memory: Memory,
        announce: Callable[[], None],
    ) -> None:
        """`announce` is called once the mesh is chosen."""
        self._job, self._options, self._rows, self._memory = job, job.options, rows, memory
        options, self._objective = job.options, None
        # Dropout would make the policy differ from its reference before it has learned anything.
        self._drops_out = job.trains and options.task != DPO
        memory.check_state(model.train(self._drops_out), job.trains)
        if options.task == DPO:
            self._objective = dpo.RecordingDPO(options.beta)
            dpo.add_pair_counter(model, job.batch_size)
        if options.mesh:
            self._choose_mesh(model)
        if options.report_to:
            count_expert_loads(model)
        self.mesh = mesh_of(options)
        announce()
        self.program = self._compile(model)
        self._counters = list(counters_of(self.program).values())
        self.reference = dpo.Reference(self.program, self.forward, self.own_share)

    def fit_micro_batch(self) -> None:
        options = self._options
        if options.micro_batch_size is None and options.memory_budget is None:
            most = -(-self._job.batch_size // options.ranks)
            if (size := self._memory.fitted_micro_batch(self.program, self._rows, most)) < most:
                options.micro_batch_size = size

    def load(self, folder: Path, optimizer: torch.optim.Optimizer | None = None, way_out: str = "") -> Any:
        try:
            with without_counters(self.program):
                return self.program.load(folder, optimizer)
        except CheckpointError as error:
            raise UsageError(f"{error}{way_out}") from error

    def own_share(self, rows: Rows, chosen: np.ndarray) -> list[Batch]:
        turn = self.mesh.turn_of(dist.get_rank())
        return rows.window(chosen, turn, self.mesh.ranks, self._options.micro_batch_size)

    def step(self, micro_batches: list[Batch]) -> Loss:
        self._reset_counters()
        return self.program.step(micro_batches)

    def forward(self, micro_batches: list[Batch]) -> Loss:
        """Without gradients or dropout."""
        self._reset_counters()
        self.program.eval()
        try:
            with torch.no_grad():
                loss: Loss = self.program(micro_batches)
            return loss
        finally:
            self.program.train(self._drops_out)

    def evaluate(self, rows: Rows, gives_up: Callable[[], object] = bool) -> dict[str, Any]:
        """The mean over all targets, not over batches. A balancing loss is no part of it."""
        total, weight, count, ratios = 0.0, 0.0, 0, []
        for chosen in rows.in_order(self._job.batch_size):
            if gives_up():
                return {}
            loss = self.forward(self.own_share(rows, chosen))
            total += float(loss.global_loss_sum)
            weight, count = weight + float(loss.global_weight), count + loss.global_count
            if self._options.task == DPO:
                ratios.append(dpo.log_ratios(self.program, rows, chosen))
        rewards = dpo.reward_facts(np.concatenate(ratios), self._options.beta) if ratios else {}
        facts = {"loss": total / weight if weight else 0.0, "tokens": count} | rewards
        return {f"eval_{name}": value for name, value in facts.items()}

    def _reset_counters(self) -> None:
        for counter in self._counters:
            counter.zero_()

    def _choose_mesh(self, model: torch.nn.Module) -> None:
        """For rows that are all as long as the longest."""
        options, rows, control = self._options, self._rows, connect()
        search = {
            "samples": self._job.batch_size,
            "fixed": given_axes(options),
            "rows": options.micro_batch_size,
        }
        device = own_device(target_named(options.target).device_type, control)
        settings = {"target": options.target, "precision": options.precision, "objective": self._objective}
        settings["schedule"] = options.pipeline_schedule
        source, example = packed_as_stored(model, self._job.weights), rows.batch(rows.longest(1))
        with control.without_timeout():
            mesh, size = planned_mesh(
                control, source, example, device, search, budget_of(options), **settings
            )
        vars(options).update(options_for(mesh), micro_batch_size=size)

    def _compile(self, model: torch.nn.Module) -> Program:
        options, rows = self._options, self._rows
        first = rows.drawn(options.seed, 0, self._job.batch_size)
        example = (self.own_share(rows, first) or [rows.batch(first[:1])])[0]
        compiled = partial(
            api.compile,
            model,
            example,
            mesh=self.mesh,
            target=options.target,
            precision=options.precision,
            weights=self._job.weights,
            memory_budget=budget_of(options),
            timeout=options.timeout,
        )
        with torch.random.fork_rng([]):  # for the same first weights, if it has to be done again
            program = compiled(objective=self._objective)
        if options.task == CAUSAL and may_not_shift_labels(model) and _learns_own_input(program, example):
            del program
            return compiled(objective=CausalLM())
        return program


def _learns_own_input(program: Program, example: Batch) -> bool:
    """Collective. BART's decoder and its kin do not shift their labels, so the first token has a loss."""
    tokens = example["input_ids"]
    batch = {key: each for key, each in example.items() if key != "cu_seqlens"} | {"labels": tokens}
    counts = connect().agree("compile", lambda: (None, program.forecast(batch).targets / tokens.numel()))[1]
    return bool(counts[0] >= 1 and counts[0] % 1 == 0)
