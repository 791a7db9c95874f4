"""Times every axis on two CPU ranks, beside one rank, torch's pipelining and the planner's choice."""

import argparse
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch

from benchmarks.jobs import PIPELINING, RUDA, Job, Setup
from benchmarks.systems import RudaTrainer, build_batch, build_model
from benchmarks.workloads import MESH_WORKLOADS, Workload
from ruda_compile.distributed.launch import launch
from ruda_compile.inspection.measuring import TensorMemory
from ruda_compile.planning.machine import this_cluster
from ruda_compile.planning.search import Planner

_HOST = torch.device("cpu")


def planned_axis(workload: Workload) -> str:
    """The one of two ranks in the planner's choice, at the workload's micro-batch size."""
    planner = Planner(
        build_model(workload, torch.device("meta")), build_batch(workload, 0), this_cluster(_HOST, 2)
    )
    samples = workload.rows * (workload.micro_batches or 2)
    (best,) = planner.choices(2, samples, {}, workload.rows, wanted=1)
    return next(axis for axis, size in best.candidate.mesh.sizes.items() if size == 2)


def compare(workload: Workload) -> bool:
    """Whether all reached the same losses. They take turns step by step, and the median counts."""
    axes = ["data", "replicas", "tensor", "context", "pipeline", *["expert"] * workload.is_moe]
    setups = {axis: (RUDA, Setup(workload, axis=axis)) for axis in axes}
    setups["one rank"] = RUDA, Setup(workload, ranks=1)
    if workload.config.get("tie_word_embeddings") is False:  # the peer's cut would untie them
        setups[PIPELINING] = PIPELINING, Setup(workload)
    with ExitStack() as stack:
        jobs = {}
        for name, (system, setup) in setups.items():
            jobs[name] = stack.enter_context(Job(system, setup))
            jobs[name].step()
        steps = [{name: job.step() for name, job in jobs.items()} for _ in range(workload.steps)]
    seconds = {name: statistics.median(step[name].seconds for step in steps) for name in jobs}
    print(f"\n{workload.name}: {workload.micro_batches} x {workload.rows} x {workload.length:,} tokens")
    for name, own in seconds.items():
        speed, loss = seconds["one rank"] / own, steps[-1][name].loss
        print(f"  {name:<18}{own * 1e3:9,.0f} ms {speed:5.2f}x one rank   loss {loss:.4f}")
    if PIPELINING in seconds:
        print(f"  pipeline=2 is {seconds[PIPELINING] / seconds['pipeline']:.2f}x as fast as {PIPELINING}")
    chosen, fastest = planned_axis(workload), min(axes, key=seconds.__getitem__)
    print(
        f"  The planner takes {chosen}: {seconds[chosen] / seconds[fastest]:.2f}x the time of {fastest}",
        flush=True,
    )
    losses = [own.loss for own in steps[-1].values()]
    return max(losses) - min(losses) < 1e-3


def activation_bytes(workload: Workload, ranks: int) -> int:
    """The most that a step's tensors take beyond the state and the gradients."""
    trainer = RudaTrainer(Setup(workload, ranks=ranks, axis="context"), _HOST)
    trainer.accumulate()
    with TensorMemory() as memory:
        trainer.accumulate()
    return memory.peak


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.meshes", description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=MESH_WORKLOADS, default=list(MESH_WORKLOADS))
    parser.add_argument("--steps", type=int, help="timed steps (default: the workload's)")
    options, agree = parser.parse_args(arguments), True
    for name in options.workload:
        workload = replace(MESH_WORKLOADS[name], steps=options.steps or MESH_WORKLOADS[name].steps)
        agree &= compare(workload)
        if workload.micro_batches == 1:
            one, four = (max(launch(activation_bytes, ranks, workload, ranks, threads=1)) for ranks in (1, 4))
            print(
                f"  A step adds {one / 2**20:,.0f} MiB on one rank, and {four / one:.2f}x that at context=4"
            )
    print("\nAll reached the same losses." if agree else "\nThe losses differ.")
    return int(not agree)


if __name__ == "__main__":
    raise SystemExit(main())
