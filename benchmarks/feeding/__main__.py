"""Counts a GPU step's launches, waits and bytes beside torch.compile's, and times the host. Needs no GPU."""

import argparse
from collections.abc import Sequence

import ruda_compile as rc
from benchmarks.feeding import inductor
from benchmarks.feeding.absent_gpu import META, measure
from benchmarks.systems import build_batch, build_model
from benchmarks.workloads import WORKLOADS, Workload

MESHES = {"llama-8b": rc.Mesh(8), "qwen3-30b": rc.Mesh(2, 8), "toy": rc.Mesh(2), "toy-moe": rc.Mesh(1, 2)}


def describe(workload: Workload, mesh: rc.Mesh) -> str:
    choices, ranks = workload.config.get("num_experts_per_tok", 0), mesh.expert
    routed = round(workload.tokens * (1 - (1 - 1 / ranks) ** choices)), workload.tokens * choices // ranks
    ours = measure(build_model(workload, META), build_batch(workload, 0), mesh, routed)
    rows = {
        "torch.compile, forward and backward": inductor.count(workload),
        "ruda, forward and backward": ours.model,
        "ruda, with gathers and the update": ours.step,
    }
    return "\n".join(
        [
            f"{workload.name}: {workload.tokens:,} tokens a rank, {mesh.call}",
            f"{'':36}{'launches':>10}{'GB moved':>10}",
            *(f"{name:36}{own.launches:10,}{own.moved / 1e9:10.1f}" for name, own in rows.items()),
            f"Waits for the device: {ours.step.waits}, in {workload.config['num_hidden_layers']} layers",
            f"The host works for {ours.host_seconds * 1e3:,.0f} ms: "
            f"{ours.host_seconds / ours.predicted_seconds:.2f}x the {ours.predicted_seconds * 1e3:,.0f} ms "
            "predicted for an H100 (target: 0.2)",
        ]
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.feeding", description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=MESHES, default=["llama-8b", "qwen3-30b"])
    for name in parser.parse_args(arguments).workload:
        print(describe(WORKLOADS[name], MESHES[name]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
