"""Non-blocking messages between ranks, for fault reports."""

import json
from contextlib import suppress
from typing import Any

import numpy
import torch

# The tag of each kind of message on gloo.
DATA, NOTICE, QUESTION, ANSWER, NEVER_SENT, ADDRESSES, RECEIPT = range(7)


class Mailbox:
    """One slot for each peer on a gloo group, which gloo's own thread fills.

    Send a peer a second message only after it has answered the first.
    """

    def __init__(self, group: Any, tag: int, size: int) -> None:
        self._group, self._tag = group, tag
        self._slots = numpy.zeros((group.size(), size), numpy.uint8)
        # gloo drops a transfer when its handle dies.
        self._receiving: dict[int, Any] = {}
        self._sending: dict[int, Any] = {}
        for peer in set(range(group.size())) - {group.rank()}:
            self._listen(peer)

    def send(self, peer: int, message: Any) -> None:
        """`message` must fit the slot as JSON. One for a dead peer is lost."""
        text = json.dumps(message, ensure_ascii=False).encode(errors="replace")
        payload = torch.frombuffer(bytearray(text.ljust(self._slots.shape[1])), dtype=torch.uint8)
        with suppress(RuntimeError):
            self._sending[peer] = self._group.send([payload], peer, self._tag)

    def collect(self) -> dict[int, Any]:
        """The messages that have arrived in full, by sender."""
        arrived = {}
        for peer in numpy.flatnonzero(self._slots[:, -1]).tolist():
            arrived[peer] = json.loads(self._slots[peer].tobytes())
            self._slots[peer] = 0
            self._listen(peer)
        return arrived

    def _listen(self, peer: int) -> None:
        with suppress(RuntimeError):
            self._receiving[peer] = self._group.recv([torch.from_numpy(self._slots[peer])], peer, self._tag)
