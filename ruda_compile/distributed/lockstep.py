"""The transport of CPU ranks, in which those of one node watch counters in shared memory.

Through gloo each collective wakes four threads, which takes longer than most copies, and on cores that all
compute, a copy in the background hides nothing. So the caller itself reads from its peers.
"""

import mmap
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy

from ruda_compile.distributed.control import Control, connect
from ruda_compile.distributed.faults.waits import Wait
from ruda_compile.distributed.faults.watchdog import Transfers
from ruda_compile.distributed.same_node import find_same_node_peers, read_spans, spans_of
from ruda_compile.distributed.transport import PointToPoint
from ruda_compile.kernels.library import KernelLibrary

# A rank's board has a row for each peer: its offers to the peer, its reads from it, and the latest offer.
_OFFERED, _READ, _ADDRESS, _SPANS = range(_COLUMNS := 4)


class Lockstep(PointToPoint):
    """Within the node, a collective is complete when it has been started."""

    def __init__(self, group: Any, kernels: KernelLibrary) -> None:
        super().__init__(group, kernels)
        self._boards = _find_boards(connect())
        # Outlives an exception, since a peer may still be reading.
        self._offered: object = None

    def _start(self, operation: str, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        (offers, far_sends), (places, far_receives) = map(self._by_peer, (sends, receives))
        rest = super()._start(operation, far_sends, far_receives)
        self._offered = sends, offers
        for peer, spans in offers.items():
            own = self._row(self.index, peer)
            own[_ADDRESS], own[_SPANS] = spans.ctypes.data, len(spans)
            own[_OFFERED] += 1
        for peer, spans in places.items():
            self._watch.poll(Wait(self.group, operation, peer), partial(self._try_to_read, peer, spans))
        for peer in offers:
            self._watch.poll(Wait(self.group, operation, peer), partial(self._has_read, peer))
        self._offered = None
        return rest

    def _by_peer(self, transfers: Transfers) -> tuple[dict[int, numpy.ndarray], Transfers]:
        """The spans for each peer with a board, and the other transfers."""
        near = [pair for pair in transfers if self.members[pair[0]] in self._boards and pair[1].numel()]
        spans = {peer: spans_of([tensor for own, tensor in near if own == peer]) for peer in dict(near)}
        return spans, [pair for pair in transfers if pair[0] not in spans]

    def _row(self, writer: int, reader: int) -> numpy.ndarray:
        row: numpy.ndarray = self._boards[self.members[writer]][self.members[reader]]
        return row

    def _try_to_read(self, peer: int, places: numpy.ndarray) -> bool:
        own, theirs = self._row(self.index, peer), self._row(peer, self.index)
        if theirs[_OFFERED] == own[_READ]:
            return False
        process, offer = self._same_node.processes[self.members[peer]], numpy.empty_like(places)
        sizes = [[theirs[_ADDRESS], theirs[_SPANS] * offer[0].nbytes]]
        read_spans(process, numpy.array([[offer.ctypes.data, offer.nbytes]]), numpy.array(sizes))
        read_spans(process, places, offer)
        own[_READ] += 1
        return True

    def _has_read(self, peer: int) -> bool:
        return bool(self._row(peer, self.index)[_READ] == self._row(self.index, peer)[_OFFERED])


@cache
def _find_boards(control: Control) -> dict[int, numpy.ndarray]:
    """Collective. This rank's, and those of its peers on the node, which it can only read."""

    def mapped(file: int, access: int) -> numpy.ndarray:
        return numpy.ndarray((control.world, _COLUMNS), numpy.int64, mmap.mmap(file, 0, access=access))

    # Other processors may show a counter's new value before the data that was written first.
    peers = find_same_node_peers(control).processes if platform.machine() == "x86_64" else {}
    boards, own = {}, os.memfd_create("ruda-compile") if peers else None
    if own is not None:
        os.ftruncate(own, control.world * _COLUMNS * 8)
        boards[control.rank] = mapped(own, mmap.ACCESS_WRITE)
    files = control.all_gather(own)
    for rank, process in peers.items():
        with suppress(OSError), open(f"/proc/{process}/fd/{files[rank]}", "rb") as file:
            boards[rank] = mapped(file.fileno(), mmap.ACCESS_READ)
    readable = control.all_gather(list(boards))
    return {rank: board for rank, board in boards.items() if control.rank in readable[rank]}
