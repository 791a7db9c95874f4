"""Measures how far loading and saving raise a rank's peak memory, and how long they hold training up."""

import argparse
import ctypes
import gc
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

import ruda_compile as rc
from benchmarks.results import Row, describe_machine
from benchmarks.workloads import WORKLOADS, Workload
from ruda_compile.distributed.launch import launch

MODELS = {
    "dense": WORKLOADS["dense"],
    "moe": WORKLOADS["expert-heavy-moe"].with_config(num_hidden_layers=12),
    "toy": WORKLOADS["toy-moe"],
}
_PEER = "from_pretrained on each rank"
_BLOCKING = "save, with AdamW"
_BACKGROUND = ("save, wait=False, the first", "save, wait=False, a later one")
_MIB = 2**20


def _model(workload: Workload, device: str) -> torch.nn.Module:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(workload.model_type, **workload.config))


def _write_source(workload: Workload, folder: Path) -> None:
    disable_progress_bar()
    _model(workload, "cpu").bfloat16().save_pretrained(folder, max_shard_size="100MB")


def status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


@contextmanager
def _measured(results: dict[str, tuple[int, float]], name: str) -> Iterator[None]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would hide part of the rise
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    before, began = status_bytes("VmRSS"), time.perf_counter()
    yield
    results[name] = status_bytes("VmHWM") - before, time.perf_counter() - began


def _measure_rank(workload: Workload, folder: Path) -> dict[str, tuple[int, float]]:
    disable_progress_bar()
    tokens = torch.zeros(2, 16, dtype=torch.int64)
    batch, results = {"input_ids": tokens, "labels": tokens}, {}
    mesh = rc.Mesh(expert=2 if workload.is_moe and dist.get_world_size() % 2 == 0 else 1)
    # The first compile of a process imports libraries, whose size has nothing to do with the model's.
    toy = _model(WORKLOADS["toy-moe" if workload.is_moe else "toy"], "meta")
    rc.compile(toy, batch, mesh=mesh).save_pretrained(folder / "toy")

    with _measured(results, "compile, from a seed"):
        rc.compile(_model(workload, "meta"), batch, mesh=mesh)
    with _measured(results, "compile, from weights="):
        program = rc.compile(_model(workload, "meta"), batch, mesh=mesh, weights=folder / "source")
    optimizer = rc.AdamW(program)
    for shard in program.parameters():
        shard.grad = torch.ones_like(shard)
    optimizer.step()
    optimizer.zero_grad()
    with _measured(results, _BLOCKING):
        program.save(folder / "checkpoint", optimizer)
    with _measured(results, "load, with AdamW"):
        program.load(folder / "checkpoint", optimizer)
    with _measured(results, "save_pretrained"):
        program.save_pretrained(folder / "result")
    for name in _BACKGROUND:
        with _measured(results, name):
            saving = program.save(folder / "checkpoint", optimizer, wait=False)
        saving.wait()
    del program, optimizer
    with _measured(results, _PEER):
        AutoModelForCausalLM.from_pretrained(folder / "source", dtype=torch.float32)
    return results


def measure(name: str, ranks: int) -> list[Row]:
    """The limit is 1.25 times a rank's share of the fp32 model, plus its largest tensor.

    A save in the background holds a copy by design. Its `hold_up` is its time over that of a blocking save.
    """
    sizes = [parameter.nbytes for parameter in _model(MODELS[name], "meta").parameters()]
    limit = 1.25 * sum(sizes) / ranks + max(sizes)
    with tempfile.TemporaryDirectory() as folder:
        launch(_write_source, 1, MODELS[name], Path(folder, "source"))
        by_rank = launch(_measure_rank, ranks, MODELS[name], Path(folder))
    facts = {"model": name, "ranks": ranks, "model_bytes": sum(sizes), "largest_tensor_bytes": max(sizes)}
    rows = {}
    for operation in by_rank[0]:
        rise, seconds = map(max, zip(*(results[operation] for results in by_rank), strict=True))
        figures = {"rise_bytes": rise, "limit_bytes": limit, "ratio": rise / limit, "seconds": seconds}
        rows[operation] = {**facts, "operation": operation, **figures}
    for operation in _BACKGROUND:
        rows[operation]["hold_up"] = rows[operation]["seconds"] / rows[_BLOCKING]["seconds"]
    return list(rows.values())


def _format(rows: Sequence[Row]) -> str:
    first = rows[0]
    title = (
        f"{first['model']}: {first['model_bytes'] / _MIB:,.0f} MiB on {first['ranks']} ranks, largest tensor "
        f"{first['largest_tensor_bytes'] / _MIB:,.0f} MiB, limit {first['limit_bytes'] / _MIB:,.0f} MiB"
    )
    lines = (
        f"  {row['operation']:30}{row['rise_bytes'] / _MIB:8,.0f} MiB{row['ratio']:7.2f}x the limit"
        f"{row['seconds']:7.2f} s" + (f", {row['hold_up']:.2f}x a blocking save" if "hold_up" in row else "")
        for row in rows
    )
    return "\n".join([title, *lines])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="default: dense and moe")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    options = parser.parse_args(arguments)
    for name in options.model or ("dense", "moe"):
        rows = measure(name, options.ranks)
        lines = [json.dumps(row | describe_machine()) for row in rows] if options.json else [_format(rows)]
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
