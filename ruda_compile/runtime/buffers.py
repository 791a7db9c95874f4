"""Gives the model's buffers, once a step, the values that one process would give them."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.compiler.executable import Executable
from ruda_compile.distributed.groups import Ranks
from ruda_compile.errors import UnsupportedError


class Buffers(Mapping[str, Tensor]):
    """By their full names, read from the modules so that a user's changes count."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def __getitem__(self, name: str) -> Tensor:
        return self._model.get_buffer(name)

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._model.named_buffers())

    def __len__(self) -> int:
        return sum(1 for _ in self)


class BufferUpdates:
    """Of one step. `announced` has each rank's `announcement`; `drawn` says that some forward draws."""

    def __init__(
        self, buffers: Mapping[str, Tensor], ranks: Ranks, announced: Sequence[Any], drawn: bool
    ) -> None:
        self._buffers, self._ranks = buffers, ranks
        self._summed = sorted({name for _, summed in announced for name in summed})
        holders = {name: rank for rank, (shared, _) in enumerate(announced) for name in shared}
        if both := holders.keys() & self._summed:
            raise UnsupportedError(
                f"Some micro-batches add to {min(both)}, and others set it. Update it in one way for all."
            )
        # Those that a rank has no samples to update, or may update with its own draws.
        self._sent = {
            name: rank
            for name, rank in holders.items()
            if drawn or not all(name in shared for shared, _ in announced)
        }

    @staticmethod
    def announcement(executables: Sequence[Executable]) -> tuple[list[str], list[str]]:
        return (
            sorted({name for each in executables for name in each.shared_buffers}),
            sorted({name for each in executables for name in each.summed_buffers}),
        )

    def inputs(self, executable: Executable) -> Mapping[str, Tensor]:
        """A sum starts from zero. The others are copies, since a backward may read them after `commit`."""
        own = {
            name: (torch.zeros_like if name in executable.summed_buffers else torch.clone)(
                self._buffers[name]
            )
            for name in executable.updated_buffers
        }
        return ChainMap(own, self._buffers)  # type: ignore[arg-type]

    def commit(self, updates: Sequence[Mapping[str, Tensor]]) -> None:
        """Collective. `updates` are the micro-batches' results."""
        latest = {name: value for own in updates for name, value in own.items() if name not in self._summed}
        for name, rank in self._sent.items():
            latest[name] = self._ranks.control.broadcast(latest.get(name, self._buffers[name]), rank)
        for name, value in latest.items():
            self._buffers[name].copy_(value)
        for wide in (torch.int64, torch.float64):
            floating = wide.is_floating_point
            if names := [
                name for name in self._summed if self._buffers[name].is_floating_point() == floating
            ]:
                self._add(names, updates, wide)

    def _add(self, names: list[str], updates: Sequence[Mapping[str, Tensor]], wide: torch.dtype) -> None:
        buffers = [self._buffers[name] for name in names]
        sizes = [buffer.numel() for buffer in buffers]
        own = torch.zeros(sum(sizes), dtype=wide, device=self._ranks.device)
        for name, part in zip(names, own.split(sizes), strict=True):
            for update in (each[name] for each in updates if name in each):
                part += update.reshape(-1)
        totals = self._ranks.groups["all"].all_reduce(own).split(sizes)
        for buffer, total in zip(buffers, totals, strict=True):
            buffer.copy_(buffer + total.view(buffer.shape))
