"""One side of an encoder-decoder model: embeddings, layers and a final norm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from ruda_compile.errors import BatchError, RudaError
from ruda_compile.nn.attention import Attention, AttentionOptions, KeysAndValues, Places

PerLayer = AttentionOptions | Sequence[AttentionOptions]


@dataclass(frozen=True)
class StackConfig:
    """`positions` and `token_types` are the sizes of learned tables; None leaves one out.

    `attention` holds the options of self-attention, for all layers or for each. By default it is causal in
    a decoder and not in an encoder. Without `norm_first`, each norm follows its residual sum.
    """

    vocabulary: int
    width: int
    layers: int
    heads: int
    feed_forward_width: int
    head_width: int | None = None
    positions: int | None = None
    token_types: int | None = None
    attention: PerLayer | None = None
    activation: Callable[[Tensor], Tensor] = functional.gelu
    norm: Callable[[int], nn.Module] = nn.LayerNorm
    norm_first: bool = True
    embedding_norm: bool = False
    final_norm: bool = True
    bias: bool = True
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in ("vocabulary", "width", "layers", "heads", "feed_forward_width"):
            if getattr(self, name) < 1:
                raise RudaError(f"{name} is {getattr(self, name)}. Give a whole number of 1 or more.")
        if self.head_width is None and self.width % self.heads:
            raise RudaError(f"{self.heads} heads do not divide the width {self.width}. Give head_width.")


class LayerCache(NamedTuple):
    """What a layer has seen of its own stack, and in a decoder, of the source."""

    own: KeysAndValues
    source: KeysAndValues | None


class Context(NamedTuple):
    """What all layers of a stack get. `keys` covers the cached tokens and the new ones."""

    queries: Places
    keys: Places
    source: Places | None = None
    memory: Tensor | None = None


class Layer(nn.Module):
    """Self-attention, then cross-attention if it has options for that, then feed-forward."""

    def __init__(
        self, config: StackConfig, own: AttentionOptions, cross: AttentionOptions | None, memory_width: int
    ) -> None:
        super().__init__()
        width, bias = config.width, config.bias
        heads = config.heads, config.head_width or width // config.heads
        self.norm_first, self.activation = config.norm_first, config.activation
        self.attention = Attention(width, width, *heads, bias, own)
        self.attention_norm = config.norm(width)
        if cross is not None:
            self.cross_attention = Attention(width, memory_width, *heads, bias, cross)
            self.cross_attention_norm = config.norm(width)
        self.up = nn.Linear(width, config.feed_forward_width, bias)
        self.down = nn.Linear(config.feed_forward_width, width, bias)
        self.feed_forward_norm = config.norm(width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, hidden: Tensor, context: Context, cache: LayerCache | None, use_cache: bool
    ) -> tuple[Tensor, LayerCache | None]:
        branch = self._enter(hidden, self.attention_norm)
        own = self.attention.project(branch, context.queries.positions)
        own = own if cache is None else cache.own.extended(own)
        branch = self.attention(branch, context.queries, own, context.keys)
        hidden = self._leave(hidden, branch, self.attention_norm)

        source = None if cache is None else cache.source
        if context.source is not None:
            if context.memory is not None:
                source = self.cross_attention.project(context.memory, context.source.positions)
            branch = self._enter(hidden, self.cross_attention_norm)
            branch = self.cross_attention(branch, context.queries, source, context.source)
            hidden = self._leave(hidden, branch, self.cross_attention_norm)

        branch = self.down(self.activation(self.up(self._enter(hidden, self.feed_forward_norm))))
        hidden = self._leave(hidden, branch, self.feed_forward_norm)
        return hidden, LayerCache(own, source) if use_cache else None

    def _enter(self, hidden: Tensor, norm: nn.Module) -> Tensor:
        return norm(hidden) if self.norm_first else hidden

    def _leave(self, hidden: Tensor, branch: Tensor, norm: nn.Module) -> Tensor:
        hidden = hidden + self.dropout(branch)
        return hidden if self.norm_first else norm(hidden)


class Stack(nn.Module):
    """An encoder, or with `cross_attention` a decoder."""

    def __init__(
        self, config: StackConfig, cross_attention: PerLayer | None = None, memory_width: int = 0
    ) -> None:
        super().__init__()
        width = self.width = config.width
        self.tokens = nn.Embedding(config.vocabulary, width)
        self.positions = None if config.positions is None else nn.Embedding(config.positions, width)
        self.token_types = None if config.token_types is None else nn.Embedding(config.token_types, width)
        self.embedding_norm = config.norm(width) if config.embedding_norm else nn.Identity()
        self.dropout = nn.Dropout(config.dropout)
        own = _for_each_layer(config.attention or AttentionOptions(cross_attention is not None), config)
        cross = [None] * len(own) if cross_attention is None else _for_each_layer(cross_attention, config)
        self.layers = nn.ModuleList(
            Layer(config, *options, memory_width) for options in zip(own, cross, strict=True)
        )
        self.final_norm = config.norm(width) if config.final_norm else nn.Identity()

    def forward(
        self,
        tokens: Tensor,
        token_types: Tensor | None,
        context: Context,
        caches: Sequence[LayerCache] | None = None,
        use_cache: bool = False,
    ) -> tuple[Tensor, tuple[LayerCache, ...]]:
        hidden = self.tokens(tokens)
        if self.positions is not None:
            hidden = hidden + self.positions(context.queries.positions)
        if self.token_types is not None:
            hidden = hidden + self.token_types(tokens * 0 if token_types is None else token_types)
        elif token_types is not None:
            raise BatchError(
                "The batch has token types, but the model has no table for them. Leave them out."
            )
        hidden = self.dropout(self.embedding_norm(hidden))
        extended = []
        for index, layer in enumerate(self.layers):
            hidden, cache = layer(hidden, context, None if caches is None else caches[index], use_cache)
            extended.append(cache)
        return self.final_norm(hidden), tuple(extended) if use_cache else ()


def _for_each_layer(options: PerLayer, config: StackConfig) -> Sequence[AttentionOptions]:
    if isinstance(options, AttentionOptions):
        return [options] * config.layers
    if len(options) != config.layers:
        raise RudaError(
            f"There are attention options for {len(options)} layers, but the stack has {config.layers}. "
            "Give one for each layer, or a single one for all."
        )
    return options
