"""Builds a graph with numbers for its sizes, and torch's functional collectives."""

import math
import operator
from typing import Any

import torch
from torch import fx

from ruda_compile.analysis.collectives import why
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.ir.graph import add_node, map_sizes
from ruda_compile.ir.specs import TensorSpec, spec_of
from ruda_compile.support.torch_private import functional_collectives as collectives

aten = torch.ops.aten


class PlainGraph:
    """`values` holds what stands for each node of the step, and `source` is the one being translated."""

    source: fx.Node

    def __init__(self, scenario: Scenario) -> None:
        self.graph, self.scenario, self.layout = fx.Graph(), scenario, scenario.layout
        self.values: dict[fx.Node, Any] = {}

    def fixed(self, value: Any) -> Any:
        return map_sizes(value, self.scenario.value)

    def add(self, target: Any, args: tuple[Any, ...], spec: Any, kwargs: Any = None) -> fx.Node:
        node = add_node(self.graph, target, args, spec, kwargs=kwargs)
        node.meta["phase"] = self.source.meta["phase"]
        return node

    def copy(self, node: fx.Node, *args: Any, target: Any = None) -> Any:
        kwargs = fx.map_arg(self.fixed(node.kwargs), self.values.__getitem__)
        call = self.add(target or node.target, args, spec := self.fixed(node.meta["spec"]), kwargs)
        if not isinstance(spec, tuple):
            return call
        return [part and self.add(operator.getitem, (call, index), part) for index, part in enumerate(spec)]

    def reshaped(self, value: fx.Node, *shape: int) -> fx.Node:
        """Cut short, or padded with zeros, to fit."""
        spec, count = spec_of(value), math.prod(shape)
        if spec.numel != count:
            flat = self.reshaped(value, int(str(spec.numel)))
            value = self.add(
                aten.constant_pad_nd.default,
                (flat, [0, count - spec.numel]),
                TensorSpec((count,), spec.dtype),
            )
        return self.add(aten.view.default, (value, list(shape)), TensorSpec(shape, spec.dtype))

    def cast(self, value: fx.Node, dtype: torch.dtype) -> fx.Node:
        spec = TensorSpec(spec_of(value).shape, dtype)
        return (
            value
            if spec == spec_of(value)
            else self.add(aten._to_copy.default, (value,), spec, {"dtype": dtype})
        )

    def start(self, target: Any, value: fx.Node, rows: int, group: str, *options: Any) -> fx.Node:
        """A group of one needs no collective."""
        if self.layout.group_size(group) == 1:
            return value
        spec = TensorSpec((rows, *spec_of(value).shape[1:]), spec_of(value).dtype)
        started = self.add(target, (value, *options, group), spec)
        started.meta["why"] = why(self.source)
        return started

    def finish(self, values: list[fx.Node]) -> list[fx.Node]:
        wait = collectives.wait_tensor.default
        return [
            self.add(wait, (value,), spec_of(value)) if is_collective(value) else value for value in values
        ]

    def all_gather(self, values: list[fx.Node], group: str) -> list[fx.Node]:
        size, target = self.layout.group_size(group), collectives.all_gather_into_tensor.default
        return [self.start(target, value, size * rows_of(value), group, size) for value in values]


def is_collective(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == collectives.name


def rows_of(value: fx.Node) -> int:
    return int(str(spec_of(value).shape[0]))
