"""The control plane: small messages that reach all ranks along a tree, on a gloo group of their own."""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ruda_compile import errors
from ruda_compile.distributed import tree
from ruda_compile.distributed.faults.waits import Wait
from ruda_compile.distributed.faults.watchdog import Transfers, Watch
from ruda_compile.distributed.rendezvous import join_from_environment
from ruda_compile.errors import CommunicationError, RudaError
from ruda_compile.support.timeouts import slow_work

Result = TypeVar("Result")

# A back end's own timeout cannot tell a compiling peer from a stalled one, so `Watch` keeps the time instead.
_BACKEND_TIMEOUT = timedelta(days=7)
_HEAD_BYTES = 512  # of a message: its length, and as much of it as fits
_SET_UP_SECONDS = 600  # of one group, whose members have just met
# torch reads these when it makes a group. At NCCL's first error it would otherwise hold up the group's calls
# for a minute and the process's exit for eight, to write a trace, and end the process with no cause given.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
}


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
    """Making one is collective."""

    watch: Watch | None = None  # unless there are other processes

    def __init__(self) -> None:
        self.world = dist.get_world_size() if dist.is_initialized() else 1
        self.rank = dist.get_rank() if self.world > 1 else 0
        if self.world > 1:
            with communicating(self.rank, "reach the other ranks"):
                _await_everyone()
                self.watch = Watch(dist.new_group(backend="gloo", timeout=_BACKEND_TIMEOUT))
                self.group = dist.new_group(backend="gloo", timeout=_BACKEND_TIMEOUT, group_desc="control")
                self.watch.groups.append(self.group)

    @property
    def broken(self) -> bool:
        return self.watch is not None and self.watch.cause is not None

    def new_group(self, members: list[int], backend: str, name: str) -> Any:
        """As `dist.new_group`, but connected. Errors call it `name`, and a fault on any rank closes it."""
        watch, made = self.watch, []
        assert watch is not None
        device = torch.cuda.current_device() if backend == "nccl" else None

        def set_up() -> None:
            with nullcontext() if device is None else torch.cuda.device(device):  # each thread has its own
                made.append(group := dist.new_group(members, _BACKEND_TIMEOUT, backend, group_desc=name))
                if self.rank in members:
                    (watch.groups if device is None else watch.device_groups).append(group)
                    if device is not None:
                        _connect(group)

        with self._timeout(_SET_UP_SECONDS), _environment({} if device is None else _NCCL_SETTINGS):
            watch.run_aside(Wait(self.group, f"meeting to set up {name!r}"), set_up)
        return made[0]

    def set_timeout(self, seconds: float) -> None:
        if self.watch:
            self.watch.timeout = seconds

    def without_timeout(self) -> AbstractContextManager[None]:
        return self._timeout(math.inf)

    @contextmanager
    def _timeout(self, seconds: float) -> Iterator[None]:
        before = self.watch.timeout if self.watch else math.inf
        self.set_timeout(seconds)
        try:
            yield
        finally:
            self.set_timeout(before)

    def guarding(self) -> AbstractContextManager[None]:
        """Around code with collectives. Unless `agree` raised it, an exception there ends the job."""
        return self.watch.guarding() if self.watch else nullcontext()

    def settle(self, device: torch.device) -> None:
        """Wait for the collectives queued on `device`, so that a fault in them raises here."""
        if self.watch and self.watch.device_groups:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            self.watch.check()

    def transfer(self, operation: str, sends: Transfers = (), receives: Transfers = ()) -> None:
        """Send and receive contiguous host tensors, each paired with the other rank."""
        if self.watch and (sends or receives):
            self.watch.start(self.group, operation, sends, receives)()

    def all_gather(self, message: Any, action: str = "a message") -> list[Any]:
        """Every rank's message, in rank order. Messages are JSON, so integers of any size stay exact."""
        return self.among(range(self.world), message, action)

    def among(self, members: Sequence[int], message: Any, action: str) -> list[Any]:
        """The same for some of the ranks, which alone take part."""

        def exchange(own: bytes, to: Sequence[int], sources: Sequence[int]) -> list[bytes]:
            peers = ([members[index] for index in side] for side in (to, sources))
            return self._exchange(f"meeting for {action}", own, *peers)

        text = json.dumps(message).encode()
        if len(members) > 1:
            text = tree.combined(
                text, members.index(self.rank), len(members), lambda a, b: a + b"," + b, exchange
            )
        messages: list[Any] = json.loads(b"[" + text + b"]")
        return messages

    def agree(self, action: str, work: Callable[[], tuple[Result, Any]]) -> tuple[Result, list[Any]]:
        """Run `work`, which gives a result and a message, and exchange the messages.

        If it raises on any rank, or the ranks are at different actions, this raises on all of them.
        However long `work` takes, the others wait.
        """
        if self.world == 1:
            result, message = work()
            return result, self.all_gather(message)
        cause = failure = message = None
        with self.guarding():
            try:
                with slow_work():
                    result, message = work()
            except Exception as error:
                if self.broken:
                    raise
                cause, own = error, isinstance(error, RudaError)
                failure = [type(error).__name__, str(error) if own else f"{type(error).__name__}: {error}"]
            replies = self.all_gather([action, failure, message], action)
        for rank, (_, reported, _) in enumerate(replies):
            if reported:
                kind = getattr(errors, reported[0], RudaError)
                raise on_every_rank(kind(f"rank {rank}: {reported[1]}")) from cause
        for rank, (other, _, _) in enumerate(replies):
            if other != replies[0][0]:
                raise on_every_rank(
                    CommunicationError(
                        f"rank 0 called {replies[0][0]}, but rank {rank} called {other}. Every rank must "
                        "call the program's methods in the same order."
                    )
                )
        return result, [message for _, _, message in replies]

    def broadcast(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """A copy of rank `source`'s tensor, on the host."""
        copy = tensor.detach().to("cpu", copy=True).contiguous()
        raw = copy.view(-1).view(torch.uint8) if copy.numel() else copy
        place = (self.rank - source) % self.world
        reach = place & -place or 2 * self.world
        if place:
            self.transfer("broadcast", receives=[((self.rank - reach) % self.world, raw)])
        steps = (1 << level for level in range(reach.bit_length() - 1) if place + (1 << level) < self.world)
        self.transfer("broadcast", sends=[((self.rank + step) % self.world, raw) for step in steps])
        return copy

    def _exchange(
        self, operation: str, text: bytes, to: Sequence[int], sources: Sequence[int]
    ) -> list[bytes]:
        """Most ranks say the same, so the messages of many take little more room than one."""
        body = zlib.compress(text, 1) if to else b""
        data = _as_tensor((len(body).to_bytes(8, "little") + body).ljust(_HEAD_BYTES))
        heads = {peer: _as_tensor(bytes(_HEAD_BYTES)) for peer in sources}
        self.transfer(operation, [(peer, data[:_HEAD_BYTES]) for peer in to], list(heads.items()))
        received = {peer: head.numpy().tobytes() for peer, head in heads.items()}
        missing = {
            peer: int.from_bytes(head[:8], "little") + 8 - _HEAD_BYTES for peer, head in received.items()
        }
        tails = {peer: _as_tensor(bytes(size)) for peer, size in missing.items() if size > 0}
        long = len(data) > _HEAD_BYTES
        self.transfer(operation, [(peer, data[_HEAD_BYTES:]) for peer in to if long], list(tails.items()))
        for peer, tail in tails.items():
            received[peer] += tail.numpy().tobytes()
        return [zlib.decompressobj().decompress(own[8:]) for own in received.values()]


class SimulatedControl(Control):
    """On torch's fake process group, where every other rank says what this one says."""

    def __init__(self) -> None:
        self.world, self.rank = dist.get_world_size(), dist.get_rank()

    def transfer(self, operation: str, sends: Transfers = (), receives: Transfers = ()) -> None:
        for (_, sent), (_, received) in zip(sends, receives, strict=False):
            received.copy_(sent)

    def new_group(self, members: list[int], backend: str, name: str) -> Any:
        return dist.new_group(members, group_desc=name)

    def among(self, members: Sequence[int], message: Any, action: str) -> list[Any]:
        return [json.loads(json.dumps(message))] * len(members)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def on_every_rank(error: Exception) -> Exception:
    """Mark an error that all ranks raise at the same point, so that the job stays usable."""
    vars(error)["on_every_rank"] = True
    return error


_latest: tuple[Any, Control] | None = None


def connect() -> Control:
    """Use the process group if there is one, else torchrun's variables, else one process."""
    global _latest
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        with communicating(int(os.environ.get("RANK", "0")), "join the job"):
            join_from_environment()
    if _latest is None or _latest[0] is not dist.group.WORLD or _latest[1].broken:
        simulated = dist.is_initialized() and dist.get_backend() == "fake"
        _latest = dist.group.WORLD, SimulatedControl() if simulated else Control()
    return _latest[1]


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _connect(group: Any) -> None:
    """torch may leave this to the first collective, where no abort ends the wait for a rank that raised."""
    dist.all_reduce(torch.zeros(1, device="cuda"), group=group)


def _await_everyone() -> None:
    """Making a group would wait for a dead rank, whereas the existing one notices it."""
    if dist.get_backend() == "gloo" and (world := dist.group.WORLD):
        options = dist.AllreduceOptions()
        options.timeout = _BACKEND_TIMEOUT
        world.allreduce([torch.zeros(1, device="cpu")], options).wait()
