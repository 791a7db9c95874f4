"""Finds attention that is written out, as it must be for a soft cap, and makes it one operator."""

from dataclasses import replace
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.pairwise import maker_of
from ruda_compile.analysis.sharding_rules import kind_of
from ruda_compile.ir.graph import add_item, add_node, remove_dead_nodes
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of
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
    probabilities = _before(_before(arguments(product)[0], aten.view.default), aten._to_copy.default)
    logits, dim, _ = read(probabilities, aten._softmax.default)
    if dim not in (-1, len(spec_of(logits).shape) - 1):
        raise NoMatchError
    logits = _unshifted(probabilities)
    by_head = _before(logits, aten._to_copy.default)
    if len(spec_of(by_head).shape) == 3:
        by_head = read(by_head, aten.view.default)[0]
    scores = read_scores(by_head, product)
    whole = spec_of(scores.node)
    wide = ops.accumulation_dtype(whole.dtype)
    masked = scores.bias is None or (
        is_mask(scores.bias) and spec_of(scores.bias).shape[2:] == whole.shape[2:]
    )
    by_rows = spec_of(logits).shape[-1] == whole.shape[-1]
    if not by_rows or not masked or spec_of(logits).dtype not in (whole.dtype, wide):
        raise NoMatchError
    args, spec = attention_arguments(scores, product)
    specs = spec, TensorSpec(whole.shape[:3], wide)
    return add_item(add_node(product.graph, ops.attention, args, specs, product), 0)


def _before(node: fx.Node, target: Any) -> fx.Node:
    source: fx.Node = arguments(node)[0] if node.target is target else node
    return source if len(node.users) == 1 else node


def _unshifted(softmax: fx.Node) -> fx.Node:
    """Its logits, from which the largest of each row is no longer subtracted."""
    logits: fx.Node = arguments(softmax)[0]
    if logits.target is aten.sub.Tensor and not logits.kwargs:
        source, shift = arguments(logits)
        largest = maker_of(shift)[0] if is_tensor(shift) else logits
        is_largest = kind_of(largest) in (aten.max, aten.amax) and largest.args[0] is source
        if is_largest and spec_of(shift) == replace(spec_of(logits), shape=(*spec_of(logits).shape[:-1], 1)):
            softmax.update_arg(0, logits := source)
            remove_dead_nodes(softmax.graph)
    return logits
