"""What the commands that run a model do before its ranks start, and their launch."""

import argparse
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ruda_compile.cli.data.fields import Fields
from ruda_compile.cli.data.sources import Source, open_data
from ruda_compile.cli.options import check_local_ranks, fixed_ranks, mesh_of, options_for
from ruda_compile.cli.tasks import DPO
from ruda_compile.cli.train.options import fill_machine_defaults, usable_gpus
from ruda_compile.cli.train.resuming import SavedRun
from ruda_compile.errors import UsageError

if TYPE_CHECKING:
    from ruda_compile.cli.train.job import TrainingJob

BUILT_IN_TEXT = Path(__file__).with_name("ferry.txt")
_FIRST_WITH_BF16 = (8, 0)  # Ampere


def check_ranks(options: argparse.Namespace) -> None:
    """Fails before the slow imports."""
    if (options.ranks or fixed_ranks(options) > 1) and "WORLD_SIZE" not in os.environ:
        check_local_ranks(mesh_of(options).ranks)


def open_sources(
    options: argparse.Namespace, saved: SavedRun | None, cleanup: ExitStack, *, training: bool
) -> list[Source]:
    """Those of `--data`, or of `--eval-data`."""
    strict = not (saved and saved.migrated)
    fields = Fields(options.field, options.ignore_field, strict, preferences=options.task == DPO)
    names: Sequence[Any] = (options.data or [BUILT_IN_TEXT]) if training else options.eval_data
    return [each for name in names for each in open_data(name, options.encoding, fields, cleanup, training)]


def check_apart(options: argparse.Namespace, folder: Path) -> None:
    if is_source(options, folder):
        raise UsageError(
            f"The result would replace the model in {folder}, which the run starts from. Give --out "
            "another folder."
        )


def is_source(options: argparse.Namespace, folder: Path) -> bool:
    sources = (name for name in (options.model, options.adapter) if name and os.path.isdir(name))
    return folder.exists() and any(map(folder.samefile, sources))


def fit_to_machine(options: argparse.Namespace) -> None:
    """Fills in the ranks, the mesh, the batch size and the precision."""
    import torch

    from ruda_compile.distributed.launch import torchrun_ranks

    running = torchrun_ranks()
    gpus = usable_gpus(options)
    has_bf16 = gpus > 0 and torch.cuda.get_device_capability(0) >= _FIRST_WITH_BF16
    fill_machine_defaults(options, gpus, has_bf16, launches=running is None)
    mesh = mesh_of(options, running)
    vars(options).update({"ranks": mesh.ranks} if options.mesh else options_for(mesh))
    if running is None:
        torch.set_num_threads(1)  # the ranks are forked from here, and a thread pool would not survive that


def run_on_ranks(function: Callable[[Any], int], job: "TrainingJob") -> int:
    """Gives rank 0's result. Under torchrun, this process is one of the ranks."""
    from ruda_compile.cli.train.memory import out_of_memory_explained
    from ruda_compile.distributed.launch import join_torchrun, launch, torchrun_ranks

    launches = torchrun_ranks() is None
    with out_of_memory_explained(job.options):
        job.prepare(reads_data=launches)
        with job.interrupts.listening():
            if launches:
                return launch(function, job.options.ranks, job, disposable=True)[0]
            return join_torchrun(function, job)
