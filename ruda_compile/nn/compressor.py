"""Pools each block of tokens into one entry, which attention reads in the place of those tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ruda_compile.errors import RudaError
from ruda_compile.nn.checks import check_positive, check_sizes
from ruda_compile.ops import accumulation_dtype

# With two entries to spare no size is ever 0 or 1, so one compiled graph serves every length.
_SPARE_ENTRIES = 2


@dataclass(frozen=True)
class Rope:
    """Turns the adjacent pairs of the last `dim` channels, pair i by position * base^(-2i / dim)."""

    dim: int = 0
    base: float = 10000.0

    def check(self, channels: int) -> None:
        check_positive(rope_base=self.base)
        if not isinstance(self.dim, int) or self.dim % 2 or not 0 <= self.dim <= channels:
            raise RudaError(f"rope_dim is {self.dim!r}. Give an even number from 0 to {channels}.")

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """`positions` broadcasts against all of `x` but its channels."""
        if not self.dim:
            return x
        acc_dtype = accumulation_dtype(x.dtype)
        exponents = torch.arange(0, self.dim, 2, dtype=acc_dtype, device=x.device) / -self.dim
        angles = positions.unsqueeze(-1) * self.base**exponents
        cos, sin = angles.cos(), angles.sin()
        even, odd = x[..., -self.dim :].unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
        return torch.cat([x[..., : -self.dim], turned.to(x.dtype)], -1)


class CompressorCache(NamedTuple):
    """The projections of the last two blocks' worth of tokens, and the entries so far."""

    recent: Tensor
    entries: Tensor


class Compressor(nn.Module):
    """Each channel of entry j is a softmax-weighted sum over the valid tokens of block j, of `ratio` tokens.

    With `overlap`, the same softmax also covers block j - 1, through projections of its own. An entry is
    normalised, and turned to the position of its block's first token.
    """

    def __init__(
        self, width: int, dim: int, ratio: int, overlap: bool, rope: Rope | None = None, eps: float = 1e-6
    ) -> None:
        super().__init__()
        check_sizes(width=width, dim=dim, ratio=ratio)
        self.dim, self.ratio, self.overlap, self.rope = dim, ratio, overlap, rope or Rope()
        self.rope.check(dim)
        channels = 2 * dim if overlap else dim
        self.values = nn.Linear(width, channels, bias=False)
        self.gates = nn.Linear(width, channels, bias=False)
        self.position_bias = nn.Parameter(torch.zeros(ratio, channels))
        self.norm = nn.RMSNorm(dim, eps)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.position_bias)

    def forward(self, hidden: Tensor, valid: Tensor, cache: CompressorCache | None = None) -> CompressorCache:
        """`valid` [B, S] covers the cached tokens and then those of `hidden` [B, T, width].

        The entries of the S // ratio whole blocks are followed by two that no token may read.
        """
        projected = torch.cat([self.values(hidden), self.gates(hidden)], -1)
        if cache is not None:
            return self._extended(cache, projected, valid)
        entries = self._pooled(self._blocks(projected), self._blocks(valid), 0)
        return CompressorCache(last_tokens(projected, 2 * self.ratio), entries)

    def filled(self, valid: Tensor) -> Tensor:
        """[B, entries]: whether any valid token is in each entry."""
        blocks = self._blocks(valid).any(2)
        return blocks[:, 1:] | blocks[:, :-1] if self.overlap else blocks[:, 1:]

    def _blocks(self, tokens: Tensor) -> Tensor:
        """[B, blocks, ratio, ...], filled up with zeros: block -1, then one for each entry."""
        entries, ratio = self._entries(tokens.shape[1]), self.ratio
        padding = (0, 0) * (tokens.dim() - 2) + (ratio, entries * ratio - tokens.shape[1])
        return functional.pad(tokens, padding).unflatten(1, (entries + 1, ratio))

    def _entries(self, tokens: int) -> int:
        return tokens // self.ratio + _SPARE_ENTRIES

    def _pooled(self, blocks: Tensor, valid: Tensor, first: int) -> Tensor:
        """Entries from number `first` on, of `blocks` that begin one before it."""
        values, gates = blocks.to(accumulation_dtype(blocks.dtype)).chunk(2, -1)
        gates = torch.where(valid.unsqueeze(-1), gates + self.position_bias, torch.finfo(gates.dtype).min)
        values, gates = (
            torch.cat([part[:, :-1, :, : self.dim], part[:, 1:, :, self.dim :]], 2)
            if self.overlap
            else part[:, 1:]
            for part in (values, gates)
        )
        entries = self.norm((gates.softmax(2) * values).sum(2).to(blocks.dtype))
        return self.rope(entries, (torch.arange(entries.shape[1], device=blocks.device) + first) * self.ratio)

    def _extended(self, cache: CompressorCache, projected: Tensor, valid: Tensor) -> CompressorCache:
        """Pools the block that was open, and those after it."""
        ratio, total, device = self.ratio, valid.shape[1], valid.device
        first, recent = (total - projected.shape[1]) // ratio, torch.cat([cache.recent, projected], 1)
        blocks = torch.arange(self._entries(projected.shape[1]) + 2, device=device) + (first - 1)
        positions = blocks.unsqueeze(1) * ratio + torch.arange(ratio, device=device)
        tokens = recent[:, (positions + (recent.shape[1] - total)).clamp(max=recent.shape[1] - 1)]
        fresh = self._pooled(tokens, valid_at(valid, positions), first)
        numbers = torch.arange(self._entries(total), device=device)
        rows = torch.where(numbers < first, numbers, numbers + (cache.entries.shape[1] - first))
        return CompressorCache(last_tokens(recent, 2 * ratio), torch.cat([cache.entries, fresh], 1)[:, rows])


def last_tokens(tokens: Tensor, count: int) -> Tensor:
    """[B, count, C] from `tokens` [B, T, C]. The first token stands in for those before it."""
    return tokens[:, (torch.arange(-count, 0, device=tokens.device) + tokens.shape[1]).clamp(min=0)]


def valid_at(valid: Tensor, positions: Tensor) -> Tensor:
    """[B, *positions.shape]. No position outside `valid` [B, S] is valid."""
    inside = positions.clamp(0, valid.shape[1] - 1)
    return valid[:, inside] & (inside == positions)
