"""Compares the rows of one workload, and prints them."""

import math
import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.jobs import COMPILED, DEFAULT_ALLOCATOR, RUDA, SPEED_PEERS

Row = dict[str, Any]

# Relative. Sums in another order flip a few close routing choices, and the steps then drift apart.
_LOSS_TOLERANCE = {"fp32": 1e-3, "bf16": 2e-2}
_MEMORY_PEER = {"cpu": DEFAULT_ALLOCATOR, "cuda": COMPILED}
_RATIO_LABELS = {
    "speedup": "speed against {speed_peer}",
    "time_over_floor": "step time against the floor of the fastest matmul",
    "peak_step_bytes": "peak memory in the steps against {memory_peer}",
    "peak_process_bytes": "peak memory of the process against {memory_peer}",
    "cold_start_seconds": f"launch to first step, cold cache, against {COMPILED}",
    "warm_start_seconds": f"launch to first step, warm cache, against {COMPILED}",
}


def add_comparisons(rows: Sequence[Row], gemm_rates: dict[str, float]) -> None:
    """Give every finished row its floors and its distance from a peer's losses, and ours its ratios."""
    finished = {row["system"]: row for row in rows if row["status"] == "ok"}
    reference = next((row for system, row in finished.items() if system != RUDA), None)
    for row in finished.values():
        row["gemm_flops_per_second"] = gemm_rates
        row["floor_seconds"] = {
            name: row["matmul_flops_per_rank"] / rate for name, rate in gemm_rates.items()
        }
        if reference is not None and len(finished) > 1:
            row["losses_agree"] = all(
                math.isclose(ours, theirs, rel_tol=_LOSS_TOLERANCE[row["precision"]])
                for ours, theirs in zip(row["losses"], reference["losses"], strict=False)
            )
    if RUDA in finished:
        _add_ratios(finished[RUDA], finished)


def _add_ratios(ours: Row, finished: dict[str, Row]) -> None:
    ours["ratios"] = ratios = {}
    if peers := [finished[system] for system in SPEED_PEERS if system in finished]:
        fastest = min(peers, key=lambda row: row["step_seconds"])
        ours["speed_peer"] = fastest["system"]
        ratios["speedup"] = fastest["step_seconds"] / ours["step_seconds"]
    if floor := min(ours["floor_seconds"].values(), default=0):
        ratios["time_over_floor"] = ours["step_seconds"] / floor
    ours["memory_peer"] = memory_peer = _MEMORY_PEER[ours["device"]]
    for key, system in (
        ("peak_step_bytes", memory_peer),
        ("peak_process_bytes", memory_peer),
        ("cold_start_seconds", COMPILED),
        ("warm_start_seconds", COMPILED),
    ):
        if key in finished.get(system, {}):
            ratios[key] = ours[key] / finished[system][key]


def format_rows(rows: Sequence[Row]) -> str:
    first = rows[0]
    finished = [row for row in rows if row["status"] == "ok"]
    lines = [
        f"{first['workload']}: {first['ranks']} x {first['tokens_per_rank']:,} tokens, "
        f"{first.get('gpu', first['device'])}, {first['precision']}"
    ]
    if finished:
        lines += _table(finished)
        for name, seconds in finished[0]["floor_seconds"].items():
            rate = finished[0]["gemm_flops_per_second"][name]
            lines.append(f"matmul floor with {name}: {seconds * 1e3:,.1f} ms at {rate / 1e9:,.0f} GFLOP/s")
    for row in rows:
        if row["status"] != "ok":
            lines.append(f"{row['system']} {row['status']}: {row['error']}")
        if row.get("losses_agree") is False:
            lines.append(f"{row['system']} REACHED OTHER LOSSES: {row['losses']}")
        for key, ratio in row.get("ratios", {}).items():
            lines.append(f"{ratio:6.2f}x  {_RATIO_LABELS[key].format_map(row)}")
    if finished and all(row.get("losses_agree") for row in finished):
        lines.append("All systems reached the same losses.")
    return "\n".join(lines)


def _table(rows: Sequence[Row]) -> list[str]:
    columns = (
        ("step ms", "step_seconds", 1e3),
        ("steps MiB", "peak_step_bytes", 2**-20),
        ("process MiB", "peak_process_bytes", 2**-20),
        ("cold start s", "cold_start_seconds", 1),
        ("warm start s", "warm_start_seconds", 1),
        ("start s", "start_seconds", 1),
    )
    shown = [column for column in columns if any(column[1] in row for row in rows)]
    cells = [["system", *(title for title, _, _ in shown), "collectives", "loss"]]
    for row in rows:
        figures = [f"{row[key] * scale:,.1f}" if key in row else "-" for _, key, scale in shown]
        losses = f"{row['losses'][0]:.4f} -> {row['losses'][-1]:.4f} (step {len(row['losses'])})"
        cells.append([row["system"], *figures, str(sum(row["collectives"].values())), losses])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in cells]


def describe_machine() -> dict[str, str]:
    cpu_names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": cpu_names[0] if cpu_names else platform.machine(),
        "cores": str(os.cpu_count()),
        "python": platform.python_version(),
        "torch": version("torch"),
        "transformers": version("transformers"),
    }
