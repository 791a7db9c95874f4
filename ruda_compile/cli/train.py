"""`ruda-compile train`: its options, and every check that can be made before ranks start."""

import argparse
import re
from pathlib import Path
from typing import Any

from ruda_compile.cli.documents import read_documents
from ruda_compile.cli.folders import OutputFolder
from ruda_compile.cli.options import add_step_options, batch_size_of, learning_rate, mesh_sizes, whole_number

BUILT_IN_TEXT = Path(__file__).with_name("ferry.txt")
_PRETRAINED_LR = 5e-5
_RANDOM_WEIGHTS_LR = 1e-3
_BUILT_IN_LR = 3e-3


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train a causal language model on a text",
        description="Train a causal language model, and write a folder that transformers loads. "
        "With no options, a small MoE learns a built-in text on 2 ranks. Under torchrun, joins the job.",
    )
    add_step_options(parser, default_target="auto")
    parser.add_argument(
        "--data",
        type=Path,
        default=BUILT_IN_TEXT,
        metavar="FILE",
        help="plain text, or JSON Lines with the field `text` (default: a built-in story)",
    )
    parser.add_argument("--encoding", help="of the data file (default: UTF-8, UTF-16 or UTF-32)")
    parser.add_argument(
        "--steps", type=whole_number(1), default=100, help="optimizer steps (default: %(default)s)"
    )
    parser.add_argument(
        "--lr",
        type=learning_rate,
        help=f"AdamW's learning rate (default: {_PRETRAINED_LR:g}; random weights: {_RANDOM_WEIGHTS_LR:g}; "
        f"built-in model: {_BUILT_IN_LR:g})",
    )
    parser.add_argument(
        "--seed",
        type=whole_number(0, 2**63 - 1),
        default=0,
        help="for random weights, the order of rows and dropout (default: %(default)s)",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="where the result goes (default: out/NAME)")
    parser.add_argument("--json", action="store_true", help="print one JSON object a step on standard output")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    if options.ranks is not None:
        mesh_sizes(options)  # fails before the slow imports
    documents = read_documents(options.data, options.encoding)
    out = OutputFolder(options.out or _default_folder(options.model), "--out")
    out.check()

    import torch

    from ruda_compile.runtime.launch import join_torchrun, launch, torchrun_ranks

    running = torchrun_ranks()
    data_ranks, expert_ranks = mesh_sizes(options, running)
    if running is None:
        torch.set_num_threads(1)  # the ranks are forked from here, and a thread pool would not survive that

    from ruda_compile.cli.models import find_model
    from ruda_compile.cli.training import TrainingJob, train_rank

    source = find_model(options.model)
    untrained_lr = _BUILT_IN_LR if options.model is None else _RANDOM_WEIGHTS_LR
    default_lr = _PRETRAINED_LR if source.pretrained else untrained_lr
    job = TrainingJob(
        source=source,
        documents=documents,
        data_ranks=data_ranks,
        expert_ranks=expert_ranks,
        target=options.target,
        precision=options.precision,
        steps=options.steps,
        batch_size=batch_size_of(options),
        seq_len=options.seq_len,
        lr=default_lr if options.lr is None else options.lr,
        seed=options.seed,
        out=out,
        json=options.json,
    )
    del documents
    job.prepare()
    if running is None:
        launch(train_rank, data_ranks * expert_ranks, job, disposable=True)
    else:
        join_torchrun(train_rank, job)


def _default_folder(model: str | None) -> Path:
    name = "small-moe" if model is None else Path(model).resolve().name
    return Path("out", re.sub(r"[^\w.-]", "-", name))
