"""Reads the reshapes with which Transformer-XL turns scores by distance into scores by key."""

from typing import Any

import torch
from torch import fx

from ruda_compile.ir.graph import add_node, remove_dead_nodes
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step
from ruda_compile.passes.patterns.scores import NoMatchError, read, viewed

aten = torch.ops.aten


def fold_relative_shifts(step: Step) -> None:
    """Afterwards `x.view(W, T)[1:].view(T, W - 1)[:, :S]` is a gather, in which each query keeps to its row.

    Entry (t, s) is `x[t, T - t + s]`, provided that `T + S <= W`.
    """
    for function in step.functions():
        graph, folded = function.graph, False
        for target in (aten.slice.Tensor, aten.index_select.default):
            for node in graph.find_nodes(op="call_function", target=target):
                try:
                    source, width = _unshifted(node)
                except NoMatchError:
                    continue
                with graph.inserting_before(node):
                    node.replace_all_uses_with(_gathered(source, width, node))
                folded = True
        if folded:
            remove_dead_nodes(graph)


def _unshifted(node: fx.Node) -> tuple[fx.Node, Size]:
    shifted, dim, *chosen = arguments(node)
    rest = read(shifted, aten.view.default)[0]
    turned, *span = read(rest, aten.slice.Tensor)
    shape = spec_of(node).shape
    if len(shape) < 2 or dim not in (-1, len(shape) - 1):
        raise NoMatchError
    (*leading, queries, keys), width = shape, spec_of(shifted).shape[-1] + 1
    if node.target is aten.slice.Tensor:
        takes_the_first = chosen == [0, keys, 1]
    else:
        takes_the_first = chosen[0].target is aten.arange.default
    spare = width - queries - keys
    fits = spec_of(turned).shape == (*leading, width, queries) and span == [len(leading), 1, width, 1]
    if not (takes_the_first and fits and isinstance(spare, int) and spare >= 0):
        raise NoMatchError
    return read(turned, aten.view.default)[0], width


def _gathered(source: fx.Node, width: Size, like: fx.Node) -> fx.Node:
    def add(target: Any, shape: Any, *args: Any) -> fx.Node:
        return add_node(like.graph, target, args, TensorSpec(tuple(shape), torch.int64), like)

    *leading, queries, keys = shape = spec_of(like).shape
    query, key = (add(aten.arange.default, [count], count) for count in (queries, keys))
    columns = add(aten.add.Tensor, [keys], key, queries)
    columns = add(aten.sub.Tensor, [queries, keys], columns, viewed(query, queries, 1))
    args = viewed(source, *leading, queries, width), -1, add(aten.expand.default, shape, columns, list(shape))
    return add_node(like.graph, aten.gather.default, args, spec_of(like), like)
