"""What each rank of `ruda-compile train` does."""

import math
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

from ruda_compile import AdamW, Mesh, Program, api
from ruda_compile.capture.huggingface import can_save_pretrained
from ruda_compile.cli.batches import Rows, cut_into_rows
from ruda_compile.cli.folders import OutputFolder
from ruda_compile.cli.models import ModelSource, checked_seq_len, text_setting
from ruda_compile.cli.options import UsageError
from ruda_compile.cli.progress import Progress
from ruda_compile.errors import RudaError


@dataclass
class TrainingJob:
    source: ModelSource
    documents: list[str]
    data_ranks: int
    expert_ranks: int
    target: str
    precision: str
    steps: int
    batch_size: int
    seq_len: int | None
    lr: float
    seed: int
    out: OutputFolder
    json: bool
    tokenizer: Any = None
    rows: Rows | None = None

    def prepare(self) -> None:
        """Do once what every rank would repeat. A model from a function is known only on the ranks."""
        if self.source.config is not None:
            self.source.build(weights=False)  # checks the sizes, and imports the model's code
            self.tokenize(self.source.config, None)

    def tokenize(self, config: Any, tokenizer: Any) -> Rows:
        self.seq_len = checked_seq_len(self.seq_len, config)
        self.tokenizer = self.source.tokenizer(config) if tokenizer is None else tokenizer
        self.rows = rows = cut_into_rows(self.documents, self.tokenizer, self.seq_len)
        self.documents = []
        if not len(rows):
            raise UsageError(
                "No document has two tokens, so nothing can be predicted. Give --data more text."
            )
        vocabulary = text_setting(config, "vocab_size")
        if vocabulary is not None and rows.tokens.max() >= vocabulary:
            raise UsageError(
                f"The tokenizer gives token {rows.tokens.max()}, but the model has only {vocabulary}. "
                "Use the model's own tokenizer, or raise its vocab_size."
            )
        return rows


def train_rank(job: TrainingJob) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    progress = Progress(job.steps, shown=rank == 0, json_stream=sys.stdout if job.json else None)
    if rank != 0:
        transformers.logging.set_verbosity_error()  # rank 0 shows the same warnings
    if rank != 0 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    # Whatever a model prints must not land among the JSON lines.
    with redirect_stdout(sys.stderr), progress:
        torch.manual_seed(job.seed)
        model, tokenizer = job.source.build()
        rows = job.rows or job.tokenize(getattr(model, "config", None), tokenizer)
        program = _compile(model, rows, job, progress)
        is_transformers_model = can_save_pretrained(model)
        del model
        program.train()
        optimizer = AdamW(program, lr=job.lr)
        progress.start()
        for step in range(job.steps):
            loss = program.step(rows.batch(job.seed, step, job.batch_size, rank, ranks))
            optimizer.step()
            optimizer.zero_grad()
            mean = float(loss.global_mean())
            if not math.isfinite(mean):
                raise RudaError(
                    f"The loss is {mean} at step {step + 1}, so nothing was saved. Try a lower --lr."
                )
            progress.record(mean, loss.global_count)
        del optimizer
        _save(program, job, is_transformers_model)
    progress.summarise(job.out.path)


def _compile(model: torch.nn.Module, rows: Rows, job: TrainingJob, progress: Progress) -> Program:
    parameters = sum(parameter.numel() for parameter in model.parameters())
    progress.say(
        f"Compiling {job.source.name or 'the built-in MoE'} ({parameters:,} parameters) for "
        f"data={job.data_ranks} x expert={job.expert_ranks} ranks. "
        f"Data: {len(rows.tokens):,} tokens, in rows of up to {job.seq_len}."
    )
    return api.compile(
        model.train(),
        rows.batch(job.seed, 0, job.batch_size),
        mesh=Mesh(data=job.data_ranks, expert=job.expert_ranks),
        target=job.target,
        precision=job.precision,
    )


def _save(program: Program, job: TrainingJob, is_transformers_model: bool) -> None:
    writes = dist.get_rank() == 0
    try:
        if writes:
            job.out.begin()
        dist.barrier()
        if is_transformers_model:
            program.save_pretrained(job.out.staging)
        else:
            # Copies, because safetensors refuses tied tensors.
            state = {name: tensor.clone() for name, tensor in program.full_state_dict().items()}
            if writes:
                save_file(state, job.out.staging / "model.safetensors")
        if writes:
            job.tokenizer.save_pretrained(job.out.staging)
        dist.barrier()
        if writes:
            job.out.finish()
    except OSError as error:
        raise job.out.unwritable(error) from error
