"""Turns a signal into a request to stop, which the ranks honour after the step that they are in."""

import multiprocessing
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ruda_compile.distributed.control import connect

# Schedulers give notice with the last three.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
# A wrapper such as `timeout` delivers one signal twice: to the process, and to its group.
_SECONDS_OF_ECHO = 1.0


class Interrupts:
    """The launcher and its local ranks share the state, since a terminal signals only the launcher."""

    def __init__(self) -> None:
        self._deferring = multiprocessing.RawValue("b", 0)
        self._signal = multiprocessing.RawValue("i", 0)
        self._first_heard: float | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        heard = [number for number in _SIGNALS if not (under_nohup and number == signal.SIGHUP)]
        before = {number: signal.signal(number, self._hear) for number in heard}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def defer(self) -> None:
        """From now on there is something to save. Until now, a signal ended the run at once."""
        self._deferring.value = 1

    def request(self, number: int) -> None:
        self._signal.value = self._signal.value or number

    def agreed(self) -> int:
        """The signal that any rank has got, or 0. Collective."""
        return int(max(connect().agree("the end of a step", lambda: (None, self._signal.value))[1]))

    def _hear(self, number: int, _: object) -> None:
        self._first_heard = self._first_heard or time.monotonic()
        insisting = number == signal.SIGINT and time.monotonic() - self._first_heard > _SECONDS_OF_ECHO
        if insisting or not self._deferring.value:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        self.request(number)
