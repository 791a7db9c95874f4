"""Multi-head attention with explicit positions, masks and windows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ruda_compile.errors import BatchError, RudaError
from ruda_compile.nn.compressor import Rope


@dataclass(frozen=True)
class AttentionOptions:
    """`window` holds inclusive distances to the left and right, with -1 for no limit.

    `transform(heads, positions)` changes queries and keys [rows, heads, tokens, width], as `Rotary` does.
    `bias(distances)` turns key minus query positions [rows, queries, keys] into a term for the scores
    [rows, heads, queries, keys]. Either may be a module; layers that are given the same one share it.
    """

    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    scale: float | None = None
    transform: Callable[[Tensor, Tensor], Tensor] | None = None
    bias: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        if len(self.window) != 2 or min(self.window) < -1:
            raise RudaError(f"window is {self.window}. Give two distances of 0 or more, or -1 for no limit.")


@dataclass(frozen=True)
class Rotary:
    """Rotates each pair of adjacent channels by an angle that grows with the position."""

    base: float = 10000.0

    def __call__(self, heads: Tensor, positions: Tensor) -> Tensor:
        rope = Rope(heads.shape[-1], self.base)
        rope.check(heads.shape[-1])
        return rope(heads, positions[:, None])


class Places(NamedTuple):
    """Where tokens stand. Each field is [rows, tokens], or [1, tokens] if all rows agree."""

    positions: Tensor
    visible: Tensor | None = None
    documents: Tensor | None = None

    @staticmethod
    def of(
        tokens: Tensor, mask: Tensor | None, positions: Tensor | None, cu_seqlens: Tensor | None = None
    ) -> Places:
        """Positions count from 0 in each document unless they are given."""
        if mask is not None and mask.shape != tokens.shape[:2]:
            raise BatchError(
                f"A mask has shape {list(mask.shape)}, but its tokens have {list(tokens.shape[:2])}. "
                "Give one entry for each token."
            )
        visible = None if mask is None else mask != 0
        index = torch.arange(tokens.shape[1], device=tokens.device)[None]
        if cu_seqlens is not None:
            _check_boundaries(cu_seqlens, tokens)
            documents = torch.bucketize(index, cu_seqlens, right=True) - 1
            positions = index - cu_seqlens[documents] if positions is None else positions
            return Places(positions, visible, documents)
        if positions is None:
            return Places(index, visible)
        restarts = positions[:, 1:] <= positions[:, :-1]
        if visible is not None:
            restarts = restarts & visible[:, 1:] & visible[:, :-1]
        return Places(positions, visible, functional.pad(restarts.long(), (1, 0)).cumsum(1))


class KeysAndValues(NamedTuple):
    """Both [rows, heads, tokens, head width]. The keys have had their position transform."""

    keys: Tensor
    values: Tensor

    def extended(self, new: KeysAndValues) -> KeysAndValues:
        return KeysAndValues(torch.cat([self.keys, new.keys], 2), torch.cat([self.values, new.values], 2))


class Attention(nn.Module):
    """Queries of `width` look at tokens of `memory_width`. A query that sees nothing has a zero context."""

    def __init__(
        self,
        width: int,
        memory_width: int,
        heads: int,
        head_width: int,
        bias: bool,
        options: AttentionOptions,
    ) -> None:
        super().__init__()
        self.heads, self.head_width = heads, head_width
        self.causal, self.window, self.scale = options.causal, options.window, options.scale
        self.transform, self.score_bias = options.transform, options.bias
        self.query = nn.Linear(width, heads * head_width, bias)
        self.key = nn.Linear(memory_width, heads * head_width, bias)
        self.value = nn.Linear(memory_width, heads * head_width, bias)
        self.output = nn.Linear(heads * head_width, width, bias)

    def project(self, memory: Tensor, positions: Tensor) -> KeysAndValues:
        keys = self._positioned(self._split(self.key(memory)), positions)
        return KeysAndValues(keys, self._split(self.value(memory)))

    def forward(self, hidden: Tensor, queries: Places, seen: KeysAndValues, keys: Places) -> Tensor:
        query = self._positioned(self._split(self.query(hidden)), queries.positions)
        mask = self._mask(queries, keys)
        context = functional.scaled_dot_product_attention(query, *seen, mask, scale=self.scale)
        return self.output(context.transpose(1, 2).flatten(2))

    def _split(self, hidden: Tensor) -> Tensor:
        return hidden.unflatten(-1, (self.heads, self.head_width)).transpose(1, 2)

    def _positioned(self, heads: Tensor, positions: Tensor) -> Tensor:
        return heads if self.transform is None else self.transform(heads, positions)

    def _mask(self, queries: Places, keys: Places) -> Tensor | None:
        # Distances between positions, not indices, keep a cached step aligned with the keys before it.
        distances = keys.positions[:, None, :] - queries.positions[:, :, None]
        left, right = self.window[0], 0 if self.causal else self.window[1]
        rules = []
        if left >= 0:
            rules.append(distances >= -left)
        if right >= 0:
            rules.append(distances <= right)
        if keys.visible is not None:
            rules.append(keys.visible[:, None, :])
        if queries.documents is not None and keys.documents is not None:
            rules.append(queries.documents[:, :, None] == keys.documents[:, None, :])
        allowed = None
        for rule in rules:
            allowed = rule[:, None] if allowed is None else allowed & rule[:, None]
        if self.score_bias is None:
            return allowed
        bias = self.score_bias(distances)
        return bias if allowed is None else torch.where(allowed, bias, -torch.inf)


def _check_boundaries(cu_seqlens: Tensor, tokens: Tensor) -> None:
    """Reads values, which is safe: a compiled model gets the documents as rows, and no boundaries."""
    bounds = cu_seqlens.tolist()
    if tokens.shape[0] != 1 or bounds[:1] != [0] or bounds[-1] != tokens.shape[1] or bounds != sorted(bounds):
        raise BatchError(
            f"The boundaries {bounds} do not fit tokens of shape {list(tokens.shape[:2])}. Give one row, and "
            "boundaries that go from 0 to its length and never decrease."
        )
