"""The part of a trace that the host runs on each batch, to choose a plan and to find its sizes."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from ruda_compile.ir.facts import Fact, Facts
from ruda_compile.ir.function import Function, Interpreter
from ruda_compile.ir.sizes import Size, evaluate
from ruda_compile.ir.step import Guard, input_of
from ruda_compile.ops.base import recording
from ruda_compile.support.torch_private import plain_kernels

DRAW = "the step's seed"


class WithDraw(dict[str, Fact]):
    """A step's facts. Its seed is drawn only if a model needs it, which leaves the generator alone."""

    def __missing__(self, key: str) -> Fact:
        with on_host():
            return self.setdefault(key, Fact("max", int(torch.randint(2**50, ()))))


class OtherValuesError(Exception):
    """The batch would have led the trace another way."""


class Reading(Interpreter):
    """One run of a host graph. It gives the values of `sizes`, the graph's `inputs`, and `parts` of facts.

    Besides torch's operators, the graph calls the methods in `ACTIONS`.
    """

    def __init__(
        self, batch: Mapping[str, Any], buffers: Mapping[str, Tensor], sizes: Mapping[str, int], facts: Facts
    ) -> None:
        super().__init__(sizes)
        self._sources: dict[str, Mapping[str, Any]] = {"batch": batch, "buffer": buffers}
        self._facts = facts
        self.values: dict[fx.Node, Any] = {}
        self.inputs: dict[str, Tensor] = {}
        self.parts: dict[str, Fact] = {}

    def evaluate(self, node: fx.Node) -> None:
        feed = input_of(node) if node.op == "placeholder" else None
        self.values[node] = (
            self._sources[feed.kind][feed.key].detach().cpu() if feed else self.apply(node, self.values)
        )

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        return super().call(node, (self, *args) if node.target in ACTIONS else args, kwargs)

    def size(self, size: Size) -> Any:
        return evaluate(size, self.sizes.__getitem__)

    def expect(self, value: Any, expected: Any) -> None:
        if isinstance(value, Tensor):
            same = value.shape == expected.shape and torch.allclose(value, expected, 0, 0, equal_nan=True)
        else:
            same = value == expected
        if not same:
            raise OtherValuesError

    def bind(self, name: str, value: Any, least: int) -> None:
        self.sizes[name] = int(value)
        self.expect(self.sizes[name] >= least, True)

    def feed(self, name: str, value: Tensor, shape: Sequence[int]) -> Tensor:
        self.expect(list(value.shape), list(shape))
        self.inputs[name] = value.contiguous()
        return value

    def of_step(self, key: str, how: Any, part: Any) -> Any:
        """The step's value of a number, or of each entry of a small tensor."""
        if isinstance(part, Tensor):
            entries = part.flatten().tolist()
            totals = [self.of_step(f"{key}[{at}]", how, own + 0) for at, own in enumerate(entries)]
            return torch.tensor(totals, dtype=part.dtype).view(part.shape)
        self.parts[key] = Fact(how, part)
        return type(part)(self._facts.get(key, self.parts[key]).value)

    def draw(self, place: str) -> float:
        """A number in [0, 1) that is the same for all micro-batches of a step."""
        self.parts[DRAW] = self._facts[DRAW]
        return random.Random(f"{self.parts[DRAW].value} {place}").random()

    def holds(self, guard: Guard, name: str, value: int) -> bool:
        return guard.holds({**self.sizes, name: value})


ACTIONS: set[Callable[..., Any]] = {
    Reading.draw,
    Reading.expect,
    Reading.bind,
    Reading.feed,
    Reading.of_step,
    Reading.holds,
}


@dataclass(eq=False)
class HostGraph:
    """`symbols` says where in the batch each size is found. `lines` are the model's, which read values."""

    function: Function = field(default_factory=lambda: Function("host"))
    symbols: dict[str, tuple[str, int, int]] = field(default_factory=dict)
    lines: dict[fx.Node, str] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not self.function.graph.nodes

    @property
    def buffers(self) -> set[str]:
        return {feed.key for feed in map(input_of, self.function.inputs) if feed and feed.kind == "buffer"}

    def start(self, batch: Mapping[str, Any], buffers: Mapping[str, Tensor], facts: Facts) -> Reading:
        sizes = {name: batch[key].shape[dim] // factor for name, (key, dim, factor) in self.symbols.items()}
        return Reading(batch, buffers, sizes, facts)

    def read(self, batch: Mapping[str, Any], buffers: Mapping[str, Tensor], facts: Facts) -> Reading | str:
        """If the trace does not hold for the batch: the model's line at which it would go another way."""
        reading = self.start(batch, buffers, facts)
        with on_host():
            for node in self.function.graph.nodes:
                try:
                    reading.evaluate(node)
                except Exception:  # the next trace raises it from the model's own line
                    return self.lines.get(node, "")
        reading.values.clear()
        return reading


@contextmanager
def on_host() -> Iterator[None]:
    """Run torch code on real tensors, even in the middle of a trace."""
    token = recording.set(None)
    try:
        with plain_kernels(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        recording.reset(token)
