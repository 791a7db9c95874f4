"""Checks architectures against eager on two ranks. The exit status is 1 if one differs or crashes.

python -m benchmarks.zoo --json zoo.json --table docs/reference/models.md
"""

import argparse
import json
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.zoo.check import AXES, check, check_in_process
from benchmarks.zoo.table import page
from benchmarks.zoo.tiny import architectures
from ruda_compile.distributed.launch import launch

_CPU_SECONDS_EACH = 120


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the names to run")
    parser.add_argument(
        "--json", type=Path, help="keeps the results; architectures that it holds are skipped"
    )
    parser.add_argument(
        "--again", nargs="*", default=[], metavar="OUTCOME", help="runs those with these again"
    )
    parser.add_argument("--table", type=Path, help="writes the results as a page")
    parser.add_argument(
        "--real-ranks", action="store_true", help=f"for the axes {', '.join(AXES)} too; several times slower"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)  # the ranks are forked from here, and a thread pool would not survive that
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}

    def fill(entries: dict[str, Any], key: str, name: str, axis: str | None) -> None:
        if key not in entries or entries[key]["outcome"] in options.again:
            started = time.monotonic()
            own = entries[key] = _checked(name, axis, in_process=bool(axis) and not options.real_ranks)
            seconds, note = time.monotonic() - started, own.get("note", "")
            print(f"{name} {axis or 'data'}: {own['outcome']} ({seconds:.0f} s) {note!r:.400}", flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))

    for name in (name for name in architectures() if re.search(options.only, name)):
        fill(results, name, name, None)
        for axis in AXES if results[name]["outcome"] == "matches" else ():
            fill(results[name], axis, name, axis)
    if options.table:
        options.table.write_text(page(results))
    every = (each for own in results.values() for each in (own, *(own[axis] for axis in AXES if axis in own)))
    return any(own["outcome"] in ("differs", "crashes") for own in every)


def _checked(name: str, axis: str | None, in_process: bool) -> dict[str, Any]:
    try:
        if in_process and axis:
            return check_in_process(name, axis)
        return launch(_check_in_time, 2, name, axis, threads=1, disposable=True)[0]
    except Exception as error:
        return {"outcome": "crashes", "note": str(error)[-1500:]}


def _check_in_time(name: str, axis: str | None) -> dict[str, Any]:
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_EACH)
    return check(name, axis)


if __name__ == "__main__":
    sys.exit(main())
