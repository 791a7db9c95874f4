"""Finds the line of the model that is running."""

import ast
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType

import sympy
import torch

_OWN_ROOT = os.path.dirname(os.path.dirname(__file__))
_REFERENCE_MODULES = os.path.join(_OWN_ROOT, "nn", "")
_MACHINERY = tuple(
    folder + os.sep
    for folder in (
        os.path.dirname(torch.__file__),
        os.path.dirname(sympy.__file__),
        _OWN_ROOT,
        os.path.realpath(os.path.join(_OWN_ROOT, "passes")),
    )
)


@cache
def _is_model_file(path: str) -> bool:
    if path.startswith(_REFERENCE_MODULES):
        return True
    standard = path.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in path
    return not (standard or path.startswith(_MACHINERY) or path.startswith("<frozen"))


def is_library(module_name: str | None) -> bool:
    """Whether a Python module is none of the user's own code."""
    return str(module_name).partition(".")[0] in ("torch", "transformers", "peft", "ruda_compile")


def is_model_code(frame: FrameType) -> bool:
    return _is_model_file(frame.f_code.co_filename)


def last_model_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """`file:line` of the innermost of a traceback's frames that belongs to the model."""
    lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames if is_model_code(frame)]
    return lines[-1] if lines else ""


def is_library_line(line: str) -> bool:
    """Whether a `file:line` is in transformers or peft."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in ("transformers", "peft"))
    return line.startswith(tuple(os.path.join(os.path.dirname(file), "") for file in files if file))


def _model_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_model_code(frame):
            yield frame
        if frame.f_code.co_name == "run" and frame.f_globals.get("__name__") == "ruda_compile.capture.tasks":
            return
        frame = frame.f_back


def model_lines() -> list[str]:
    """`file:line` of each of the model's calls that is running, the innermost first."""
    return [f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in _model_frames()]


def running_module() -> object:
    """The `self` of the model's innermost call."""
    return next((frame.f_locals.get("self") for frame in _model_frames()), None)


def in_assertion() -> bool:
    """Whether the model is in the condition of an `assert`, or of an `if` that only raises."""
    frame = next(_model_frames(), None)
    return frame is not None and frame.f_lineno in _assertion_lines(frame.f_code.co_filename)


@cache
def _assertion_lines(path: str) -> frozenset[int]:
    try:
        nodes = list(ast.walk(ast.parse("".join(linecache.getlines(path)))))
    except SyntaxError:
        return frozenset()
    tests = [node.test for node in nodes if isinstance(node, ast.Assert)]
    tests += [node.test for node in nodes if isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)]
    return frozenset(line for test in tests for line in range(test.lineno, (test.end_lineno or 0) + 1))


def model_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_model_code(frame):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
