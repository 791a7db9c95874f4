"""Shows a generated program in torch.profiler as nested ranges, named by the model's module paths."""

import inspect
import threading
from collections.abc import Callable, Generator
from functools import wraps
from typing import Any

from torch.profiler import record_function

from ruda_compile.support.torch_private import profiler_is_on


class _Call:
    """The open ranges of one call of a generated function, which lie inside those of `base`."""

    def __init__(self, base: list[str]) -> None:
        self.base = base
        self.parts: list[str] = []
        self.ranges: list[record_function] = []

    def move_to(self, parts: list[str]) -> None:
        while self.parts != parts[: len(self.parts)]:
            self.parts.pop()
            self.ranges.pop().__exit__(None, None, None)
        for part in parts[len(self.parts) :]:
            self.parts.append(part)
            self.ranges.append(record_function(".".join(self.base + self.parts)).__enter__())


class _Running(threading.local):
    call: _Call | None = None


_running = _Running()


def inside(module: str) -> None:
    """The lines that follow belong to `module`, a path from the block that the function stands for."""
    if _running.call is not None:
        _running.call.move_to(module.split(".") if module else [])


def profiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A pipeline's entry function is a generator, and each of its segments gets a range."""

    def in_range(work: Callable[..., Any], *args: Any) -> Any:
        if not profiler_is_on():
            return work(*args)
        caller = _running.call
        _running.call = call = _Call(caller.base + caller.parts if caller else [])
        with record_function(f"ruda::{function.__name__}"):
            try:
                return work(*args)
            finally:
                call.move_to([])
                _running.call = caller

    def in_segments(*args: Any) -> Generator[None, None, Any]:
        segments = function(*args)
        try:
            while True:
                yield in_range(next, segments)
        except StopIteration as end:
            return end.value

    def at_once(*args: Any) -> Any:
        return in_range(function, *args)

    return wraps(function)(in_segments if inspect.isgeneratorfunction(function) else at_once)
