"""Encoder-decoder models whose two sides have their own vocabularies, widths and depths."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ruda_compile.errors import BatchError, RudaError
from ruda_compile.ir.batch import IGNORED_LABEL
from ruda_compile.nn.attention import AttentionOptions, Places
from ruda_compile.nn.decoding import decode_greedily
from ruda_compile.nn.stacks import Context, LayerCache, PerLayer, Stack, StackConfig
from ruda_compile.objectives.pooling import POOLINGS, pool
from ruda_compile.ops import accumulation_dtype


class DecoderCache(NamedTuple):
    """The tokens decoded so far. A step returns a new cache, so one that fails leaves the old one valid."""

    positions: Tensor
    source: Places
    layers: tuple[LayerCache, ...]


class EncoderDecoderOutput(NamedTuple):
    loss: Tensor | None
    logits: Tensor
    last_hidden_state: Tensor
    encoder_last_hidden_state: Tensor | None
    cache: DecoderCache | None = None


class ClassifierOutput(NamedTuple):
    """A row with no visible token is not valid, and its logits are the head's for a vector of zeros."""

    loss: Tensor | None
    logits: Tensor
    valid_rows: Tensor
    token_counts: Tensor
    last_hidden_state: Tensor


class _TwoStacks(nn.Module):
    def __init__(
        self, source: StackConfig, target: StackConfig, cross_attention: PerLayer | None, tie_embeddings: bool
    ) -> None:
        super().__init__()
        self.encoder = Stack(source)
        self.decoder = Stack(target, cross_attention or AttentionOptions(), source.width)
        if tie_embeddings:
            if (source.vocabulary, source.width) != (target.vocabulary, target.width):
                raise RudaError(
                    f"Embeddings of {source.vocabulary} x {source.width} and {target.vocabulary} x "
                    f"{target.width} cannot be tied. Give both sides one vocabulary and one width."
                )
            self.decoder.tokens.weight = self.encoder.tokens.weight

    def encode(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """The memory that the decoder looks at: [rows, source tokens, source width]."""
        places = Places.of(input_ids, attention_mask, position_ids, cu_seqlens)
        memory: Tensor = self.encoder(input_ids, token_type_ids, Context(places, places))[0]
        return memory

    def _context(
        self,
        tokens: Tensor,
        memory: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        decoder_cu_seqlens: Tensor | None = None,
    ) -> Context:
        fits = memory.dim() == 3 and memory.shape[0] == tokens.shape[0] and memory.device == tokens.device
        if not fits or memory.shape[2] != self.encoder.width:
            raise BatchError(
                f"The memory has shape {list(memory.shape)} on {memory.device}, but the decoder needs "
                f"{tokens.shape[0]} rows of width {self.encoder.width} on {tokens.device}. "
                "Encode the sources of these targets with this model."
            )
        counts = [0 if bounds is None else bounds.shape[0] - 1 for bounds in (cu_seqlens, decoder_cu_seqlens)]
        if counts[0] != counts[1]:
            raise BatchError(
                f"The batch packs {counts[0]} source documents but {counts[1]} target documents. "
                "Give cu_seqlens and decoder_cu_seqlens with one document each for every pair."
            )
        source = Places.of(memory, attention_mask, position_ids, cu_seqlens)
        target = Places.of(tokens, decoder_attention_mask, decoder_position_ids, decoder_cu_seqlens)
        return Context(target, target, source, memory)


class EncoderDecoder(_TwoStacks):
    """Predicts the target's tokens from the source, with the batch keys of transformers' BART and T5."""

    def __init__(
        self,
        source: StackConfig,
        target: StackConfig,
        *,
        cross_attention: PerLayer | None = None,
        tie_embeddings: bool = False,
        tie_head: bool = False,
        start_token_id: int = 0,
        eos_token_id: int | None = None,
        pad_token_id: int = 0,
    ) -> None:
        super().__init__(source, target, cross_attention, tie_embeddings)
        self.head = nn.Linear(target.width, target.vocabulary, bias=False)
        if tie_head:
            self.head.weight = self.decoder.tokens.weight
        self.start_token_id, self.eos_token_id, self.pad_token_id = start_token_id, eos_token_id, pad_token_id

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        decoder_token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        decoder_cu_seqlens: Tensor | None = None,
    ) -> EncoderDecoderOutput:
        """Decoder input `t` predicts label `t`. Left out, the inputs are the labels moved right."""
        if decoder_input_ids is None:
            if labels is None:
                raise BatchError("The decoder has no tokens. Give decoder_input_ids or labels.")
            places = Places.of(labels, decoder_attention_mask, decoder_position_ids, decoder_cu_seqlens)
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels, places.documents)
        output = self.decode(
            decoder_input_ids,
            self.encode(input_ids, attention_mask, token_type_ids, position_ids, cu_seqlens),
            decoder_token_type_ids=decoder_token_type_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cu_seqlens=cu_seqlens,
            decoder_attention_mask=decoder_attention_mask,
            decoder_position_ids=decoder_position_ids,
            decoder_cu_seqlens=decoder_cu_seqlens,
        )
        if labels is None:
            return output
        return output._replace(loss=_cross_entropy(output.logits.flatten(0, 1), labels.flatten()))

    def prepare_decoder_input_ids_from_labels(
        self, labels: Tensor, documents: Tensor | None = None
    ) -> Tensor:
        """The start token, then each label but the last. Each of the `documents` starts again."""
        moved = functional.pad(labels, (1, 0), value=self.start_token_id)[:, :-1]
        if documents is not None:
            first = documents != functional.pad(documents, (1, 0))[:, :-1]
            moved = torch.where(first, self.start_token_id, moved)
        return torch.where(moved < 0, self.pad_token_id, moved)

    def decode(
        self,
        decoder_input_ids: Tensor,
        encoder_outputs: Tensor | None = None,
        *,
        decoder_token_type_ids: Tensor | None = None,
        cache: DecoderCache | None = None,
        use_cache: bool = False,
        **layout: Any,
    ) -> EncoderDecoderOutput:
        """`layout` takes the masks, positions and boundaries of both sides, under `forward`'s names.

        With `use_cache`, the output has a cache. Given that, the next call takes only its new tokens and
        nothing of the source; a `decoder_attention_mask` then covers the old tokens and the new.
        """
        use_cache = use_cache or cache is not None
        if use_cache and layout.get("decoder_cu_seqlens") is not None:
            raise BatchError("Packed pairs cannot be decoded with a cache. Give each pair its own row.")
        if cache is not None:
            masks = layout.get("decoder_attention_mask"), layout.get("decoder_position_ids")
            context = _continued(cache, decoder_input_ids, *masks)
        elif encoder_outputs is not None:
            context = self._context(decoder_input_ids, encoder_outputs, **layout)
        else:
            raise BatchError("decode needs `encoder_outputs`, which encode returns, or a `cache`.")
        hidden, layers = self.decoder(
            decoder_input_ids, decoder_token_type_ids, context, cache and cache.layers, use_cache
        )
        assert context.source is not None
        extended = DecoderCache(context.keys.positions, context.source, layers) if use_cache else None
        return EncoderDecoderOutput(None, self.head(hidden), hidden, encoder_outputs, extended)

    @torch.no_grad()
    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        max_new_tokens: int = 20,
        *,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        pad_token_id: int | None = None,
    ) -> Tensor:
        """The start token and the greedy continuation of each row."""
        source: dict[str, Any] = {"attention_mask": attention_mask, "position_ids": position_ids}

        def step(tokens: Tensor, cache: DecoderCache | None) -> tuple[Tensor, Any]:
            if cache is None:
                memory = self.encode(input_ids=input_ids, token_type_ids=token_type_ids, **source)
                output = self.decode(
                    decoder_input_ids=tokens, encoder_outputs=memory, use_cache=True, **source
                )
            else:
                output = self.decode(decoder_input_ids=tokens, cache=cache)
            return output.logits, output.cache

        return decode_greedily(
            step,
            input_ids.new_full((input_ids.shape[0], 1), self.start_token_id),
            max_new_tokens,
            self.eos_token_id if eos_token_id is None else eos_token_id,
            self.pad_token_id if pad_token_id is None else pad_token_id,
        )


class EncoderDecoderClassifier(_TwoStacks):
    """Pools the decoder's visible tokens, and predicts one of `classes` for each pair."""

    def __init__(
        self,
        source: StackConfig,
        target: StackConfig,
        classes: int,
        *,
        pooling: str = "last",
        head_norm: bool = False,
        cross_attention: PerLayer | None = None,
        tie_embeddings: bool = False,
    ) -> None:
        if pooling not in POOLINGS:
            raise RudaError(f"There is no pooling {pooling!r}. Choose one of {', '.join(POOLINGS)}.")
        super().__init__(source, target, cross_attention, tie_embeddings)
        self.pooling = pooling
        self.head_norm = target.norm(target.width) if head_norm else nn.Identity()
        self.dropout = nn.Dropout(target.dropout)
        self.head = nn.Linear(target.width, classes)

    def forward(
        self,
        input_ids: Tensor,
        decoder_input_ids: Tensor,
        attention_mask: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        decoder_token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        decoder_cu_seqlens: Tensor | None = None,
    ) -> ClassifierOutput:
        """`labels` has one class for each pair. The loss leaves out pairs with no visible target token."""
        context = self._context(
            decoder_input_ids,
            self.encode(input_ids, attention_mask, token_type_ids, position_ids, cu_seqlens),
            *(attention_mask, position_ids, cu_seqlens),
            *(decoder_attention_mask, decoder_position_ids, decoder_cu_seqlens),
        )
        hidden, _ = self.decoder(decoder_input_ids, decoder_token_type_ids, context)
        rows, visible = hidden, context.queries.visible
        if decoder_cu_seqlens is not None:
            numbers = torch.arange(decoder_cu_seqlens.shape[0] - 1, device=hidden.device)
            assert context.queries.documents is not None
            own = numbers[:, None] == context.queries.documents
            rows, visible = hidden.expand(own.shape[0], -1, -1), own if visible is None else own & visible
        pooled, counts = pool(rows, visible, self.pooling)
        logits = self.head(self.dropout(self.head_norm(pooled)))
        loss = None
        if labels is not None:
            if labels.shape != counts.shape:
                raise BatchError(
                    f"labels has shape {list(labels.shape)}, but there are {counts.shape[0]} pairs. Give one "
                    "class for each, and mark packed pairs with cu_seqlens and decoder_cu_seqlens."
                )
            loss = _cross_entropy(logits, torch.where(counts > 0, labels, IGNORED_LABEL))
        return ClassifierOutput(loss, logits, counts > 0, counts, hidden)


def _continued(cache: DecoderCache, tokens: Tensor, mask: Tensor | None, positions: Tensor | None) -> Context:
    rows, _, past, _ = cache.layers[0].own.keys.shape
    if tokens.shape[0] != rows:
        raise BatchError(
            f"The cache has {rows} rows, but the step has {tokens.shape[0]}. Keep the same rows."
        )
    if mask is not None and mask.shape[1] != past + tokens.shape[1]:
        raise BatchError(
            f"decoder_attention_mask covers {mask.shape[1]} tokens, but there are {past} cached ones and "
            f"{tokens.shape[1]} new ones. Make it cover both."
        )
    if positions is None:
        positions = cache.positions[:, -1:] + 1 + torch.arange(tokens.shape[1], device=tokens.device)
    together = torch.cat([cache.positions.expand(rows, -1), positions.expand(rows, -1)], 1)
    return Context(Places(positions), Places(together, None if mask is None else mask != 0), cache.source)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(
        logits.to(accumulation_dtype(logits.dtype)), labels, ignore_index=IGNORED_LABEL
    )
