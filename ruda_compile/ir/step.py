"""The unit that passes work on: one training or evaluation step, for one kind of batch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import fx

from ruda_compile.ir.function import Function
from ruda_compile.ir.graph import copy_function, map_sizes
from ruda_compile.ir.layout import Layout
from ruda_compile.ir.sizes import Size, evaluate, substitute
from ruda_compile.ir.step_sizes import first_of, total_of


class Input(NamedTuple):
    """What feeds a placeholder; kept in its `meta["input"]`.

    A `scale` is the gradient that the main loss term expects. A `prepared` value comes from `Step.prepare`.
    An `outside` value is a tensor or a changing number that the model reads from Python.
    """

    kind: Literal["batch", "parameter", "buffer", "scale", "prepared", "outside"]
    key: Any = None
    stays_on_host: bool = False


def input_of(node: fx.Node) -> Input | None:
    found: Input | None = node.meta.get("input")
    return found


def is_parameter(node: object) -> bool:
    return isinstance(node, fx.Node) and getattr(input_of(node), "kind", None) == "parameter"


@dataclass(frozen=True)
class Guard:
    """A fact about sizes that the trace relied on: `size` compared with 0."""

    size: Size
    relation: Literal["==", "!=", ">="]

    def holds(self, sizes: Mapping[str, int]) -> bool:
        value = evaluate(self.size, sizes.__getitem__)
        return bool({"==": value == 0, "!=": value != 0, ">=": value >= 0}[self.relation])

    def __repr__(self) -> str:
        return f"{self.size} {self.relation} 0"


class Term(NamedTuple):
    """One sum in the loss, and what divides it once all ranks and micro-batches are added up.

    The divisor is `max(total + offset, floor)`, where the total is of counts or of weights; with "none" the
    sum stands as it is. A divisor of 0 makes the term 0. A `late` term's count and weight come from the
    forward. `statistics` is a digest of the sums over the whole step that the term is a function of.
    """

    name: str
    divided_by: Literal["count", "weight", "none"] = "count"
    offset: float = 0.0
    floor: float = 0.0
    late: bool = False
    statistics: str = ""


class IndexCheck(NamedTuple):
    """Indices made from `keys` of the batch must lie in [low, high), or equal `ignored`."""

    keys: tuple[str, ...]
    what: str
    low: Size
    high: Size
    ignored: int | None = None


class Clamp(NamedTuple):
    """The forward clamps this parameter in place before it uses it."""

    parameter: str
    low: float | None
    high: float | None


class Join(NamedTuple):
    """A group's micro-batches have to run as one, or with `all_ranks` those of the whole step."""

    all_ranks: bool
    why: str


@dataclass
class Step:
    """`forward` returns the loss, then the new values of `updated_buffers`.

    All micro-batches of a step see the buffers as they were when it began. What each adds to one of the
    `summed_buffers` is added up over all ranks, and the `shared_buffers` get the same value everywhere.

    `outside` has the values of those inputs when the step was traced. `checkpointed` says that the model asks
    for activation checkpointing.

    An inference step returns the tensors that `results` arranges, in place of a loss.

    After the loss pass the loss is one sum per term, followed by each late term's count and weight.
    `prepare`, which runs on the host before any rank communicates, returns each term's count and weight, each
    check's indices, then the `prepared` inputs.

    After autodiff `forward` also returns its saved state, and `backward` takes that state
    and one gradient per term, and returns the gradients of the parameters `differentiated`, then those of
    the batch's `differentiated_inputs`. After sharding neither function takes parameters, and `backward`
    returns only the latter.

    The graph reads where the samples of the `gathered` symbols lie among the step's (`ir.step_sizes`).
    Where samples meet, all micro-batches must have the same `common_sizes`. A rank with no samples is told
    the `sum_lengths` of the collectives that add them up.

    `without_rule` names the operators that run replicated for want of a sharding rule.

    The `example_sizes` are those for which a pipeline is balanced. From the `stages` pass on, the functions
    are those of one `stage` of a pipeline. They return None in place of the tensors that another stage makes,
    which `result_specs` describes. `uncut` is a digest of the step of all stages.
    """

    forward: Function
    layout: Layout
    trainable: frozenset[str] = frozenset()
    batch_symbols: frozenset[str] = frozenset()
    hints: dict[str, int] = field(default_factory=dict)
    guards: list[Guard] = field(default_factory=list)
    updated_buffers: list[str] = field(default_factory=list)
    shared_buffers: list[str] = field(default_factory=list)
    summed_buffers: list[str] = field(default_factory=list)
    outside: dict[str, Any] = field(default_factory=dict)
    checkpointed: bool = False
    clamps: list[Clamp] = field(default_factory=list)
    # The parameters of each module that the graph always runs, but the model may skip.
    skippable: list[tuple[str, ...]] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)
    checks: list[IndexCheck] = field(default_factory=list)
    differentiated: list[str] = field(default_factory=list)
    differentiated_inputs: list[str] = field(default_factory=list)
    without_rule: list[str] = field(default_factory=list)
    example_sizes: dict[str, int] = field(default_factory=dict)
    stage: int = 0
    result_specs: dict[str, list[Any]] = field(default_factory=dict)
    uncut: str = ""
    prepare: Function | None = None
    backward: Function | None = None
    results: Any = None
    join: Join | None = None
    gathered: list[str] = field(default_factory=list)
    common_sizes: list[str] = field(default_factory=list)
    sum_lengths: set[Size] = field(default_factory=set)

    def assumed_sizes(self, sizes: Mapping[str, int], micro_batches: int = 1) -> dict[str, int]:
        """Until the ranks have told their sizes: those of the first of so many equal micro-batches."""
        totals = {total_of(name): sizes[name] * micro_batches for name in self.gathered}
        return totals | dict.fromkeys(map(first_of, self.gathered), 0)

    def run_unsplit(self, why: str) -> None:
        """For a model whose samples cannot be kept apart. One micro-batch then holds all of the step's."""
        self.join, self.batch_symbols = Join(True, why), frozenset()

    @property
    def entries(self) -> list[Function]:
        return [entry for entry in (self.prepare, self.forward, self.backward) if entry is not None]

    def functions(self) -> list[Function]:
        """Every function once, callees first."""
        return list(dict.fromkeys(function for entry in self.entries for function in _reachable(entry)))

    def substitute(self, values: Mapping[str, Size]) -> None:
        """Replace symbols in every node."""
        for function in self.functions() if values else ():
            for node in function.graph.nodes:
                parts = node.args, node.kwargs, node.meta.get("spec")
                node.args, node.kwargs, node.meta["spec"] = map_sizes(
                    parts, lambda size: substitute(size, values)
                )

    def copy(self) -> Step:
        copies: dict[Function, Function] = {}
        for function in self.functions():
            copies[function] = copy_function(function)
            for call in copies[function].calls():
                call.target = copies[call.target]  # type: ignore[index]
        for function, twin in copies.items():
            twin.backward = function.backward and copies.get(function.backward)
        return Step(
            **{
                name: copies[value] if isinstance(value, Function) else copy.copy(value)  # type: ignore[arg-type]
                for name, value in vars(self).items()
            }
        )


def batch_input(step: Step, key: str) -> fx.Node | None:
    return next((node for node in step.forward.inputs if input_of(node) == Input("batch", key)), None)


def _reachable(function: Function) -> Iterator[Function]:
    for callee in dict.fromkeys(call.target for call in function.calls()):
        yield from _reachable(callee)  # type: ignore[arg-type]
    yield function
