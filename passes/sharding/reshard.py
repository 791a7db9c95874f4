"""Inserts a reshard wherever a value does not lie as its user wants it."""

from typing import Any

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.sharding_rules import operands_of
from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import add_node, remove_dead_nodes
from ruda_compile.ir.listing import target_name
from ruda_compile.ir.sharding import PARTIAL, TENSOR, Placement, Split, in_words
from ruda_compile.ir.specs import arguments, placement_of, spec_of
from ruda_compile.ir.step import Step

aten = torch.ops.aten

_FEW_SLICES = 6


def insert_reshards(step: Step, axis: str = TENSOR) -> None:
    """Afterwards every node's operands lie as it wants them, and no value is gathered or summed twice."""
    for function in step.functions() if step.layout.group_size(axis) > 1 else ():
        if function is not step.prepare:
            _Inserter(function, axis, step.without_rule).run()


class _Inserter:
    def __init__(self, function: Function, axis: str, without_rule: list[str]) -> None:
        self._graph, self._axis, self._without_rule = function.graph, axis, without_rule
        self._made: dict[tuple[fx.Node, Placement], fx.Node] = {}
        self._wanted: dict[fx.Node, list[Placement]] = {}
        for node in self._graph.nodes:
            for value, placement in zip(operands_of(node), node.meta.get("wanted", ()), strict=False):
                self._wanted.setdefault(value, []).append(placement)

    def run(self) -> None:
        for node in list(self._graph.nodes):
            if (wanted := node.meta.pop("wanted", None)) is not None:
                self._replace_operands(node, wanted)
        remove_dead_nodes(self._graph)

    def _replace_operands(self, node: fx.Node, wanted: tuple[Placement, ...]) -> None:
        with self._graph.inserting_before(node):
            values = iter([self._placed(*pair, node) for pair in zip(operands_of(node), wanted, strict=True)])
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda _: next(values))

    def _placed(self, value: fx.Node, wanted: Placement, user: fx.Node) -> fx.Node:
        if placement_of(value, self._axis) == wanted:
            return value
        if (value, wanted) not in self._made:
            self._made[value, wanted] = self._make(value, wanted, user)
        return self._made[value, wanted]

    def _make(self, value: fx.Node, wanted: Placement, user: fx.Node) -> fx.Node:
        actual, spec = placement_of(value, self._axis), spec_of(value).placed(self._axis, wanted)
        others = set(self._wanted.get(value, ())) - {actual, wanted, PARTIAL}
        # The context axis has no rule for an all-to-all of the tensor axis.
        gathers = isinstance(actual, Split) and self._axis == TENSOR
        if isinstance(wanted, Split) and (gathers or (actual == PARTIAL and others)):
            value = self._placed(value, None, user)
        elif wanted is None and actual != PARTIAL and _is_shared_view(value):
            # Several views of one value then share its all-gather.
            source, *options = arguments(value)
            view: Any = value.target
            return add_node(self._graph, view, (self._placed(source, None, user), *options), spec, value)
        elif (
            wanted is None and value.target is ops.reshard and placement_of(value.args[0], self._axis) is None
        ):
            return arguments(value)[0]
        made = add_node(self._graph, ops.reshard, (value,), spec, value if user.op == "output" else user)
        if (actual := placement_of(value, self._axis)) is not None and wanted != PARTIAL:
            made.meta["why"] = self._why(actual, wanted, user)
        return made

    def _why(self, actual: Placement, wanted: Placement, user: fx.Node) -> str:
        found = "a partial sum" if actual == PARTIAL else f"split along {in_words(actual)}"
        if user.op == "output":
            return f"a result is {found}"
        if user.target is ops.save:
            return "a partial sum is kept for the backward"
        name = target_name(user.target)
        if name in self._without_rule:
            return f"{name} has no sharding rule"
        name = name.split(".")[1] if "." in name else name
        if actual == PARTIAL:
            return f"{name} needs a partial sum completed"
        if isinstance(wanted, Split) and in_words(wanted) == in_words(actual):
            return f"{name} needs other entries of {in_words(wanted)}"
        if isinstance(wanted, Split):
            return f"{name} needs a value split along {in_words(wanted)}, not {in_words(actual)}"
        return f"{name} needs all of a value that is {found}"


def _is_shared_view(value: fx.Node) -> bool:
    """A loop over positions takes a slice for each."""
    if value.target is aten.slice.Tensor:
        return len(arguments(value)[0].users) > _FEW_SLICES
    return value.target in (aten.view.default, aten.permute.default, aten.expand.default)
