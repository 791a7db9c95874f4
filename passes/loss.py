"""Splits the model's loss into sums over this rank's rows, and the counts that divide them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.graph import TensorSpec, add_node, arguments, remove_dead_nodes, spec_of, where
from ruda_compile.ir.host import compute_on_host, known_on_host
from ruda_compile.ir.rows import Scope, counts_rows, refusal, row_scopes
from ruda_compile.ir.sizes import Expr, Size, product, symbols_in
from ruda_compile.ir.step import Step, Term

aten = torch.ops.aten

_SAME_VALUES = {aten.view, aten.permute, aten.clone, aten.detach, aten._to_copy}
_DIVISOR_STEPS = {aten.add, aten.mul, aten.clamp, aten.clamp_min}
_LINEAR = {
    aten.view,
    aten.permute,
    aten.expand,
    aten.slice,
    aten.clone,
    aten.detach,
    aten.neg,
    aten.sum,
    aten.mean,
}


@dataclass(frozen=True)
class _Divisor:
    """`max(total + offset, floor)`. The total is of `amount`: a size, or a tensor to be summed."""

    kind: Literal["rows", "none", "shared"]
    amount: Any = None
    offset: float = 0.0
    floor: float = 0.0


_PLAIN_SUM = _Divisor("none")
# A value that is equal everywhere, such as a weight penalty, is its own mean over the micro-batches.
_SHARED = _Divisor("shared", 1)
_Sums = dict[_Divisor, fx.Node]


def complete_loss(step: Step) -> None:
    """Afterwards the forward returns one undivided sum for each of `step.terms`, in work precision.

    `step.prepare` gives each term's exact count and its weight, so the divisors are known before the forward.
    """
    loss, *updates = step.forward.outputs
    graph = step.forward.graph
    splitter = _Splitter(step, loss)
    with graph.inserting_before(graph.output_node()):
        sums = dict(sorted(splitter.split(loss).items(), key=lambda item: item[0] is _SHARED))
        for index, divisor in enumerate(sums):
            count, weight = splitter.totals(divisor)
            kind: Any = "none" if divisor is _PLAIN_SUM else "count" if weight is None else "weight"
            step.terms.append(
                Term(f"loss_{index + 1}" if index else "loss", kind, divisor.offset, divisor.floor)
            )
            compute_on_host(step, [count, weight])
    step.forward.outputs = (*sums.values(), *updates)
    remove_dead_nodes(graph)


class _Splitter:
    """A linear operator commutes with the sum over ranks, so it is applied to each undivided sum."""

    def __init__(self, step: Step, loss: fx.Node) -> None:
        self.step = step
        self.rows = step.row_symbols
        self.scopes = row_scopes(step.forward.graph, loss, self.rows)
        self.dtype = ops.work_dtype(spec_of(loss).dtype)
        self.summed_entries: Size = 1
        self._done: dict[fx.Node, _Sums] = {}

    def split(self, node: fx.Node) -> _Sums:
        if node not in self._done:
            self._done[node] = self._split(node)
        return self._done[node]

    def totals(self, divisor: _Divisor) -> tuple[Any, fx.Node | None]:
        """This micro-batch's count, and its weight if that is what divides."""
        amount = self.summed_entries if divisor is _PLAIN_SUM else divisor.amount
        if not isinstance(amount, fx.Node):
            return amount, None
        if not spec_of(amount).dtype.is_floating_point:
            return self._total(amount, torch.int64), None
        spec = TensorSpec(spec_of(amount).shape, torch.bool)
        valid = add_node(amount.graph, aten.ne.Scalar, (amount, 0), spec, amount)
        return self._total(valid, torch.int64), self._total(amount, torch.float64)

    def _split(self, node: fx.Node) -> _Sums:
        kind, args = getattr(node.target, "overloadpacket", None), arguments(node)
        if self.scopes[node] is Scope.SHARED:
            return {_SHARED: self._like(node, aten._to_copy.default, node, dtype=self.dtype)}
        if kind in (aten.sum, aten.mean) and self.scopes[args[0]] is Scope.ROW:
            return self._reduce_rows(node)
        if any(self.scopes[source] is Scope.ROW for source in node.all_input_nodes):
            raise refusal(node, "reduces over rows in a way that is not a sum")
        if kind is aten._to_copy and spec_of(node).dtype.is_floating_point:
            return self.split(args[0])
        if kind in _LINEAR and node.all_input_nodes:
            return self._each(node, args[0], lambda part: (part, *args[1:]))
        if kind in (aten.mul, aten.div) and self._is_shared(args[1]) and not node.kwargs:
            return self._each(node, args[0], lambda part: (part, args[1]))
        if kind is aten.mul and self._is_shared(args[0]) and isinstance(args[1], fx.Node):
            return self._each(node, args[1], lambda part: (args[0], part))
        if kind in (aten.add, aten.sub, aten.rsub):
            return self._combine(node, args[:2], lambda parts: (*parts, *args[2:]))
        if kind in (aten.cat, aten.stack):
            return self._combine(node, args[0], lambda parts: (parts, *args[1:]))
        if kind is aten.div and not node.kwargs and list(self.split(args[0])) == [_PLAIN_SUM]:
            divisor, factor = self._divisor(node, args[1])
            return {divisor: self._like(node, aten.div.Tensor, self.split(args[0])[_PLAIN_SUM], factor)}
        raise refusal(node, "is not linear in a sum over rows")

    def _reduce_rows(self, node: fx.Node) -> _Sums:
        source, dims, keep = (*arguments(node), None, None)[:3]
        shape = spec_of(source).shape
        dims = list(dims or range(len(shape)))
        total = self._like(node, aten.sum.dim_IntList, source, dims, bool(keep), dtype=self.dtype)
        entries = product(shape[dim] for dim in dims)
        if node.target.overloadpacket is aten.mean:  # type: ignore[union-attr]
            return {_Divisor("rows", entries): total}
        self.summed_entries = entries
        return {_PLAIN_SUM: total}

    def _each(self, node: fx.Node, source: fx.Node, with_part: Any) -> _Sums:
        return {
            key: self._like(node, node.target, *with_part(part)) for key, part in self.split(source).items()
        }

    def _combine(self, node: fx.Node, operands: Any, with_parts: Any) -> _Sums:
        if any(isinstance(operand, Expr) and not self._is_shared(operand) for operand in operands):
            raise refusal(node, "uses the number of rows on this rank")
        splits = [
            self.split(operand)
            if isinstance(operand, fx.Node)
            else {_SHARED: operand}
            if operand != 0
            else {}
            for operand in operands
        ]

        def zero(operand: Any) -> Any:
            if not isinstance(operand, fx.Node):
                return 0
            return self._like(operand, aten.full.default, list(spec_of(operand).shape), 0, dtype=self.dtype)

        return {
            key: self._like(
                node,
                node.target,
                *with_parts(
                    [
                        sums[key] if key in sums else zero(part)
                        for sums, part in zip(splits, operands, strict=True)
                    ]
                ),
                **node.kwargs,
            )
            for key in dict.fromkeys(key for sums in splits for key in sums)
        }

    def _divisor(self, division: fx.Node, value: Any) -> tuple[_Divisor, float]:
        """`value` as a constant factor times a divisor."""
        if isinstance(value, Expr) and counts_rows(value, self.rows):
            return _Divisor("rows", value), 1
        kind = getattr(getattr(value, "target", None), "overloadpacket", None)
        args = arguments(value) if kind else ()
        if kind is aten.sum and self.scopes[args[0]] is Scope.ROW and spec_of(value).numel == 1:
            if not known_on_host(self.step, args[0]):
                raise UnsupportedError(
                    f"The loss's denominator {where(value)} depends on parameters or random draws, which "
                    "is not supported yet. Divide by a count or weight that follows from the batch alone."
                )
            return _Divisor("rows", _before_casts(args[0])), 1
        if kind in _SAME_VALUES:
            return self._divisor(division, args[0])
        by_constant = len(args) > 1 and isinstance(args[1], int | float) and not value.kwargs
        if kind in _DIVISOR_STEPS and by_constant and args[1] > 0 and args[2:] in ((), (None,)):
            inner, factor = self._divisor(division, args[0])
            constant = args[1] / factor
            if kind is aten.mul:
                return inner, factor * args[1]
            if kind is aten.add:
                floor = inner.floor and inner.floor + constant
                return replace(inner, offset=inner.offset + constant, floor=floor), factor
            return replace(inner, floor=max(inner.floor, constant)), factor
        raise refusal(division, "divides by something that is not one sum over rows")

    def _is_shared(self, value: Any) -> bool:
        if isinstance(value, fx.Node):
            return self.scopes[value] is Scope.SHARED
        return not (isinstance(value, Expr) and self.rows & symbols_in(value))

    def _like(self, node: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return add_node(node.graph, target, args, TensorSpec(spec_of(node).shape, self.dtype), node, kwargs)

    def _total(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return add_node(node.graph, aten.sum.default, (node,), TensorSpec((), dtype), node, {"dtype": dtype})


def _before_casts(node: fx.Node) -> fx.Node:
    """A mask that was made floating only to be summed is counted as integers, which never round."""
    source = node
    while getattr(source.target, "overloadpacket", None) in _SAME_VALUES:
        if not spec_of(source).dtype.is_floating_point:
            break
        source = arguments(source)[0]
    return node if spec_of(source).dtype.is_floating_point else source
