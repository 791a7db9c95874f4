"""Checksums of sharded tensors, which add up to the same however a tensor is cut."""

from collections.abc import Iterable, Sequence

import torch

from ruda_compile.runtime.shards import Shards

_CHUNK_ELEMENTS = {"cpu": 1 << 16, "cuda": 1 << 22}
_MULTIPLIER = 0x2545F4914F6CDD1D


def own_sums(shards: Shards, names: Iterable[str]) -> dict[str, int]:
    """Each element's bits times an odd number that its index gives, summed with wrap-around."""
    sums = {}
    for name in names:
        cut = shards.cuts[name]
        local, start = shards.local(name).detach()[: None if cut.is_original else 0], cut.span.start
        total = torch.zeros((), dtype=torch.int64, device=local.device)
        for chunk in local.split(_CHUNK_ELEMENTS[local.device.type]):
            entries = torch.arange(start, start := start + len(chunk), device=local.device)
            factors = cut.part.positions(entries).mul_(_MULTIPLIER)
            # Through fp32, so that widening the weights does not change it.
            bits = chunk.float().view(torch.int32) if chunk.is_floating_point() else chunk
            total += factors.bitwise_xor_(factors >> 29).bitwise_or_(1).mul_(bits).sum()
        sums[name] = int(total)
    return sums


def checksum(name: str, by_rank: Sequence[dict[str, int]]) -> str:
    return f"{sum(own[name] for own in by_rank) % 2**64:016x}"
