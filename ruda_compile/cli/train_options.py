"""The options of `ruda-compile train`, and their defaults."""

import argparse
import math
from pathlib import Path

from ruda_compile.cli.data.fields import ROLES, field_option
from ruda_compile.cli.options import add_step_options, batch_size_of, not_negative, whole_number
from ruda_compile.cli.tasks import TASKS

_PRETRAINED_LR = 5e-5
_LORA_LR = 2e-4
_RANDOM_WEIGHTS_LR = 1e-3
_BUILT_IN_LR = 3e-3
# The parser leaves every option None, so that a resumed run can tell which ones were given.
_DEFAULTS = {
    "target": "auto",
    "precision": "fp32",
    "eval_data": [],
    "field": [],
    "pack": False,
    "steps": 100,
    "seed": 0,
    "schedule": "constant",
    "warmup": 0,
    "clip": 0.0,
    "weight_decay": 0.01,
    "eval_every": 0,
    "save_every": 100,
    "merge": False,
    "timeout": 1800,
}


def add_train_options(parser: argparse.ArgumentParser) -> None:
    add_step_options(parser, default_target="auto")
    parser.set_defaults(target=None, precision=None)
    parser.add_argument("--task", choices=TASKS, help="what to learn (default: what model and data suggest)")
    parser.add_argument(
        "--lora", type=whole_number(1), metavar="RANK", help="train only adapters of this rank"
    )
    parser.add_argument("--quantize", choices=("nf4",), help="keep the linear layers frozen, in 4 bits")
    parser.add_argument(
        "--timeout", type=whole_number(1), metavar="SECONDS", help="for a rank that stalls (default: 1800)"
    )
    parser.add_argument(
        "--memory-budget",
        type=not_negative,
        metavar="GIB",
        help="for each rank; steps recompute to fit into it",
    )
    _add_data_options(parser.add_argument_group("data"))
    _add_optimizer_options(parser.add_argument_group("optimizer"))
    output = parser.add_argument_group("output")
    output.add_argument("--out", type=Path, metavar="DIR", help="where the result goes (default: out/NAME)")
    output.add_argument(
        "--merge", action=argparse.BooleanOptionalAction, help="save a whole model, and not the adapter alone"
    )
    output.add_argument(
        "--save-every",
        type=whole_number(0),
        metavar="STEPS",
        help="write a checkpoint this often and at the end; 0: only if interrupted (default: 100)",
    )
    output.add_argument(
        "--resume", action="store_true", help="continue the run in --out, with its options unless given"
    )
    output.add_argument("--json", action="store_true", help="print one JSON object a step on standard output")


def _add_data_options(group: argparse._ActionsContainer) -> None:
    files = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE"}
    for name, text in {
        "--data": "text, or JSON Lines, JSON, CSV, TSV or Parquet with the fields text, prompt and "
        "completion, messages, source and target, or text and label (default: a built-in story)",
        "--eval-data": "records on which to report the loss, after the last step",
    }.items():
        group.add_argument(name, help=text, **files)  # type: ignore[arg-type]
    group.add_argument("--eval-every", type=whole_number(0), metavar="STEPS", help="evaluate this often too")
    group.add_argument(
        "--field",
        type=field_option,
        action="append",
        metavar="ROLE=NAME",
        help=f"use another field as one of: {', '.join(ROLES)}",
    )
    group.add_argument("--encoding", help="of the data files (default: UTF-8, UTF-16 or UTF-32)")
    group.add_argument(
        "--pack", action="store_true", default=None, help="fill each row with several records, kept apart"
    )
    group.add_argument(
        "--micro-batch-size",
        type=whole_number(1),
        metavar="ROWS",
        help="rows that a rank runs at once; changes memory, not the result (default: all of its own)",
    )
    group.add_argument(
        "--seed",
        type=whole_number(0, 2**63 - 1),
        help="for random weights, the order of rows and dropout (default: 0)",
    )


def _add_optimizer_options(group: argparse._ActionsContainer) -> None:
    group.add_argument("--steps", type=whole_number(1), help="optimizer steps in all (default: 100)")
    group.add_argument(
        "--lr",
        type=not_negative,
        help=f"AdamW's highest learning rate (default: {_PRETRAINED_LR:g}; with --lora: {_LORA_LR:g}; "
        f"random weights: {_RANDOM_WEIGHTS_LR:g}; built-in model: {_BUILT_IN_LR:g})",
    )
    group.add_argument(
        "--schedule",
        choices=("constant", "linear", "cosine"),
        help="how the learning rate falls towards 0 after the warm-up (default: constant)",
    )
    group.add_argument("--warmup", type=whole_number(0), metavar="STEPS", help="rise to --lr (default: 0)")
    group.add_argument(
        "--clip", type=not_negative, metavar="NORM", help="clip the gradients' global norm (default: 0, off)"
    )
    group.add_argument("--weight-decay", type=not_negative, metavar="RATE", help="AdamW's (default: 0.01)")


def fill_defaults(options: argparse.Namespace) -> None:
    vars(options).update({name: value for name, value in _DEFAULTS.items() if vars(options)[name] is None})
    options.batch_size = batch_size_of(options)


def default_learning_rate(options: argparse.Namespace, pretrained: bool) -> float:
    if pretrained:
        return _LORA_LR if options.lora else _PRETRAINED_LR
    return _BUILT_IN_LR if options.model is None else _RANDOM_WEIGHTS_LR


def learning_rate_at(step: int, options: argparse.Namespace) -> float:
    """Counting from 1. No step has a rate of 0: the warm-up starts above it, and the fall ends above it."""
    peak: float = options.lr
    if step <= options.warmup:
        return peak * step / int(options.warmup)
    done = (step - 1 - options.warmup) / (options.steps - options.warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * float(shares[options.schedule])
