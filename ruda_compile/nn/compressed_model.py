"""A language model of hyper-connections, compressed attention and routed experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ruda_compile.batches.packed import Packed
from ruda_compile.errors import BatchError, RudaError
from ruda_compile.ir.batch import IGNORED_LABEL
from ruda_compile.nn.checks import check_sizes
from ruda_compile.nn.compressed_attention import AttentionCache, CompressedAttention
from ruda_compile.nn.decoding import decode_greedily
from ruda_compile.nn.experts import RoutedExperts
from ruda_compile.nn.hyper_connections import HyperConnection, expand_streams, merge_streams
from ruda_compile.objectives.losses import LossTerms, cross_entropy_terms
from ruda_compile.ops import accumulation_dtype


class GatedFeedForward(nn.Module):
    """down(silu(gate x) * up x): a dense layer, or a shared expert."""

    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        check_sizes(width=width, inner_width=inner_width)
        self.gate = nn.Linear(width, inner_width, bias=False)
        self.up = nn.Linear(width, inner_width, bias=False)
        self.down = nn.Linear(inner_width, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down(functional.silu(self.gate(hidden)) * self.up(hidden))
        return output


class Routed(NamedTuple):
    """One expert layer's [tokens, experts] and [tokens, top_k], in the order of `balancing_loss`."""

    router_logits: Tensor
    selected_experts: Tensor


class LayerOutput(NamedTuple):
    streams: Tensor
    indexer_loss: LossTerms | None
    routed: Routed | None
    cache: AttentionCache | None


class CompressedLayer(nn.Module):
    """Attention and then a feed-forward, each normalised and inside a hyper-connection of its own.

    `feed_forward` is a `RoutedExperts` or any module from [..., width] to the same. A `shared_expert` reads
    the same input, and its output is added.
    """

    def __init__(
        self,
        attention: CompressedAttention,
        feed_forward: nn.Module,
        shared_expert: nn.Module | None = None,
        *,
        streams: int = 4,
        iterations: int = 20,
    ) -> None:
        super().__init__()
        width, eps = attention.config.width, attention.config.eps
        self.attention_connection = HyperConnection(width, streams, iterations, eps)
        self.attention_norm = nn.RMSNorm(width, eps)
        self.attention = attention
        self.feed_forward_connection = HyperConnection(width, streams, iterations, eps)
        self.feed_forward_norm = nn.RMSNorm(width, eps)
        self.feed_forward, self.shared_expert = feed_forward, shared_expert

    def forward(
        self,
        streams: Tensor,
        present: Tensor,
        valid: Tensor,
        cache: AttentionCache | None = None,
        output_routing: bool = False,
        **options: bool,
    ) -> LayerOutput:
        """`present` is the part of `valid` that covers `streams`. `options` are those of the attention."""
        mixing = self.attention_connection.mixing(streams)
        attended = self.attention(self.attention_norm(mixing.read(streams)), valid, cache, **options)
        streams = mixing.write(streams, attended.output)

        mixing, routed = self.feed_forward_connection.mixing(streams), None
        hidden = self.feed_forward_norm(mixing.read(streams))
        if isinstance(self.feed_forward, RoutedExperts):
            update, logits, selected, *_ = self.feed_forward.detailed(hidden, present)
            routed = Routed(logits, selected) if output_routing else None
        else:
            update = self.feed_forward(hidden)
        if self.shared_expert is not None:
            update = update + self.shared_expert(hidden)
        streams = mixing.write(streams, torch.where(present.unsqueeze(-1), update, 0))
        return LayerOutput(streams, attended.indexer_loss, routed, attended.cache)


class CompressedCache(NamedTuple):
    """Which of the tokens so far are valid, and what each layer keeps of them."""

    valid: Tensor
    layers: tuple[AttentionCache, ...]


class CompressedOutput(NamedTuple):
    """`indexer_loss` adds each sparse layer's mean over its tokens that read an entry.

    `document_indexer_losses` is the same for each row or packed document alone. Neither is part of `loss`.
    """

    loss: Tensor | None
    logits: Tensor
    last_hidden_state: Tensor
    indexer_loss: Tensor | None = None
    document_indexer_losses: Tensor | None = None
    routing: tuple[Routed, ...] | None = None
    cache: CompressedCache | None = None


class CompressedLM(nn.Module):
    """A causal language model with transformers' batch keys. It numbers its own positions."""

    def __init__(
        self, vocabulary: int, layers: Sequence[CompressedLayer], tie_embeddings: bool = False
    ) -> None:
        super().__init__()
        check_sizes(vocabulary=vocabulary)
        shapes = {(layer.attention_connection.streams, layer.attention.config.width) for layer in layers}
        if len(shapes) != 1:
            raise RudaError(
                f"The layers have these (streams, width): {sorted(shapes)}. Give one or more, all alike."
            )
        ((self.streams, width),) = shapes
        self.tokens = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(layers)
        self.norm = nn.RMSNorm(width, layers[-1].attention.config.eps)
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tie_embeddings:
            self.tokens.weight = self.head.weight

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        loss_weights: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        cache: CompressedCache | None = None,
        use_cache: bool = False,
        indexer_warmup: bool = False,
        output_indexer_loss: bool = False,
        output_routing: bool = False,
    ) -> CompressedOutput:
        """With a `cache`, give only the new tokens. `attention_mask` covers those, or the cached ones too."""
        options = {
            "use_cache": use_cache,
            "indexer_warmup": indexer_warmup,
            "output_indexer_loss": output_indexer_loss,
            "output_routing": output_routing,
        }
        batch = {"input_ids": input_ids, "attention_mask": attention_mask}
        batch |= {"labels": labels, "loss_weights": loss_weights}
        if cu_seqlens is not None:
            if use_cache or cache is not None:
                raise BatchError("A packed batch cannot be decoded from a cache. Give each document a row.")
            return self._packed({**batch, "cu_seqlens": cu_seqlens}, options)

        present, valid = self._masks(input_ids, attention_mask, cache)
        streams = expand_streams(torch.where(present.unsqueeze(-1), self.tokens(input_ids), 0), self.streams)
        outputs = []
        for layer, past in zip(
            self.layers, cache.layers if cache else [None] * len(self.layers), strict=True
        ):
            outputs.append(layer(streams, present, valid, past, **options))
            streams = outputs[-1].streams
        hidden = self.norm(merge_streams(streams))
        logits = self.head(hidden)
        loss = None if labels is None else _next_token_loss(logits, labels, loss_weights)
        _, losses, routing, caches = (
            tuple(part for part in parts if part is not None) for parts in zip(*outputs, strict=True)
        )
        whole, by_row = _indexer_losses(losses, hidden) if output_indexer_loss else (None, None)
        kept = CompressedCache(valid, caches) if caches else None
        return CompressedOutput(
            loss, logits, hidden, whole, by_row, routing if output_routing else None, kept
        )

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        max_new_tokens: int = 20,
        *,
        eos_token_id: int | Sequence[int] | None = None,
        pad_token_id: int | None = None,
    ) -> Tensor:
        """Each prompt and its greedy continuation. Pad prompts on the left."""

        def step(tokens: Tensor, cache: CompressedCache | None) -> tuple[Tensor, Any]:
            mask = attention_mask if cache is None else None
            output = self(input_ids=tokens, attention_mask=mask, cache=cache, use_cache=True)
            return output.logits, output.cache

        return decode_greedily(step, input_ids, max_new_tokens, eos_token_id, pad_token_id)

    def _masks(
        self, tokens: Tensor, mask: Tensor | None, cache: CompressedCache | None
    ) -> tuple[Tensor, Tensor]:
        """Which of the new tokens are valid, and which of all."""
        if tokens.dim() != 2 or tokens.shape[1] < 1:
            raise BatchError(
                f"input_ids must be [rows, tokens] with a token or more, not {list(tokens.shape)}."
            )
        if cache is not None and (
            cache.valid.shape[0] != tokens.shape[0] or len(cache.layers) != len(self.layers)
        ):
            raise BatchError(
                "The cache has other rows or layers than this call. Pass what the last one returned."
            )
        mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask != 0
        if mask.shape == tokens.shape:
            return mask, mask if cache is None else torch.cat([cache.valid, mask], 1)
        if cache is None or mask.shape != (tokens.shape[0], cache.valid.shape[1] + tokens.shape[1]):
            raise BatchError(
                f"attention_mask has shape {list(mask.shape)}, but input_ids has {list(tokens.shape)}. "
                "Give one entry for each new token, or for each cached and new token."
            )
        present = mask[:, cache.valid.shape[1] :]
        return present, torch.cat([cache.valid, present], 1)

    def _packed(self, batch: dict[str, Any], options: dict[str, Any]) -> CompressedOutput:
        """Blocks restart in each document, so each gets a row, as it does in a compiled step."""
        packed = Packed.of(batch)
        assert packed is not None
        documents = torch.arange(len(packed.source.lengths))
        output: CompressedOutput = self.forward(
            **packed.as_sequences(documents, {"labels": IGNORED_LABEL}, True), **options
        )
        padded = output.logits.shape[:2]

        def repacked(rows: Tensor) -> Tensor:
            return packed.repacked(packed.source, [documents], [rows])

        routing = output.routing and tuple(
            Routed(*(repacked(part.unflatten(0, padded)).flatten(0, 1) for part in routed))
            for routed in output.routing
        )
        hidden = repacked(output.last_hidden_state)
        return output._replace(logits=repacked(output.logits), last_hidden_state=hidden, routing=routing)


def _next_token_loss(logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    if labels.shape != logits.shape[:2]:
        raise BatchError(f"labels has shape {list(labels.shape)}. Give one label for each of the input_ids.")
    labels = functional.pad(labels, (0, 1), value=IGNORED_LABEL)[:, 1:].reshape(-1)
    weights = None if weights is None else functional.pad(weights, (0, 1))[:, 1:].reshape(-1)
    return cross_entropy_terms(logits.flatten(0, 1), labels, IGNORED_LABEL, 0.0, None, weights).mean()


def _indexer_losses(layers: Sequence[LossTerms], hidden: Tensor) -> tuple[Tensor, Tensor]:
    """That of the whole batch, and that of each row."""
    zeros = hidden.new_zeros(hidden.shape[0], dtype=accumulation_dtype(hidden.dtype))
    by_row = (values.sum(1) / valid.sum(1).clamp(min=1) for values, _, valid in layers if valid is not None)
    first, *others = [terms.mean() for terms in layers] or [zeros.new_zeros(())]
    return sum(others, first), sum(by_row, zeros)
