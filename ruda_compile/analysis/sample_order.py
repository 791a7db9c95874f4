"""Tracks each sample's elements through reshapes, and refuses operators that shuffle samples.

Shapes alone do not show this: [length, batch] can be reshaped to [batch, length], and both `repeat` and
`repeat_interleave` give [batch * heads]. Where the order is not known, nothing is refused
but an index into the samples, which must be shown to point each sample at itself.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile.analysis import sample_indices
from ruda_compile.analysis.lookups import BAGS, BY_ELEMENT, WRITES, Lookup, lookups
from ruda_compile.analysis.sample_dependence import refusal
from ruda_compile.analysis.sample_indices import SampleIndices, per_sample
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import symbols_of
from ruda_compile.ir.sharding import Split, through_view
from ruda_compile.ir.sizes import Expr, Size, evaluate, exact_quotient, product, symbol_name, symbols_in
from ruda_compile.ir.specs import arguments, is_tensor, spec_of, tensor_specs
from ruda_compile.ir.step import Step
from ruda_compile.ops.step_samples import own_samples

aten = torch.ops.aten

# Keys of `node.meta`. An input holds PLACES among those of all samples; an operator reads or writes them
# IN_ORDER. What a function OF_LIBRARY gives on the host is taken to keep the samples apart.
PLACES, IN_ORDER, OF_LIBRARY = "places", "in order", "of the library"

_ROWS = 1_000_003  # a prime that no width is a multiple of


class _Order(NamedTuple):
    """The dimension that holds the samples has `size`, and moves to the next sample every `run` entries.

    `numbers` marks values that are made from the samples' own numbers, as by `arange(rows)`.
    """

    size: Size
    run: int | None
    numbers: SampleIndices | None = None


class _Fault(NamedTuple):
    node: fx.Node
    text: str


class Offset(NamedTuple):
    """`indices` stay in their own samples if each is `stride` times the sample's index plus less than that.

    Along their dimension `dim`, each sample has `run` entries in turn.
    """

    indices: fx.Node
    stride: Size
    dim: int
    run: Size


def check_sample_order(step: Step, results: Sequence[fx.Node]) -> dict[fx.Node, Offset]:
    """Raise `UnsupportedError` if one of `results`, nodes of the forward, depends on shuffled samples.

    Returns the operators that keep samples apart only if their index has the right values.
    """
    return check_order_in(step.forward, results, step.batch_symbols, step.hints)


def check_order_in(
    function: Function, results: Sequence[fx.Node], samples: frozenset[str], hints: Mapping[str, int]
) -> dict[fx.Node, Offset]:
    follower = _Follower(samples, hints)
    found = follower.follow(function, list(map(follower.of_input, function.inputs)))
    for result in results:
        if isinstance(fault := found[result], _Fault):
            raise refusal(*fault)
    return follower.offsets


class _Follower:
    """A node's value is an `_Order`, a `_Fault` behind it, or None if it does not differ by sample."""

    def __init__(self, samples: frozenset[str], hints: Mapping[str, int]) -> None:
        self._rows, self._sizes = samples, {**hints, **dict.fromkeys(samples, _ROWS)}
        self._calls: dict[Any, list[Any]] = {}
        self.offsets: dict[fx.Node, Offset] = {}

    def follow(self, function: Function, inputs: Sequence[Any]) -> dict[fx.Node, Any]:
        found = dict(zip(function.inputs, inputs, strict=True))
        for node in function.graph.nodes:
            if node.op != "call_function":
                continue
            given = {source: found[source] for source in node.all_input_nodes if found[source] is not None}
            if isinstance(node.target, Function):
                found[node] = self._call(node.target, tuple(map(found.get, node.args)))
            elif PLACES in node.meta or OF_LIBRARY in node.meta:
                found[node] = self.of_input(node)
            elif node.target is operator.getitem and isinstance(found[arguments(node)[0]], list):
                found[node] = found[arguments(node)[0]][arguments(node)[1]]
            else:
                faults = (value for value in given.values() if isinstance(value, _Fault))
                found[node] = next(faults, None) or self._apply(node, given)
        return found

    def of_input(self, node: fx.Node) -> _Order | None:
        order = self.order_of(node, ())
        return order._replace(numbers=SampleIndices()) if order and PLACES in node.meta else order

    def order_of(self, node: fx.Node, like: Sequence[_Order]) -> _Order | None:
        """For a result that keeps the order of those of its operands that have its size."""
        sizes = [size for spec in tensor_specs(node.meta["spec"])[:1] for size in spec.shape]
        size = next((size for size in sizes if self._rows & symbols_in(size)), None)
        if size is None:
            return None
        run = 1 if symbol_name(size) else next((own.run for own in like if own.size == size), None)
        return _Order(size, run, SampleIndices() if any(own.numbers for own in like) else None)

    def _call(self, function: Function, inputs: tuple[Any, ...]) -> list[Any]:
        if (function, inputs) not in self._calls:
            found = self.follow(function, inputs)
            self._calls[function, inputs] = [found[output] for output in function.outputs]
        return self._calls[function, inputs]

    def _apply(self, node: fx.Node, given: dict[fx.Node, _Order]) -> _Order | _Fault | None:
        kind, args = getattr(node.target, "overloadpacket", None), arguments(node)
        found = lookups(kind, args, spec_of)
        if node.meta.get(IN_ORDER):
            return self._in_order(node, found[0], given)
        if found and self._rows & symbols_of(spec_of(args[0])):
            if kind in WRITES or args[0] in given:
                return self._look_up(node, found, given)
            # The table is the same for all samples, so it does not matter which one is read.
            others = [own.indices for own in found if self._shape(args[0])[0] not in own.dims]
            given = {source: order for source, order in given.items() if source in others}
        if not given:
            return self._begin(node)
        if kind is aten.remainder and self._wraps_each_sample(*args):
            return self.order_of(node, ())
        numbered = {source: order.numbers for source, order in given.items() if order.numbers}
        numbers = sample_indices.after(node, numbered, self._rows) if numbered else None
        if numbers and numbers.stride is not None and not numbers.counting:
            given = {source: self._in_sample_order(order) for source, order in given.items()}
        result = self._arrange(node, given)
        return result._replace(numbers=numbers) if isinstance(result, _Order) else result

    def _in_order(
        self, node: fx.Node, lookup: Lookup, given: dict[fx.Node, _Order]
    ) -> _Order | _Fault | None:
        """Each sample chooses its own places. Those of a step lie in turn if the table's samples do."""
        table, dim = arguments(node)[0], lookup.dims[0]
        size = spec_of(table).shape[dim]
        others = [order for source, order in given.items() if source is not lookup.indices]
        if any(order.numbers for order in others):
            return _Fault(node, "uses each sample's place on this rank")
        for order in others:
            if order.run and order.run * _ROWS != self._value(order.size):
                return _Fault(node, "chooses entries of samples that do not lie one after the other")
        share = per_sample(size, self._rows)
        like = [] if share is None else [_Order(size, self._value(share))]
        return self.order_of(node, like)

    def _in_sample_order(self, order: _Order) -> _Order:
        """A stride holds for `arange(rows * length)` only if each sample's entries lie together."""
        if order.numbers and order.numbers.counting and order.numbers.stride is not None:
            return order._replace(run=self._value(order.numbers.stride))
        return order

    def _look_up(
        self, node: fx.Node, found: list[Lookup], given: dict[fx.Node, _Order]
    ) -> _Order | _Fault | None:
        """For an operator that reads or writes, by an index, a table that has the samples."""
        kind, table = getattr(node.target, "overloadpacket", None), arguments(node)[0]
        verb, dim = "writes to" if kind in WRITES else "reads", self._shape(table)[0]
        into_samples = next((lookup for lookup in found if dim in lookup.dims), None)
        others = [given[own.indices] for own in found if own is not into_samples and own.indices in given]
        if any(order.numbers for order in others):
            return _Fault(node, "uses each sample's place on this rank")
        orders = {source: order for source, order in given.items() if source is not table}
        own = given.get(table) or self.order_of(table, ())
        assert own is not None
        if into_samples is None:
            # Only an index of the table's own rank gives each sample a choice of its own.
            apart = spec_of(found[0].indices).shape[dim] == own.size if kind in BY_ELEMENT else not others
        else:
            order = None if kind in BAGS else given.get(into_samples.indices)
            apart, (size, run) = True, self._run(node, into_samples, own)
            if order and order.numbers and order.numbers.counting and size == order.size:
                orders[into_samples.indices] = _Order(size, run)
            elif order and (run := self._own_run(node, into_samples, own, order, table in given)):
                orders[into_samples.indices] = self._in_sample_order(order)._replace(numbers=None)
                own = own._replace(run=run)
            else:
                apart = False
        if not apart:
            return _Fault(node, f"{verb} samples by an index that may point to another sample")
        if not given:
            return None
        like = [*orders.values(), *([own] if kind in WRITES or into_samples is None else [])]
        if _misaligned(like):
            return _Fault(node, "lines up entries of different samples")
        result = self.order_of(node, sorted(like, key=lambda order: order.run is None))
        return result._replace(numbers=SampleIndices()) if result and own.numbers else result

    def _run(self, node: fx.Node, lookup: Lookup, table: _Order) -> tuple[Size, int | None]:
        """The size of what `lookup` points into, and the samples' run there."""
        source = arguments(node)[0]
        shape, dim = spec_of(source).shape, self._shape(source)[0]
        inner = self._value(product(shape[dim + 1 : lookup.dims.stop]))
        return product(shape[at] for at in lookup.dims), table.run and table.run * inner

    def _own_run(
        self, node: fx.Node, lookup: Lookup, table: _Order, index: _Order, filled: bool
    ) -> int | None:
        """The table's run, if `lookup` points each sample into its own part of the table."""
        if index.numbers is None or (stride := index.numbers.stride) is None:
            return None
        size, run = self._run(node, lookup, table)
        share = per_sample(size, self._rows)
        same_samples = self._rows & symbols_in(size) == self._rows & symbols_in(index.size)
        if not same_samples or share is None or exact_quotient(share, stride) is None:
            return None
        # A table that is the same for all samples, such as zeros to be filled, takes the index's order.
        blank = run is None and share == stride and not filled and len(lookup.dims) == 1
        if not blank and run != self._value(stride):
            return None
        if index.numbers.shifted:
            count = per_sample(index.size, self._rows)
            if stride == 1 or count is None or self._value(count) != index.run:
                return None
            self.offsets[node] = Offset(lookup.indices, stride, self._shape(lookup.indices)[0], count)
        return table.run or self._value(stride)

    def _arrange(self, node: fx.Node, given: dict[fx.Node, _Order]) -> _Order | _Fault | None:
        kind, orders = getattr(node.target, "overloadpacket", None), list(given.values())
        source: Any = arguments(node)[0] if node.args else None
        dtypes = [spec.dtype for spec in tensor_specs(node.meta["spec"])]
        if any(order.numbers for order in orders) and not set(dtypes) <= {torch.int32, torch.int64}:
            return _Fault(node, "uses each sample's place on this rank")
        result = self.order_of(node, orders)
        if kind is aten.cat and result and all(result.size != order.size for order in orders):
            same = {order.run for order in orders}
            return result._replace(run=same.pop() if len(same) == 1 else None)
        if _misaligned(orders):
            return _Fault(node, "lines up entries of different samples")
        if result is None or not is_tensor(source) or source not in given or given[source].run is None:
            return result
        run = self._moved(node, source, given[source].run, result.run)  # type: ignore[arg-type]
        return (
            _Fault(node, "deals each sample's entries to other samples")
            if run == 0
            else result._replace(run=run)
        )

    def _begin(self, node: fx.Node) -> _Order | _Fault | None:
        """For a node none of whose operands differs by sample."""
        kind, order = getattr(node.target, "overloadpacket", None), self.order_of(node, ())
        if node.target is own_samples:
            return order
        operands = [source.meta["spec"] for source in node.all_input_nodes]
        if (
            order is None
            or kind in (None, aten.full, aten.expand, aten.view)
            or self._rows & symbols_of(operands)
        ):
            return None
        if kind is aten.arange:
            return self._numbered(order, sample_indices.of_arange(node, self._rows))
        if kind is aten.repeat:
            dim, shape = self._shape(node)
            run = shape[dim] // self._value(arguments(node)[1][dim])
            return order._replace(run=run) if run > 1 else None
        return _Fault(node, "uses each sample's place on this rank")

    def _numbered(self, order: _Order, numbers: SampleIndices) -> _Order:
        share = None if numbers.counting else per_sample(order.size, self._rows)
        return _Order(order.size, order.run if share is None else self._value(share), numbers)

    def _wraps_each_sample(self, source: Any, divisor: Any) -> bool:
        """As `arange(rows * length) % length` does, which leaves nothing of the samples' numbers."""
        if getattr(source, "target", None) is not aten.arange.default or not isinstance(divisor, int | Expr):
            return False
        return divisor != 0 and self._value(spec_of(source).numel) % (self._value(divisor) * _ROWS) == 0

    def _moved(self, node: fx.Node, source: fx.Node, run: int, unmoved: int | None) -> int | None:
        """The run in the result of a view, a slice or a repeat; 0 if the samples are torn apart."""
        (dim, before), (new_dim, after) = self._shape(source), self._shape(node)
        if (
            0 in before
            or 0 in after
            or len(self._rows & symbols_of((spec_of(source), node.meta["spec"]))) > 1
        ):
            return None
        if node.target is aten.view.default:
            moved = through_view(Split(dim, before[dim] // (run * _ROWS), ((_ROWS, run),)), before, after)
            return self._value(moved.blocks[0][1]) if moved and moved.dim == new_dim else 0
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


def _misaligned(orders: Sequence[_Order]) -> bool:
    runs = {(order.size, order.run) for order in orders if order.run}
    return len(runs) > len({size for size, _ in runs})
