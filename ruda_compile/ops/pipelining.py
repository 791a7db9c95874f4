"""The operators of a pipeline's stage. A segment is named by its place in `analysis.pipeline_schedule`."""

from typing import Any

from torch import Tensor

from ruda_compile.ops.base import effect
from ruda_compile.ops.collectives import needs_ranks


@effect
def begin_segment(segment: int) -> None:
    """The program pauses here, until the schedule comes to this segment of this micro-batch."""
    needs_ranks()


@effect
def send(source: int, destination: int, values: list[Tensor]) -> None:
    """Start sending `values` from the end of one segment to the start of another."""
    needs_ranks()


@effect
def receive(source: int, destination: int) -> tuple[Any, ...]:
    needs_ranks()
