"""Spreads one value's split through the rules, both ways, until nothing more follows."""

from collections import deque
from collections.abc import Mapping

from torch import fx

from ruda_compile.analysis.pairwise import slots_of, values_in
from ruda_compile.analysis.sharding_rules import results_of
from ruda_compile.analysis.strategies import Strategies, Strategy
from ruda_compile.ir.function import Function
from ruda_compile.ir.sharding import Placement, Split
from ruda_compile.ir.specs import tensor_specs
from ruda_compile.ir.step import is_parameter


def derived_values(function: Function) -> set[fx.Node]:
    """Those that follow from weights or activations. A mask or zeros may serve unrelated regions."""
    found: set[fx.Node] = set()
    for node in function.graph.nodes:
        floating = any(spec.dtype.is_floating_point for spec in tensor_specs(node.meta.get("spec")))
        given = node.op == "placeholder" and (floating or is_parameter(node) or results_of(node) == (None,))
        if given or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


class Region:
    """`fixed` holds the placements that are already decided. Each node keeps the first strategy it gets."""

    def __init__(
        self, strategies: Strategies, derived: set[fx.Node], fixed: Mapping[fx.Node, Placement]
    ) -> None:
        self._strategies, self._derived, self._fixed = strategies, derived, fixed
        self.nodes: dict[fx.Node, Strategy] = {}
        self.values: dict[fx.Node, Split] = {}

    def spread(self, value: fx.Node, split: Split) -> None:
        pending = deque([(value, split)])
        while pending:
            value, split = pending.popleft()
            if value in self.values or self._fixed.get(value, split) != split:
                continue
            self.values[value] = split
            for node, slot in slots_of(value):
                if node in self.nodes or node.op != "call_function":
                    continue
                if (strategy := self._strategies.with_split(node, slot, split, self._known)) is not None:
                    self.nodes[node] = strategy
                    pending += (
                        (other, own)
                        for position, own in enumerate(strategy.slots)
                        if isinstance(own, Split)
                        for other in values_in(node, position)
                        if other in self._derived
                    )

    def _known(self, value: fx.Node) -> Placement:
        return self._fixed.get(value, self.values.get(value))
