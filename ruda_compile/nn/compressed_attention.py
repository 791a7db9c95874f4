"""Causal attention over a window of recent tokens, and over compressed entries for all before them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ruda_compile.errors import BatchError, RudaError
from ruda_compile.nn.checks import check_positive, check_sizes
from ruda_compile.nn.compressor import Compressor, CompressorCache, Rope, last_tokens, valid_at
from ruda_compile.objectives.losses import LossTerms
from ruda_compile.ops import accumulation_dtype
from ruda_compile.ops.sparse import choose_rows, chosen_dots, chosen_sum


@dataclass(frozen=True)
class CompressedAttentionConfig:
    """Queries go through a bottleneck of `query_rank`, and each group of heads through one of `output_rank`.

    A token sees itself and the `window` - 1 before it uncompressed. The `sink` is a learned logit for each
    head that takes probability and adds nothing.
    """

    width: int
    heads: int
    head_dim: int
    query_rank: int
    output_rank: int
    output_groups: int = 1
    window: int = 128
    rope_dim: int = 0
    rope_base: float = 10000.0
    sink: bool = True
    eps: float = 1e-6

    def __post_init__(self) -> None:
        sizes = ("width", "heads", "head_dim", "query_rank", "output_rank", "output_groups", "window")
        check_sizes(**{name: getattr(self, name) for name in sizes})
        check_positive(eps=self.eps)
        self.rope.check(self.head_dim)
        if self.heads % self.output_groups:
            raise RudaError(
                f"{self.heads} heads do not make {self.output_groups} equal output_groups. Choose a divisor."
            )

    @property
    def rope(self) -> Rope:
        return Rope(self.rope_dim, self.rope_base)


class AttentionCache(NamedTuple):
    """A call returns a new cache, so one that fails leaves the old one valid."""

    window: Tensor
    compressor: CompressorCache
    indexer: CompressorCache | None


class Attended(NamedTuple):
    """`indexer_loss` has one term for each token, if it was asked for and the layer has an indexer."""

    output: Tensor
    indexer_loss: LossTerms | None
    cache: AttentionCache | None


class IndexQueries(NamedTuple):
    """Entry j scores `sum_h weights[t, h] * relu(queries[t, h] . keys.entries[j])` for token t."""

    queries: Tensor
    weights: Tensor
    keys: CompressorCache

    def loss(self, chosen: Tensor, attention: Tensor) -> LossTerms:
        """How far the softmax of the scores is from `attention` [B, T, K], over the `chosen` entries."""
        dots = chosen_dots(self.queries, self.keys.entries, chosen)
        scores = (dots.relu() * self.weights.unsqueeze(-1)).sum(2)
        predicted = torch.where(chosen >= 0, scores, torch.finfo(scores.dtype).min).log_softmax(-1)
        mass = attention.sum(-1, keepdim=True)
        target = attention.detach() / torch.where(mass > 0, mass, 1).detach()
        gaps = torch.where(target > 0, target.log() - predicted, 0)
        return LossTerms((target * gaps).sum(-1), None, mass.squeeze(-1) > 0)


class LightningIndexer(nn.Module):
    """Scores the entries with a few narrow heads. No gradient flows through it into its inputs."""

    def __init__(
        self, config: CompressedAttentionConfig, ratio: int, heads: int, dim: int, rope: Rope
    ) -> None:
        super().__init__()
        self.heads, self.dim, self.rope = heads, dim, rope
        self.queries = nn.Linear(config.query_rank, heads * dim, bias=False)
        self.head_weights = nn.Linear(config.width, heads, bias=False)
        self.compressor = Compressor(config.width, dim, ratio, True, rope, config.eps)

    def forward(
        self, hidden: Tensor, latent: Tensor, valid: Tensor, cache: CompressorCache | None = None
    ) -> IndexQueries:
        hidden, latent = hidden.detach(), latent.detach()
        queries = self.queries(latent).unflatten(-1, (self.heads, self.dim))
        return IndexQueries(
            self.rope(queries, _positions(hidden, valid).unsqueeze(1)),
            self.head_weights(hidden) / math.sqrt(self.heads * self.dim),
            self.compressor(hidden, valid, cache),
        )


class GroupedLinear(nn.Module):
    """Maps each of `groups` equal parts of the input by its own rows of the weight.

    It is no `nn.Linear`, which peft would adapt as if it were one matrix.
    """

    def __init__(self, in_features: int, out_features: int, groups: int) -> None:
        super().__init__()
        self.groups, self.weight = groups, nn.Parameter(torch.empty(out_features, in_features // groups))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        parts = zip(input.chunk(self.groups, -1), self.weight.chunk(self.groups), strict=True)
        return torch.cat([functional.linear(part, weight) for part, weight in parts], -1)


class CompressedAttention(nn.Module):
    """Each token and each entry is one vector, which all heads use as both key and value."""

    indexer: LightningIndexer | None
    topk: int

    def __init__(self, config: CompressedAttentionConfig, ratio: int, overlap: bool) -> None:
        super().__init__()
        self.config, all_heads = config, config.heads * config.head_dim
        self.query_down = nn.Linear(config.width, config.query_rank, bias=False)
        self.query_norm = nn.RMSNorm(config.query_rank, config.eps)
        self.query_up = nn.Linear(config.query_rank, all_heads, bias=False)
        self.local = nn.Linear(config.width, config.head_dim, bias=False)
        self.local_norm = nn.RMSNorm(config.head_dim, config.eps)
        self.compressor = Compressor(config.width, config.head_dim, ratio, overlap, config.rope, config.eps)
        self.sink = nn.Parameter(torch.zeros(config.heads)) if config.sink else None
        all_groups = config.output_groups * config.output_rank
        self.output_down = GroupedLinear(all_heads, all_groups, config.output_groups)
        self.output_up = nn.Linear(all_groups, config.width, bias=False)

    def reset_parameters(self) -> None:
        if self.sink is not None:
            nn.init.zeros_(self.sink)

    def forward(
        self,
        hidden: Tensor,
        valid: Tensor | None = None,
        cache: AttentionCache | None = None,
        *,
        use_cache: bool = False,
        indexer_warmup: bool = False,
        output_indexer_loss: bool = False,
    ) -> Attended:
        """`valid` [B, S] covers the cached tokens and then those of `hidden` [B, T, width].

        During `indexer_warmup` a token reads every entry before it, whatever the indexer says.
        """
        config, valid = self.config, _checked_mask(hidden, valid, cache)
        positions = _positions(hidden, valid)
        present = (valid if cache is None else valid[:, positions]).unsqueeze(-1)
        hidden = torch.where(present, hidden, 0)

        latent = self.query_norm(self.query_down(hidden))
        queries = self.query_up(latent).unflatten(-1, (config.heads, config.head_dim))
        queries = functional.rms_norm(queries, (config.head_dim,), eps=config.eps)
        queries = config.rope(queries, positions.unsqueeze(1))
        local = config.rope(self.local_norm(self.local(hidden)), positions)
        local = local if cache is None else torch.cat([cache.window, local], 1)
        compressed = self.compressor(hidden, valid, cache and cache.compressor)
        index: IndexQueries | None = None
        if self.indexer is not None:
            index = self.indexer(hidden, latent, valid, cache and cache.indexer)

        entries = torch.where(present, self._chosen_entries(valid, positions, index, indexer_warmup), -1)
        rows = [self._window(valid, positions, local), torch.where(entries < 0, -1, entries + local.shape[1])]
        table, chosen = torch.cat([local, compressed.entries], 1), torch.cat(rows, -1)
        attention = self._attention(queries, table, chosen)
        context = config.rope(chosen_sum(attention, table, chosen), -positions.unsqueeze(1))
        output = torch.where(present, self.output_up(self.output_down(context.flatten(2))), 0)

        loss = kept = None
        if output_indexer_loss and index is not None:
            loss = index.loss(entries, attention[..., config.window :].sum(2))
        if use_cache or cache is not None:
            kept = AttentionCache(
                last_tokens(local, config.window), compressed, index.keys if index else None
            )
        return Attended(output, loss, kept)

    def _window(self, valid: Tensor, positions: Tensor, local: Tensor) -> Tensor:
        """[B, T, window]: rows of `local`, or -1. Every token has its own, so that no softmax is empty."""
        back = torch.arange(self.config.window, device=valid.device)
        seen = positions.unsqueeze(1) - back
        return torch.where(valid_at(valid, seen) | (back == 0), seen + (local.shape[1] - valid.shape[1]), -1)

    def _chosen_entries(
        self, valid: Tensor, positions: Tensor, index: IndexQueries | None, all_of_them: bool
    ) -> Tensor:
        """[B, T, K], with -1 in spare slots. A token sees the entries whose blocks end at it or before."""
        filled, counts = self.compressor.filled(valid), (positions + 1) // self.compressor.ratio
        if index is None or all_of_them:
            numbers = torch.arange(filled.shape[1], device=valid.device)
            return torch.where(filled.unsqueeze(1) & (numbers < counts.unsqueeze(1)), numbers, -1)
        scoring = (part.detach() for part in (index.queries, index.weights, index.keys.entries))
        best: Tensor = choose_rows(*scoring, filled, counts, self.topk)
        return best

    def _attention(self, queries: Tensor, table: Tensor, chosen: Tensor) -> Tensor:
        """[B, T, heads, K]: each head's probability on its token's rows."""
        scores = chosen_dots(queries, table, chosen) * self.config.head_dim**-0.5
        scores = torch.where(chosen.unsqueeze(2) >= 0, scores, -math.inf)
        if self.sink is None:
            return scores.softmax(-1)
        sink = self.sink.to(accumulation_dtype(self.sink.dtype)).unsqueeze(1)
        top = torch.maximum(scores.amax(-1, keepdim=True), sink).detach()
        powers = (scores - top).exp()
        return powers * (powers.sum(-1, keepdim=True) + (sink - top).exp()).reciprocal()


class HeavilyCompressedAttention(CompressedAttention):
    """A token reads every entry before it. Each stands for one block of `ratio` tokens."""

    def __init__(self, config: CompressedAttentionConfig, ratio: int = 128) -> None:
        super().__init__(config, ratio, overlap=False)
        self.indexer = None


class CompressedSparseAttention(CompressedAttention):
    """A token reads the `topk` entries that its indexer scores best; of equals, the earlier ones.

    The indexer learns only from its own loss, which trains nothing else.
    """

    def __init__(
        self,
        config: CompressedAttentionConfig,
        ratio: int = 4,
        topk: int = 32,
        index_heads: int = 4,
        index_dim: int = 16,
        index_rope_base: float = 10000.0,
    ) -> None:
        super().__init__(config, ratio, overlap=True)
        check_sizes(topk=topk, index_heads=index_heads, index_dim=index_dim)
        self.topk, rope = topk, Rope(config.rope_dim, index_rope_base)
        self.indexer = LightningIndexer(config, ratio, index_heads, index_dim, rope)


def _positions(hidden: Tensor, valid: Tensor) -> Tensor:
    return torch.arange(hidden.shape[1], device=hidden.device) + (valid.shape[1] - hidden.shape[1])


def _checked_mask(hidden: Tensor, valid: Tensor | None, cache: AttentionCache | None) -> Tensor:
    if hidden.dim() != 3 or hidden.shape[1] < 1:
        raise BatchError(
            f"Attention takes [rows, tokens, width] with a token or more, not {list(hidden.shape)}."
        )
    if valid is None and cache is None:
        return torch.ones_like(hidden[..., 0], dtype=torch.bool)
    fits = valid is not None and valid.dim() == 2 and valid.shape[0] == hidden.shape[0]
    if valid is None or not fits or not _covers(valid.shape[1] - hidden.shape[1], cache):
        raise BatchError("`valid` must be [rows, tokens], and cover the cached tokens and then the new ones.")
    return valid.bool()


def _covers(earlier_tokens: int, cache: AttentionCache | None) -> bool:
    return earlier_tokens == 0 if cache is None else earlier_tokens > 0
