"""The least and the greatest value that an integer tensor can hold, whatever the batch and the weights."""

import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.axes import named_arguments, worked_dims
from ruda_compile.ir.function import Function
from ruda_compile.ir.sizes import Expr, Size, product, substitute, symbol, symbols_in, terms_of
from ruda_compile.ir.specs import arguments, is_tensor, spec_of
from ruda_compile.ir.step import Step

aten = torch.ops.aten

# Every entry of the result is one of the first operand's.
REARRANGING = {aten.view, aten.permute, aten.expand, aten.repeat, aten.clone, aten.detach, aten.flip}
_CHOOSING = {aten.slice, aten.gather, aten.index, aten.index_select, aten.take, aten.amax, aten.amin}
# These give values of the first operand, and then their positions.
_RANKING = {aten.sort, aten.topk, aten.max, aten.min, aten.cummax, aten.cummin, aten.kthvalue, aten.median}


class Bounds(NamedTuple):
    """Both are included. None stands for no bound."""

    low: Size | None = None
    high: Size | None = None

    def within(self, low: Size, high: Size) -> bool:
        return _at_most(low, self.low) and _at_most(self.high, high)

    @property
    def nonzero(self) -> bool:
        return _at_most(1, self.low) or _at_most(self.high, -1)


class BoundsFinder:
    """A function's input is bounded by what all its callers pass."""

    def __init__(self, step: Step | None) -> None:
        self._found: dict[fx.Node, Bounds] = {}
        self._passed: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for call in (call for function in (step.functions() if step else ()) for call in function.calls()):
            for own, given in zip(call.target.inputs, arguments(call), strict=True):  # type: ignore[union-attr]
                self._passed[own].append(given)

    def of(self, value: Any) -> Bounds:
        if isinstance(value, int | Expr):
            return Bounds(value, value)
        if not is_tensor(value) or spec_of(value).dtype not in (torch.int32, torch.int64):
            return Bounds(0, 1) if is_tensor(value) and spec_of(value).dtype == torch.bool else Bounds()
        if value not in self._found:
            self._found[value] = Bounds()  # a block's result may be an input of its next call
            self._found[value] = self._find(value)
        return self._found[value]

    def _either(self, values: Iterable[Any]) -> Bounds:
        parts = list(map(self.of, values))
        return Bounds(_least([part.low for part in parts]), _greatest([part.high for part in parts]))

    def _find(self, node: fx.Node) -> Bounds:
        kind, args = getattr(node.target, "overloadpacket", None), arguments(node)
        if node.op == "placeholder":
            return self._either(self._passed[node])
        if node.target is operator.getitem:
            return self._of_result(*args)
        if node.target is ops.constant and (table := args[0].tensor).numel() and not table.is_meta:
            return Bounds(int(table.min()), int(table.max()))
        if kind in REARRANGING or kind in _CHOOSING or kind is aten._to_copy:
            return self.of(args[0])
        if kind in (aten.cat, aten.stack):
            return self._either(args[0])
        if kind is aten.where:
            return self._either(args[1:])
        if kind is aten.masked_fill:
            return self._either(args[::2])
        if kind is aten.full:
            return self.of(args[1])
        if kind is aten.arange and all(isinstance(arg, int | Expr) for arg in args):
            start, end, step = (*args, 1)[:3] if len(args) > 1 else (0, args[0], 1)
            return Bounds(start, end - 1) if _at_most(1, step) else Bounds(end + 1, start)
        if kind in (aten.argmax, aten.argmin):
            return Bounds(0, _extent(node) - 1)
        if kind in (aten.sum, aten.cumsum):
            low, high = self.of(args[0])
            return Bounds(0, high * _extent(node)) if _at_most(0, low) and high is not None else Bounds()
        if kind in (aten.clamp, aten.clamp_min, aten.clamp_max, aten.maximum, aten.minimum):
            return self._clamped(node)
        if kind in (aten.add, aten.sub, aten.rsub, aten.mul, aten.remainder, aten.floor_divide, aten.div):
            plain = len(args) == 2 and node.kwargs.get("alpha", 1) == 1
            return _arithmetic(kind, *map(self.of, args)) if plain else Bounds()
        return Bounds()

    def _of_result(self, call: fx.Node, position: int) -> Bounds:
        if isinstance(call.target, Function):
            return self.of(call.target.outputs[position])
        if getattr(call.target, "overloadpacket", None) in _RANKING:
            return Bounds(0, _extent(call) - 1) if position else self.of(call.args[0])
        return Bounds()

    def _clamped(self, node: fx.Node) -> Bounds:
        given = {formal.name: value for formal, value in named_arguments(node)}
        if "other" in given:
            given["min" if node.target is aten.maximum.default else "max"] = given["other"]
        low, high = self.of(given["self"])
        if given.get("min") is not None:
            floor = self.of(given["min"])
            low = low if floor.low is None or _at_most(floor.low, low) else floor.low
            high = _greatest([high, floor.high])
        if given.get("max") is not None:
            ceiling = self.of(given["max"])
            high = high if ceiling.high is None or _at_most(high, ceiling.high) else ceiling.high
            low = _least([low, ceiling.low])
        return Bounds(low, high)


def _extent(node: fx.Node) -> Size:
    """How many entries of the first operand each result is chosen or added from."""
    shape = spec_of(arguments(node)[0]).shape
    dims = worked_dims(node)
    if dims is None and getattr(node.target, "overloadpacket", None) is aten.sum:
        return product(shape)
    return product(shape[dim] for dim in dims or ())


def _arithmetic(kind: Any, left: Bounds, right: Bounds) -> Bounds:
    if kind is aten.remainder:
        return Bounds(0, right.high - 1) if _at_most(1, right.low) and right.high is not None else Bounds()
    if left.low is None or left.high is None or right.low is None or right.high is None:
        return Bounds()
    if kind is aten.add:
        return Bounds(left.low + right.low, left.high + right.high)
    if kind is aten.sub:
        return Bounds(left.low - right.high, left.high - right.low)
    if kind is aten.rsub:
        return Bounds(right.low - left.high, right.high - left.low)
    if kind is aten.mul and _at_most(0, left.low) and _at_most(0, right.low):
        return Bounds(left.low * right.low, left.high * right.high)
    if kind is not aten.mul and _at_most(0, left.low) and _at_most(1, right.low):
        # In this form, (rows * length - 1) // length comes out as rows - 1.
        whole = (left.high + 1) // right.low
        return Bounds(0, whole - 1 if whole * right.low == left.high + 1 else left.high // right.low)
    return Bounds()


def _at_most(small: Size | None, large: Size | None) -> bool:
    """Whether that can be shown for all sizes of 1 or more."""
    if small is None or large is None:
        return False
    gap = large - small
    terms = terms_of(substitute(gap, {name: symbol(name) + 1 for name in symbols_in(gap)}))
    return all(factor > 0 and all(isinstance(atom, str) for atom in atoms) for atoms, factor in terms)


def _least(sizes: list[Size | None]) -> Size | None:
    return next((size for size in sizes if all(_at_most(size, other) for other in sizes)), None)


def _greatest(sizes: list[Size | None]) -> Size | None:
    return next((size for size in sizes if all(_at_most(other, size) for other in sizes)), None)
