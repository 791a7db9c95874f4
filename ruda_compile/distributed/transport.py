"""The collectives of one group, each in the form that its back end runs fastest.

All work on flat, contiguous tensors, in place where they can. Each returns at once; the function that it
returns finishes it, and keeps the buffers alive until then.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ruda_compile.distributed import tree
from ruda_compile.distributed.control import connect
from ruda_compile.distributed.faults.watchdog import Transfers
from ruda_compile.distributed.same_node import LEAST_BYTES, find_same_node_peers
from ruda_compile.kernels.library import KernelLibrary
from ruda_compile.ops import accumulation_dtype
from ruda_compile.support.allocator import empty
from ruda_compile.support.torch_private import coalesced

# torch 2.13 renames these.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Transport(ABC):
    def __init__(self, group: Any, kernels: KernelLibrary) -> None:
        self.group, self.kernels = group, kernels
        self.members = dist.get_process_group_ranks(group) if group else [0]
        self.size = len(self.members)
        self.index = dist.get_rank(group) if group else 0

    @abstractmethod
    def all_gather(self, unsharded: Sequence[Tensor]) -> Callable[[], None]:
        """Each tensor is `size` equal shards, of which this rank's is filled in. Fill in the others."""

    @abstractmethod
    def reduce_scatter(self, unsharded: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """This rank's zero-padded shard of each tensor's sum over the group."""

    @abstractmethod
    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        """Send `sent[r]` rows to each rank r, and get `received[r]` from it."""

    @abstractmethod
    def all_reduce(self, values: Tensor) -> Tensor:
        """The sum over the group; `values` may be overwritten."""

    @abstractmethod
    def start_all_reduce(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        """Overwrite large floating tensors with their sums, which are the same to the bit on all ranks."""

    @abstractmethod
    def point_to_point(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        """Only the ranks that are named take part. Two ranks must post their transfers in the same order."""

    def broadcast(self, tensors: Sequence[Tensor], source: int, to: Iterable[int] | None = None) -> None:
        """Overwrite `tensors` with those of rank `source`, on the ranks that it goes `to` or else on all."""
        others = [rank for rank in (range(self.size) if to is None else to) if rank != source]
        sends = [(rank, own) for rank in others for own in tensors] if self.index == source else []
        self.point_to_point(sends, [(source, own) for own in tensors] if self.index in others else [])()

    def shard_size(self, full: Tensor) -> int:
        return -(-full.numel() // self.size)


class Alone(Transport):
    """A group of one."""

    def all_gather(self, unsharded: Sequence[Tensor]) -> Callable[[], None]:
        return lambda: None

    def reduce_scatter(self, unsharded: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        return lambda: list(unsharded)

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        return lambda: rows

    def all_reduce(self, values: Tensor) -> Tensor:
        return values

    def start_all_reduce(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        return lambda: None

    def point_to_point(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        return lambda: None


class Collectives(Transport):
    """The back end's own collectives, a bucket's tensors joined in one launch. This is what NCCL uses.

    torch runs an asynchronous NCCL call on the group's own stream, after the work already on the current
    stream; `wait` makes the current stream follow it in turn, and does not block the host.
    """

    def __init__(self, group: Any, kernels: KernelLibrary) -> None:
        super().__init__(group, kernels)
        self._watch = connect().watch

    def all_gather(self, unsharded: Sequence[Tensor]) -> Callable[[], None]:
        raw = [full.view(torch.uint8) for full in unsharded if full.numel()]
        pairs = [(full, full.view(self.size, -1)[self.index]) for full in raw]
        return self._together("all-gather", _all_gather, pairs, None)

    def reduce_scatter(self, unsharded: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        shards = [empty((self.shard_size(full),), full.dtype, full.device) for full in unsharded]
        pairs = []
        for shard, full in zip(shards, unsharded, strict=True):
            if shard.numel():
                padding = shard.numel() * self.size - full.numel()
                pairs.append((shard, torch.nn.functional.pad(full, (0, padding)) if padding else full))
        return self._together("reduce-scatter", _reduce_scatter, pairs, shards)

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        result = empty((sum(received), rows.shape[1]), rows.dtype, rows.device)

        def launch() -> list[Any]:
            return [dist.all_to_all_single(result, rows, [*received], [*sent], self.group, async_op=True)]

        return self._start("all-to-all", launch, [rows], result)

    def all_reduce(self, values: Tensor) -> Tensor:
        def launch() -> list[Any]:
            return [dist.all_reduce(values, group=self.group, async_op=True)]

        self._start("all-reduce", launch, [values], None)()
        if self._watch and values.is_floating_point():
            return self._watch.device_queue.vouch_for(values)
        return values

    def start_all_reduce(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        def in_place(tensor: Tensor, _: Tensor, **options: Any) -> Any:
            return dist.all_reduce(tensor, **options)

        return self._together("all-reduce", in_place, [(own, own) for own in tensors if own.numel()], None)

    def point_to_point(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        posts = [
            dist.P2POp(post, tensor.view(torch.uint8), self.members[peer], self.group)
            for post, transfers in ((dist.isend, sends), (dist.irecv, receives))
            for peer, tensor in transfers
            if tensor.numel()
        ]

        def launch() -> list[Any]:
            return dist.batch_isend_irecv(posts) if posts else []

        return self._start("transfer between stages", launch, [post.tensor for post in posts], None)

    def _together(
        self, operation: str, collective: Any, pairs: list[tuple[Tensor, Tensor]], result: Any
    ) -> Callable[[], Any]:
        def launch() -> list[Any]:
            works = []
            for dtype in dict.fromkeys(source.dtype for _, source in pairs):
                with coalesced(self.group) as joined:
                    for destination, source in pairs:
                        if source.dtype == dtype:
                            collective(destination, source, group=self.group, async_op=True)
                works += joined.works
            return works

        return self._start(operation, launch, [tensor for pair in pairs for tensor in pair], result)

    def _start(
        self, operation: str, launch: Callable[[], list[Any]], operands: list[Tensor], result: Any
    ) -> Callable[[], Any]:
        if self._watch and operands:
            waits = [self._watch.queue(self.group, operation, operands[0].device, launch)]
        else:
            waits = [work.wait for work in launch()]

        def finish(operands: object = operands) -> Any:
            for wait in waits:
                wait()
            return result

        return finish


class PointToPoint(Transport):
    """Sends and receives, which gloo runs several times faster than its own collectives.

    gloo sends only from the host, so GPU tensors pass through it.
    """

    def __init__(self, group: Any, kernels: KernelLibrary) -> None:
        super().__init__(group, kernels)
        control = connect()
        assert control.watch is not None
        self._watch, self._same_node = control.watch, find_same_node_peers(control)

    def all_gather(self, unsharded: Sequence[Tensor]) -> Callable[[], None]:
        shards = [full.view(self.size, full.numel() // self.size).unbind() for full in unsharded]
        return self._swap("all-gather", [([own[self.index]] * self.size, own) for own in shards])

    def reduce_scatter(self, unsharded: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        shards, transfers = [], []
        for full in unsharded:
            size = self.shard_size(full)
            outgoing = [full[rank * size : (rank + 1) * size] for rank in range(self.size)]
            own = outgoing[self.index]
            shards.append(empty((size,), full.dtype, full.device))
            # The next rank's part lands in the result itself.
            landing = {self.index: own, (self.index + 1) % self.size: shards[-1][: len(own)]}
            incoming = [
                landing[rank] if rank in landing else empty(own.shape, own.dtype, own.device)
                for rank in range(self.size)
            ]
            transfers.append((outgoing, incoming))
        swapped = self._swap("reduce-scatter", transfers)

        def finish() -> list[Tensor]:
            swapped()
            for shard, (_, parts) in zip(shards, transfers, strict=True):
                self.kernels.sum_into(parts[(self.index + 1) % self.size], parts)
                if len(parts[0]) < len(shard):
                    shard[len(parts[0]) :].zero_()
            return shards

        return finish

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        result = empty((sum(received), rows.shape[1]), rows.dtype, rows.device)
        outgoing, incoming = rows.split(list(sent)), result.split(list(received))
        swapped = self._swap("all-to-all", [(outgoing, incoming)])
        incoming[self.index].copy_(outgoing[self.index])

        def finish() -> Tensor:
            swapped()
            return result

        return finish

    def all_reduce(self, values: Tensor) -> Tensor:
        if values.is_floating_point() and values.nbytes >= LEAST_BYTES:
            self.start_all_reduce([values.view(-1)])()
            return values

        def exchange(own: Tensor, to: Sequence[int], sources: Sequence[int]) -> list[Tensor]:
            places = [(peer, torch.empty_like(own)) for peer in sources]
            self._start("all-reduce", [(peer, own) for peer in to], places)()
            return [place for _, place in places]

        wide = accumulation_dtype(values.dtype) if values.is_floating_point() else values.dtype
        flat = values.to("cpu", wide).reshape(-1)
        return tree.combined(flat, self.index, self.size, torch.add, exchange).to(values).view(values.shape)

    def start_all_reduce(self, tensors: Sequence[Tensor]) -> Callable[[], None]:
        reduced = self.reduce_scatter(tensors)

        def finish() -> None:
            transfers = []
            for full, shard in zip(tensors, reduced(), strict=True):
                places = [full[rank * len(shard) : (rank + 1) * len(shard)] for rank in range(self.size)]
                own = places[self.index].copy_(shard[: len(places[self.index])])
                transfers.append(([own] * self.size, places))
            self._swap("all-reduce", transfers)()

        return finish

    def point_to_point(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        return self._through_host(self._post, "transfer between stages", sends, receives)

    def _post(self, operation: str, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        """A receive that is posted long before its send must not hold up the queue of direct reads."""
        return self._watch.start(self.group, operation, sends, receives)

    def _start(self, operation: str, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        return self._watch.start(self.group, operation, *self._same_node.divert(self.group, sends, receives))

    def _swap(
        self, operation: str, transfers: Sequence[tuple[Sequence[Tensor], Sequence[Tensor]]]
    ) -> Callable[[], None]:
        """For each pair of lists, send entry r of the first to rank r, and receive entry r of the second."""
        sends, receives = [], []
        for offset in range(1, self.size):
            source, destination = (self.index - offset) % self.size, (self.index + offset) % self.size
            for outgoing, incoming in transfers:
                receives.append((source, incoming[source]))
                sends.append((destination, outgoing[destination]))
        return self._through_host(self._start, operation, sends, receives)

    @staticmethod
    def _through_host(
        start: Callable[[str, Transfers, Transfers], Callable[[], None]],
        operation: str,
        sends: Transfers,
        receives: Transfers,
    ) -> Callable[[], None]:
        hosts = [(peer, own if own.is_cpu else torch.empty_like(own, device="cpu")) for peer, own in receives]
        staged = [
            (place, host) for (_, place), (_, host) in zip(receives, hosts, strict=True) if not place.is_cpu
        ]
        arrived = start(operation, [(peer, own.cpu()) for peer, own in sends], hosts)

        def finish() -> None:
            arrived()
            for place, host in staged:
                place.copy_(host)

        return finish
