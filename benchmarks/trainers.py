"""Times TRL's SFTTrainer and DPOTrainer under FSDP2, and ours, on two CPU ranks in the same run.

Both get the same script and arguments. As in `benchmarks.step`, they take turns step by step, and the peer's
speed is measured with an allocator that keeps freed memory, and its memory with the default one.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.jobs import DEFAULT_ALLOCATOR, EAGER, RUDA, Job, Setup
from benchmarks.results import describe_machine
from benchmarks.workloads import WORKLOADS
from ruda_compile.cli.options import whole_number

LEAST_SPEEDUP, MOST_MEMORY, LOSS_TOLERANCE = 1.5, 0.7, 1e-3
_ANSWERS = {"SFT": ("completion",), "DPO": ("chosen", "rejected")}
_PROMPT_SHARE = 1 / 4


@dataclass(frozen=True, kw_only=True)
class TrainerSetup(Setup):
    method: str
    folder: Path
    checkpointing: bool

    @property
    def samples(self) -> int:
        """On each rank. A pair has two of the workload's sequences."""
        return max(self.workload.rows // len(_ANSWERS[self.method]), 1)


def compare(
    method: str, workload: str, steps: int | None = None, checkpointing: bool = True
) -> dict[str, Any]:
    """One JSON-ready result. Activation checkpointing is TRL's default."""
    chosen = replace(WORKLOADS[workload], steps=steps or WORKLOADS[workload].steps)
    with tempfile.TemporaryDirectory(prefix="ruda-bench-") as folder:
        setup = TrainerSetup(chosen, method=method, folder=Path(folder), checkpointing=checkpointing)
        _write_inputs(setup)
        # The optimizer's state appears in the first step, so memory is at its peak from the second on.
        rows = _take_turns(setup, [DEFAULT_ALLOCATOR], 1) | _take_turns(setup, [RUDA, EAGER], chosen.steps)
    ours, peer = rows[RUDA], rows[EAGER]
    return {
        "method": method,
        "workload": workload,
        "checkpointing": checkpointing,
        "systems": rows,
        "speedup": peer["step_seconds"] / ours["step_seconds"],
        "memory": ours["peak_step_bytes"] / rows[DEFAULT_ALLOCATOR]["peak_step_bytes"],
        "process_memory": ours["peak_process_bytes"] / rows[DEFAULT_ALLOCATOR]["peak_process_bytes"],
        "loss_gap": max(abs(own - other) for own, other in zip(ours["losses"], peer["losses"], strict=True)),
    }


def _write_inputs(setup: TrainerSetup) -> None:
    """A random model, a tokenizer with a word for each token, and texts of the workload's length."""
    import torch
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from benchmarks.systems import build_model

    workload, folder, draw = setup.workload, setup.folder, random.Random(0)
    build_model(workload, torch.device("cpu"), setup.experts).save_pretrained(folder / "model")
    words = ["<eos>", *(f"w{index}" for index in range(1, workload.config["vocab_size"]))]
    splitter = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
    splitter.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token=words[0]).save_pretrained(folder / "model")
    prompt = int(workload.length * _PROMPT_SHARE)
    lengths = {"prompt": prompt} | dict.fromkeys(_ANSWERS[setup.method], workload.length - prompt - 1)
    samples = [
        {column: " " + " ".join(draw.choices(words[1:], k=length)) for column, length in lengths.items()}
        for _ in range((workload.steps + 2) * setup.samples * setup.ranks)
    ]
    Dataset.from_list(samples).save_to_disk(folder / "data")


def _take_turns(setup: TrainerSetup, systems: Sequence[str], steps: int) -> dict[str, dict[str, Any]]:
    with ExitStack() as stack:
        jobs, done = {}, {}
        for system in systems:
            print(f"{setup.method}: starting {system}", file=sys.stderr)
            jobs[system] = stack.enter_context(Job(system, setup, worker="benchmarks.trainer_worker"))
            done[system] = [jobs[system].step()]
            jobs[system].ask("reset_peak")
        for _ in range(steps):
            for system, job in jobs.items():
                done[system].append(job.step())
        peaks = {system: job.ask("peaks") for system, job in jobs.items()}
    return {
        system: {
            "step_seconds": statistics.median(step.seconds for step in done[system][1:]),
            "losses": [step.loss for step in done[system]],
            "peak_step_bytes": max(rank["steps"] for rank in peaks[system]),
            "peak_process_bytes": max(rank["process"] for rank in peaks[system]),
        }
        for system in systems
    }


def format_result(result: dict[str, Any]) -> str:
    lines = [f"{result['method']} on {result['workload']}", f"{'system':22}step ms  steps MiB  process MiB"]
    for system, row in result["systems"].items():
        steps, process = (row[f"peak_{kind}_bytes"] / 2**20 for kind in ("step", "process"))
        lines.append(f"{system:20}{row['step_seconds'] * 1e3:9,.0f}{steps:11,.0f}{process:13,.0f}")
    return "\n".join(
        [
            *lines,
            f"{result['speedup']:6.2f}x  speed against {EAGER} (target: {LEAST_SPEEDUP})",
            f"{result['memory']:6.2f}x  peak memory in the steps against {DEFAULT_ALLOCATOR} "
            f"(target: {MOST_MEMORY})",
            f"{result['process_memory']:6.2f}x  peak memory of the process against {DEFAULT_ALLOCATOR}",
            f"Largest difference in loss: {result['loss_gap']:.1e}",
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=list(_ANSWERS), default=list(_ANSWERS))
    parser.add_argument("--workload", choices=list(WORKLOADS), default="dense")
    parser.add_argument("--steps", type=whole_number(1), help="timed steps; by default the workload's")
    parser.add_argument("--no-checkpointing", action="store_true", help="turn activation checkpointing off")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options, results = parser.parse_args(), []
    for method in options.methods:
        results.append(compare(method, options.workload, options.steps, not options.no_checkpointing))
        print(format_result(results[-1]), flush=True)
    if options.json:
        options.json.write_text(json.dumps({"machine": describe_machine(), "results": results}, indent=1))
    return any(result["loss_gap"] > LOSS_TOLERANCE for result in results)


if __name__ == "__main__":
    # The ranks unpickle their setup, and have no such class in their own `__main__`.
    from benchmarks import trainers

    sys.exit(trainers.main())
