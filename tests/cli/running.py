"""Runs the command as a user does."""

import json
import os
import subprocess
import sys

from tests import ROOT


def python(*arguments, cwd=None):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)


def ruda_compile(*arguments, cwd=None):
    return python("-m", "ruda_compile", *arguments, cwd=cwd)


def json_lines(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]
