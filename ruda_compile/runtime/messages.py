"""What one micro-batch sends and receives between the stages of a pipeline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ruda_compile.analysis.pipeline_schedule import Segment
from ruda_compile.distributed.groups import Ranks
from ruda_compile.ir.sizes import evaluate
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.support.allocator import empty, to_device

Route = tuple[int, ...]  # the segment that sends, and the one that reads


class Messages:
    """`incoming` has the specs of what this stage receives."""

    def __init__(
        self,
        ranks: Ranks,
        segments: Sequence[Segment],
        sizes: Mapping[str, int],
        incoming: Mapping[Route, Sequence[TensorSpec]],
    ) -> None:
        self._ranks, self._group, self._segments = ranks, ranks.groups["pipeline"], segments
        self._sizes, self._incoming = sizes, incoming
        self._expected: dict[Route, tuple[Callable[[], None], list[Tensor]]] = {}
        self._sent: dict[Route, Callable[[], None]] = {}

    def expect(self, source: int) -> None:
        """Post the receives of what another stage sends at the end of that segment."""
        for route in sorted(route for route in self._incoming if route[0] == source):
            places = list(map(self._empty, self._incoming[route]))
            receives = [(self._segments[source].stage, place.view(-1)) for place in places]
            self._expected[route] = self._group.point_to_point([], receives), places

    def receive(self, *route: int) -> list[Tensor]:
        arrived, places = self._expected.pop(route)
        arrived()
        return places

    def send(self, source: int, destination: int, values: Sequence[Tensor]) -> None:
        sends = [(self._segments[destination].stage, self._flat(value)) for value in values]
        self._sent[source, destination] = self._group.point_to_point(sends, [])

    def sent_to(self, destination: int) -> list[Callable[[], None]]:
        """What finishes those sends, and frees their tensors."""
        return [self._sent.pop(route) for route in list(self._sent) if route[1] == destination]

    def deliver(self, values: list[Any], specs: Sequence[Any], source: int, to: int | None) -> list[Any]:
        """The results that stage `source` has, on stage `to` or else on all."""
        if self._group.size == 1 or (to is not None and self._group.index not in (source, to)):
            return values
        if self._group.index != source:
            values = [
                own if spec is None else self._empty(spec) for own, spec in zip(values, specs, strict=True)
            ]
        tensors = [self._flat(own) for own, spec in zip(values, specs, strict=True) if spec is not None]
        self._group.broadcast(tensors, source, None if to is None else [to])
        return values

    def _empty(self, spec: TensorSpec) -> Tensor:
        shape = [evaluate(size, self._sizes.__getitem__) for size in spec.shape]
        return empty(shape, spec.dtype, self._ranks.device)

    def _flat(self, value: Tensor) -> Tensor:
        return to_device(value, self._ranks.device).contiguous().view(-1)
