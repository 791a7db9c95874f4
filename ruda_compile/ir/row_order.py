"""Follows where each row's entries lie as dimensions are merged and split, and refuses what shuffles them.

Shapes alone do not show this: [length, batch] can be reshaped to [batch, length], and both `repeat` and
`repeat_interleave` give [batch * heads]. Where the order is not known, nothing is refused.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile.ir.graph import Function, arguments, is_tensor, spec_of, symbols_of, tensor_specs
from ruda_compile.ir.rows import refusal
from ruda_compile.ir.sizes import Expr, Size, evaluate, symbol_name, symbols_in
from ruda_compile.ir.step import Step

aten = torch.ops.aten

_ROWS = 1_000_003  # a prime that no width is a multiple of
_INDEXING = {
    aten.index,
    aten.index_put,
    aten.index_select,
    aten.index_add,
    aten.index_copy,
    aten.gather,
    aten.scatter,
    aten.scatter_add,
    aten.take,
    aten._embedding_bag,
}


class _Order(NamedTuple):
    """The dimension that holds the rows has `size`, and moves to the next row every `run` entries.

    `numbers` marks values that are made from the rows' own numbers, as by `arange(rows)`.
    """

    size: Size
    run: int | None
    numbers: bool = False


class _Fault(NamedTuple):
    node: fx.Node
    text: str


def check_row_order(step: Step, results: Sequence[fx.Node]) -> None:
    """Raise `UnsupportedError` if one of `results`, nodes of the forward, depends on shuffled rows."""
    follower = _Follower(step.row_symbols, step.hints)
    found = follower.follow(step.forward, [follower.order_of(node, ()) for node in step.forward.inputs])
    for result in results:
        if isinstance(fault := found[result], _Fault):
            raise refusal(*fault)


class _Follower:
    """A node's value is an `_Order`, a `_Fault` behind it, or None if it does not differ by row."""

    def __init__(self, rows: frozenset[str], hints: Mapping[str, int]) -> None:
        self._rows, self._sizes = rows, {**hints, **dict.fromkeys(rows, _ROWS)}
        self._calls: dict[Any, list[Any]] = {}

    def follow(self, function: Function, inputs: Sequence[Any]) -> dict[fx.Node, Any]:
        found = dict(zip(function.inputs, inputs, strict=True))
        for node in function.graph.nodes:
            if node.op != "call_function":
                continue
            given = {source: found[source] for source in node.all_input_nodes if found[source] is not None}
            if isinstance(node.target, Function):
                found[node] = self._call(node.target, tuple(map(found.get, node.args)))
            elif node.target is operator.getitem and isinstance(found[arguments(node)[0]], list):
                found[node] = found[arguments(node)[0]][arguments(node)[1]]
            else:
                faults = (value for value in given.values() if isinstance(value, _Fault))
                found[node] = next(faults, None) or self._apply(node, given)
        return found

    def order_of(self, node: fx.Node, like: Sequence[_Order]) -> _Order | None:
        """For a result that keeps the order of those of its operands that have its size."""
        sizes = [size for spec in tensor_specs(node.meta["spec"])[:1] for size in spec.shape]
        size = next((size for size in sizes if self._rows & symbols_in(size)), None)
        if size is None:
            return None
        run = 1 if symbol_name(size) else next((own.run for own in like if own.size == size), None)
        return _Order(size, run, any(own.numbers for own in like))

    def _call(self, function: Function, inputs: tuple[Any, ...]) -> list[Any]:
        if (function, inputs) not in self._calls:
            found = self.follow(function, inputs)
            self._calls[function, inputs] = [found[output] for output in function.outputs]
        return self._calls[function, inputs]

    def _apply(self, node: fx.Node, given: dict[fx.Node, _Order]) -> _Order | _Fault | None:
        kind, orders = getattr(node.target, "overloadpacket", None), list(given.values())
        if not given:
            return self._begin(node)
        source: Any = arguments(node)[0] if node.args else None
        if kind is aten.remainder and self._wraps_each_row(source, arguments(node)[1]):
            return self.order_of(node, ())
        if kind in _INDEXING and (kind is aten._embedding_bag or self._rows & symbols_of(spec_of(source))):
            order = self.order_of(node, ())
            return order and order._replace(numbers=source in given and given[source].numbers)
        dtypes = [spec.dtype for spec in tensor_specs(node.meta["spec"])]
        if any(order.numbers for order in orders) and not set(dtypes) <= {torch.int32, torch.int64}:
            return _Fault(node, "uses each row's place on this rank")
        runs = {(order.size, order.run) for order in orders if order.run}
        result = self.order_of(node, orders)
        if kind is aten.cat and result and all(result.size != order.size for order in orders):
            same = {order.run for order in orders}
            return result._replace(run=same.pop() if len(same) == 1 else None)
        if len(runs) > len({size for size, _ in runs}):
            return _Fault(node, "lines up entries of different rows")
        if result is None or not is_tensor(source) or source not in given or given[source].run is None:
            return result
        run = self._moved(node, source, given[source].run, result.run)  # type: ignore[arg-type]
        return (
            _Fault(node, "deals each row's entries to other rows") if run == 0 else result._replace(run=run)
        )

    def _begin(self, node: fx.Node) -> _Order | _Fault | None:
        """For a node none of whose operands differs by row."""
        kind, order = getattr(node.target, "overloadpacket", None), self.order_of(node, ())
        operands = [source.meta["spec"] for source in node.all_input_nodes]
        if (
            order is None
            or kind in (None, aten.full, aten.expand, aten.view)
            or self._rows & symbols_of(operands)
        ):
            return None
        if kind is aten.arange:
            return order._replace(numbers=True)
        if kind is aten.repeat:
            dim, shape = self._shape(node)
            run = shape[dim] // self._value(arguments(node)[1][dim])
            return order._replace(run=run) if run > 1 else None
        return _Fault(node, "uses each row's place on this rank")

    def _wraps_each_row(self, source: Any, divisor: Any) -> bool:
        """As `arange(rows * length) % length` does, which leaves nothing of the rows' numbers."""
        if getattr(source, "target", None) is not aten.arange.default or not isinstance(divisor, int | Expr):
            return False
        return divisor != 0 and self._value(spec_of(source).numel) % (self._value(divisor) * _ROWS) == 0

    def _moved(self, node: fx.Node, source: fx.Node, run: int, unmoved: int | None) -> int | None:
        """The run in the result of a view, a slice or a repeat; 0 if the rows are torn apart."""
        (dim, before), (new_dim, after) = self._shape(source), self._shape(node)
        if (
            0 in before
            or 0 in after
            or len(self._rows & symbols_of((spec_of(source), node.meta["spec"]))) > 1
        ):
            return None
        if node.target is aten.view.default:
            run, rest = divmod(run * math.prod(before[dim + 1 :]), math.prod(after[new_dim + 1 :]))
            return 0 if rest or after[new_dim] % (run * _ROWS) else run
        if node.target is aten.slice.Tensor and arguments(node)[1] % len(before) == dim:
            _, _, start, _, step = arguments(node)
            whole = self._value(start) % (run * _ROWS) < step and run % step == 0
            return run // step if whole and after[dim] % (run // step * _ROWS) == 0 else 0
        return run if node.target is aten.repeat.default else unmoved

    def _shape(self, node: fx.Node) -> tuple[int, list[int]]:
        shape = tensor_specs(node.meta["spec"])[0].shape
        dim = next((dim for dim, size in enumerate(shape) if self._rows & symbols_in(size)), 0)
        return dim, [self._value(size) for size in shape]

    def _value(self, size: Size) -> int:
        return int(evaluate(size, lambda name: self._sizes.get(name, 2)))
