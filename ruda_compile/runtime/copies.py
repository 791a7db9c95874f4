"""Adds up, once a step, the gradients of shards that several ranks hold a copy of."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ruda_compile.runtime.shards import Shards


class CopiedGradients:
    """Replicas hold copies of every shard, and a tensor group of each parameter that it does not split.

    `increments` are this rank's parts of what the step adds, kept apart from what `.grad` already holds.
    """

    def __init__(self, shards: Shards) -> None:
        self._shards, self._groups = shards, shards.ranks.groups
        self.increments: dict[str, Tensor] = {}
        self._in_flight: Callable[[], None] = lambda: None

    def start(self, names: Iterable[str]) -> None:
        """These increments are complete, so the replicas can add them up beside the rest of the backward."""
        early = [name for name in names if name in self.increments and not self._in_tensor_group(name)]
        increments = {name: self.increments.pop(name) for name in early}
        summed = self._groups["replicas"].start_all_reduce(list(increments.values()))

        def finish() -> None:
            summed()
            for name, increment in increments.items():
                self._shards.add_gradient(name, increment)

        earlier, self._in_flight = self._in_flight, finish
        earlier()

    def finish(self) -> None:
        for bucket in self._shards.layout.buckets if self.increments else ():
            self.start(info.name for info in bucket.parameters)
        self.start(())
        # What is left is small, as the weights of norms are, and travels as one tensor.
        names = sorted(self.increments)
        for dtype in dict.fromkeys(self.increments[name].dtype for name in names):
            own = {name: self.increments[name] for name in names if self.increments[name].dtype == dtype}
            total = torch.cat(list(own.values()))
            for axis in ("tensor", "replicas"):
                self._groups[axis].start_all_reduce([total])()
            for name, part in zip(own, total.split(list(map(len, own.values()))), strict=True):
                self._shards.add_gradient(name, own[name].copy_(part))
        self.increments.clear()

    def _in_tensor_group(self, name: str) -> bool:
        return self._shards.layout.parameters[name].copies > 1
