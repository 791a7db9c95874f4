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

from benchmarks.zoo.check import check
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
    options = parser.parse_args()
    results = json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    for name in architectures():
        if re.search(options.only, name) and (
            name not in results or results[name]["outcome"] in options.again
        ):
            started = time.monotonic()
            own = results[name] = _on_two_ranks(name)
            print(
                f"{name} {own['outcome']} ({time.monotonic() - started:.0f} s) {own.get('note', '')!r:.400}"
            )
            if options.json:
                options.json.write_text(json.dumps(results, indent=1))
    if options.table:
        options.table.write_text(page(results))
    return any(own["outcome"] in ("differs", "crashes") for own in results.values())


def _on_two_ranks(name: str) -> dict[str, Any]:
    try:
        return launch(_check_in_time, 2, name, threads=1, disposable=True)[0]
    except Exception as error:
        return {"outcome": "crashes", "note": str(error)[-1500:]}


def _check_in_time(name: str) -> dict[str, Any]:
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_EACH)
    return check(name)


if __name__ == "__main__":
    sys.exit(main())
