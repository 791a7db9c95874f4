"""What stands for a loop over chunks of the queries in a flat graph, which shows one chunk and never runs."""

from typing import NoReturn

from torch import Tensor

from ruda_compile.errors import GraphError
from ruda_compile.ops.base import Op


@Op
def take_chunk(whole: Tensor) -> Tensor:
    """A copy of the chunk's queries."""
    _only_shown()


@Op
def room_for_chunks() -> Tensor:
    """The buffer in which a result is put together."""
    _only_shown()


@Op
def put_chunk(room: Tensor, chunk: Tensor) -> Tensor:
    """The whole result."""
    _only_shown()


def _only_shown() -> NoReturn:
    raise GraphError("This graph shows one chunk of a loop, so it cannot run.")
