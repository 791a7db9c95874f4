"""Finds written-out attention with sinks, as DeepSeek-V4 and GPT-OSS have it, and makes it one operator."""

import torch
from torch import fx

from ruda_compile.ir.graph import add_node
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.ops.sinks import sink_attention
from ruda_compile.passes.patterns.scores import (
    NoMatchError,
    attention_arguments,
    fold_products,
    read,
    read_scores,
    viewed,
)

aten = torch.ops.aten


def fold_sink_attention(step: Step) -> None:
    """Afterwards `softmax(cat([q @ k.mT * scale + mask, sinks]))[..., :-1] @ v` builds no score matrix.

    The mask is optional, and so is subtracting each row's largest logit. Where the model also reads the
    scores or the probabilities, or learns the mask, it is left alone.
    """
    fold_products(step, _fold)


def _fold(product: fx.Node) -> fx.Node:
    probabilities, *span = read(read(arguments(product)[0], aten.view.default)[0], aten.slice.Tensor)
    logits, sinks = _scores_and_sinks(probabilities)
    scores = read_scores(logits, product)
    *leading, keys = spec_of(logits).shape
    if span != [3, 0, keys, 1] or spec_of(probabilities).dtype != spec_of(product).dtype:
        raise NoMatchError
    args, spec = attention_arguments(scores, product)
    return add_node(product.graph, sink_attention, (viewed(sinks, *leading), *args), spec, product)


def _scores_and_sinks(probabilities: fx.Node) -> tuple[fx.Node, fx.Node]:
    logits, dim, _ = read(probabilities, aten._softmax.default)
    readers = 1
    if logits.target is aten.sub.Tensor:
        logits, shift = read(logits, aten.sub.Tensor)
        if not isinstance(shift, fx.Node) or spec_of(shift).shape[-1:] != (1,):
            raise NoMatchError
        # Whatever is subtracted from a whole row, the softmax is the same.
        readers = len(logits.users)
    parts, *joined_dim = read(logits, aten.cat.default, readers)
    fits = len(parts) == 2 and {dim, *(joined_dim or [0])} <= {-1, 3} and readers <= 2
    if not fits or spec_of(parts[1]).shape[3:] != (1,) or spec_of(logits) != spec_of(probabilities):
        raise NoMatchError
    return parts[0], parts[1]
