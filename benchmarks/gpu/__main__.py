"""Everything that needs a GPU, in one command that needs no network: checks first, then benchmarks."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from benchmarks.gpu import fused_kernels, library_kernels
from benchmarks.jobs import COMPILED, LIGER, RUDA
from benchmarks.results import Row, describe_machine, format_rows
from benchmarks.step import run_workload
from benchmarks.workloads import DEFAULT_WORKLOADS

_ROOT = Path(__file__).parents[2]
# Each entry is one pytest process, and they run side by side.
_CHECKS = [
    *(
        ["tests/kernels/gpu/test_steps.py", "-k", f"{target} and {part}"]
        for target in ("triton", "cuda")
        for part in ("(two_rank or every_gpu)", "other_models", "(bf16 or dropout)", "never_waits")
    ),
    ["tests/kernels/gpu/test_steps.py", "-k", "nccl_calls"],
    *(
        [f"tests/kernels/gpu/test_{name}.py"]
        for name in ("attention", "matmul", "routing", "streaming", "on_device")
    ),
    *(["tests/fusion/test_model_pieces.py", "-k", target] for target in ("triton", "cuda")),
]
_TOY_CHECKS = [["tests/kernels/gpu/test_steps.py", "-k", "dropout and cuda"]]


def checks(device: torch.device, toy: bool) -> list[Row]:
    """Every kernel and whole steps against eager."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        selections = _TOY_CHECKS if toy else _CHECKS
        reports = [Path(folder, f"{index}.xml") for index in range(len(selections))]
        return list(pool.map(_run_tests, selections, reports))


def _run_tests(selection: list[str], report: Path) -> Row:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={report}", *selection]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True, check=False)
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    outcomes = [{child.tag for child in case} & {"failure", "error", "skipped"} for case in cases]
    row = {
        "tests": " ".join(selection),
        "passed": outcomes.count(set()),
        "skipped": outcomes.count({"skipped"}),
        "status": "failed" if done.returncode else "ok",
    }
    print(row, flush=True)
    return {**row, "error": done.stdout[-20_000:] + done.stderr[-2000:]} if done.returncode else row


def kernels(device: torch.device, toy: bool) -> list[Row]:
    """Each kernel's error and speed, at the sizes of real models."""
    rows = [*library_kernels.run(device, toy), *fused_kernels.run(device, toy)]
    if device.type == "cuda":
        torch.cuda.empty_cache()
    for row in rows:
        print({key: round(value, 4) if isinstance(value, float) else value for key, value in row.items()})
    return rows


def steps(device: torch.device, toy: bool) -> list[Row]:
    """Whole training steps beside torch.compile, and beside Liger where it is installed."""
    rows = []
    systems = [RUDA, LIGER] if toy else [RUDA, COMPILED, LIGER]
    for workload in ("toy",) if toy else DEFAULT_WORKLOADS["cuda"]:
        measured = run_workload(
            workload, ranks=1, device=device.type, systems=systems, startup=False, floor=False
        )
        print(format_rows(measured), flush=True)
        rows += measured
    return rows


PARTS: dict[str, Callable[[torch.device, bool], list[Row]]] = {
    "checks": checks,
    "kernels": kernels,
    "steps": steps,
}


def _is_good(row: Row) -> bool:
    return (
        row.get("status") != "failed"
        and row.get("losses_agree") is not False
        and row.get("correct") is not False
    )


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("out/gpu.json"), metavar="FILE")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--toy", action="store_true", help="a rehearsal at tiny sizes")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available() and not options.toy:
        parser.error("torch sees no GPU. Run this on a machine that has one.")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    results: dict[str, Any] = {"machine": {**describe_machine(), "gpus": gpus}, "seconds": {}}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        start = time.perf_counter()
        try:
            results[part] = PARTS[part](device, options.toy)
        except Exception:  # GPU time is scarce, so one part's fault must not cost the others
            traceback.print_exc()
            results[part] = [{"status": "failed", "error": traceback.format_exc()}]
        results["seconds"][part] = round(time.perf_counter() - start)
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    failed = [part for part in options.parts if not all(map(_is_good, results[part]))]
    print(
        f"{f'FAILED: {failed}' if failed else 'All passed'}. Seconds: {results['seconds']}. See "
        f"{options.json}."
    )
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
