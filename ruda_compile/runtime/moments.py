"""Whether a program's optimizers keep their state on the device or on the host."""

from typing import Any
from weakref import WeakSet


class Moments:
    """Where a program's `optimizers` keep their state. Once a budget has moved it to the host, it stays."""

    def __init__(self) -> None:
        self.on_host = False
        self.optimizers: WeakSet[Any] = WeakSet()

    def move_to_host(self) -> None:
        self.on_host = True
        for optimizer in self.optimizers:
            optimizer.place_moments()
