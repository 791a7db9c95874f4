"""Turns one rank's exception, death or stall into the same prompt error on every rank.

The first rank to learn of a fault sends its cause to all the others. A rank that has waited a while asks the
others what they are doing, and a thread in each answers, so that compiling can be told from stalling.
"""

import atexit
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ruda_compile.errors import CommunicationError
from ruda_compile.patience import last_excused
from ruda_compile.runtime.mailbox import Mailbox

_DATA, _NOTICE, _QUESTION, _ANSWER, _NEVER_SENT, ADDRESSES, RECEIPT = range(7)
_TICK_SECONDS = 0.1
# How long a notice or an answer may take to arrive on a busy machine.
_GRACE_SECONDS = 1.5
_LONGEST_CAUSE = 900
_WAY_OUT = "To go on, compile again on every rank and load a checkpoint."

Transfers = Sequence[tuple[int, Tensor]]
# For transfers that go another way: the peer, and a function that starts one and returns its handle.
Posts = Sequence[tuple[int, Callable[[], Any]]]


@dataclass
class _Wait:
    """`peer` is an index into `group`, and follows the transfer that is being waited for."""

    group: Any
    operation: str
    peer: int
    began: float = 0.0

    @property
    def peer_rank(self) -> int:
        return dist.get_global_rank(self.group, self.peer)

    def __str__(self) -> str:
        members = dist.get_process_group_ranks(self.group)
        shown = members if len(members) <= 8 else [*members[:3], "...", members[-1]]
        return (
            f"waiting for rank {self.peer_rank} in the {self.operation} of group "
            f"{self.group.group_desc!r} (ranks {', '.join(map(str, shown))})"
        )


class Watch:
    """`side` is a gloo group of all ranks that carries nothing else. `groups` are closed after a fault."""

    def __init__(self, side: Any) -> None:
        self.timeout = math.inf
        self.groups: list[Any] = []
        self._side, self._rank, self._world = side, side.rank(), dist.group.WORLD
        self._peers = [rank for rank in range(side.size()) if rank != self._rank]
        self._notices = Mailbox(side, _NOTICE, 8 * _LONGEST_CAUSE)
        self._questions, self._answers = Mailbox(side, _QUESTION, 8), Mailbox(side, _ANSWER, 64)
        self._asked: set[int] = set()
        self._cause: str | None = None
        self._waiting: _Wait | None = None
        self._jobs: SimpleQueue[tuple[_Wait, list[tuple[int, Any]]] | None] = SimpleQueue()
        self._outcomes: SimpleQueue[RuntimeError | None] = SimpleQueue()
        self._closed = threading.Event()
        threading.Thread(target=self._wait_for_transfers, name="ruda-compile transfers", daemon=True).start()
        self._answerer = threading.Thread(target=self._answer, name="ruda-compile watch", daemon=True)
        self._answerer.start()
        # A thread that returns from torch while the interpreter shuts down aborts the process.
        atexit.register(self._close)

    @property
    def cause(self) -> str | None:
        """What broke the job, if anything has."""
        if self._cause is None and (notices := self._notices.collect()):
            self._record(min(notices.values())[1], tell_others=False)
        return self._cause

    def start(
        self, group: Any, operation: str, sends: Transfers, receives: Transfers, posts: Posts = ()
    ) -> Callable[[], None]:
        """Start moving flat host tensors to and from members of a gloo group. The result waits for them."""
        wait, works = _Wait(group, operation, 0), []
        if self._cause is not None:
            raise CommunicationError(f"{self._cause} {_WAY_OUT}")
        try:
            for wait.peer, begin in posts:
                works.append((wait.peer, begin()))
            for post, transfers in ((group.recv, receives), (group.send, sends)):
                for wait.peer, tensor in transfers:
                    if tensor.numel():
                        works.append((wait.peer, post([tensor], wait.peer, _DATA)))
        except RuntimeError as error:
            self._lost_peer(wait, error)
        return lambda: self._finish(wait, works) if works else None

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Around code that the other ranks are in step with: if this rank raises, so do they."""
        try:
            yield
        except BaseException as error:
            if not getattr(error, "on_every_rank", False) and self.cause is None:
                self._record(f"rank {self._rank} raised {type(error).__name__}: {str(error).rstrip('.')}.")
                error.add_note(f"This is rank {self._rank}, and the other ranks raise too. {_WAY_OUT}")
            raise

    def _finish(self, wait: _Wait, works: list[tuple[int, Any]]) -> None:
        # Nothing wakes a thread that waits in gloo for a half-sent tensor, so another thread does that.
        if self._cause is not None:
            self._raise(wait)
        wait.began, self._waiting = time.monotonic(), wait
        self._jobs.put((wait, works))
        try:
            try:
                error = self._outcomes.get(timeout=_TICK_SECONDS)
            except Empty:
                error = self._supervise(wait)
        except BaseException:
            with self.guarding():
                raise
        finally:
            self._waiting = None
        if error is not None:
            self._lost_peer(wait, error)

    def _supervise(self, wait: _Wait) -> RuntimeError | None:
        excused = wait.began
        last_seen_waiting: dict[int, float] = {}
        interval, next_round = max(2 * _TICK_SECONDS, len(self._peers) / 200), 0.0
        gone_since: dict[int, float] = {}
        while True:
            with suppress(Empty):
                return self._outcomes.get(timeout=_TICK_SECONDS)
            if self.cause is not None:
                self._raise(wait)
            now = time.monotonic()
            for peer, (waiting, idle_seconds) in self._answers.collect().items():
                self._asked.remove(peer)
                excused = max(excused, now - idle_seconds)
                last_seen_waiting[peer] = now if waiting else -math.inf
            if now >= next_round:
                next_round = now + interval
                for peer in set(self._peers) - self._asked:
                    self._asked.add(peer)
                    self._questions.send(peer, None)
                peer = wait.peer_rank
                # What a peer sent just before it finished and left may still be on its way.
                if self._is_gone(peer) and now - gone_since.setdefault(peer, now) > _GRACE_SECONDS:
                    self._lost_peer(wait, None)
            if now - excused > max(self.timeout, _GRACE_SECONDS + interval):
                recently = now - _GRACE_SECONDS - interval
                idle = [peer for peer in self._peers if last_seen_waiting.get(peer, -math.inf) < recently]
                self._record(self._stall(idle))
                self._raise(wait)

    def _stall(self, idle: list[int]) -> str:
        limit = f"the timeout of {self.timeout:g} s"
        if not idle:
            return f"The ranks have all waited for each other for longer than {limit}."
        return (
            f"{', '.join(f'rank {peer}' for peer in idle[:8])} stalled, and kept the others waiting for "
            f"longer than {limit}. If that is expected, raise compile's timeout=."
        )

    def _is_gone(self, peer: int) -> bool:
        try:
            self._side.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT)
        except RuntimeError:
            return True
        return False

    def _lost_peer(self, wait: _Wait, error: RuntimeError | None) -> NoReturn:
        """A peer that hangs up because of a fault says so first. One that says nothing is the fault."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while self.cause is None and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS / 10)
        if self.cause is None:
            self._record(
                f"rank {wait.peer_rank} exited or was killed, so look at its output."
                if self._is_gone(wait.peer_rank)
                else f"rank {self._rank} lost its connection to rank {wait.peer_rank}: {error}."
            )
        self._raise(wait, error)

    def _raise(self, wait: _Wait, error: RuntimeError | None = None) -> NoReturn:
        raise CommunicationError(f"{self._cause} This is rank {self._rank}, {wait}. {_WAY_OUT}") from error

    def _record(self, cause: str, tell_others: bool = True) -> None:
        self._cause = cause = cause[:_LONGEST_CAUSE]
        for peer in self._peers if tell_others else ():
            self._notices.send(peer, [time.time(), cause])
        for group in self.groups:
            _hang_up(group)
        self._close()
        # Lets the notices leave, and the other thread return from gloo, before this process may exit.
        time.sleep(_TICK_SECONDS)

    def _close(self) -> None:
        atexit.unregister(self._close)
        self._closed.set()
        self._jobs.put(None)
        if threading.current_thread() is not self._answerer:
            self._answerer.join()

    def _wait_for_transfers(self) -> None:
        while job := self._jobs.get():
            outcome = _wait_in_order(*job)
            del job  # it keeps the tensors alive
            self._outcomes.put(outcome)

    def _answer(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            for peer in self._questions.collect():
                waiting, now = self._waiting, time.monotonic()
                idle_seconds = now - last_excused(waiting.began if waiting else now)
                self._answers.send(peer, [waiting is not None, idle_seconds])
            if dist.group.WORLD is not self._world and not self._closed.wait(_GRACE_SECONDS):
                # The process has left the job. Peers that still wait for it should learn that.
                for group in (self._side, *self.groups):
                    _hang_up(group)
                self._close()


def _wait_in_order(wait: _Wait, works: list[tuple[int, Any]]) -> RuntimeError | None:
    try:
        for wait.peer, work in works:
            work.wait()
    except RuntimeError as error:
        return error
    finally:
        works.clear()
    return None


def _hang_up(group: Any) -> None:
    """gloo closes all of a group's connections when a receive times out."""
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))
