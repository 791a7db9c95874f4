"""Checks that what a model skips for an empty selection would have changed nothing.

The trace that did all the work is simplified for empty selections, and must then equal one that skipped it.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.lookups import WRITES
from ruda_compile.analysis.sample_dependence import influences
from ruda_compile.analysis.selections import SAME_VALUES, Numbering, zero_with
from ruda_compile.analysis.sharding_rules import kind_of
from ruda_compile.ir.function import Function
from ruda_compile.ir.specs import arguments, is_tensor
from ruda_compile.ir.step import Step, input_of
from ruda_compile.ops.selections import coordinate, skips_when_empty
from ruda_compile.tracing.selections import depends_on_values, selections_in

aten = torch.ops.aten

_KEEPS_ZEROS = {*SAME_VALUES, aten.slice, aten.index, aten.index_select, aten.any, aten.sum, aten.neg}
_PRODUCTS = {aten.mul, aten.bitwise_and, aten.logical_and}


def skips_of(function: Function) -> list[fx.Node]:
    return list(function.graph.find_nodes(op="call_function", target=skips_when_empty))


def check_skipped_work(full: Step, skipped: Step) -> None:
    numbers = _Emptied()
    if numbers.results(full) != numbers.results(skipped):
        line = next(node.meta["source"] for function in full.functions() for node in skips_of(function))
        raise depends_on_values(line, "its other path does more than skip rows that are not there")


def skipped_modules(full: Step, skipped: Step) -> list[tuple[str, ...]]:
    """The parameters that only the skipped work reads, by expert."""

    def read_by(step: Step) -> set[str]:
        feeds = filter(None, map(input_of, influences(step.forward.outputs, {})))
        return {feed.key for feed in feeds if feed.kind == "parameter"}

    kept, modules = read_by(skipped), dict[str, list[str]]()
    shared = {name[:end] for name in kept for end, letter in enumerate(name) if letter == "."}
    for name in sorted(read_by(full) - kept):
        parts = name.split(".")
        depth = next(at for at in range(1, len(parts) + 1) if ".".join(parts[:at]) not in shared)
        numbered = [at for at, part in enumerate(parts[:-1], 1) if part.rpartition("_")[2].isdigit()]
        modules.setdefault(".".join(parts[: max([depth, *numbered])]), []).append(name)
    return list(map(tuple, modules.values()))


class _Emptied:
    """Numbers values under the assumption that every tested selection is empty."""

    def __init__(self) -> None:
        self._numbering = Numbering()
        self._zeros: set[int] = set()
        # By a view's number: that of what it reshapes, and the spec of that.
        self._viewed: dict[int, tuple[int, Any]] = {}

    def results(self, step: Step) -> tuple[Any, ...]:
        return self._run(step.forward, [self._numbering.of_key(input_of(own)) for own in step.forward.inputs])

    def _run(self, function: Function, inputs: Sequence[Any]) -> tuple[Any, ...]:
        found: dict[fx.Node, Any] = dict(zip(function.inputs, inputs, strict=True))
        tested = [arguments(node) for node in skips_of(function)]
        zeros = {own for values, are_ids in tested if not are_ids for own in zero_with(values)}
        absent = {_unviewed(values) for values, are_ids in tested if are_ids}
        empty: set[str] = set()
        for node in function.graph.nodes:
            args = arguments(node)
            if node in zeros or (kind_of(node) is aten.eq and _unviewed(args[0]) in absent):
                found[node] = self._zero(node)
            elif isinstance(node.target, Function):
                found[node] = self._run(node.target, [found[own] for own in args])
            elif node.target is operator.getitem and isinstance(found[args[0]], tuple):
                found[node] = found[args[0]][args[1]]
            elif node.op == "call_function":
                if node.target is coordinate and found[args[0]] in self._zeros:
                    empty.add(str(args[1]))
                found[node] = self._apply(node, found, empty)
        return tuple(found.get(own, own) for own in function.outputs)

    def _apply(self, node: fx.Node, found: dict[fx.Node, Any], empty: set[str]) -> Any:
        kind, args, spec = kind_of(node), arguments(node), node.meta["spec"]

        def is_zero(value: Any) -> bool:
            return found[value] in self._zeros if isinstance(value, fx.Node) else value == 0

        def is_like(value: Any) -> bool:
            return is_tensor(value) and value.meta["spec"] == spec

        if empty & selections_in(spec):
            return self._zero(node)
        if kind in WRITES and any(empty & selections_in(own.meta["spec"]) for own in node.all_input_nodes):
            return found[args[0]]
        if (
            (kind in _KEEPS_ZEROS and is_zero(args[0]))
            or (kind in _PRODUCTS and any(map(is_zero, args)))
            or (kind in (aten.gt, aten.ne) and all(map(is_zero, args)))
            or (kind is aten.full and is_zero(args[1]))
        ):
            return self._zero(node)
        adds_zero = kind is aten.add and not node.kwargs and any(map(is_zero, args))
        if adds_zero and is_like(other := args[is_zero(args[0])]):
            return found[other]
        if kind is aten.where and is_zero(args[0]) and (is_like(args[2]) or is_zero(args[2])):
            return self._zero(node) if is_zero(args[2]) else found[args[2]]
        if kind is aten.detach and args[0].target is operator.getitem:
            return found[args[0]]  # a block's result that needs no gradient once its experts are skipped
        if kind is aten.view:
            base = self._viewed.get(found[args[0]], (found[args[0]], args[0].meta["spec"]))
            number = base[0] if base[1] == spec else self._numbering.of_key((base[0], spec))
            self._viewed[number] = base
            return number
        if kind is coordinate or kind is ops.routed_experts:
            # Each trace has its own names for the selections, and its own bodies.
            return self._numbering.of_key((kind, *fx.map_arg(args[2:], found.get), found.get(args[0])))
        return self._numbering.of_call(node, [found[own] for own in node.all_input_nodes])

    def _zero(self, node: fx.Node) -> int:
        self._zeros.add(number := self._numbering.of_key(("zeros", node.meta["spec"])))
        return number


def _unviewed(node: Any) -> Any:
    while isinstance(node, fx.Node) and kind_of(node) in SAME_VALUES | {aten.slice}:
        node = arguments(node)[0]
    return node
