"""`ruda-compile export`: its options, and every check that can be made before ranks start."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ruda_compile.cli.options import add_rank_options
from ruda_compile.cli.progress import is_first_rank
from ruda_compile.cli.train.launching import check_apart, check_ranks, fit_to_machine, run_on_ranks
from ruda_compile.cli.train.options import (
    add_checkpoint_options,
    add_export_options,
    fill_defaults,
    leave_out_the_rest,
)
from ruda_compile.cli.train.resuming import checkpoint_named, inherit_model, newest_checkpoint
from ruda_compile.cli.train.run_folder import RunFolder
from ruda_compile.errors import UsageError


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "export",
        help="turn a checkpoint into a model or an adapter",
        description="Write the result that the run would have given, had it ended at this checkpoint.",
    )
    add_checkpoint_options(parser, required=True)
    parser.add_argument("--model", metavar="MODEL", help="where the run's --model is now, if it has moved")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="where the result goes")
    parser.add_argument("--overwrite", action="store_true", help="replace the result in --out")
    add_export_options(parser)
    add_rank_options(parser.add_argument_group("ranks, for a model that is too large for one"), trains=True)
    parser.add_argument("--target", choices=("auto", "cpu", "triton", "cuda"), help="cpu needs no GPU")
    leave_out_the_rest(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    check_ranks(options)
    checkpoint, saved = checkpoint_named(options.checkpoint)
    inherit_model(options, saved)
    options.eval_data = None
    fill_defaults(options)
    out = RunFolder(options.out)
    check_apart(options, out.path)
    out.check()
    with ExitStack() as cleanup:
        if is_first_rank():
            cleanup.enter_context(out.held())
            _check_free(out, checkpoint, options.overwrite)
        fit_to_machine(options)

        from ruda_compile.cli.export.writing import export_rank
        from ruda_compile.cli.train.restored_job import restored_job

        run_on_ranks(export_rank, restored_job(options, saved, checkpoint, out, cleanup, saved.found is None))


def _check_free(out: RunFolder, checkpoint: Path, overwrite: bool) -> None:
    if newest_checkpoint(out) is not None and not out.path.samefile(checkpoint.resolve().parent):
        raise UsageError(f"{out.path} holds another run. Give --out a new folder.")
    if out.holds_result() and not overwrite:
        raise UsageError(f"{out.path} holds a result already. Give --out another folder, or add --overwrite.")
