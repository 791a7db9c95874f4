"""Ranks that do not exist: torch's fake process group lets one process run a step of a job of any size."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from ruda_compile.runtime.transport import Collectives

# A prime, so that no two rows of a weight are equal, which would send every token to the same experts.
_NOISE_LENGTH = 65521


class Simulated(Collectives):
    """Makes the calls that NCCL would get, then fills in what peers like this rank would have sent.

    Sizes and indices are sound, and floating-point values mean nothing.
    """

    def all_gather(self, wholes: Sequence[Tensor]) -> Callable[[], None]:
        own = [whole.view(self.size, whole.numel() // self.size)[self.index].clone() for whole in wholes]
        super().all_gather(wholes)()
        for whole, piece in zip(wholes, own, strict=True):
            if whole.is_floating_point():
                fill_with_noise(whole)
            else:
                whole.view(self.size, len(piece)).copy_(piece)
        return lambda: None

    def reduce_scatter(self, wholes: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        pieces = super().reduce_scatter(wholes)()
        for piece in pieces:
            fill_with_noise(piece)
        # A real reduction holds its operands until it is awaited.
        return lambda wholes=wholes: pieces  # type: ignore[misc]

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


def fill_with_noise(tensor: Tensor) -> None:
    noise, flat = _noise(), tensor.detach().view(-1)
    whole = len(flat) // _NOISE_LENGTH * _NOISE_LENGTH
    flat[:whole].view(-1, _NOISE_LENGTH).copy_(noise)
    flat[whole:].copy_(noise[: len(flat) - whole])


@cache
def _noise() -> Tensor:
    return torch.randn(_NOISE_LENGTH, generator=torch.Generator().manual_seed(0), device="cpu") * 0.02
