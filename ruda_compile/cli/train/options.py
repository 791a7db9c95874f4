"""The options of `ruda-compile train`, and their defaults."""

import argparse
import math
from datetime import date
from pathlib import Path

from ruda_compile.cli.data.fields import ROLES, field_option
from ruda_compile.cli.options import (
    add_mesh_option,
    add_step_options,
    batch_size_of,
    fixed_ranks,
    flag_of,
    not_negative,
    positive,
    whole_number,
)
from ruda_compile.cli.tasks import TASKS
from ruda_compile.errors import UsageError

_PRETRAINED_LR = 5e-5
_LORA_LR = 2e-4
_RANDOM_WEIGHTS_LR = 1e-3
_BUILT_IN_LR = 3e-3
_EPOCHS, _STORY_STEPS = 3, 100
WARMUP_SHARE = 0.05
# The parser leaves every option None, so that a resumed run can tell which ones were given.
_DEFAULTS = {
    "target": "auto",
    "eval_data": [],
    "field": [],
    "ignore_field": [],
    "pack": False,
    "seed": 0,
    "schedule": "cosine",
    "clip": 1.0,
    "weight_decay": 0.01,
    "decay_all": False,
    "eval_every": 0,
    "save_every": 100,
    "keep_checkpoints": 2,
    "export_best": False,
    "export_dtype": "source",
    "merge": False,
    "timeout": 1800,
}
_NEEDS = {
    "eval_every": "eval_data",
    "export_best": "eval_data",
    **dict.fromkeys(("lora_alpha", "lora_dropout", "lora_targets"), "lora"),
}


def add_train_options(parser: argparse.ArgumentParser) -> None:
    add_step_options(parser, default_target="auto", trains=True)
    add_mesh_option(parser)
    parser.set_defaults(target=None, precision=None, date=None)
    parser.add_argument("--task", choices=TASKS, help="what to learn (default: what model and data suggest)")
    parser.add_argument(
        "--timeout", type=whole_number(1), metavar="SECONDS", help="for a rank that stalls (default: 1800)"
    )
    add_memory_options(parser)
    _add_data_options(parser.add_argument_group("data"))
    _add_optimizer_options(parser.add_argument_group("optimizer"))
    adapters = parser.add_argument_group("adapters")
    add_adapter_options(adapters)
    adapters.add_argument(
        "--merge", action=argparse.BooleanOptionalAction, help="save a whole model, and not the adapter alone"
    )
    _add_output_options(parser.add_argument_group("output"))


def add_memory_options(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--memory-budget",
        type=not_negative,
        metavar="GIB",
        help="for each rank; steps recompute to fit into it, and keep weights gathered in what is left",
    )
    group.add_argument(
        "--micro-batch-size",
        type=whole_number(1),
        metavar="ROWS",
        help="rows that a rank runs at once; changes memory, not the result (default: as many as fit)",
    )


def _add_data_options(group: argparse._ActionsContainer) -> None:
    for name, text in {
        "--data": "files, folders or hub names: text, or JSON Lines, JSON, CSV, TSV, Parquet or Arrow with "
        "the fields text, prompt and completion, messages, source and target, or text and label (default: "
        "a built-in story)",
        "--eval-data": "records on which to report the loss: before the first step, and at each checkpoint",
    }.items():
        group.add_argument(name, help=text, nargs="+", action="extend", metavar="DATA")
    group.add_argument("--eval-every", type=whole_number(0), metavar="STEPS", help="evaluate this often too")
    group.add_argument(
        "--field",
        type=field_option,
        action="append",
        metavar="ROLE=NAME",
        help=f"use another field as one of: {', '.join(ROLES)}",
    )
    group.add_argument("--ignore-field", action="append", metavar="NAME", help="leave this field out")
    group.add_argument("--chat-template", metavar="FILE", help="a Jinja file to use in place of the model's")
    group.add_argument("--encoding", help="of the data files that are not UTF-8, UTF-16 or UTF-32")
    group.add_argument(
        "--pack", action="store_true", default=None, help="fill each row with several records, kept apart"
    )
    group.add_argument(
        "--seed",
        type=whole_number(0, 2**63 - 1),
        help="for random weights, the order of rows and dropout (default: 0)",
    )


def _add_optimizer_options(group: argparse._ActionsContainer) -> None:
    length = group.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=positive, help=f"passes over the data (default: {_EPOCHS})")
    length.add_argument(
        "--steps",
        type=whole_number(1),
        help=f"optimizer steps in all (default without --data: {_STORY_STEPS})",
    )
    group.add_argument(
        "--lr",
        type=not_negative,
        help=f"AdamW's highest learning rate (default: {_PRETRAINED_LR:g}; with --lora: {_LORA_LR:g}; "
        f"random weights: {_RANDOM_WEIGHTS_LR:g}; built-in model: {_BUILT_IN_LR:g})",
    )
    group.add_argument(
        "--schedule",
        choices=("constant", "linear", "cosine"),
        help="how the learning rate falls towards 0 after the warm-up (default: cosine)",
    )
    group.add_argument(
        "--warmup",
        type=whole_number(0),
        metavar="STEPS",
        help=f"rise to --lr (default: {WARMUP_SHARE:.0%}% of the steps)",
    )
    group.add_argument(
        "--clip",
        type=not_negative,
        metavar="NORM",
        help="clip the gradients' global norm; 0: off (default: 1)",
    )
    group.add_argument("--weight-decay", type=not_negative, metavar="RATE", help="AdamW's (default: 0.01)")
    group.add_argument("--decay-all", action="store_true", default=None, help="decay norms and biases too")


def add_adapter_options(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--lora", type=whole_number(1), metavar="RANK", help="train only adapters of this rank"
    )
    group.add_argument("--lora-alpha", type=positive, metavar="ALPHA", help="(default: twice the rank)")
    group.add_argument("--lora-dropout", type=not_negative, metavar="CHANCE", help="(default: 0)")
    group.add_argument(
        "--lora-targets",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="ends of the names of layers, such as q_proj or experts (default: linear layers and experts)",
    )
    group.add_argument("--adapter", metavar="DIR", help="go on training this saved adapter")
    group.add_argument("--quantize", choices=("nf4",), help="keep the linear layers frozen, in 4 bits")


def _add_output_options(group: argparse._ActionsContainer) -> None:
    group.add_argument("--out", type=Path, metavar="DIR", help="where the result goes (default: out/NAME)")
    start = group.add_mutually_exclusive_group()
    start.add_argument(
        "--resume",
        action="store_true",
        help="continue the run in --out, with its options unless given; start one if there is none",
    )
    start.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    group.add_argument(
        "--save-every",
        type=whole_number(0),
        metavar="STEPS",
        help="write a checkpoint this often and at the end; 0: only if interrupted (default: 100)",
    )
    group.add_argument(
        "--keep-checkpoints", type=whole_number(1), metavar="N", help="the last N, and the best (default: 2)"
    )
    group.add_argument(
        "--export-best",
        action=argparse.BooleanOptionalAction,
        help="the result is the checkpoint with the lowest evaluation loss, and not the last step",
    )
    group.add_argument(
        "--export-dtype",
        choices=("source", "fp32", "bf16", "fp16"),
        help="of the result (default: source, which is that of the first weights; fp32 for an adapter)",
    )
    group.add_argument("--json", action="store_true", help="print one JSON object a step on standard output")


def fill_defaults(options: argparse.Namespace) -> None:
    """Those that need nothing but the options."""
    vars(options).update({name: value for name, value in _DEFAULTS.items() if vars(options)[name] is None})
    options.date = options.date or date.today().isoformat()
    if options.steps is None and options.epochs is None:
        options.steps, options.epochs = (None, _EPOCHS) if options.data else (_STORY_STEPS, None)
    for name, needed in _NEEDS.items():
        if vars(options)[name] and not vars(options)[needed]:
            raise UsageError(f"{flag_of(name)} has no effect alone. Give {flag_of(needed)} too.")
    if options.export_best and not options.save_every:
        raise UsageError("--export-best chooses among checkpoints. Leave --save-every 0 out.")
    if (options.lora_dropout or 0) >= 1:
        raise UsageError(f"--lora-dropout is {options.lora_dropout:g}. Give a chance below 1.")


def budget_of(options: argparse.Namespace) -> int | None:
    return None if options.memory_budget is None else int(options.memory_budget * 2**30)


def usable_gpus(options: argparse.Namespace) -> int:
    import torch

    return 0 if options.target == "cpu" else torch.cuda.device_count()


def fill_machine_defaults(options: argparse.Namespace, gpus: int, has_bf16: bool, launches: bool) -> None:
    """Unless the command `launches` the ranks, their number is given."""
    batch_size, fixed = batch_size_of(options), fixed_ranks(options)
    if gpus and launches and options.ranks is None:
        options.ranks = max(gpus - gpus % fixed, fixed)
        batch_size = options.batch_size or max(batch_size, options.ranks)
    options.batch_size = batch_size
    options.precision = options.precision or ("bf16" if gpus and has_bf16 else "fp32")


def default_learning_rate(options: argparse.Namespace, pretrained: bool) -> float:
    if pretrained:
        return _LORA_LR if options.lora or options.adapter else _PRETRAINED_LR
    return _BUILT_IN_LR if options.model is None else _RANDOM_WEIGHTS_LR


def learning_rate_at(step: int, options: argparse.Namespace) -> float:
    """Counting from 1. No step has a rate of 0: the warm-up starts above it, and the fall ends above it."""
    peak: float = options.lr
    if step <= options.warmup:
        return peak * step / int(options.warmup)
    done = (step - 1 - options.warmup) / (options.steps - options.warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * float(shares[options.schedule])
