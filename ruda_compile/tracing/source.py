"""Finds the line of the model that is running."""

import os
import sys
import sysconfig
from collections.abc import Iterable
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


def model_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_model_code(frame):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
