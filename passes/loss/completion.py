"""Splits the model's loss into sums over this rank's samples, and the counts that divide them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.sample_dependence import LINEAR, Scope, counts_samples, refusal, sample_scopes
from ruda_compile.ir.graph import add_node, may_need_gradient, remove_dead_nodes, symbols_of
from ruda_compile.ir.sizes import Expr, Size, product, symbols_in
from ruda_compile.ir.specs import TensorSpec, arguments, spec_of
from ruda_compile.ir.step import Step, Term
from ruda_compile.ir.step_sizes import total_of
from ruda_compile.passes.loss.hoisting import compute_on_host, known_on_host
from ruda_compile.passes.loss.statistics import Statistics, note_step_sizes

aten = torch.ops.aten

_SAME_VALUES = {aten.view, aten.permute, aten.clone, aten.detach, aten._to_copy}
_DIVISOR_STEPS = {aten.add, aten.mul, aten.clamp, aten.clamp_min}


@dataclass(frozen=True)
class _Divisor:
    """`max(total + offset, floor)`. The total is of `amount`: a size, or a tensor to be summed.

    `counted` is what the count is taken of, where that is not `amount`'s nonzero entries.
    """

    kind: Literal["rows", "none", "shared"]
    amount: Any = None
    offset: float = 0.0
    floor: float = 0.0
    counted: Any = None
    name: str = ""


_PLAIN_SUM = _Divisor("none")
# A value that is equal everywhere, such as a weight penalty, is its own mean over the micro-batches.
_SHARED = _Divisor("shared", 1)
_Sums = dict[_Divisor, fx.Node]


def complete_loss(step: Step) -> None:
    """Afterwards the forward returns one undivided sum for each of `step.terms`, in the accumulation dtype.

    `step.prepare` gives each term's exact count and its weight, unless only the forward can. What is not
    linear in sums over samples reads them from one `step_total`.
    """
    if step.results is not None:
        return
    loss, *updates = step.forward.outputs
    graph = step.forward.graph
    splitter = _Splitter(step, loss)
    late_totals = []
    with graph.inserting_before(graph.output_node()):
        sums = dict(sorted(splitter.split(loss).items(), key=lambda item: item[0] == _SHARED))
        statistics = splitter.statistics.finish(ops.step_total)
        for divisor in sums:
            count, weight = splitter.totals(divisor)
            late = not known_on_host(step, [count, weight])
            kind: Any = "none" if divisor.kind == "none" else "count" if weight is None else "weight"
            digest = statistics if divisor.kind == "shared" else ""
            name = _free_name(divisor.name or "loss", step.terms)
            step.terms.append(Term(name, kind, divisor.offset, divisor.floor, late, digest))
            compute_on_host(step, [0, None] if late else [count, weight])
            if late:
                late_totals += [splitter.as_tensor(count, loss), splitter.as_tensor(weight or count, loss)]
    step.forward.outputs = (*sums.values(), *late_totals, *updates)
    remove_dead_nodes(graph)
    note_step_sizes(step)


def _free_name(wanted: str, terms: list[Term]) -> str:
    taken = {term.name for term in terms}
    names = (wanted, *(f"{wanted}_{number}" for number in range(2, len(taken) + 2)))
    return next(name for name in names if name not in taken)


class _Splitter:
    """A linear operator commutes with the sum over ranks, so it is applied to each undivided sum."""

    def __init__(self, step: Step, loss: fx.Node) -> None:
        self.step = step
        self.rows = step.batch_symbols
        self.scopes = sample_scopes(step.forward.graph, loss, self.rows)
        self.dtype = ops.accumulation_dtype(spec_of(loss).dtype)
        self.summed_entries: Size | fx.Node = 1
        self.statistics = Statistics(step.forward.graph, self.scopes, self.rows)
        self._done: dict[fx.Node, _Sums] = {}

    def split(self, node: fx.Node) -> _Sums:
        if node not in self._done:
            self._done[node] = self._split(node)
        return self._done[node]

    def totals(self, divisor: _Divisor) -> tuple[Any, fx.Node | None]:
        """This micro-batch's count, and its weight if that is what divides."""
        amount = self.summed_entries if divisor.kind == "none" else divisor.amount
        if not isinstance(amount, fx.Node) or not spec_of(amount).dtype.is_floating_point:
            return self._total(amount, torch.int64), None
        counted, spec = divisor.counted, spec_of(amount)
        if counted is None:
            counted = add_node(
                amount.graph, aten.ne.Scalar, (amount, 0), TensorSpec(spec.shape, torch.bool), amount
            )
        detached = add_node(amount.graph, aten.detach.default, (amount,), spec, amount)
        return self._total(counted, torch.int64), self._total(detached, torch.float64)

    def as_tensor(self, value: Any, like: fx.Node) -> fx.Node:
        if isinstance(value, fx.Node):
            return value
        spec = TensorSpec((), torch.int64)
        return add_node(like.graph, aten.full.default, ([], value), spec, like, {"dtype": spec.dtype})

    def _split(self, node: fx.Node) -> _Sums:
        kind, args = getattr(node.target, "overloadpacket", None), arguments(node)
        if node.target is ops.named_loss:
            return {replace(key, name=args[1]): part for key, part in self.split(args[0]).items()}
        if self.scopes[node] is Scope.SHARED:
            return self._shared(node)
        if node.target is ops.loss_term:
            return self._loss_term(node)
        if kind in (aten.sum, aten.mean) and self.scopes[args[0]] is Scope.SAMPLE:
            return self._reduce_rows(node)
        if any(self.scopes[source] is Scope.SAMPLE for source in node.all_input_nodes):
            return self._shared(node)
        if kind is aten._to_copy and spec_of(node).dtype.is_floating_point:
            return self.split(args[0])
        if kind in LINEAR and node.all_input_nodes:
            return self._each(node, args[0], lambda part: (part, *args[1:]))
        if kind in (aten.mul, aten.div) and self._is_shared(args[1]) and not node.kwargs:
            return self._each(node, args[0], lambda part: (part, args[1]))
        if kind is aten.mul and self._is_shared(args[0]) and isinstance(args[1], fx.Node):
            return self._each(node, args[1], lambda part: (args[0], part))
        if kind in (aten.add, aten.sub, aten.rsub) and not self.rows & symbols_of((args[2:], node.kwargs)):
            return self._combine(node, args[:2], lambda parts: (*parts, *args[2:]))
        if kind in (aten.cat, aten.stack):
            return self._combine(node, args[0], lambda parts: (parts, *args[1:]))
        if kind is aten.div and not node.kwargs and list(self.split(args[0])) == [_PLAIN_SUM]:
            found = self._divisor(args[1])
            if found is not None:
                return {
                    found[0]: self._like(node, aten.div.Tensor, self.split(args[0])[_PLAIN_SUM], found[1])
                }
        return self._shared(node)

    def _shared(self, node: fx.Node) -> _Sums:
        value = self.statistics.of_step(node)
        return {_SHARED: self._like(node, aten._to_copy.default, value, dtype=self.dtype)}

    def _loss_term(self, node: fx.Node) -> _Sums:
        values, normalizers, valid = arguments(node)
        if symbols_of(spec_of(values)) & set(map(total_of, self.rows)):
            return self._shared(node)
        if self.scopes[values] is not Scope.SAMPLE:
            raise refusal(node, "is given values that are already reduced over the samples")
        dims = list(range(len(spec_of(values).shape)))
        total = self._like(node, aten.sum.dim_IntList, values, dims, False, dtype=self.dtype)
        counted = valid or spec_of(values).numel
        return {_Divisor("rows", normalizers or counted, counted=normalizers and counted): total}

    def _reduce_rows(self, node: fx.Node) -> _Sums:
        source, (dims, keep) = arguments(node)[0], (*arguments(node), None, None)[1:3]
        shape = spec_of(source).shape
        dims = list(dims or range(len(shape)))
        total = self._like(node, aten.sum.dim_IntList, source, dims, bool(keep), dtype=self.dtype)
        entries = product(shape[dim] for dim in dims)
        if node.target.overloadpacket is aten.mean:  # type: ignore[union-attr]
            return {_Divisor("rows", entries): total}
        self.summed_entries = entries
        if source.target is ops.cross_entropy and known_on_host(self.step, arguments(source)[1]):
            targets = TensorSpec(shape, torch.bool)
            self.summed_entries = add_node(node.graph, aten.ne.Scalar, arguments(source)[1:3], targets, node)
        return {_PLAIN_SUM: total}

    def _each(self, node: fx.Node, source: fx.Node, with_part: Any) -> _Sums:
        return {
            key: self._like(node, node.target, *with_part(part)) for key, part in self.split(source).items()
        }

    def _combine(self, node: fx.Node, operands: Any, with_parts: Any) -> _Sums:
        if any(isinstance(operand, Expr) and not self._is_shared(operand) for operand in operands):
            return self._shared(node)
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

    def _divisor(self, value: Any, detached: bool = False) -> tuple[_Divisor, float] | None:
        """`value` as a divisor and a constant factor, if it is one sum over samples with no gradient."""
        if isinstance(value, Expr) and counts_samples(value, self.rows):
            return _Divisor("rows", value), 1
        kind = getattr(getattr(value, "target", None), "overloadpacket", None)
        args = arguments(value) if kind else ()
        if kind is aten.full and not args[0]:
            return self._divisor(args[1])
        if kind is aten.sum and self.scopes[args[0]] is Scope.SAMPLE and spec_of(value).numel == 1:
            amount = _before_casts(args[0])
            return None if not detached and may_need_gradient(amount) else (_Divisor("rows", amount), 1)
        detached = detached or kind is aten.detach
        if kind in _SAME_VALUES:
            return self._divisor(args[0], detached)
        by_constant = len(args) > 1 and isinstance(args[1], int | float) and not value.kwargs
        if kind in _DIVISOR_STEPS and by_constant and args[1] > 0 and args[2:] in ((), (None,)):
            if (found := self._divisor(args[0], detached)) is None:
                return None
            inner, factor = found
            constant = args[1] / factor
            if kind is aten.mul:
                return inner, factor * args[1]
            if kind is aten.add:
                floor = inner.floor and inner.floor + constant
                return replace(inner, offset=inner.offset + constant, floor=floor), factor
            return replace(inner, floor=max(inner.floor, constant)), factor
        return None

    def _is_shared(self, value: Any) -> bool:
        if isinstance(value, fx.Node):
            return self.scopes[value] is Scope.SHARED
        return not (isinstance(value, Expr) and self.rows & symbols_in(value))

    def _like(self, node: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return add_node(node.graph, target, args, TensorSpec(spec_of(node).shape, self.dtype), node, kwargs)

    def _total(self, node: Any, dtype: torch.dtype) -> Any:
        if not isinstance(node, fx.Node):
            return node
        return add_node(node.graph, aten.sum.default, (node,), TensorSpec((), dtype), node, {"dtype": dtype})


def _before_casts(node: fx.Node) -> fx.Node:
    """A mask that was made floating only to be summed is counted as integers, which never round."""
    source = node
    while getattr(source.target, "overloadpacket", None) in _SAME_VALUES:
        if not spec_of(source).dtype.is_floating_point:
            break
        source = arguments(source)[0]
    return node if spec_of(source).dtype.is_floating_point else source
