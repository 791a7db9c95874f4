"""Times a training step on ruda-compile and on its FSDP2 peers, in the same run."""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.jobs import (
    COMPILED,
    DEFAULT_ALLOCATOR,
    EAGER,
    GEMM,
    LIGER,
    RUDA,
    TENSOR_PARALLEL,
    Job,
    JobError,
    Setup,
)
from benchmarks.results import Row, add_comparisons, describe_machine, format_rows
from benchmarks.workloads import DEFAULT_WORKLOADS, WORKLOADS
from ruda_compile.cli.options import whole_number

DEFAULT_SYSTEMS = {"cpu": (RUDA, EAGER, COMPILED, DEFAULT_ALLOCATOR), "cuda": (RUDA, EAGER, COMPILED, LIGER)}
_COMPILING_SYSTEMS = (RUDA, COMPILED)
# The optimizer's state appears in the first step, so memory is at its peak from the second on.
_MEMORY_ONLY_STEPS = 2


def run_workload(
    workload: str,
    *,
    ranks: int | None = None,
    device: str = "cpu",
    precision: str | None = None,
    target: str | None = None,
    systems: Sequence[str] | None = None,
    steps: int | None = None,
    startup: bool = True,
    interleave: bool | None = None,
    floor: bool = True,
    experts: str = "grouped_mm",
    tensor_parallel: bool = False,
) -> list[Row]:
    """One JSON-ready row a system. A system that fails or is absent gets a row that says so.

    CPU defaults: 2 ranks of one thread, fp32, systems taking turns step by step. CUDA defaults: 1 rank,
    bf16, one system at a time, since the device holds only one. `startup=False` skips the cold-cache
    launches and leaves every system its usual cache. `floor=False` skips measuring the GEMM rate.
    """
    on_cpu = device == "cpu"
    setup = Setup(
        replace(WORKLOADS[workload], steps=steps or WORKLOADS[workload].steps),
        ranks=ranks or (2 if on_cpu else 1),
        device=device,
        precision=precision or ("fp32" if on_cpu else "bf16"),
        target=target or ("cpu" if on_cpu else "auto"),
        threads=1 if on_cpu else None,
        experts=experts,
        axis="tensor" if tensor_parallel else None,
    )
    systems = systems or ((RUDA, TENSOR_PARALLEL) if tensor_parallel else DEFAULT_SYSTEMS[device])
    with tempfile.TemporaryDirectory(prefix="ruda-bench-", ignore_cleanup_errors=True) as caches:
        comparison = _Comparison(setup, systems, Path(caches) if startup else None)
        comparison.run(interleave=on_cpu if interleave is None else interleave, floor=floor)
    rows = list(comparison.rows.values())
    add_comparisons(rows, comparison.gemm_rates())
    return rows


class _Comparison:
    def __init__(self, setup: Setup, systems: Sequence[str], caches: Path | None) -> None:
        self._setup, self._caches = setup, caches
        self._gemm_samples: list[dict[str, float]] = []
        self.rows = {system: _new_row(system, setup) for system in systems}
        if LIGER in self.rows and importlib.util.find_spec("liger_kernel") is None:
            self.rows[LIGER].update(status="absent", error="liger-kernel is not installed")

    def run(self, *, interleave: bool, floor: bool) -> None:
        if self._caches is not None:
            for system in self._working(_COMPILING_SYSTEMS):
                with self._recording_failure(system), self._launch(system, "cold cache") as job:
                    job.step()
                    self.rows[system]["cold_start_seconds"] = time.perf_counter() - job.launched
        if self._working([DEFAULT_ALLOCATOR]):
            self._take_turns([DEFAULT_ALLOCATOR], _MEMORY_ONLY_STEPS, None)
        timed = self._working([system for system in self.rows if system != DEFAULT_ALLOCATOR])
        with ExitStack() as jobs:
            gemm = jobs.enter_context(Job(GEMM, self._setup)) if floor else None
            self._sample_gemm(gemm)  # also waits for its start-up, which would slow the next one
            for group in [timed] if interleave else [[system] for system in timed]:
                self._take_turns(group, self._setup.workload.steps, gemm)

    def gemm_rates(self) -> dict[str, float]:
        samples = self._gemm_samples
        names = samples[0] if samples else ()
        return {name: statistics.median(sample[name] for sample in samples) for name in names}

    def _take_turns(self, systems: Sequence[str], steps: int, gemm: Job | None) -> None:
        """Only one job works at any time; the others wait for their next command."""
        with ExitStack() as stack:
            jobs = {}
            for system in systems:
                jobs[system] = job = stack.enter_context(self._launch(system, "first step"))
                with self._recording_failure(system):
                    self.rows[system]["losses"].append(job.step().loss)
                    is_warm = self._caches is not None
                    key = "warm_start_seconds" if is_warm else "start_seconds"
                    self.rows[system][key] = time.perf_counter() - job.launched
                    job.ask("reset_peak")
            self._say(f"{steps} steps of {', '.join(systems)}")
            for _ in range(steps):
                for system in self._working(systems):
                    with self._recording_failure(system):
                        step = jobs[system].step()
                        self.rows[system]["losses"].append(step.loss)
                        self.rows[system]["all_step_seconds"].append(step.seconds)
                self._sample_gemm(gemm)
            for system in self._working(systems):
                with self._recording_failure(system):
                    self._complete(self.rows[system], jobs[system])

    @staticmethod
    def _complete(row: Row, job: Job) -> None:
        peaks = job.ask("peaks")
        row.update(
            job.ask("facts")[0],
            step_seconds=statistics.median(row["all_step_seconds"]),
            peak_step_bytes=max(peak["steps"] for peak in peaks),
            peak_process_bytes=max(peak["process"] for peak in peaks),
        )

    def _sample_gemm(self, gemm: Job | None) -> None:
        if gemm is None:
            return
        try:
            self._gemm_samples += gemm.ask("rates")
        except JobError as error:
            self._say(f"no GEMM rate: {error}")

    def _launch(self, system: str, purpose: str) -> Job:
        self._say(f"{system}, {purpose}")
        return Job(system, self._setup, None if self._caches is None else self._caches / system)

    def _working(self, systems: Sequence[str]) -> list[str]:
        return [system for system in systems if self.rows.get(system, {}).get("status") == "ok"]

    @contextmanager
    def _recording_failure(self, system: str) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            self.rows[system].update(status="failed", error=str(error))

    def _say(self, message: str) -> None:
        print(f"{self._setup.workload.name}: {message}", file=sys.stderr, flush=True)


def _new_row(system: str, setup: Setup) -> Row:
    return {
        "workload": setup.workload.name,
        "system": system,
        "status": "ok",
        "ranks": setup.ranks,
        "device": setup.device,
        "precision": setup.precision,
        "tokens_per_rank": setup.workload.tokens,
        "matmul_flops_per_rank": setup.workload.matmul_flops(),
        "losses": [],
        "all_step_seconds": [],
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    add = parser.add_argument
    add("--workload", nargs="+", action="extend", choices=WORKLOADS, help="default: the device's real ones")
    add("--ranks", type=whole_number(1), help="default: 2 on cpu, 1 on cuda")
    add("--device", choices=DEFAULT_SYSTEMS, default="cpu")
    add("--precision", choices=("fp32", "bf16"), help="default: fp32 on cpu, bf16 on cuda")
    add("--target", choices=("auto", "cpu", "triton", "cuda"), help="ruda-compile's kernels")
    add("--systems", nargs="+", choices=(*DEFAULT_SYSTEMS["cpu"], LIGER), help="default: all that apply")
    add("--steps", type=whole_number(1), help="timed steps (default: the workload's)")
    add("--no-startup", dest="startup", action="store_false", help="skip the cold-cache launches")
    add("--no-floor", dest="floor", action="store_false", help="skip measuring the GEMM rate")
    add(
        "--interleave",
        action=argparse.BooleanOptionalAction,
        help="keep all systems in memory and let them take turns (default: on cpu only)",
    )
    add(
        "--experts", choices=("grouped_mm", "eager", "batched_mm"), default="grouped_mm", help="for the peers"
    )
    add("--tensor-parallel", action="store_true", help="against transformers' own tensor parallelism")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options: dict[str, Any] = vars(_parser().parse_args(arguments))
    workloads = (
        options.pop("workload")
        or DEFAULT_WORKLOADS["tensor" if options["tensor_parallel"] else options["device"]]
    )
    json_file = options.pop("json")
    machine = describe_machine()
    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    rows: list[Row] = []
    for workload in workloads:
        new_rows = run_workload(workload, **options)
        print(f"\n{format_rows(new_rows)}", flush=True)
        rows += new_rows
        if json_file is not None:
            json_file.parent.mkdir(parents=True, exist_ok=True)
            json_file.write_text(json.dumps({"machine": machine, "rows": rows}, indent=2) + "\n")
    return int(any(row["status"] == "failed" or row.get("losses_agree") is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
