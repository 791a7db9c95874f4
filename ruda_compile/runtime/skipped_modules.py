"""Leaves a module that one process would have skipped without a gradient.

The graph runs a dropped layer, or an expert with no tokens, and gives it zeros. An optimizer would then apply
weight decay and momentum to it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from ruda_compile.runtime.shards import Shards, local_gradient


class SkippedModules:
    """`skippable` has the names of each such module's parameters. `reached` is from `ops.record_reach`."""

    def __init__(self, shards: Shards, skippable: Iterable[tuple[str, ...]]) -> None:
        self._shards, self._skippable = shards, sorted(skippable)
        self._fresh: list[tuple[str, ...]] | None = None
        self.reached: list[tuple[Tensor, Tensor]] = []

    def before_backward(self) -> None:
        if self._fresh is None:
            parameters = self._shards.parameters
            self._fresh = [
                own for own in self._skippable if all(parameters[name].grad is None for name in own)
            ]

    def drop_their_gradients(self) -> None:
        """Collective. Waits for the device."""
        if not self._fresh:
            return
        parameters, ranks = self._shards.parameters, self._shards.ranks
        used = torch.zeros(len(self._fresh), dtype=torch.float64, device=ranks.device)
        by_parameter = used.new_zeros(len(parameters))
        for numbers, flags in self.reached:
            by_parameter.index_add_(0, numbers.to(used.device), flags.to(used))
        numbers_of = {name: number for number, name in enumerate(sorted(parameters))}
        for count, names in zip(used, self._fresh, strict=True):
            count += sum(by_parameter[numbers_of[name]] for name in names)
            for gradient in (local_gradient(parameters[name]) for name in names):
                count += 0 if gradient is None else gradient.any()
        for count, names in zip(ranks.groups["all"].all_reduce(used).tolist(), self._fresh, strict=True):
            for name in () if count else names:
                parameters[name].grad = None
