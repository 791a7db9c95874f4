"""Runs all ranks of a job in this process, each on a thread.

One rank runs at a time, until it needs a message that has not been sent. So a run is repeatable, and ranks
that wait for each other raise at once.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ruda_compile.distributed.control import Control
from ruda_compile.distributed.faults.watchdog import Transfers
from ruda_compile.distributed.groups import Ranks
from ruda_compile.distributed.transport import Alone, PointToPoint, Transport
from ruda_compile.errors import CommunicationError
from ruda_compile.kernels.library import KernelLibrary
from ruda_compile.mesh import Mesh

Result = TypeVar("Result")


class Network:
    """`messages` counts what each group has carried."""

    def __init__(self, size: int) -> None:
        self.size, self.messages = size, Counter[str]()
        self._turns = [threading.Semaphore(0) for _ in range(size)]
        self._ready = deque(range(size))
        self._waiting: dict[Any, tuple[int, str]] = {}
        self._posted: dict[Any, Tensor] = {}
        self._counts: Counter[Any] = Counter()
        self._failure: BaseException | None = None

    def run(self, work: Callable[[int], Result]) -> list[Result]:
        """`work(rank)` of every rank. The first exception on any is raised."""
        results: list[Any] = [None] * self.size

        def main(rank: int) -> None:
            try:
                self._await_turn(rank)
                results[rank] = work(rank)
            except BaseException as error:
                self._failure = self._failure or error
            self._pass_turn()

        threads = [threading.Thread(target=main, args=(rank,), daemon=True) for rank in range(self.size)]
        for thread in threads:
            thread.start()
        self._pass_turn()
        try:
            for thread in threads:
                thread.join()
        except BaseException as error:
            self._failure = error
            raise
        if self._failure is not None:
            raise self._failure
        return results

    def start(
        self, rank: int, group: str, operation: str, sends: Transfers, receives: Transfers
    ) -> Callable[[], None]:
        """As on gloo, the nth tensor that a rank sends another in a group is the nth that it receives, and it
        moves only when both have asked for that."""
        keys = []
        for is_send, transfers in ((True, sends), (False, receives)):
            for peer, tensor in (pair for pair in transfers if pair[1].numel()):
                route = (group, rank, peer) if is_send else (group, peer, rank)
                self._counts[is_send, route] += 1
                keys.append((key := (*route, self._counts[is_send, route]), peer))
                if (other := self._posted.pop(key, None)) is None:
                    self._posted[key] = tensor
                else:
                    self._move(key, *((tensor, other) if is_send else (other, tensor)), operation)

        def finish() -> None:
            for key, peer in keys:
                if key in self._posted:
                    self._waiting[key] = rank, f"rank {peer} in the {operation} of group {group!r}"
                    self._pass_turn()
                    self._await_turn(rank)

        return finish

    def _move(self, key: tuple[Any, ...], sent: Tensor, place: Tensor, operation: str) -> None:
        group, source, destination, _ = key
        if (sent.numel(), sent.dtype) != (place.numel(), place.dtype):
            raise CommunicationError(
                f"In the {operation} of group {group!r}, rank {source} sends {sent.numel()} {sent.dtype}, "
                f"but rank {destination} expects {place.numel()} {place.dtype}."
            )
        place.copy_(sent.view(place.shape))
        self.messages[group] += 1
        if key in self._waiting:
            self._ready.append(self._waiting.pop(key)[0])

    def _pass_turn(self) -> None:
        if self._waiting and not self._ready:
            waits = "; ".join(f"rank {rank} for {what}" for rank, what in sorted(self._waiting.values())[:4])
            self._failure = self._failure or CommunicationError(f"The ranks wait for each other: {waits}.")
            self._ready += (rank for rank, _ in self._waiting.values())
            self._waiting.clear()
        if self._ready:
            self._turns[self._ready.popleft()].release()

    def _await_turn(self, rank: int) -> None:
        self._turns[rank].acquire()
        if self._failure is not None:
            raise CommunicationError("Another rank has failed.")


class InProcessControl(Control):
    def __init__(self, network: Network, rank: int) -> None:
        self.network, self.world, self.rank = network, network.size, rank

    def transfer(self, operation: str, sends: Transfers = (), receives: Transfers = ()) -> None:
        self.network.start(self.rank, "control", operation, sends, receives)()


class _InProcess(PointToPoint):
    def __init__(
        self, control: InProcessControl, name: str, members: Sequence[int], kernels: KernelLibrary
    ) -> None:
        self._control, self._name, self.kernels = control, name, kernels
        self.members, self.size, self.index = list(members), len(members), members.index(control.rank)

    def _start(self, operation: str, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        routes = ([(self.members[peer], tensor) for peer, tensor in side] for side in (sends, receives))
        return self._control.network.start(self._control.rank, self._name, operation, *routes)

    _post = _start


def run_in_process(mesh: Mesh, kernels: KernelLibrary, work: Callable[[Ranks], Result]) -> list[Result]:
    """What `work` gives on each rank of `mesh`."""
    network = Network(mesh.ranks)
    members = {
        name: {rank: group for group in partition for rank in group}
        for name, partition in mesh.partitions().items()
    }

    def on_rank(rank: int) -> Result:
        control = InProcessControl(network, rank)
        groups: dict[str, Transport] = {
            name: _InProcess(control, name, own[rank], kernels)
            if len(own[rank]) > 1
            else Alone(None, kernels)
            for name, own in members.items()
        }
        return work(Ranks(control, torch.device("cpu"), groups, mesh))

    return network.run(on_rank)
