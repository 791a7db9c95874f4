"""A transport on torch's fake process group, with which one process runs a job of any size."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from ruda_compile.distributed.faults.watchdog import Transfers
from ruda_compile.distributed.transport import Collectives

# A prime, so that no two rows of a weight are equal, which would send every token to the same experts.
_NOISE_LENGTH = 65521


class Simulated(Collectives):
    """Makes the calls that NCCL would get, then fills in what peers like this rank would have sent.

    Sizes and indices are sound, and floating-point values mean nothing.
    """

    def all_gather(self, unsharded: Sequence[Tensor]) -> Callable[[], None]:
        own = [full.view(self.size, full.numel() // self.size)[self.index].clone() for full in unsharded]
        super().all_gather(unsharded)()
        for full, shard in zip(unsharded, own, strict=True):
            if full.is_floating_point():
                fill_with_noise(full)
            else:
                full.view(self.size, len(shard)).copy_(shard)
        return lambda: None

    def reduce_scatter(self, unsharded: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        shards = super().reduce_scatter(unsharded)()
        for shard in shards:
            fill_with_noise(shard)
        # A real reduction holds its operands until it is awaited.
        return lambda unsharded=unsharded: shards  # type: ignore[misc]

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        """Every peer sends this rank what it sends itself."""
        finish = super().all_to_all(rows, sent, received)
        result, own = finish(), rows.split(list(sent))[self.index]
        if all(count == len(own) for count in received):
            result.view(self.size, *own.shape).copy_(own)
        else:
            result.zero_()
        return finish

    def all_reduce(self, values: Tensor) -> Tensor:
        super().all_reduce(values.clone())
        return values * self.size

    def point_to_point(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        for _, place in receives:
            (fill_with_noise if place.is_floating_point() else Tensor.zero_)(place)
        return lambda sends=sends: None  # type: ignore[misc]


def fill_with_noise(tensor: Tensor) -> None:
    noise, flat = _noise(), tensor.detach().view(-1)
    full = len(flat) // _NOISE_LENGTH * _NOISE_LENGTH
    flat[:full].view(-1, _NOISE_LENGTH).copy_(noise)
    flat[full:].copy_(noise[: len(flat) - full])


@cache
def _noise() -> Tensor:
    return torch.randn(_NOISE_LENGTH, generator=torch.Generator().manual_seed(0), device="cpu") * 0.02
