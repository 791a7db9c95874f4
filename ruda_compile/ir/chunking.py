"""How a function runs on one chunk of the queries after another."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ruda_compile.ir.sizes import Size, symbol

# In such a function, the number of queries in the present chunk.
CHUNK = symbol("chunk")

# A dimension that holds the queries, and how many times it does so, as [samples * queries] does.
Cut = tuple[int, Any]


class Chunking(NamedTuple):
    """The `length` queries are dealt to `count` chunks.

    An input with no cut is given whole to every chunk, and a result with none is the sum of the chunks'.
    """

    length: Any
    count: Any
    inputs: tuple[Cut | None, ...]
    results: tuple[Cut | None, ...]

    @property
    def longest(self) -> Size:
        size: Size = (self.length + self.count - 1) // self.count
        return size

    def run(
        self, body: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], empty: Callable[..., Tensor]
    ) -> tuple[Tensor, ...]:
        """With numbers for the sizes. `body` takes the size of a chunk, and then its inputs."""
        if self.count == 1:
            return tuple(body(self.length, *inputs))
        results: list[Tensor] = []
        for index in range(self.count):
            own = range(index * self.length // self.count, (index + 1) * self.length // self.count)
            given = (self._taken(value, cut, own) for value, cut in zip(inputs, self.inputs, strict=True))
            parts = body(len(own), *given)
            dtypes = [part.dtype for part in parts]
            results = results or [
                self._room(part, cut, own, empty) for part, cut in zip(parts, self.results, strict=True)
            ]
            for result, part, cut in zip(results, parts, self.results, strict=True):
                if cut is None:
                    result.add_(part)
                else:
                    place = self._queries(result, cut, own)
                    place.copy_(part.reshape(place.shape))
            del parts, part
        return tuple(result.to(dtype) for result, dtype in zip(results, dtypes, strict=True))

    def _queries(self, value: Tensor, cut: Cut, own: range) -> Tensor:
        dim, repeats = cut
        rows = value.reshape(math.prod(value.shape[:dim]) * repeats, self.length, -1)
        return rows[:, own.start : own.stop]

    def _taken(self, value: Any, cut: Cut | None, own: range) -> Any:
        if cut is None:
            return value
        shape = _resized(value, cut, len(own), self.length)
        return self._queries(value, cut, own).contiguous().view(shape)

    def _room(self, part: Tensor, cut: Cut | None, own: range, empty: Callable[..., Tensor]) -> Tensor:
        if cut is None:
            return empty(part.shape, torch.promote_types(part.dtype, torch.float32)).zero_()
        return empty(_resized(part, cut, self.length, len(own)), part.dtype)


def _resized(value: Tensor, cut: Cut, queries: int, old_queries: int) -> list[int]:
    return [size // old_queries * queries if dim == cut[0] else size for dim, size in enumerate(value.shape)]
