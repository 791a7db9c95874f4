"""The same-node transport: large transfers read straight from the sender's memory.

Over loopback, gloo spends several times as long in the network stack as a copy takes. So the sender only
sends the addresses of its tensors. A thread of the receiver copies them with `process_vm_readv`, and sends a
receipt. Both messages go through gloo, so a fault shows as it does in any other transfer.
"""

import ctypes
import os
import secrets
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy
import torch
import torch.distributed as dist
from torch import Tensor

from ruda_compile.distributed.control import Control
from ruda_compile.distributed.faults.mailbox import ADDRESSES, RECEIPT
from ruda_compile.distributed.faults.watchdog import Posts, Transfers

# Below this, the receipt's round trip costs more than the copies that are saved.
LEAST_BYTES = 128 << 10
_MOST_SPANS = 1024  # of one system call


class _Pending(NamedTuple):
    """Stands in for gloo's handle of a transfer, and like it keeps its tensors alive."""

    wait: Callable[[], object]
    held: object


class SameNode:
    """`processes` has the id of each rank whose memory this one may read, and which may read this one's."""

    def __init__(self, processes: dict[int, int]) -> None:
        self.processes = processes
        self._jobs: SimpleQueue[tuple[Callable[[], None], Future[None]]] = SimpleQueue()
        if processes:
            threading.Thread(target=self._work, name="ruda-compile reads", daemon=True).start()

    def divert(self, group: Any, sends: Transfers, receives: Transfers) -> tuple[Transfers, Transfers, Posts]:
        """The sends and receives that are left to gloo, and what starts the others.

        Each peer must make the matching call, with tensors of the same sizes.
        """
        posts: list[tuple[int, Callable[[], Any]]] = []

        def rest(transfers: Transfers, post: Callable[..., _Pending]) -> Transfers:
            by_peer: dict[int, list[Tensor]] = {}
            for peer, tensor in transfers:
                by_peer.setdefault(peer, []).extend([tensor] if tensor.numel() else [])
            left = []
            for peer, tensors in by_peer.items():
                is_large = sum(tensor.nbytes for tensor in tensors) >= LEAST_BYTES
                if is_large and dist.get_global_rank(group, peer) in self.processes:
                    posts.append((peer, partial(post, group, peer, tensors)))
                else:
                    left += [(peer, tensor) for tensor in tensors]
            return left

        return rest(sends, _offer), rest(receives, self._fetch), posts

    def _fetch(self, group: Any, peer: int, tensors: list[Tensor]) -> _Pending:
        theirs = torch.empty(len(tensors), 2, dtype=torch.int64, device="cpu")
        offer, process = (
            group.recv([theirs], peer, ADDRESSES),
            self.processes[dist.get_global_rank(group, peer)],
        )

        def copy() -> None:
            offer.wait()
            read_spans(process, spans_of(tensors), theirs.numpy())
            group.send([theirs[0]], peer, RECEIPT).wait()

        # All ranks start their collectives in one order, so one queue cannot deadlock.
        done: Future[None] = Future()
        self._jobs.put((copy, done))
        return _Pending(done.result, tensors)

    def _work(self) -> None:
        while True:
            job, done = self._jobs.get()
            try:
                job()
            except Exception as error:
                done.set_exception(RuntimeError(str(error)))
            else:
                del job  # it keeps the tensors alive
                done.set_result(None)


@cache
def find_same_node_peers(control: Control) -> SameNode:
    """Collective. Each rank tries to read a random number from every other of its machine."""
    place, token = _place(), numpy.array([secrets.randbits(62)])
    processes = {}
    for rank, (their_place, process, address, value) in enumerate(
        control.all_gather([place, os.getpid(), token.ctypes.data, int(token[0])])
    ):
        if place and their_place == place and rank != control.rank:
            copy = numpy.zeros_like(token)
            with suppress(RuntimeError):
                read_spans(process, *(numpy.array([[start, 8]]) for start in (copy.ctypes.data, address)))
            if copy[0] == value:
                processes[rank] = process
    readable = control.all_gather(list(processes))
    return SameNode({rank: process for rank, process in processes.items() if control.rank in readable[rank]})


def _place() -> str | None:
    """What two processes share if an id means the same process to both."""
    if sys.platform == "linux" and os.environ.get("RUDA_DIRECT_READS") != "0":
        with suppress(OSError):
            return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    return None


def _offer(group: Any, peer: int, tensors: list[Tensor]) -> _Pending:
    receipt = group.recv([torch.empty(2, dtype=torch.int64, device="cpu")], peer, RECEIPT)
    offer = group.send([torch.from_numpy(spans_of(tensors))], peer, ADDRESSES)
    return _Pending(lambda: (offer.wait(), receipt.wait()), tensors)


def spans_of(tensors: list[Tensor]) -> numpy.ndarray:
    """An array of `struct iovec`."""
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("Only contiguous tensors can be transferred.")
    return numpy.array([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors], numpy.int64)


def read_spans(process: int, ours: numpy.ndarray, theirs: numpy.ndarray) -> None:
    if (ours[:, 1] != theirs[:, 1]).any():
        raise RuntimeError("the tensors that it sent have other sizes than those expected here")
    while count := min(len(ours), _MOST_SPANS):
        copied = _process_vm_readv()(process, ours.ctypes.data, count, theirs.ctypes.data, count, 0)
        if copied <= 0:
            raise RuntimeError(f"its memory cannot be read: {os.strerror(ctypes.get_errno())}")
        # One call moves less than 2 GiB.
        whole = numpy.searchsorted(ours[:, 1].cumsum(), copied, "right")
        copied -= ours[:whole, 1].sum()
        ours, theirs = ours[whole:], theirs[whole:]
        for spans in (ours, theirs):
            spans[:1] += (copied, -copied)


@cache
def _process_vm_readv() -> Any:
    function = ctypes.CDLL(None, use_errno=True).process_vm_readv
    function.restype = ctypes.c_ssize_t
    spans = ctypes.c_void_p, ctypes.c_ulong
    function.argtypes = (ctypes.c_int, *spans, *spans, ctypes.c_ulong)
    return function
