"""The health check: asks the other ranks for their state when a wait takes long.

The waiting rank asks the others what they are doing, and a thread in each answers, so that compiling can be
told from stalling.
"""

import math
import time
from typing import Any

import torch

from ruda_compile.distributed.faults.mailbox import ANSWER, NEVER_SENT, QUESTION, Mailbox
from ruda_compile.distributed.faults.waits import Wait
from ruda_compile.support.timeouts import last_excused

TICK_SECONDS = 0.1
# How long a notice or an answer may take to arrive on a busy machine.
GRACE_SECONDS = 1.5


class HealthCheck:
    """`side` is a gloo group of all ranks. Only one thread at a time may call `fault`."""

    _excused: float  # the latest moment at which the wait had a good reason
    _next_round: float

    def __init__(self, side: Any) -> None:
        self._side = side
        self._peers = [rank for rank in range(side.size()) if rank != side.rank()]
        self._questions, self._answers = Mailbox(side, QUESTION, 8), Mailbox(side, ANSWER, 64)
        self._interval = max(2 * TICK_SECONDS, len(self._peers) / 200)
        self._asked: set[int] = set()
        self._begin(None)

    def answer(self, waiting: Wait | None) -> None:
        for peer in self._questions.collect():
            now = time.monotonic()
            idle_seconds = now - last_excused(waiting.began if waiting else now)
            self._answers.send(peer, [waiting is not None, idle_seconds])

    def fault(self, wait: Wait, timeout: float) -> str | None:
        """Why `wait` will not end, once that is known. Call it every tick."""
        if wait is not self._wait:
            self._begin(wait)
        now = time.monotonic()
        for peer, (waiting, idle_seconds) in self._answers.collect().items():
            self._asked.remove(peer)
            self._excused = max(self._excused, now - idle_seconds)
            self._last_seen_waiting[peer] = now if waiting else -math.inf
        if now >= self._next_round:
            self._next_round = now + self._interval
            for peer in set(self._peers) - self._asked:
                self._asked.add(peer)
                self._questions.send(peer, None)
            for peer in filter(self.is_gone, wait.awaited):
                # What a peer sent just before it finished and left may still be on its way.
                if now - self._gone_since.setdefault(peer, now) > GRACE_SECONDS:
                    return gone(peer)
        if now - self._excused > max(timeout, GRACE_SECONDS + self._interval):
            recently = now - GRACE_SECONDS - self._interval
            idle = [peer for peer in self._peers if self._last_seen_waiting.get(peer, -math.inf) < recently]
            return _stall(idle, timeout)
        return None

    def is_gone(self, peer: int) -> bool:
        try:
            self._side.recv([torch.empty(1, device="cpu")], peer, NEVER_SENT)
        except RuntimeError:
            return True
        return False

    def _begin(self, wait: Wait | None) -> None:
        self._wait, self._next_round = wait, 0.0
        self._excused = wait.began if wait else 0.0
        self._last_seen_waiting: dict[int, float] = {}
        self._gone_since: dict[int, float] = {}


def gone(rank: int) -> str:
    return f"rank {rank} exited or was killed, so look at its output."


def _stall(idle: list[int], timeout: float) -> str:
    limit = f"the timeout of {timeout:g} s"
    if not idle:
        return f"The ranks have all waited for each other for longer than {limit}."
    return (
        f"{', '.join(f'rank {peer}' for peer in idle[:8])} stalled, and kept the others waiting for "
        f"longer than {limit}. If that is expected, raise compile's timeout=."
    )
