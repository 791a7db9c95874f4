"""The job that `train` would run with the same options."""

import argparse
import shlex
from collections.abc import Callable

import torch

import ruda_compile as rc
from ruda_compile.cli.models import find_model, task_of
from ruda_compile.cli.options import flag_of, options_for
from ruda_compile.cli.steps import example_batch
from ruda_compile.cli.tasks import DPO, model_task
from ruda_compile.cli.train.adapters import settle_adapter_options, with_lora, with_saved_adapter
from ruda_compile.mesh import SCHEDULES
from ruda_compile.objectives.preferences import REFERENCE_LOG_PROBS, SIDES
from ruda_compile.planning.choices import Candidate

_SHARED = (
    *("model", "task", "adapter", "lora", "lora_alpha", "lora_dropout", "lora_targets", "quantize"),
    *("precision", "memory_budget"),
)


def weightless_model(options: argparse.Namespace) -> torch.nn.Module:
    settle_adapter_options(options)
    # Frozen weights keep their dtype.
    narrow = (options.lora or options.adapter) and options.precision == "bf16"
    source = find_model(options.model, model_task(options.task))
    model = source.build(weights=False, dtype=torch.bfloat16 if narrow else torch.float32)[0]
    options.task = options.task or task_of(model)
    if options.adapter:
        model = with_saved_adapter(model, options.adapter)
    elif options.lora:
        model = with_lora(model, options)
    return rc.quantize(model, options.quantize) if options.quantize else model


def job_batch(model: torch.nn.Module, task: str, rows: int, length: int) -> dict[str, torch.Tensor]:
    batch = example_batch(model, rows, length)
    if task != DPO:
        return batch
    pairs = {f"{side}_{kind}": batch["labels"].clone() for side in SIDES for kind in ("ids", "labels")}
    return pairs | {REFERENCE_LOG_PROBS: torch.zeros(rows, len(SIDES))}


def train_command(options: argparse.Namespace) -> Callable[[Candidate, int], str]:
    """Gives the command for a candidate and a length. It repeats the options as they are now."""
    typed = {name: vars(options)[name] for name in _SHARED}

    def command(candidate: Candidate, length: int) -> str:
        mesh = {
            name: own for name, own in options_for(candidate.mesh).items() if own not in (1, SCHEDULES[0])
        }
        # The built-in model has an expert axis by default.
        mesh |= {"ranks": candidate.mesh.ranks} | (
            {} if typed["model"] else {"expert_parallel": candidate.mesh.expert}
        )
        sizes = {"batch_size": candidate.samples, "micro_batch_size": candidate.rows, "seq_len": length}
        words = ["ruda-compile", "train"]
        for name, value in (typed | mesh | sizes).items():
            if value is not None:
                words += [flag_of(name), *map(str, value if isinstance(value, list) else [value])]
        return shlex.join(words)

    return command
