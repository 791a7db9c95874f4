"""`ruda-compile inspect`: its options, and every check that needs no model."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruda_compile.cli.folders import CodeFolder, check_page_path
from ruda_compile.cli.options import add_mesh_option, add_step_options, mesh_of, positive, whole_number
from ruda_compile.cli.steps import add_pass_option
from ruda_compile.cli.tasks import DPO, TASKS
from ruda_compile.cli.train.options import add_adapter_options, add_memory_options, budget_of
from ruda_compile.errors import BudgetError, UsageError
from ruda_compile.planning.cluster import GPUS, Cluster

# Each option's field of `Cluster`, its unit, and its help.
_CLUSTER_OPTIONS = {
    "--gpu-memory": ("memory", 1e9, "GB", "a GPU's memory"),
    "--tflops": (
        "flops",
        1e12,
        "TFLOPS",
        "what a GPU sustains in matmuls; by default a tenth of it in fp32",
    ),
    "--memory-bandwidth": ("memory_bandwidth", 1e9, "GB/S", "of a GPU's own memory"),
    "--link-bandwidth": ("link_bandwidth", 1e9, "GB/S", "from one GPU to others in its node"),
    "--network-bandwidth": ("network_bandwidth", 1e9, "GB/S", "from one GPU to other nodes"),
}


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="show the memory, traffic, graph and generated code of a step",
        description="Plan one training step and show it. Needs no weights, GPU or compiler.",
    )
    add_step_options(parser, default_target="cpu")
    add_pass_option(parser)
    parser.add_argument(
        "--recompute",
        type=whole_number(0),
        metavar="LEVEL",
        help="from 0 to 8 (default: the first that fits)",
    )
    job = parser.add_argument_group("the job, as for train")
    add_memory_options(job)
    add_adapter_options(job)
    job.add_argument("--task", choices=(*TASKS, DPO), help="(default: what the model suggests)")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")

    views = parser.add_argument_group("views")
    views.add_argument("--after", metavar="PASS", help="print the graph after this pass")
    views.add_argument("--diff", metavar="PASS", help="print the difference that this pass made")
    views.add_argument("--source", metavar="NODE", help="print the model's line that made this node")
    views.add_argument("--code", action="store_true", help="print the generated program and kernels")
    views.add_argument(
        "--mlir",
        choices=("torch", "linalg", "stablehlo"),
        help="print the forward and backward as MLIR; with --emit, write them",
    )
    views.add_argument("--emit", type=Path, metavar="DIR", help="write the generated code to a folder")
    views.add_argument("--html", type=Path, metavar="FILE", help="write the step as one self-contained page")
    views.add_argument(
        "--simulate", action="store_true", help="run one step as rank 0, with the other ranks simulated"
    )

    planning = parser.add_argument_group("planning; the figures also shape the timeline of --html")
    planning.add_argument("--plan", action="store_true", help="list the fastest plans that fit")
    add_mesh_option(planning)
    planning.add_argument("--gpu", type=str.upper, choices=GPUS, help=f"(default: {Cluster.name})")
    planning.add_argument("--nodes", type=whole_number(1), metavar="N", help="in place of --ranks")
    for flag, (field, _, name, meaning) in _CLUSTER_OPTIONS.items():
        planning.add_argument(
            flag, dest=field, type=positive, metavar=name, help=f"{meaning} (default: that of --gpu)"
        )
    planning.add_argument(
        "--gpus-per-node",
        type=whole_number(1),
        default=Cluster.gpus_per_node,
        metavar="N",
        help="(default: %(default)s)",
    )
    parser.set_defaults(run=run, target=None)


def run(options: argparse.Namespace) -> None:
    for_gpus = options.plan or options.mesh or options.gpu or options.nodes
    options.target = options.target or ("triton" if for_gpus and not options.simulate else "cpu")
    if options.nodes:
        if options.ranks not in (None, ranks := options.nodes * options.gpus_per_node):
            raise UsageError(
                f"--nodes {options.nodes} makes {ranks} ranks, not {options.ranks}. Leave --ranks out."
            )
        options.ranks = ranks
    mesh_of(options)
    _check_combination(options)
    if options.emit is not None:
        CodeFolder(options.emit).check()
    if options.html is not None:
        check_page_path(options.html)

    from ruda_compile.cli.inspect.answers import Inspection

    with redirect_stdout(sys.stderr):  # whatever a model prints is not part of the answer
        fields, sections = Inspection(options, _cluster(options)).answer()
    print(json.dumps(fields) if options.json else "\n\n".join(text.rstrip("\n") for text in sections))
    if (options.plan or options.mesh) and not fields["fits"]:
        raise BudgetError("Nothing fits. Add nodes, lower --seq-len, or use --lora or --precision bf16.")


def _check_combination(options: argparse.Namespace) -> None:
    one_step = ("after", "diff", "source", "code", "mlir", "emit", "html", "simulate", "recompute")
    given = [
        name
        for name in one_step
        if getattr(options, name) is not None and getattr(options, name) is not False
    ]
    if options.plan and given:
        raise UsageError(f"--plan compares many steps, and --{given[0]} is about one. Run them separately.")
    if options.simulate and options.recompute:
        raise UsageError("--simulate runs the step at --recompute 0 only. Leave --recompute out.")


def _cluster(options: argparse.Namespace) -> Cluster:
    given = {
        field: getattr(options, field) * unit
        for field, unit, _, _ in _CLUSTER_OPTIONS.values()
        if getattr(options, field) is not None
    }
    if budget := budget_of(options):
        given |= {"memory": budget, "usable_share": 1}
    return replace(
        GPUS[options.gpu or Cluster.name].in_precision(options.precision),
        gpus_per_node=options.gpus_per_node,
        **given,
    )
