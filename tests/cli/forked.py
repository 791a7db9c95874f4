"""Runs the command in a process of its own, forked from the imports that the tests' ranks share."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ruda_compile.cli.main import main
from tests.pool import process_context

_SECONDS_BEFORE_HANG = 400


class Training:
    """`ruda-compile train --json`, or another `command`, started in `folder`. It first calls `before`."""

    def __init__(self, folder, *arguments, before=None, command=("train", "--json")):
        self._arguments = [*command, *map(str, arguments)]
        self._streams = Path(tempfile.mkdtemp(dir=folder))
        for name in "12":
            (self._streams / name).touch()
        self.process = process_context().Process(
            target=_run, args=(self._arguments, folder, self._streams, before)
        )
        self.process.start()

    def wait_for(self, steps):
        deadline = time.monotonic() + _SECONDS_BEFORE_HANG
        while self._read(1).count("\n") < steps and self.process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.005)

    def signal_after(self, steps, number):
        self.wait_for(steps)
        os.kill(self.process.pid, number)
        return self.result()

    def result(self):
        self.process.join(_SECONDS_BEFORE_HANG)
        self.process.kill()
        return subprocess.CompletedProcess(
            self._arguments, self.process.exitcode, self._read(1), self._read(2)
        )

    def _read(self, stream):
        return (self._streams / str(stream)).read_text()


def train(folder, *arguments, before=None):
    """The steps of a run that succeeds, without the evaluation before the first."""
    result = Training(folder, *arguments, before=before).result()
    assert result.returncode == 0, result.stderr
    return [step for step in map(json.loads, result.stdout.splitlines()) if step["step"]]


def evaluate(folder, *arguments):
    result = Training(folder, *arguments, command=("evaluate", "--json")).result()
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def export(folder, *arguments):
    result = Training(folder, *arguments, command=("export",)).result()
    assert result.returncode == 0, result.stderr


def _run(arguments, folder, streams, before):
    os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for number in (1, 2):
        os.dup2(os.open(streams / str(number), os.O_WRONLY), number)
    if before:
        before()
    sys.exit(main(arguments))
