"""Runs a Python function of the batch's values on the host, for each batch, in place of tracing it."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from ruda_compile.ir.sizes import Size
from ruda_compile.support.torch_private import pytree
from ruda_compile.tracing.values import ValueReader

# Given a result, and what makes a symbol for its first dimension: its shape for all batches.
Shapes = Callable[[Tensor, Callable[[], Size]], Sequence[Size]]


def call_on_host(
    reader: ValueReader,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    shape_of: Shapes,
    marks: Mapping[str, Any],
) -> Any:
    """Its tensors become inputs of the graph, and other results guards. NotImplemented if it cannot."""
    leaves, outline = pytree.tree_flatten((args, kwargs))
    given = [reader.local(leaf) if isinstance(leaf, Tensor) else reader.sizes.size(leaf) for leaf in leaves]
    if any(own is None and leaf is not None for own, leaf in zip(given, leaves, strict=True)):
        return NotImplemented

    def run(*values: Any) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, Tensor.clone, pytree.tree_unflatten(values, outline))
        return pytree.tree_flatten(function(*args, **kwargs))

    def result(node: fx.Node) -> Any:
        if not isinstance(value := reader.value(node), Tensor):
            return reader.fixed(node)
        return reader.feed(node, shape_of(value, lambda: reader.own_size(reader.add(len, (node,)))), **marks)

    found = reader.add(run, tuple(given))
    results, outlined = (reader.add(operator.getitem, (found, at)) for at in range(2))
    count = reader.fixed(reader.add(len, (results,)))
    parts = [result(reader.add(operator.getitem, (results, at))) for at in range(count)]
    return pytree.tree_unflatten(parts, reader.value(outlined))
