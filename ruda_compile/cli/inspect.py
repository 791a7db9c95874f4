"""`ruda-compile inspect`: plans a step for any number of ranks, and starts none."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ruda_compile.cli.folders import OutputFolder
from ruda_compile.cli.options import UsageError, add_step_options, batch_size_of, mesh_sizes


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="show the plan, the graph and the generated code of a step",
        description="Plan one training step and show it. Needs no weights, GPU or compiler.",
    )
    add_step_options(parser, default_target="cpu")
    parser.add_argument("--after", metavar="PASS", help="print the graph after this pass")
    parser.add_argument("--code", action="store_true", help="print the generated program and kernels")
    parser.add_argument("--emit", type=Path, metavar="DIR", help="write the generated code to a folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    data_ranks, expert_ranks = mesh_sizes(options)
    folder = None if options.emit is None else OutputFolder(options.emit, "--emit")
    if folder is not None:
        folder.check()
    with redirect_stdout(sys.stderr):  # whatever a model prints is not part of the answer
        plan = _plan(options, data_ranks, expert_ranks)
    if options.after not in (None, *plan.pass_names):
        raise UsageError(f"There is no pass {options.after!r}. --after takes: {', '.join(plan.pass_names)}.")
    if folder is not None:
        _emit(plan.source(), folder)
    print(_as_json(plan, options) if options.json else _as_text(plan, options))


def _plan(options: argparse.Namespace, data_ranks: int, expert_ranks: int) -> Any:
    import torch

    import ruda_compile as rc
    from ruda_compile.cli.models import checked_seq_len, find_model
    from ruda_compile.driver import plan

    model, _ = find_model(options.model).build(weights=False)
    seq_len = checked_seq_len(options.seq_len, getattr(model, "config", None))
    fullest_rank_rows = -(-batch_size_of(options) // (data_ranks * expert_ranks))
    tokens = torch.zeros(fullest_rank_rows, seq_len, dtype=torch.int64)
    return plan(
        model.train(),
        {"input_ids": tokens, "labels": tokens.clone()},
        mesh=rc.Mesh(data=data_ranks, expert=expert_ranks),
        target=options.target,
        precision=options.precision,
    )


def _emit(sources: dict[str, str], folder: OutputFolder) -> None:
    try:
        folder.begin()
        for name, text in sources.items():
            (folder.staging / name).parent.mkdir(parents=True, exist_ok=True)
            (folder.staging / name).write_text(text, encoding="utf-8")
        folder.finish()
    except OSError as error:
        raise folder.unwritable(error) from error
    print(f"Wrote {len(sources)} files to {folder.path}", file=sys.stderr)


def _as_json(plan: Any, options: argparse.Namespace) -> str:
    answer = plan.report().as_dict()
    if options.after is not None:
        answer["graph"] = plan.listing(options.after)
    if options.code:
        answer["code"] = plan.source()
    return json.dumps(answer)


def _as_text(plan: Any, options: argparse.Namespace) -> str:
    sections = []
    if options.after is not None:
        sections.append(plan.listing(options.after))
    if options.code:
        sections += [f"==> {name} <==\n{text}" for name, text in plan.source().items()]
    if not sections:
        sections = [
            str(plan.report()),
            f"To see the graph: --after PASS, one of {', '.join(plan.pass_names)}\n"
            "To see the code:  --code, or --emit DIR",
        ]
    return "\n\n".join(section.rstrip("\n") for section in sections)
