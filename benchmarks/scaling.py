"""Shows how ruda-compile's costs grow with rows, packing, depth, the size of the logits and ranks."""

import argparse
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from benchmarks.jobs import RUDA, Job, JobError, Setup
from benchmarks.results import Row, describe_machine
from benchmarks.workloads import WORKLOADS, Workload

_TIMED_STEPS = 3
_DOCUMENTS = 16
_MIB = 2**20
_FP32_BYTES = 4


def rows_against_time(workload: Workload) -> Row:
    few, many = replace(workload, rows=1), replace(workload, rows=10)
    seconds, _ = _take_turns(few, many)
    return {
        "tokens_per_rank": [few.tokens, many.tokens],
        "step_seconds": seconds,
        "ratio": seconds[1] / seconds[0],
        "summary": f"step time, {few.tokens:,} -> {many.tokens:,} tokens a rank: {_change(seconds, 's')}",
    }


def packing_against_time(workload: Workload) -> Row:
    batch = replace(workload, rows=_DOCUMENTS)
    seconds, losses = _take_turns(batch, replace(batch, packed=True))
    if not math.isclose(*losses, rel_tol=1e-3):
        raise JobError(f"the packed row reached a loss of {losses[1]}, and the batch {losses[0]}")
    return {
        "documents": _DOCUMENTS,
        "document_tokens": batch.length,
        "step_seconds": seconds,
        "ratio": seconds[1] / seconds[0],
        "summary": f"step time, {_DOCUMENTS} documents of {batch.length:,} tokens as a batch -> as one "
        f"packed row: {_change(seconds, 's')}",
    }


def depth_against_compile_time(workload: Workload) -> Row:
    depths = [3, 30]
    seconds = []
    for depth in depths:
        setup = Setup(replace(workload.with_config(num_hidden_layers=depth), rows=1))
        with tempfile.TemporaryDirectory() as cache, Job(RUDA, setup, Path(cache)) as job:
            first, second = job.step(), job.step()
            # Work that is put off until the first step is compile time too.
            put_off = max(0.0, first.seconds - second.seconds)
            seconds.append(max(facts["compile_seconds"] for facts in job.ask("facts")) + put_off)
    return {
        "layers": depths,
        "compile_seconds": seconds,
        "ratio": seconds[1] / seconds[0],
        "summary": f"compile time, cold cache, {depths[0]} -> {depths[1]} layers: {_change(seconds, 's')}",
    }


def logits_against_memory(workload: Workload) -> Row:
    """Memory that grows with tokens alone, or with the vocabulary alone, cancels in the second difference."""
    narrow = WORKLOADS["toy"].with_config(num_hidden_layers=1)
    rows = [workload.rows, 4 * workload.rows]
    vocabularies = [workload.config["vocab_size"], 4 * workload.config["vocab_size"]]
    peaks = [
        [
            _peak_bytes(replace(narrow.with_config(vocab_size=size), rows=count, length=workload.length))
            for size in vocabularies
        ]
        for count in rows
    ]
    tokens = [count * workload.length for count in rows]
    growth = peaks[1][1] - peaks[1][0] - peaks[0][1] + peaks[0][0]
    logits_growth = (tokens[1] - tokens[0]) * (vocabularies[1] - vocabularies[0]) * _FP32_BYTES
    return {
        "tokens_per_rank": tokens,
        "vocabularies": vocabularies,
        "peak_step_bytes": peaks,
        "ratio": growth / logits_growth,
        "summary": f"memory that grows with tokens x vocabulary, up to {tokens[1]:,} x {vocabularies[1]:,}: "
        f"{growth / _MIB:,.0f} MiB, where one copy of the logits adds {logits_growth / _MIB:,.0f} MiB",
    }


def ranks_against_state(workload: Workload) -> Row:
    counts = [2, 4]
    sizes = []
    for ranks in counts:
        with Job(RUDA, Setup(replace(workload, rows=1), ranks=ranks)) as job:
            job.step()
            sizes.append(max(job.ask("state_bytes")))
    mebibytes = [size / _MIB for size in sizes]
    return {
        "ranks": counts,
        "state_bytes_per_rank": sizes,
        "ratio": sizes[1] / sizes[0],
        "summary": f"weights, gradients and AdamW state a rank, 2 -> 4 ranks: {_change(mebibytes, 'MiB')}",
    }


def _take_turns(first: Workload, second: Workload) -> tuple[list[float], list[float]]:
    """Each workload's median step time, and its last loss."""
    with Job(RUDA, Setup(first)) as one, Job(RUDA, Setup(second)) as other:
        turns = [[job.step() for job in (one, other)] for _ in range(1 + _TIMED_STEPS)]
    columns = zip(*turns[1:], strict=True)
    seconds = [statistics.median(step.seconds for step in column) for column in columns]
    return seconds, [step.loss for step in turns[-1]]


def _peak_bytes(workload: Workload) -> int:
    with Job(RUDA, Setup(workload)) as job:
        job.step()
        job.ask("reset_peak")
        job.step()
        return max(peak["steps"] for peak in job.ask("peaks"))


def _change(values: Sequence[float], unit: str) -> str:
    return f"{values[0]:,.2f} -> {values[1]:,.2f} {unit} ({values[1] / values[0]:.2f}x)"


MEASURES: dict[str, Callable[[Workload], Row]] = {
    "rows": rows_against_time,
    "packing": packing_against_time,
    "depth": depth_against_compile_time,
    "logits": logits_against_memory,
    "state": ranks_against_state,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument(
        "--workload", choices=WORKLOADS, default="head-heavy-moe", help="default: %(default)s"
    )
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=list(MEASURES), help="default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args(arguments)
    rows = []
    for measure in options.measure:
        try:
            row = MEASURES[measure](WORKLOADS[options.workload])
        except JobError as error:
            print(f"{measure} failed: {error}", file=sys.stderr)
            return 1
        print(row["summary"], flush=True)
        rows.append({"workload": options.workload, "measure": measure, **row})
        if options.json is not None:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.write_text(
                json.dumps({"machine": describe_machine(), "rows": rows}, indent=2) + "\n"
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
