"""`ruda-compile doctor`: tries what the targets need of this machine, and says how to mend what fails."""

import argparse
import json
import textwrap
from typing import Any

from ruda_compile.errors import RudaError

_INDENT = " " * 24


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check the compilers, Triton, the GPUs and a collective",
        description="Try everything that ruda-compile needs of this machine. Under torchrun, the collective "
        "runs over the whole job.",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object for each check")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from ruda_compile.cli.doctor.checks import run_check

    failed = []
    for finding in run_check():
        failed += [finding.check] if finding.status == "failed" else []
        if options.json:
            print(json.dumps(finding._asdict()), flush=True)
            continue
        text = "\n".join(filter(None, [finding.detail, finding.remedy and f"To mend: {finding.remedy}"]))
        lines = [
            part for line in text.splitlines() for part in textwrap.wrap(line, 86, break_on_hyphens=False)
        ]
        print(f"{finding.status:<8}{finding.check:<16}" + f"\n{_INDENT}".join(lines), flush=True)
    if failed:
        raise RudaError(f"These checks failed: {', '.join(failed)}.")
