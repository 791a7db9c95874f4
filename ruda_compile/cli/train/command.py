"""`ruda-compile train`: every check that can be made before ranks start."""

import argparse
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ruda_compile.cli.config_files import fill_from_config
from ruda_compile.cli.data.examples import form_of, have_images
from ruda_compile.cli.data.fields import LABELLED
from ruda_compile.cli.data.sources import Source
from ruda_compile.cli.progress import is_first_rank, say
from ruda_compile.cli.tasks import model_task
from ruda_compile.cli.train.launching import (
    check_apart,
    check_ranks,
    fit_to_machine,
    is_source,
    open_sources,
    run_on_ranks,
)
from ruda_compile.cli.train.options import (
    RIVALS,
    add_train_options,
    default_learning_rate,
    fill_defaults,
    train_actions,
)
from ruda_compile.cli.train.resuming import SavedRun, run_to_resume
from ruda_compile.cli.train.run_folder import RunFolder
from ruda_compile.cli.train.trackers import require_installed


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
    if options.config is not None:
        fill_from_config(options, train_actions(), RIVALS)
    check_ranks(options)
    if options.lora_targets:
        options.lora_targets = sorted(set(" ".join(options.lora_targets).replace(",", " ").split()))
    out = RunFolder(options.out or _default_folder(options))
    if not options.resume:
        check_apart(options, out.path)
    out.check()
    with ExitStack() as cleanup:
        if is_first_rank():
            cleanup.enter_context(out.held())
        saved = run_to_resume(options, out)
        fill_defaults(options)
        if is_first_rank():
            require_installed(options.report_to)
        data, eval_data = (open_sources(options, saved, cleanup, training=own) for own in (True, False))
        forms = [form_of(source) for source in (*data, *eval_data)]
        stopped_by = _start(options, data, eval_data, forms[0] == LABELLED, out, saved)
    if stopped_by:
        raise SystemExit(128 + stopped_by)


def _start(
    options: argparse.Namespace,
    data: list[Source],
    eval_data: list[Source],
    labelled: bool,
    out: RunFolder,
    saved: SavedRun | None,
) -> int:
    """The signal that stopped the run, or 0."""
    fit_to_machine(options)

    from ruda_compile.cli.models import find_model
    from ruda_compile.cli.train.adapters import settle_adapter_options
    from ruda_compile.cli.train.job import TrainingJob
    from ruda_compile.cli.train.loop import train_rank

    settle_adapter_options(options)
    if saved is None:
        check_apart(options, out.path)
    images = have_images([*data, *eval_data])
    source = find_model(options.model, model_task(options.task), labelled, images)
    if source.images:
        options.images = True  # it is saved with the options, for the commands that lack the data
    if saved is None and options.model is not None:
        if source.config is not None and not source.pretrained:
            say(f"{options.model} has no weights, so training starts from random ones.")
        if not options.data:
            say(
                f"There is no --data, so {options.model} will learn a short built-in story, as a "
                "demonstration."
            )
    if options.lr is None:
        options.lr = default_learning_rate(options, source.pretrained)
    return run_on_ranks(train_rank, TrainingJob(options, source, data, eval_data, out, saved))


def _default_folder(options: argparse.Namespace) -> Path:
    source = options.adapter or options.model
    name = "small-moe" if source is None else Path(source).resolve().name
    folder = Path("out", re.sub(r"[^\w.-]", "-", name))
    return folder.with_name(f"{folder.name}-tuned") if is_source(options, folder) else folder
