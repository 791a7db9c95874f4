"""`ruda-compile evaluate`: its options, and every check that can be made before ranks start."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ruda_compile.cli.options import add_step_options
from ruda_compile.cli.progress import say
from ruda_compile.cli.tasks import CLASSIFICATION, DPO, TASKS
from ruda_compile.cli.train.launching import check_ranks, fit_to_machine, run_on_ranks
from ruda_compile.cli.train.options import (
    add_checkpoint_options,
    add_format_options,
    add_memory_options,
    fill_defaults,
    leave_out_the_rest,
)
from ruda_compile.cli.train.resuming import SavedRun, checkpoint_named, inherit_model
from ruda_compile.cli.train.run_folder import RunFolder
from ruda_compile.errors import UsageError


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "evaluate",
        help="give the loss of a checkpoint or a model",
        description="Evaluate a run's checkpoint, or --model, as train does. Nothing is written.",
    )
    add_checkpoint_options(parser, required=False)
    parser.add_argument(
        "--data",
        "--eval-data",
        dest="eval_data",
        nargs="+",
        action="extend",
        metavar="DATA",
        help="the records to evaluate (default: the run's --eval-data or --eval-split)",
    )
    add_step_options(parser, default_target="auto", trains=True)
    parser.add_argument(
        "--task", choices=(*TASKS, DPO), help="(default: what the run, or model and data, suggest)"
    )
    parser.add_argument("--quantize", choices=("nf4",), help="keep the linear layers in 4 bits")
    add_memory_options(parser)
    add_format_options(parser.add_argument_group("data"))
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    leave_out_the_rest(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    check_ranks(options)
    checkpoint, saved = _settle(options)
    fit_to_machine(options)

    from ruda_compile.cli.evaluate.scoring import evaluate_rank
    from ruda_compile.cli.train.restored_job import restored_job

    lacks_classes = saved is not None and saved.found is None and options.task == CLASSIFICATION
    with ExitStack() as cleanup:
        needs_data = lacks_classes or not options.eval_data
        job = restored_job(options, saved, checkpoint, RunFolder(Path()), cleanup, needs_data)
        if saved is None and job.source.config is not None and not job.source.pretrained:
            say(f"{options.model} has no weights, so this is the loss of random ones.")
        run_on_ranks(evaluate_rank, job)


def _settle(options: argparse.Namespace) -> tuple[Path | None, SavedRun | None]:
    checkpoint = saved = None
    if options.checkpoint is not None:
        checkpoint, saved = checkpoint_named(options.checkpoint)
        # Other records may be read in another way, but a held-out part is found only as the run found it.
        free = ("seq_len", "pack") if options.eval_data else ()
        split = None if options.eval_data else saved.options.get("eval_split")
        inherit_model(options, saved, free)
        options.eval_split = split
    elif options.model is None and options.adapter is None:
        raise UsageError(
            "There is nothing to evaluate. Name a run's folder or a checkpoint, or give --model."
        )
    elif options.task == DPO:
        raise UsageError(
            "A model alone has no reference for --task dpo. Name a run's folder or a checkpoint."
        )
    else:
        options.data = options.eval_data  # without any, texts would get the short rows of the demonstration
    if not (options.eval_data or options.eval_split):
        raise UsageError("There are no records to evaluate. Give --data.")
    fill_defaults(options)
    options.epochs = None
    return checkpoint, saved
