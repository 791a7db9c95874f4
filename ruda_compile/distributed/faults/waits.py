"""What a rank is waiting for, on the host or on its GPU."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class Wait:
    """`peer` is an index into `group`, and follows the transfer that is being waited for.

    It is None in a collective of the back end's own, which does not tell which member is late.
    """

    group: Any
    operation: str
    peer: int | None = None
    began: float = 0.0

    @property
    def awaited(self) -> list[int]:
        members = dist.get_process_group_ranks(self.group)
        peers = set(range(len(members))) - {self.group.rank()} if self.peer is None else {self.peer}
        return [members[peer] for peer in sorted(peers)]

    def __str__(self) -> str:
        members = dist.get_process_group_ranks(self.group)
        shown = members if len(members) <= 8 else [*members[:3], "...", members[-1]]
        whom = "" if self.peer is None else f"for rank {members[self.peer]} "
        return (
            f"waiting {whom}in the {self.operation} of group {self.group.group_desc!r} "
            f"(ranks {', '.join(map(str, shown))})"
        )


@dataclass
class Queued:
    """A collective on its way."""

    wait: Wait
    device: torch.device
    is_done: Callable[[], bool] = field(default=lambda: False)

    def is_pending(self) -> bool:
        """It may be called from any thread, and never blocks."""
        # On a thread with no device of its own, CUDA would make a context on the first GPU.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            return not self.is_done()

    def follow_works(self, works: Sequence[Any]) -> None:
        self.is_done = lambda: all(work.is_completed() for work in works)

    def follow_stream(self) -> None:
        """For when the works have been awaited. Holding on to them would keep their tensors alive."""
        if self.device.type == "cuda":
            event = torch.cuda.Event()
            event.record(torch.cuda.current_stream(self.device))
            self.is_done = event.query
        else:
            self.is_done = lambda: True


class DeviceQueue:
    """The collectives that the host has queued and left behind. One thread adds, and one other removes."""

    def __init__(self) -> None:
        self._queued: deque[Queued] = deque()
        self._taints: dict[torch.device, Tensor] = {}

    def add(self, group: Any, operation: str, device: torch.device) -> Queued:
        self._queued.append(queued := Queued(Wait(group, operation), device))
        return queued

    def oldest(self) -> Wait | None:
        """The first that has not finished. Its time counts from when it became the first."""
        while self._queued:
            first = self._queued[0]
            if first.is_pending():
                first.wait.began = first.wait.began or time.monotonic()
                return first.wait
            self._queued.popleft()
        return None

    def is_busy(self) -> bool:
        return any(queued.is_pending() for queued in reversed(tuple(self._queued)))

    def vouch_for(self, values: Tensor) -> Tensor:
        """`values`, or NaN if `taint` is called before the device gets to them.

        An aborted collective leaves garbage, which the caller may read before any call of ours can raise.
        """
        if values.device not in self._taints:
            self._taints[values.device] = torch.zeros((), device="cpu", pin_memory=values.is_cuda)
        return values.add_(self._taints[values.device].to(values.device, non_blocking=True))

    def taint(self) -> None:
        for taint in list(self._taints.values()):
            taint.fill_(torch.nan)
