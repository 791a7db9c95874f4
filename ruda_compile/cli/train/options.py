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
    share,
    whole_number,
)
from ruda_compile.cli.tasks import DPO, TASKS
from ruda_compile.cli.train.trackers import TRACKERS
from ruda_compile.errors import UsageError

_PRETRAINED_LR = 5e-5
_LORA_LR = 2e-4
_DPO_LR, _DPO_LORA_LR, _BETA = 1e-6, 1e-5, 0.1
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
    "optimizer": "adamw",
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
    "report_to": [],
}
RIVALS = (("epochs", "steps"), ("resume", "overwrite"), ("eval_data", "eval_split"))
_NEEDS = {
    **dict.fromkeys(("eval_every", "export_best"), ("eval_data", "eval_split")),
    **dict.fromkeys(("lora_alpha", "lora_dropout", "lora_targets"), ("lora",)),
}


def add_train_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="options as YAML, JSON or TOML; the command line wins"
    )
    add_step_options(parser, default_target="auto", trains=True)
    add_mesh_option(parser)
    parser.set_defaults(target=None, precision=None, date=None)
    parser.add_argument(
        "--task", choices=(*TASKS, DPO), help="what to learn (default: what model and data suggest)"
    )
    parser.add_argument(
        "--beta", type=positive, help=f"for dpo; a higher one stays closer to --model (default: {_BETA})"
    )
    parser.add_argument(
        "--timeout", type=whole_number(1), metavar="SECONDS", help="for a rank that stalls (default: 1800)"
    )
    add_memory_options(parser)
    _add_data_options(parser.add_argument_group("data"))
    _add_optimizer_options(parser.add_argument_group("optimizer"))
    add_adapter_options(parser.add_argument_group("adapters"))
    _add_output_options(parser.add_argument_group("output"))


def train_actions() -> list[argparse.Action]:
    add_train_options(parser := argparse.ArgumentParser(add_help=False))
    return parser._actions


def leave_out_the_rest(parser: argparse.ArgumentParser) -> None:
    """For a command that has some of these options, and builds a job that reads them all."""
    left_out = {action.dest: action.default for action in train_actions()}
    parser.set_defaults(**left_out, date=None)


def add_checkpoint_options(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        nargs=None if required else "?",
        metavar="RUN",
        help="a run's folder, for its newest checkpoint, or a checkpoint such as RUN/checkpoint-200",
    )
    parser.add_argument(
        "--adapter", metavar="DIR", help="an adapter on --model, or the one that RUN began from"
    )
    parser.add_argument(
        "--train-data",
        dest="data",
        nargs="+",
        metavar="DATA",
        help="where the run's --data is now, if it is asked for",
    )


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
        "the fields text, prompt and completion, messages, source and target, text and label, or chosen "
        "and rejected (default: a built-in story)",
        "--eval-data": "records on which to report the loss: before the first step, and at each checkpoint",
    }.items():
        group.add_argument(name, help=text, nargs="+", action="extend", metavar="DATA")
    group.add_argument(
        "--eval-split",
        type=share,
        metavar="SHARE",
        help="evaluate on this share of --data, and do not learn it",
    )
    group.add_argument("--eval-every", type=whole_number(0), metavar="STEPS", help="evaluate this often too")
    add_format_options(group)
    group.add_argument(
        "--seed",
        type=whole_number(0, 2**63 - 1),
        help="for random weights, the order of rows and dropout (default: 0)",
    )


def add_format_options(group: argparse._ActionsContainer) -> None:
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
        "--pack", action=argparse.BooleanOptionalAction, help="fill each row with several records, kept apart"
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
        "--optimizer",
        choices=("adamw", "muon"),
        help="muon leaves embeddings, heads and vectors to AdamW, and takes the same --lr (default: adamw)",
    )
    group.add_argument(
        "--lr",
        type=not_negative,
        help=f"the highest learning rate (default: {_PRETRAINED_LR:g}; with --lora: {_LORA_LR:g}; "
        f"random weights: {_RANDOM_WEIGHTS_LR:g}; built-in model: {_BUILT_IN_LR:g}; dpo: {_DPO_LR:g}, with "
        f"--lora {_DPO_LORA_LR:g})",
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
    group.add_argument("--weight-decay", type=not_negative, metavar="RATE", help="decoupled (default: 0.01)")
    group.add_argument(
        "--decay-all", action=argparse.BooleanOptionalAction, help="decay norms and biases too"
    )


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
    add_export_options(group)
    group.add_argument("--json", action="store_true", help="print one JSON object a step on standard output")
    group.add_argument(
        "--report-to",
        nargs="+",
        action="extend",
        choices=(*TRACKERS, "none"),
        help="chart each step there too (default: none)",
    )
    group.add_argument(
        "--peak-tflops",
        type=positive,
        metavar="TFLOPS",
        help="of one rank's device, for MFU (default: published, or else measured)",
    )


def add_export_options(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--merge", action=argparse.BooleanOptionalAction, help="save a whole model, and not the adapter alone"
    )
    group.add_argument(
        "--export-dtype",
        choices=("source", "fp32", "bf16", "fp16"),
        help="of the result (default: source, which is that of the first weights; fp32 for an adapter)",
    )


def fill_defaults(options: argparse.Namespace) -> None:
    """Those that need nothing but the options."""
    vars(options).update({name: value for name, value in _DEFAULTS.items() if vars(options)[name] is None})
    options.date = options.date or date.today().isoformat()
    if options.steps is None and options.epochs is None:
        options.steps, options.epochs = (None, _EPOCHS) if options.data else (_STORY_STEPS, None)
    for name, needed in _NEEDS.items():
        if vars(options)[name] and not any(vars(options)[each] for each in needed):
            raise UsageError(
                f"{flag_of(name)} has no effect alone. Give {' or '.join(map(flag_of, needed))} too."
            )
    if options.eval_data and options.eval_split:
        raise UsageError("--eval-data and --eval-split both say what to evaluate. Leave one out.")
    options.report_to = [] if "none" in options.report_to else sorted({*options.report_to})
    _fill_dpo_defaults(options)
    if options.export_best and not options.save_every:
        raise UsageError("--export-best chooses among checkpoints. Leave --save-every 0 out.")
    if (options.lora_dropout or 0) >= 1:
        raise UsageError(f"--lora-dropout is {options.lora_dropout:g}. Give a chance below 1.")


def _fill_dpo_defaults(options: argparse.Namespace) -> None:
    if options.task != DPO:
        if options.beta is not None:
            raise UsageError("--beta has no effect alone. Give --task dpo too.")
        return
    options.beta = options.beta or _BETA
    if not options.data:
        raise UsageError("--task dpo needs --data, with the fields `chosen` and `rejected`.")
    if options.pack:
        raise UsageError("--task dpo gives each answer a sequence of its own. Leave --pack out.")
    if options.lora_dropout:
        raise UsageError("--task dpo runs without dropout, as its reference does. Leave --lora-dropout out.")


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
        whole, adapter = (_DPO_LR, _DPO_LORA_LR) if options.task == DPO else (_PRETRAINED_LR, _LORA_LR)
        return adapter if options.lora or options.adapter else whole
    return _BUILT_IN_LR if options.model is None else _RANDOM_WEIGHTS_LR


def learning_rate_at(step: int, options: argparse.Namespace) -> float:
    """Counting from 1. No step has a rate of 0: the warm-up starts above it, and the fall ends above it."""
    peak: float = options.lr
    if step <= options.warmup:
        return peak * step / int(options.warmup)
    done = (step - 1 - options.warmup) / (options.steps - options.warmup)
    shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return peak * float(shares[options.schedule])
