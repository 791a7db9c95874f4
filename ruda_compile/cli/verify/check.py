"""Runs the check of `ruda-compile verify`, and finds the cause of a mismatch."""

from __future__ import annotations

import argparse
import inspect
import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from ruda_compile.cli.models import ModelSource, checked_seq_len, find_model
from ruda_compile.cli.steps import example_batch, load_passes, note_unused_expert_axis
from ruda_compile.compiler import compiler
from ruda_compile.inspection.comparison import TOLERANCE, compare, eager_outcome
from ruda_compile.inspection.in_process import InProcess
from ruda_compile.inspection.reference import Evaluation, Outcome
from ruda_compile.mesh import Mesh
from ruda_compile.program import api

_DEFAULT_LENGTH = 32
_IGNORED_LABEL = -100
_CAUSES = {
    "pass": "Run node by node in one process, the step first differs after pass {}.",
    "kernels": "Every pass keeps the answer, so the fault is in the generated kernels or program.",
    "ranks": "The compiled step matches on one rank, so the fault lies between the ranks: in the collectives "
    "that passes experts, lower, shard and embedding_rows add, or in a model whose samples affect each "
    "other.",
    "unknown": "Every pass keeps the answer. Run verify without torchrun to tell the kernels from the ranks.",
}

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Verdict:
    """Errors are relative to the eager value. `cause` is a key of `_CAUSES`."""

    matches: bool
    rows_per_rank: list[int]
    loss: float
    eager_loss: float
    loss_error: float
    gradients: int
    largest_gradient_error: float
    differing: list[str]
    first_parameter: str | None
    first_pass: str | None
    cause: str | None

    def as_dict(self) -> dict[str, Any]:
        """JSON has no infinity or NaN, so those become null."""
        return {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in asdict(self).items()
        }

    def __str__(self) -> str:
        lines = [
            f"rows per rank  {', '.join(map(str, self.rows_per_rank))}",
            f"loss           {self.loss:.7g}; eager gives {self.eager_loss:.7g}",
            f"gradients      {self.gradients - len(self.differing)} of {self.gradients} within "
            f"{TOLERANCE:g} of eager; the largest error is {self.largest_gradient_error:.2g}",
        ]
        if self.first_parameter:
            lines.append(f"The first parameter that differs is {self.first_parameter}.")
        ending = (
            _CAUSES[self.cause].format(self.first_pass) if self.cause else "The step matches eager PyTorch."
        )
        return "\n".join([*lines, ending])


@dataclass(frozen=True)
class Check:
    source: ModelSource
    mesh: Mesh
    rows_per_rank: list[int]
    seq_len: int | None
    target: str
    passes: list[str]
    seed: int
    in_process: bool

    @staticmethod
    def of(options: argparse.Namespace, mesh: Mesh) -> Check:
        """Raises for all that can be known to be wrong before the ranks start."""
        source, ranks = find_model(options.model), mesh.ranks
        if source.config is not None:
            checked_seq_len(options.seq_len, source.build(weights=False)[0])
        load_passes(options.passes)
        rows = uneven_shares(options.batch_size or ranks + 3, ranks)
        return Check(
            source,
            mesh,
            rows,
            options.seq_len,
            options.target,
            options.passes,
            options.seed,
            options.in_process,
        )

    def on_rank(self) -> Outcome | None:
        """Collective. Only rank 0 gets the outcome."""
        rank = dist.get_rank()
        transformers.logging.disable_progress_bar()
        model, whole = self._model_and_batch()
        outcome = self._compiled_outcome(model, whole, self._share(whole, rank), self.mesh)
        return outcome if rank == 0 else None

    def in_this_process(self) -> Outcome:
        model, whole = self._model_and_batch()
        job = InProcess(model, whole, self.mesh, passes=load_passes(self.passes))
        note_unused_expert_axis(job.plan.step.layout)
        return job.step([self._share(whole, rank) for rank in range(self.mesh.ranks)])

    def judge(self, actual: Outcome, alone: bool = True) -> Verdict:
        """`alone` says that this process can compile for one rank, being no member of a job."""
        model, batch = self._model_and_batch()
        expected = eager_outcome(model, batch)
        found = compare(actual, expected)
        cause, first_pass = (None, None) if found.matches() else self._cause(model, batch, expected, alone)
        return Verdict(
            matches=found.matches(),
            rows_per_rank=self.rows_per_rank,
            loss=float(actual.loss),
            eager_loss=float(expected.loss),
            loss_error=found.loss_error,
            gradients=len(found.gradient_errors),
            largest_gradient_error=max(found.gradient_errors.values(), default=0.0),
            differing=found.differing(),
            first_parameter=next(iter(found.differing()), None),
            first_pass=first_pass,
            cause=cause,
        )

    def _share(self, whole: Batch, rank: int) -> Batch:
        first = sum(self.rows_per_rank[:rank])
        return _trimmed(
            {key: value[first : first + self.rows_per_rank[rank]] for key, value in whole.items()}
        )

    def _cause(
        self, model: nn.Module, batch: Batch, expected: Outcome, alone: bool
    ) -> tuple[str, str | None]:
        plan = compiler.plan(model, batch, mesh=Mesh(1), target=self.target, passes=load_passes(self.passes))
        for name, step in plan.stages():
            if not compare(Evaluation(step, model, batch).outcome(), expected).matches():
                return "pass", name
        if self.in_process:
            return "ranks", None
        if not alone:
            return "unknown", None
        one_rank = self._compiled_outcome(model, batch, batch, Mesh(1))
        return "ranks" if self.mesh.ranks > 1 and compare(one_rank, expected).matches() else "kernels", None

    def _compiled_outcome(self, model: nn.Module, example: Batch, own: Batch, mesh: Mesh) -> Outcome:
        program = api.compile(model, example, mesh=mesh, target=self.target, passes=load_passes(self.passes))
        if dist.is_initialized() and dist.get_rank() == 0:
            note_unused_expert_axis(program._shards.layout)
        loss = program.step(own).global_mean()
        return Outcome(torch.as_tensor(loss).detach().cpu(), program.full_gradients())

    def _model_and_batch(self) -> tuple[nn.Module, Batch]:
        torch.manual_seed(self.seed)
        model = self.source.build()[0].eval()
        length = self.seq_len or min(checked_seq_len(None, model), _DEFAULT_LENGTH)
        batch = example_batch(model, sum(self.rows_per_rank), length, self.seed)
        return model, _padded(batch) if _takes_padding(model) else batch


def uneven_shares(rows: int, ranks: int) -> list[int]:
    """Rank 0 gets the most, and of three or more ranks the last gets none."""
    busy = ranks - 1 if ranks > 2 else ranks
    others = [rows // (busy + 1)] * (busy - 1)
    return [rows - sum(others), *others, *[0] * (ranks - busy)]


def _takes_padding(model: nn.Module) -> bool:
    return "attention_mask" in inspect.signature(model.forward).parameters


def _padded(batch: Batch) -> Batch:
    """Rows get shorter from the first to the last, so that ranks differ in length and in their counts."""
    rows, length = batch["input_ids"].shape
    lengths = torch.linspace(length, max(length // 3, 2), rows).round()
    visible = torch.arange(length) < lengths[:, None]
    labels = batch["labels"]
    if not labels.is_floating_point() and labels.shape == visible.shape:
        labels = labels.masked_fill(~visible, _IGNORED_LABEL)
    return {**batch, "attention_mask": visible.long(), "labels": labels}


def _trimmed(batch: Batch) -> Batch:
    """Without the columns that are padding in every sample."""
    mask = batch.get("attention_mask")
    if mask is None or not len(mask):
        return batch
    longest = int(mask.sum(1).max())
    by_token = {
        key for key, value in batch.items() if value.shape == mask.shape and not value.is_floating_point()
    }
    return {key: value[:, :longest] if key in by_token else value for key, value in batch.items()}
