"""Exempts slow work, such as compiling, from the timeout for stalled ranks."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

_stack: list[bool] = []
_last_ended = -math.inf


@contextmanager
def slow_work(excused: bool = True) -> Iterator[None]:
    """`excused=False` carves the user's own code, such as a data loader, out of enclosing slow work."""
    global _last_ended
    _stack.append(excused)
    try:
        yield
    finally:
        _stack.pop()
        if excused:
            _last_ended = time.monotonic()


def last_excused(now: float) -> float:
    """The latest moment up to `now` that this process spent in slow work."""
    return now if _stack[-1:] == [True] else _last_ended
