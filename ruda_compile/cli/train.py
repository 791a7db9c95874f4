"""`ruda-compile train`: every check that can be made before ranks start, and their launch."""

import argparse
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ruda_compile.cli.data.examples import form_of
from ruda_compile.cli.data.fields import LABELLED, Fields
from ruda_compile.cli.data.files import DataFile, open_data
from ruda_compile.cli.folders import OutputFolder
from ruda_compile.cli.options import UsageError, mesh_sizes
from ruda_compile.cli.resuming import SavedRun, run_to_resume
from ruda_compile.cli.train_options import add_train_options, default_learning_rate, fill_defaults

BUILT_IN_TEXT = Path(__file__).with_name("ferry.txt")


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train a language model or a classifier",
        description="Train a causal or encoder-decoder language model or a classifier, and write a folder "
        "that transformers loads. With no options, a small MoE learns a built-in text on 2 ranks. "
        "Under torchrun, joins the job.",
    )
    add_train_options(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    out = OutputFolder(options.out or _default_folder(options.model), "--out")
    out.check()
    saved = run_to_resume(options, out)
    fill_defaults(options)
    if options.ranks is not None:
        mesh_sizes(options)  # fails before the slow imports
    if options.eval_every and not options.eval_data:
        raise UsageError("--eval-every has nothing to evaluate. Give --eval-data too.")
    with ExitStack() as cleanup:
        data, eval_data = (
            [open_data(Path(path), options.encoding, Fields(options.field), cleanup) for path in paths]
            for paths in (options.data or [BUILT_IN_TEXT], options.eval_data)
        )
        forms = [form_of(file) for file in (*data, *eval_data)]
        stopped_by = _start(options, data, eval_data, forms[0] == LABELLED, out, saved)
    if stopped_by:
        raise SystemExit(128 + stopped_by)


def _start(
    options: argparse.Namespace,
    data: list[DataFile],
    eval_data: list[DataFile],
    labelled: bool,
    out: OutputFolder,
    saved: SavedRun | None,
) -> int:
    """The signal that stopped the run, or 0."""
    import torch

    from ruda_compile.runtime.launch import join_torchrun, launch, torchrun_ranks

    running = torchrun_ranks()
    data_ranks, expert_ranks = mesh_sizes(options, running)
    options.ranks, options.expert_parallel = data_ranks * expert_ranks, expert_ranks
    if running is None:
        torch.set_num_threads(1)  # the ranks are forked from here, and a thread pool would not survive that

    from ruda_compile.cli.job import TrainingJob
    from ruda_compile.cli.models import find_model
    from ruda_compile.cli.training import train_rank

    source = find_model(options.model, options.task, labelled)
    if options.lr is None:
        options.lr = default_learning_rate(options, source.pretrained)
    job = TrainingJob(options, source, data, eval_data, out, saved)
    job.prepare()
    with job.interrupts.listening():
        if running is None:
            return launch(train_rank, options.ranks, job, disposable=True)[0]
        return join_torchrun(train_rank, job)


def _default_folder(model: str | None) -> Path:
    name = "small-moe" if model is None else Path(model).resolve().name
    return Path("out", re.sub(r"[^\w.-]", "-", name))
