"""Numbers of the whole step that a model branches on, such as its samples or its largest position."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

_COMBINE = {"sum": sum, "max": max, "min": min}


class Fact(NamedTuple):
    """The step's value is the sum, the largest or the smallest of the micro-batches' values."""

    how: Literal["sum", "max", "min"]
    value: float


# A key names the same number in every process and for every batch.
Facts = Mapping[str, Fact]


def combined(parts: Iterable[Facts]) -> dict[str, Fact]:
    """Each over the micro-batches that have it."""
    values: dict[tuple[str, str], list[float]] = {}
    for facts in parts:
        for key, (how, value) in facts.items():
            values.setdefault((key, how), []).append(value)
    return {key: Fact(how, _COMBINE[how](own)) for (key, how), own in values.items()}  # type: ignore[arg-type, operator]
