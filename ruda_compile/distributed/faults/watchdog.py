"""The watchdog: turns one rank's exception, death or stall into one error on every rank.

The first rank to learn of a fault sends its cause to all the others. On gloo the caller is the one that
waits, and it looks out for faults meanwhile. On NCCL the GPU waits while the caller runs on, and may then
block anywhere, so a thread looks out instead, and frees the GPU by aborting the groups.
"""

import atexit
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ruda_compile.distributed.faults.health_check import GRACE_SECONDS, TICK_SECONDS, HealthCheck, gone
from ruda_compile.distributed.faults.mailbox import DATA, NEVER_SENT, NOTICE, Mailbox
from ruda_compile.distributed.faults.waits import DeviceQueue, Wait
from ruda_compile.errors import CommunicationError
from ruda_compile.support.torch_private import nccl_has_failed
from ruda_compile.toolchain import in_flight

_LONGEST_CAUSE = 900
_ABORT_SECONDS = 10
_WARNING_SECONDS = 5 * TICK_SECONDS  # between a notice and the abort
_DRAIN_TICK_SECONDS = 0.001
_WAY_OUT = "To go on, compile again on every rank and load a checkpoint."

Transfers = Sequence[tuple[int, Tensor]]
# For transfers that go another way: the peer, and a function that starts one and returns its handle.
Posts = Sequence[tuple[int, Callable[[], Any]]]
_Works = list[tuple[Any, Any]]  # the peer, if one is known, and the handle


class Watch:
    """`side` is a gloo group of all ranks that carries nothing else.

    After a fault, the gloo `groups` are closed and the NCCL `device_groups` are aborted.
    """

    def __init__(self, side: Any) -> None:
        self.timeout = math.inf
        self.groups: list[Any] = []
        self.device_groups: list[Any] = []
        self.device_queue = DeviceQueue()
        self._side, self._rank, self._world = side, side.rank(), dist.group.WORLD
        self._notices, self._health_check = Mailbox(side, NOTICE, 8 * _LONGEST_CAUSE), HealthCheck(side)
        self._lock = threading.Lock()  # over the notices, the health check and the first write of the cause
        self._cause: str | None = None
        self._host_wait: Wait | None = None
        self._device_wait: Wait | None = None
        self._jobs: SimpleQueue[tuple[Wait, _Works] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._closed = threading.Event()
        threading.Thread(target=self._wait_for_transfers, name="ruda-compile transfers", daemon=True).start()
        self._lookout = threading.Thread(target=self._look_out, name="ruda-compile watch", daemon=True)
        self._lookout.start()
        # A thread that returns from torch while the interpreter shuts down aborts the process.
        atexit.register(self._close)
        in_flight.drains.append(self._drain)

    @property
    def cause(self) -> str | None:
        """What broke the job, if anything has."""
        if self._cause is None:
            with self._lock:
                notices = self._notices.collect()
                first = bool(notices) and self._claim(min(notices.values())[1])
            if first:
                self._shut_down()
        return self._cause

    def check(self, wait: Wait | None = None) -> None:
        """Raise if the job is known to be broken. Call it after reading what a GPU computed."""
        self._ask_nccl()
        if self._cause is not None:
            self._raise(wait)

    def run_aside(self, wait: Wait, job: Callable[[], None]) -> None:
        """Run `job`, which blocks on other ranks where no abort reaches it. A fault leaves it behind."""
        self._finish(wait, [(None, SimpleNamespace(wait=job))])

    def poll(self, wait: Wait, attempt: Callable[[], bool]) -> None:
        """Repeat `attempt` until it succeeds. A RuntimeError from it means that the peer is lost."""

        def outcome() -> Exception | None:
            looked = wait.began
            while True:
                try:
                    if attempt():
                        return None
                except RuntimeError as error:
                    return error
                # A sleep of a small share of the time so far costs little, and frees the processor.
                time.sleep(min(((now := time.monotonic()) - wait.began) / 50, TICK_SECONDS / 10))
                if now > looked + TICK_SECONDS:
                    looked = now
                    self._look_into(wait)

        self._waiting(wait, outcome)

    def start(
        self, group: Any, operation: str, sends: Transfers, receives: Transfers, posts: Posts = ()
    ) -> Callable[[], None]:
        """Start moving flat host tensors to and from members of a gloo group. The result waits for them."""
        self.check()
        wait, works, peer = Wait(group, operation), [], None
        try:
            for peer, begin in posts:
                works.append((peer, begin()))
            for post, transfers in ((group.recv, receives), (group.send, sends)):
                for peer, tensor in transfers:
                    if tensor.numel():
                        works.append((peer, post([tensor], peer, DATA)))
        except RuntimeError as error:
            self._lost_peer(Wait(group, operation, peer), error)
        return lambda: self._finish(wait, works) if works else None

    def queue(
        self, group: Any, operation: str, device: torch.device, launch: Callable[[], list[Any]]
    ) -> Callable[[], None]:
        """Follow a collective of the back end's own. `launch` gives its works; the result waits for them."""
        self.check(Wait(group, operation))
        # Added first, because a launch blocks while NCCL connects the peers that it has not used before.
        queued = self.device_queue.add(group, operation, device)
        with self._blaming(queued.wait):
            works = launch()
        queued.follow_works(works)

        def finish() -> None:
            with self._blaming(queued.wait):
                for work in works:
                    work.wait()
            queued.follow_stream()

        return finish

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Around code that the other ranks are in step with: if this rank raises, so do they."""
        try:
            yield
        except BaseException as error:
            if getattr(error, "on_every_rank", False) or getattr(error, "broke_the_job", False):
                raise
            if self.cause is None:
                self._record(f"rank {self._rank} raised {type(error).__name__}: {str(error).rstrip('.')}.")
                vars(error)["broke_the_job"] = True
                error.add_note(f"This is rank {self._rank}, and the other ranks raise too. {_WAY_OUT}")
            elif self._device_wait and isinstance(error, Exception) and type(error) is not CommunicationError:
                self._raise(None, error)  # it came of what an aborted collective left behind
            raise
        if self.device_groups:
            self.check()

    @contextmanager
    def _blaming(self, wait: Wait) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # not always a DistError
            self._lost_peer(wait, error)
        self.check(wait)

    def _finish(self, wait: Wait, works: _Works) -> None:
        # Nothing wakes a thread that waits in gloo for a half-sent tensor, so another thread does that.
        def outcome() -> Exception | None:
            self._jobs.put((wait, works))
            while True:
                with suppress(Empty):
                    return self._outcomes.get(timeout=TICK_SECONDS)
                self._look_into(wait)

        wait.peer = works[0][0]
        self._waiting(wait, outcome)

    def _waiting(self, wait: Wait, outcome: Callable[[], Exception | None]) -> None:
        if self._cause is not None:
            self._raise(wait)
        wait.began, self._host_wait = time.monotonic(), wait
        try:
            error = outcome()
        except BaseException:
            with self.guarding():
                raise
        finally:
            self._host_wait = None
        if error is not None:
            self._lost_peer(wait, error)

    def _look_into(self, wait: Wait) -> None:
        self._investigate(wait)
        if self._cause is not None:
            self._raise(wait)

    def _investigate(self, wait: Wait) -> None:
        if self.cause is None:
            with self._lock:
                fault = self._health_check.fault(wait, self.timeout)
            if fault is not None:
                self._record(fault)

    def _ask_nccl(self) -> None:
        """A collective that NCCL has given up on looks finished, or else never ends. Only its group knows."""
        if self.device_groups and self.cause is None:
            for group in filter(nccl_has_failed, self.device_groups):
                self._explain(Wait(group, "collectives"), "NCCL failed, and NCCL_DEBUG=WARN shows why")

    def _drain(self) -> None:
        while self.device_queue.is_busy() and not self._closed.wait(_DRAIN_TICK_SECONDS):
            pass

    def _lost_peer(self, wait: Wait, error: Exception) -> NoReturn:
        self._explain(wait, error)
        self._raise(wait, error)

    def _explain(self, wait: Wait, error: object) -> None:
        """A peer that hangs up because of a fault says so first. One that says nothing is the fault."""
        self.device_queue.taint()
        deadline = time.monotonic() + GRACE_SECONDS
        while self.cause is None and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS / 10)
        if self.cause is None:
            whom = f"group {wait.group.group_desc!r}" if wait.peer is None else f"rank {wait.awaited[0]}"
            lost = f"rank {self._rank} lost its connection to {whom}: {error}."
            self._record(next(map(gone, filter(self._health_check.is_gone, wait.awaited)), lost))

    def _raise(self, wait: Wait | None, error: Exception | None = None) -> NoReturn:
        wait = self._device_wait or wait
        where = f" This is rank {self._rank}, {wait}." if wait else ""
        raise CommunicationError(f"{self._cause}{where} {_WAY_OUT}") from error

    def _claim(self, cause: str) -> bool:
        """Whether this is the first cause. The caller holds the lock."""
        first = self._cause is None
        self._cause = self._cause or cause[:_LONGEST_CAUSE]
        return first

    def _record(self, cause: str) -> None:
        with self._lock:
            if not self._claim(cause):
                return
            for peer in set(range(self._side.size())) - {self._rank}:
                self._notices.send(peer, [time.time(), self._cause])
        self._shut_down()

    def _shut_down(self) -> None:
        self.device_queue.taint()
        for group in self.groups:
            _hang_up(group)
        if self.device_groups:
            # An aborted kernel may let its peers finish on garbage, so they must hear of the fault first.
            time.sleep(_WARNING_SECONDS)
            _abort(self.device_groups)
        # Lets the notices leave, and the other thread return from gloo, before this process may exit.
        time.sleep(TICK_SECONDS)
        self._close()

    def _close(self) -> None:
        self._closed.set()
        self._jobs.put(None)
        if threading.current_thread() is not self._lookout:
            self._lookout.join()
        atexit.unregister(self._close)
        with suppress(ValueError):  # both threads may get here
            in_flight.drains.remove(self._drain)

    def _wait_for_transfers(self) -> None:
        while job := self._jobs.get():
            outcome = _wait_in_order(*job)
            del job  # it keeps the tensors alive
            self._outcomes.put(outcome)

    def _look_out(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            if self._cause is None:
                self._follow_device()
            self._health_check.answer(self._device_wait or self._host_wait)
            if dist.group.WORLD is not self._world and not self._closed.wait(GRACE_SECONDS):
                # The process has left the job. Peers that still wait for it should learn that.
                for group in (self._side, *self.groups):
                    _hang_up(group)
                self._close()

    def _follow_device(self) -> None:
        try:
            before, self._device_wait = self._device_wait, self.device_queue.oldest()
        except RuntimeError as error:  # a kernel has crashed, and every CUDA call now fails
            return self._record(f"The GPU of rank {self._rank} failed: {str(error).splitlines()[0]}.")
        self._ask_nccl()
        if before is not None and before is self._device_wait and self._host_wait is None:
            self._investigate(before)


def _wait_in_order(wait: Wait, works: _Works) -> Exception | None:
    try:
        for wait.peer, work in works:
            work.wait()
    except Exception as error:
        return error
    finally:
        works.clear()
    return None


def _hang_up(group: Any) -> None:
    """gloo closes all of a group's connections when a receive times out."""
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, NEVER_SENT).wait(timedelta(milliseconds=1))


def _abort(groups: list[Any]) -> None:
    """All at once, since one abort can wait for the kernels of another group."""
    threads = [threading.Thread(target=group.abort, daemon=True) for group in groups]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _ABORT_SECONDS
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
