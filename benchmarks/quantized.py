"""Measures the bytes that a LoRA step gathers, and its time, on an NF4 base against a bf16 one."""

import argparse
import json
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ruda_compile as rc
from benchmarks.results import Row, describe_machine
from benchmarks.workloads import WORKLOADS, Workload
from ruda_compile.distributed.launch import launch

_MIB = 2**20


def _counted(moved: Counter[torch.dtype], gather: Callable[..., Any], wholes: Sequence[torch.Tensor]) -> Any:
    for whole in wholes:
        moved[whole.dtype] += whole.nbytes
    return gather(wholes)


def _measure_rank(workload: Workload, packed: bool, steps: int) -> Row:
    torch.manual_seed(0)
    with torch.device("meta"):
        config = AutoConfig.for_model(workload.model_type, **workload.config)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    tokens = torch.randint(config.vocab_size, (workload.rows, workload.length))
    batch = {"input_ids": tokens, "labels": tokens}
    program = rc.compile(rc.quantize(model) if packed else model, batch, precision="bf16")
    moved: Counter[torch.dtype] = Counter()
    for transport in program._shards.ranks.groups.values():
        transport.all_gather = partial(_counted, moved, transport.all_gather)
    seconds = []
    for _ in range(steps + 1):
        moved.clear()
        began = time.perf_counter()
        float(program.step(batch).global_mean())
        seconds.append(time.perf_counter() - began)
        program.zero_grad()
    return {
        "gathered_bf16_bytes": moved[torch.bfloat16],
        # In a bf16 step, nothing but the scales is gathered as float32.
        "gathered_packed_bytes": moved[torch.uint8] + moved[torch.float32],
        "shard_bytes": sum(shard.to_local().nbytes for shard in program.parameters()),
        "step_seconds": statistics.median(seconds[1:]),
    }


def measure(name: str, ranks: int, steps: int) -> Row:
    """`weights_ratio` covers the weights that were packed, with their scales and their shards' padding."""
    dense, packed = (launch(_measure_rank, ranks, WORKLOADS[name], each, steps)[0] for each in (False, True))
    replaced = dense["gathered_bf16_bytes"] - packed["gathered_bf16_bytes"]
    ratio = packed["gathered_packed_bytes"] / replaced
    return {"workload": name, "ranks": ranks, "bf16": dense, "nf4": packed, "weights_ratio": ratio}


def _format(row: Row) -> str:
    lines = [f"{row['workload']}: LoRA of rank 8 on {row['ranks']} ranks"]
    for base in ("bf16", "nf4"):
        own = row[base]
        gathered = own["gathered_bf16_bytes"] + own["gathered_packed_bytes"]
        lines.append(
            f"  {base:5}base{gathered / _MIB:10,.1f} MiB gathered{own['shard_bytes'] / _MIB:9,.1f} MiB "
            f"of shards a rank{own['step_seconds'] * 1e3:9,.0f} ms a step"
        )
    return "\n".join(
        [*lines, f"  {row['weights_ratio']:.3f}x  bytes of the NF4 weights, with scales, against bf16"]
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workload", choices=WORKLOADS, action="append", help="default: dense and expert-heavy-moe"
    )
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    options = parser.parse_args(arguments)
    if options.ranks < 2 or options.steps < 1:
        parser.error("it takes at least 2 ranks and 1 step")
    for name in options.workload or ("dense", "expert-heavy-moe"):
        row = measure(name, options.ranks, options.steps)
        print(json.dumps(row | describe_machine()) if options.json else _format(row), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
