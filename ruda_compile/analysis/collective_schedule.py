"""Lists a step's collectives in order, and merges the ranks' schedules into one."""

from __future__ import annotations

import hashlib
import json
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import networkx
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.collectives import COLLECTIVES
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.function import Function
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Clamp, Step, Term, is_parameter


class Event(NamedTuple):
    """A gather, a reduction, all the all-to-alls of one call of an expert layer, or a segment's start.

    For an expert layer, `inputs` holds the width and dtype of its tokens, ids and weights, and `variant`
    the adapters in use. For rows of an embedding, `parameter` names the table. For a total over the step or
    a sum over ranks, `variant` is its length, which may be symbolic, and `bucket` the sum's place.
    """

    kind: Literal["gather", "reduce", "reduce rows", "experts", "experts backward", "total", "sum", "segment"]
    bucket: str
    repeat: int = 0
    inputs: tuple[tuple[int, str], ...] = ()
    parameter: str = ""
    variant: str = ""
    has_backward: bool = False
    repeats_dispatch: bool = False


@dataclass(frozen=True)
class CollectiveSchedule:
    forward: tuple[Event, ...] = ()
    backward: tuple[Event, ...] = ()
    gradients: tuple[str, ...] = ()
    terms: tuple[Term, ...] = ()
    draws_random: bool = False
    # Whether the ranks must agree on recorded faults after the forward.
    checks_values: bool = False
    # Every rank has to clamp its shards, even one with no samples.
    clamps: tuple[Clamp, ...] = ()
    skippable: tuple[tuple[str, ...], ...] = ()

    @staticmethod
    def of(step: Step) -> CollectiveSchedule:
        targets = {node.target for function in step.functions() for node in function.graph.nodes}
        return CollectiveSchedule(
            _numbered(_events(step.forward, {})),
            _numbered(_events(step.backward, {})) if step.backward else (),
            tuple(step.differentiated),
            tuple(step.terms),
            ops.draw_seed in targets,
            ops.record_fault in targets,
            tuple(step.clamps),
            tuple(step.skippable),
        )

    @cached_property
    def gradient_set(self) -> frozenset[str]:
        return frozenset(self.gradients)

    @cached_property
    def text(self) -> str:
        return json.dumps(astuple(self))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]

    @staticmethod
    def parse(text: str) -> CollectiveSchedule:
        forward, backward, gradients, terms, *flags, clamps, skippable = json.loads(text)

        def events(rows: Any) -> tuple[Event, ...]:
            return tuple(Event(*row[:3], tuple(map(tuple, row[3])), *row[4:]) for row in rows)  # type: ignore[call-arg]

        terms = tuple(Term(*term) for term in terms)
        flags += [tuple(Clamp(*clamp) for clamp in clamps), tuple(map(tuple, skippable))]
        return CollectiveSchedule(events(forward), events(backward), tuple(gradients), terms, *flags)

    def expert_events(self, bucket: str) -> list[Event]:
        events = (*self.forward, *self.backward)
        return [event for event in events if event.bucket == bucket and event.kind.startswith("experts")]


def merge(schedules: Sequence[CollectiveSchedule]) -> CollectiveSchedule:
    """One order that contains each rank's own. A rank takes part in the others with no data."""
    merged = CollectiveSchedule(
        _common_order([own.forward for own in schedules]),
        _common_order([own.backward for own in schedules]),
        tuple(sorted({name for own in schedules for name in own.gradients})),
        max((own.terms for own in schedules), key=len, default=()),
        any(own.draws_random for own in schedules),
        any(own.checks_values for own in schedules),
    )
    for bucket in {event.bucket for event in merged.forward if event.kind == "experts"}:
        events = merged.expert_events(bucket)
        if any(own.expert_events(bucket) not in ([], events) for own in schedules):
            raise UnsupportedError(
                f"The ranks call expert layer {bucket} in different ways: more often on one than on "
                "another, or with gradients on only some. Make those calls alike wherever they are made."
            )
    return merged


def _common_order(sequences: list[tuple[Event, ...]]) -> tuple[Event, ...]:
    order = networkx.DiGraph()
    for events in sequences:
        order.add_nodes_from(events)
        order.add_edges_from(pairwise(events))
    try:
        return tuple(networkx.lexicographical_topological_sort(order))
    except networkx.NetworkXUnfeasible:
        names = sorted({event.bucket for event, _ in networkx.find_cycle(order)})
        raise UnsupportedError(
            f"The ranks run {' and '.join(names)} in different orders, so they would wait for each other. "
            "Run shared layers in one order on every rank."
        ) from None


def _numbered(events: Iterator[Event]) -> tuple[Event, ...]:
    counts: Counter[tuple[str, str]] = Counter()
    numbered = []
    for event in events:
        numbered.append(event._replace(repeat=counts[event.kind, event.bucket]))
        counts[event.kind, event.bucket] += 1
    return tuple(numbered)


def _events(function: Function, buckets: dict[fx.Node, str]) -> Iterator[Event]:
    """`buckets` names the bucket that each gathered value came from."""
    for node in function.graph.nodes:
        args = arguments(node)
        kind: Any = COLLECTIVES[node.target].event if node.target in COLLECTIVES else None
        if kind in ("total", "sum"):
            yield Event(kind, "".join(args[1:]), variant=str(spec_of(node).numel))
        elif node.target is ops.begin_segment:
            yield Event("segment", "")
        elif kind is not None:
            buckets[node] = args[0]
            yield Event(kind, args[0], parameter=args[1][0] if kind == "reduce rows" else "")
        elif node.target in (ops.wait, operator.getitem) and args[0] in buckets:
            buckets[node] = buckets[args[0]]
        elif isinstance(node.target, Function):
            pairs = zip(node.target.inputs, args, strict=True)
            yield from _events(node.target, {own: buckets[arg] for own, arg in pairs if arg in buckets})
        elif node.target is ops.all_to_all_counts:
            specs = map(spec_of, function.inputs[:3])
            inputs = tuple(
                (int(str(spec.shape[1])), str(spec.dtype).removeprefix("torch.")) for spec in specs
            )
            bucket, has_backward = _expert_bucket(function, buckets), function.outputs[-1].target is ops.save
            repeats = function.backward is not None and "dispatch" in _phases(function.backward)
            yield Event("experts", bucket, 0, inputs, "", args[1], has_backward, repeats)
        elif node.target in (ops.all_to_all, ops.start_all_to_all) and args[2] == "return gradient":
            yield Event("experts backward", _expert_bucket(function, buckets))


def _phases(layer: Function) -> list[str]:
    exchanges = (node for node in layer.graph.nodes if node.target in (ops.all_to_all, ops.start_all_to_all))
    return [arguments(node)[2] for node in exchanges]


def _expert_bucket(layer: Function, buckets: dict[fx.Node, str]) -> str:
    return buckets.get(next(filter(is_parameter, layer.inputs)), "")
