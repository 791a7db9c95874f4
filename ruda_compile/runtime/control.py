"""Small messages between all ranks, on a gloo group of their own."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ruda_compile import errors
from ruda_compile.errors import CommunicationError, RudaError

Result = TypeVar("Result")

# Ranks meet here after compiling, which may take one of them very long. A dead peer is noticed at once.
_PATIENCE = timedelta(days=1)
_SHORT_MESSAGE_BYTES = 504


@contextmanager
def communicating(rank: int, action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CommunicationError(
            f"rank {rank} could not {action}; another rank has probably failed, so look at its output. "
            f"The cause here: {error}"
        ) from error


class Control:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.rank = dist.get_rank() if group else 0
        self.world = dist.get_world_size() if group else 1

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's message, in rank order. Messages are JSON, so integers of any size stay exact."""
        payload = json.dumps(message).encode()
        if self.world == 1:
            return [json.loads(payload)]
        heads = self._all_gather(len(payload).to_bytes(8, "little") + payload, 8 + _SHORT_MESSAGE_BYTES)
        lengths = [int.from_bytes(head[:8], "little") for head in heads]
        short = max(lengths) <= _SHORT_MESSAGE_BYTES
        bodies = [head[8:] for head in heads] if short else self._all_gather(payload, max(lengths))
        return [json.loads(body[:length]) for body, length in zip(bodies, lengths, strict=True)]

    def agree(self, action: str, work: Callable[[], tuple[Result, Any]]) -> tuple[Result, list[Any]]:
        """Run `work`, which gives a result and a message, and exchange the messages.

        If it raises on any rank, or the ranks are at different actions, this raises on all of them.
        """
        if self.world == 1:
            result, message = work()
            return result, self.exchange(message)
        cause = failure = message = None
        try:
            result, message = work()
        except Exception as error:
            cause, own = error, isinstance(error, RudaError)
            failure = [type(error).__name__, str(error) if own else f"{type(error).__name__}: {error}"]
        replies = self.exchange([action, failure, message])
        for rank, (_, reported, _) in enumerate(replies):
            if reported:
                raise getattr(errors, reported[0], RudaError)(f"rank {rank}: {reported[1]}") from cause
        for rank, (other, _, _) in enumerate(replies):
            if other != replies[0][0]:
                raise CommunicationError(
                    f"rank 0 called {replies[0][0]}, but rank {rank} called {other}. Every rank must call "
                    "the program's methods in the same order."
                )
        return result, [message for _, _, message in replies]

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of rank 0's tensor, on the host."""
        copy = tensor.detach().to("cpu", copy=True).contiguous()
        if self.world > 1 and copy.numel():
            with communicating(self.rank, "receive rank 0's buffers"):
                dist.broadcast(copy.view(-1).view(torch.uint8), 0, group=self.group)
        return copy

    def _all_gather(self, data: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data[:size].ljust(size)), dtype=torch.uint8)
        gathered = [torch.empty_like(own) for _ in range(self.world)]
        with communicating(self.rank, "reach the other ranks"):
            dist.all_gather(gathered, own, group=self.group)
        return [part.numpy().tobytes() for part in gathered]


def connect() -> Control:
    """Use the process group if there is one, else torchrun's variables, else one process."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        with communicating(int(os.environ.get("RANK", "0")), "join the job"):
            dist.init_process_group("gloo")
    return _control(dist.group.WORLD if dist.is_initialized() else None)


@cache
def _control(world: Any) -> Control:
    alone = world is None or dist.get_world_size() == 1
    return Control(None if alone else dist.new_group(backend="gloo", timeout=_PATIENCE))
