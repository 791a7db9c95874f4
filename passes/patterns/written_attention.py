"""Finds attention that is written out, as it must be for a soft cap, and makes it one operator."""

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.ir.graph import add_item, add_node
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.passes.patterns.block_masks import is_mask
from ruda_compile.passes.patterns.scores import (
    NoMatchError,
    attention_arguments,
    fold_products,
    read,
    read_scores,
)

aten = torch.ops.aten


def fold_written_attention(step: Step) -> None:
    """Afterwards `softmax(cap * tanh(q @ k.mT * scale / cap) + mask) @ v` builds no score matrix.

    The cap is optional, and the mask is an `attention_mask` or absent. Where the model also reads the scores
    or the probabilities, as dropout does, it is left alone.
    """
    fold_products(step, _fold)


def _fold(product: fx.Node) -> fx.Node:
    probabilities = _before_cast(read(arguments(product)[0], aten.view.default)[0])
    logits, dim, _ = read(probabilities, aten._softmax.default)
    scores = read_scores(_before_cast(logits), product)
    whole = spec_of(scores.node)
    wide = ops.accumulation_dtype(whole.dtype)
    masked = scores.bias is None or (
        is_mask(scores.bias) and spec_of(scores.bias).shape[2:] == whole.shape[2:]
    )
    if dim not in (-1, 3) or not masked or spec_of(logits).dtype not in (whole.dtype, wide):
        raise NoMatchError
    args, spec = attention_arguments(scores, product)
    specs = spec, TensorSpec(whole.shape[:3], wide)
    return add_item(add_node(product.graph, ops.attention, args, specs, product), 0)


def _before_cast(node: fx.Node) -> fx.Node:
    source: fx.Node = arguments(node)[0] if node.target is aten._to_copy.default else node
    return source if len(node.users) == 1 else node
