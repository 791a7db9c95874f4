"""`ruda-compile verify`: one step on real ranks, against the eager model in one process."""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from typing import Any

from ruda_compile.cli.options import add_step_options, check_local_ranks, mesh_of, whole_number
from ruda_compile.cli.steps import add_pass_option
from ruda_compile.errors import RudaError, UsageError

_MOST_IN_PROCESS = 1024


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "verify",
        help="check a step on real ranks against eager PyTorch",
        description="Run one step on local ranks with uneven batches, and compare the loss and every "
        "gradient with the eager model on the whole batch. Dropout is off.",
    )
    add_step_options(parser, default_target="auto", precisions=("fp32",))
    add_pass_option(parser)
    parser.add_argument(
        "--seed",
        type=whole_number(0, 2**63 - 1),
        default=0,
        help="for random weights and tokens (default: 0)",
    )
    parser.add_argument(
        "--in-process",
        action="store_true",
        help="run all ranks in this process, with no kernels, so that a laptop checks a large mesh",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    mesh = mesh_of(options)
    if "WORLD_SIZE" not in os.environ and not options.in_process:
        check_local_ranks(mesh.ranks)
    if options.in_process and "WORLD_SIZE" in os.environ:
        raise UsageError("--in-process runs all ranks in one process. Start it without torchrun.")
    if options.in_process and mesh.ranks > _MOST_IN_PROCESS:
        raise UsageError(
            f"--in-process runs at most {_MOST_IN_PROCESS:,} ranks. Give --ranks no more than that."
        )

    import torch

    from ruda_compile.cli.verify.check import Check
    from ruda_compile.distributed.launch import join_torchrun, launch, torchrun_ranks

    if (running := torchrun_ranks()) is not None:
        mesh = mesh_of(options, running)
    threads = torch.get_num_threads()
    with redirect_stdout(sys.stderr):  # whatever a model prints is not part of the answer
        torch.set_num_threads(1)  # the ranks are forked from here, and a thread pool would not survive that
        check = Check.of(options, mesh)
        if options.in_process:
            torch.set_num_threads(threads)
            outcome: Any = check.in_this_process()
        elif running is None:
            outcome = launch(check.on_rank, mesh.ranks, disposable=True)[0]
        else:
            outcome = join_torchrun(check.on_rank)
        if outcome is None:  # under torchrun, rank 0 gives the verdict
            return
        torch.set_num_threads(threads)
        verdict = check.judge(outcome, alone=running is None)
    print(json.dumps(verdict.as_dict()) if options.json else verdict)
    if not verdict.matches:
        raise RudaError("The compiled step does not match eager PyTorch.")
