"""Symbols for where a micro-batch's samples lie among those of the whole step."""

from collections.abc import Iterable
from typing import Any

from ruda_compile.ir.graph import map_sizes
from ruda_compile.ir.sizes import substitute, symbol


def total_of(samples: str) -> str:
    return f"step_{samples}"


def first_of(samples: str) -> str:
    return f"first_{samples}"


def in_step(value: Any, samples: Iterable[str]) -> Any:
    """Arguments or a spec, for all the samples of the step."""
    totals = {name: symbol(total_of(name)) for name in samples}
    return map_sizes(value, lambda size: substitute(size, totals))
