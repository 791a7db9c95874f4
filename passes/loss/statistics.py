"""Rewrites any function of sums over samples into the same function of the whole step's sums."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.sample_dependence import Scope, counts_samples, refusal
from ruda_compile.ir.graph import add_node, copy_node, map_sizes, symbols_of
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.sizes import Expr, Size, product, substitute, symbols_in
from ruda_compile.ir.specs import TensorSpec, arguments, is_tensor, spec_of, tensor_specs
from ruda_compile.ir.step import Step
from ruda_compile.ir.step_sizes import first_of, in_step, total_of
from ruda_compile.ops.step_samples import among_step, sum_over_ranks

aten = torch.ops.aten

_WITH_A_NUMBER = {aten.add, aten.sub, aten.mul, aten.div}


def is_sum(node: fx.Node, scopes: Mapping[fx.Node, Scope]) -> bool:
    """For a node without samples: whether it is a sum over them, or reads none."""
    kind = getattr(node.target, "overloadpacket", node.target)
    if all(scopes[source] is not Scope.SAMPLE for source in node.all_input_nodes):
        return True
    if kind in (aten.scatter_add, aten.index_add):
        return scopes[arguments(node)[0]] is not Scope.SAMPLE
    return kind in (aten.sum, aten.mean, aten.mm, aten.dot, ops.loss_term, among_step)


def note_step_sizes(step: Step) -> None:
    """Fill in `step.gathered`, `step.common_sizes` and `step.sum_lengths`."""
    owners = {of(name): name for name in step.batch_symbols for of in (total_of, first_of)}
    groups: list[set[str]] = []
    for node in (node for function in step.functions() for node in function.graph.nodes):
        map_sizes((node.args, node.kwargs), lambda size: groups.append(set(symbols_in(size))))
        groups.extend(map(symbols_of, tensor_specs(node.meta.get("spec"))))
        if node.target in (ops.step_total, sum_over_ranks):
            step.sum_lengths.add(spec_of(node).numel)
    found = {name for group in groups if group & owners.keys() for name in group}
    step.gathered = sorted({owners[name] for name in found & owners.keys()})
    step.common_sizes = sorted(
        {*symbols_of(list(step.sum_lengths)), *found} - owners.keys() - step.batch_symbols
    )


class Statistics:
    """New nodes go to the graph's insertion point. `finish` joins the sums so far into one collective."""

    def __init__(self, graph: fx.Graph, scopes: dict[fx.Node, Scope], samples: frozenset[str]) -> None:
        self.graph, self.scopes, self.rows = graph, scopes, samples
        self._done: dict[fx.Node, fx.Node] = {}
        self._counts: dict[Size, fx.Node] = {}
        self._totals: list[tuple[fx.Node, fx.Node]] = []

    def of_step(self, node: fx.Node) -> fx.Node:
        """The value that `node` would have in one process on the whole step."""
        if self.scopes[node] is Scope.SHARED:
            return node
        if node not in self._done:
            over_samples = any(self.scopes[source] is Scope.SAMPLE for source in node.all_input_nodes)
            self._done[node] = self._reduction(node) if over_samples else self._arithmetic(node)
        return self._done[node]

    def finish(self, collective: ops.Op, *options: Any) -> str:
        """Returns a digest of what is added up, which ranks compare; empty if nothing is."""
        if not self._totals:
            return ""
        float64, like = torch.float64, self._totals[0][0]
        sizes = [spec_of(local).numel for local, _ in self._totals]
        with self.graph.inserting_before(self._totals[0][1]):
            parts = [self._add(aten.full.default, ([1], 1), (1,), float64, like, dtype=float64)]
            for (local, _), size in zip(self._totals, sizes, strict=True):
                wide = self._add(
                    aten._to_copy.default, (local,), spec_of(local).shape, float64, local, dtype=float64
                )
                parts.append(self._add(aten.view.default, (wide, [size]), (size,), float64, local))
            shape = (1 + sum(sizes),)
            joined = self._add(aten.cat.default, (parts, 0), shape, float64, like)
            totals = self._add(collective, (joined, *options), shape, float64, like)
            start: Size = 1
            for (local, total), size in zip(self._totals, sizes, strict=True):
                part = self._add(
                    aten.slice.Tensor, (totals, 0, start, start + size, 1), (size,), float64, local
                )
                shape_of_total = spec_of(total).shape
                total.args = (
                    self._add(
                        aten.view.default, (part, list(shape_of_total)), shape_of_total, float64, local
                    ),
                )
                start = start + size
        self._totals = []
        outline = [
            (target_name(node.target), node.meta["spec"], node.meta.get("source", "").rpartition("/")[2])
            for node in self._done
        ]
        return hashlib.sha256(repr(outline).encode()).hexdigest()[:12]

    def _reduction(self, node: fx.Node) -> fx.Node:
        kind, args, spec = getattr(node.target, "overloadpacket", None), arguments(node), node.meta["spec"]
        if node.target is ops.loss_term:
            return self._loss_term(node)
        if kind is aten.mean:
            shape = spec_of(args[0]).shape
            entries = product(shape[dim] for dim in (args[1:2] and args[1]) or range(len(shape)))
            total = self._total(node, self._local_sum(node, *args))
            return self._add(
                aten.div.Tensor, (total, self._count(node, entries)), spec.shape, spec.dtype, node
            )
        if kind in (aten.sum, aten.mm, aten.dot) or node.target is among_step:
            return self._total(node, node)
        if kind in (aten.scatter_add, aten.index_add) and self.scopes[args[0]] is not Scope.SAMPLE:
            with self.graph.inserting_before(node):
                zeros = self._add(
                    aten.full.default, (list(spec.shape), 0), spec.shape, spec.dtype, node, dtype=spec.dtype
                )
                local = self._add(
                    node.target, (zeros, *args[1:]), spec.shape, spec.dtype, node, **node.kwargs
                )
            parts = (self.of_step(args[0]), self._total(node, local))
            return self._add(aten.add.Tensor, parts, spec.shape, spec.dtype, node)
        raise refusal(node, "reduces over samples in a way that is not a sum")

    def _loss_term(self, node: fx.Node) -> fx.Node:
        values, normalizers, valid = arguments(node)
        total = self._total(node, self._local_sum(node, values))
        if normalizers or valid:
            divisor = self._total(node, self._local_sum(node, normalizers or valid))
        else:
            divisor = self._count(node, spec_of(values).numel)
        return self._add(ops.loss_term, (total, divisor, None), (), spec_of(node).dtype, node)

    def _arithmetic(self, node: fx.Node) -> fx.Node:
        args, kind = arguments(node), getattr(node.target, "overloadpacket", None)
        if not self.rows & symbols_of((args, node.kwargs)):
            return copy_node(self.graph, node, self.of_step)
        if kind in _WITH_A_NUMBER and is_tensor(args[0]) and isinstance(args[1], Expr) and not node.kwargs:
            operands, spec = (self.of_step(args[0]), self._count(node, args[1])), spec_of(node)
            return self._add(kind.Tensor, operands, spec.shape, spec.dtype, node)
        if kind is aten.full and not args[0]:
            dtype = spec_of(node).dtype
            return self._add(
                aten._to_copy.default, (self._count(node, args[1]),), (), dtype, node, dtype=dtype
            )
        copy = copy_node(self.graph, node, self.of_step)
        copy.args, copy.kwargs = in_step((copy.args, copy.kwargs), self.rows)
        return copy

    def _local_sum(self, node: fx.Node, source: fx.Node, dims: Any = None, keep: bool = False) -> fx.Node:
        with self.graph.inserting_before(node):
            dims = list(dims or range(len(spec_of(source).shape)))
            dtype = ops.accumulation_dtype(spec_of(node).dtype)
            return self._add(
                aten.sum.dim_IntList, (source, dims, keep), spec_of(node).shape, dtype, node, dtype=dtype
            )

    def _count(self, node: fx.Node, entries: Size) -> fx.Node:
        """`entries` for the whole step, as an integer. Micro-batches may differ in their lengths."""
        integer, fixed = torch.int64, substitute(entries, dict.fromkeys(self.rows, 0))
        if not counts_samples(own := entries - fixed, self.rows) or not isinstance(fixed, int):
            return self._add(
                aten.full.default, ([], in_step(entries, self.rows)), (), integer, node, dtype=integer
            )
        if own not in self._counts:
            with self.graph.inserting_before(node):
                local = self._add(aten.full.default, ([], own), (), integer, node, dtype=integer)
            self._counts[own] = self._total(local, local)
        count = self._counts[own]
        return self._add(aten.add.Tensor, (count, fixed), (), integer, node) if fixed else count

    def _total(self, node: fx.Node, local: fx.Node) -> fx.Node:
        dtype = spec_of(node).dtype
        total = self._add(aten._to_copy.default, (local,), spec_of(local).shape, dtype, node, dtype=dtype)
        self._totals.append((local, total))
        return total

    def _add(
        self, target: Any, args: Any, shape: Any, of: torch.dtype, like: fx.Node, **options: Any
    ) -> fx.Node:
        return add_node(self.graph, target, args, TensorSpec(shape, of), like, options)
