"""Follows the arithmetic on `arange(rows)`, to tell which indices point each sample at itself."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile.ir.sizes import Expr, Size, exact_quotient, symbol, symbols_in
from ruda_compile.ir.specs import arguments, spec_of

aten = torch.ops.aten

_SAME_VALUES = {aten.view, aten.permute, aten.expand, aten.clone, aten.detach, aten._to_copy, aten.repeat}


class SampleIndices(NamedTuple):
    """Values that are `stride` times the sample's number plus an offset; with no stride, any function of it.

    The offset lies in [0, stride) unless the values are `shifted`. Those that are `counting` are still
    0, 1, 2, ... along their dimension, whichever way the samples lie in it.
    """

    stride: Size | None = None
    shifted: bool = False
    counting: bool = False


def per_sample(size: Size, samples: frozenset[str]) -> Size | None:
    """How many of a dimension's entries each sample has."""
    names = samples & symbols_in(size)
    return exact_quotient(size, symbol(min(names))) if len(names) == 1 else None


def of_arange(node: fx.Node, samples: frozenset[str]) -> SampleIndices:
    args = arguments(node)
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    share = per_sample(spec_of(node).numel, samples)
    if share is None or not _is_factor(step, samples):
        return SampleIndices()
    return SampleIndices(share * step, start != 0, start == 0 and step == 1)


def after(node: fx.Node, given: Mapping[fx.Node, SampleIndices], samples: frozenset[str]) -> SampleIndices:
    """What `node` makes of its `given` operands. The others do not depend on the samples' numbers."""
    kind, args = getattr(node.target, "overloadpacket", None), arguments(node)
    (source, numbers), *others = given.items()
    operands = [arg for arg in args if arg is not source]
    if others or numbers.stride is None or len(operands) != len(args) - 1:
        return SampleIndices()
    if kind in _SAME_VALUES:
        kept = kind is not aten.repeat and spec_of(source).numel == spec_of(node).numel
        return numbers._replace(counting=numbers.counting and kept and _length(node) == _length(source))
    if kind is aten.slice:
        return numbers._replace(counting=False)
    other: Any = operands[0] if len(operands) == 1 else None
    if other is None or node.kwargs.get("alpha", 1) != 1:
        return SampleIndices()
    if kind is aten.add or (kind is aten.sub and args[0] is source):
        return numbers if other == 0 else SampleIndices(numbers.stride, True)
    if kind is aten.mul and _is_factor(other, samples):
        return SampleIndices(numbers.stride * other, numbers.shifted)
    floors = kind is aten.floor_divide or node.kwargs.get("rounding_mode") == "floor"
    if (
        (floors or (kind is aten.div and not numbers.shifted))
        and args[0] is source
        and _is_factor(other, samples)
    ):
        return SampleIndices(exact_quotient(numbers.stride, other), numbers.shifted)
    return SampleIndices()


def _length(node: fx.Node) -> list[Size]:
    return [size for size in spec_of(node).shape if size != 1]


def _is_factor(value: Any, samples: frozenset[str]) -> bool:
    """Whether `value` is a positive size that is the same on every rank."""
    return (
        not samples & symbols_in(value) if isinstance(value, Expr) else isinstance(value, int) and value > 0
    )
