"""`ruda-compile train`: every check that can be made before ranks start, and their launch."""

import argparse
import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ruda_compile.cli.data.examples import form_of
from ruda_compile.cli.data.fields import LABELLED, Fields
from ruda_compile.cli.data.sources import Source, open_data
from ruda_compile.cli.options import check_local_ranks, fixed_ranks, mesh_of, options_for
from ruda_compile.cli.progress import is_first_rank, say
from ruda_compile.cli.train.options import (
    add_train_options,
    default_learning_rate,
    fill_defaults,
    fill_machine_defaults,
    usable_gpus,
)
from ruda_compile.cli.train.resuming import SavedRun, run_to_resume
from ruda_compile.cli.train.run_folder import RunFolder
from ruda_compile.errors import UsageError

BUILT_IN_TEXT = Path(__file__).with_name("ferry.txt")
_FIRST_WITH_BF16 = (8, 0)  # Ampere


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
    if (options.ranks or fixed_ranks(options) > 1) and "WORLD_SIZE" not in os.environ:
        check_local_ranks(mesh_of(options).ranks)  # fails before the slow imports
    if options.lora_targets:
        options.lora_targets = sorted(set(" ".join(options.lora_targets).replace(",", " ").split()))
    out = RunFolder(options.out or _default_folder(options))
    if not options.resume:
        _check_sources(options, out)
    out.check()
    with ExitStack() as cleanup:
        if is_first_rank():
            cleanup.enter_context(out.held())
        saved = run_to_resume(options, out)
        fill_defaults(options)
        fields = Fields(options.field, options.ignore_field, strict=not (saved and saved.migrated))
        data, eval_data = (
            [each for name in names for each in open_data(name, options.encoding, fields, cleanup, training)]
            for names, training in ((options.data or [BUILT_IN_TEXT], True), (options.eval_data, False))
        )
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
    import torch

    from ruda_compile.distributed.launch import join_torchrun, launch, torchrun_ranks

    running = torchrun_ranks()
    gpus = usable_gpus(options)
    has_bf16 = gpus > 0 and torch.cuda.get_device_capability(0) >= _FIRST_WITH_BF16
    fill_machine_defaults(options, gpus, has_bf16, launches=running is None)
    mesh = mesh_of(options, running)
    vars(options).update({"ranks": mesh.ranks} if options.mesh else options_for(mesh))
    if running is None:
        torch.set_num_threads(1)  # the ranks are forked from here, and a thread pool would not survive that

    from ruda_compile.cli.models import find_model
    from ruda_compile.cli.train.adapters import settle_adapter_options
    from ruda_compile.cli.train.job import TrainingJob
    from ruda_compile.cli.train.loop import train_rank
    from ruda_compile.cli.train.memory import out_of_memory_explained

    settle_adapter_options(options)
    if saved is None:
        _check_sources(options, out)
    source = find_model(options.model, options.task, labelled)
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
    job = TrainingJob(options, source, data, eval_data, out, saved)
    with out_of_memory_explained(options):
        job.prepare(reads_data=running is None)
        with job.interrupts.listening():
            if running is None:
                return launch(train_rank, options.ranks, job, disposable=True)[0]
            return join_torchrun(train_rank, job)


def _default_folder(options: argparse.Namespace) -> Path:
    source = options.adapter or options.model
    name = "small-moe" if source is None else Path(source).resolve().name
    folder = Path("out", re.sub(r"[^\w.-]", "-", name))
    return folder.with_name(f"{folder.name}-tuned") if _is_source(options, folder) else folder


def _check_sources(options: argparse.Namespace, out: RunFolder) -> None:
    if _is_source(options, out.path):
        raise UsageError(
            f"The result would replace the model in {out.path}, which the run starts from. Give --out "
            "another folder."
        )


def _is_source(options: argparse.Namespace, folder: Path) -> bool:
    sources = (name for name in (options.model, options.adapter) if name and os.path.isdir(name))
    return folder.exists() and any(map(folder.samefile, sources))
