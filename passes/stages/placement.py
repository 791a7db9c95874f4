"""Gives each node of a step's entry functions a segment of the pipeline."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.pipeline_schedule import segments_of
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.graph import where
from ruda_compile.ir.specs import is_tensor
from ruda_compile.ir.step import Step, input_of, is_parameter
from ruda_compile.passes.stages.values import Values


@dataclass(eq=False)
class Placed:
    """One run of a node. `operands` has what stands for each of its own."""

    node: fx.Node
    segment: int
    operands: dict[fx.Node, Placed]


class Placement:
    """`runs` are in an order in which each segment's can run."""

    def __init__(self, step: Step, values: Values) -> None:
        self._step, self._values, self.segments = step, values, segments_of(step.layout)
        self.last_forward = len(step.layout.chunks) - 1
        self.last_backward = self._backward_of(0)
        self.runs: list[Placed] = []
        self._made: dict[fx.Node, list[Placed]] = {}
        self._parameters = {input_of(node): node for node in step.forward.inputs if is_parameter(node)}
        # The earliest segment that may read a value, and the last of the forward that does.
        self._ready: dict[fx.Node, int] = {}
        self._reach: dict[fx.Node, int] = {}
        for node in values.forward:
            self._visit(node)
        self._latest = self._deadlines()
        for node in values.backward:
            self._visit(node)

    def result(self, node: fx.Node, segment: int) -> Placed:
        """`node`'s value, for a reader in that segment."""
        return self._operand(self._values.saved.get(node, node), segment)

    def gradient(self, node: fx.Node, name: str) -> tuple[Placed, int]:
        """With the segment that hands it to the shards."""
        node, bucket = self._values.saved.get(node, node), self._step.layout.bucket_of[name]
        segment = self._next_on(bucket.stage, max(self._ready[node], self.last_forward + 1), node)
        return self._operand(node, segment), segment

    def _visit(self, node: fx.Node) -> None:
        operands = self._values.operands(node)
        first = self.last_forward + 1 if node in self._values.gradients else 0
        segment = self._ready[node] = max([first, *(self._ready[own] for own in operands)])
        if node not in self._values.pinned:
            return
        if node.graph is self._step.forward.graph:
            segment = self._in_forward(node, segment)
            for value in self._values.pinned.intersection([node, *operands]):
                self._reach[value] = max(self._reach.get(value, 0), segment)
        elif node.meta.get("deferred"):
            segment += 1
        elif node.target is not operator.getitem:
            # It runs where what was saved for it lies, if that is soon enough for its readers.
            saved = [self._backward_of(self._reach[own]) for own in operands if own in self._reach]
            segment = max(segment, min(max(saved, default=0), self._latest[node]))
            if (stage := self._required_stage(node)) is not None:
                segment = self._next_on(stage, segment, node)
        self._ready[node] = self._add(node, segment).segment

    def _in_forward(self, node: fx.Node, segment: int) -> int:
        if node.target is ops.step_total:
            return self.last_forward
        if (stage := self._required_stage(node)) is not None:
            homes = (self._step.layout.bucket_named[name].chunk for name in self._values.buckets[node])
            segment = self._next_on(stage, max([segment, *homes]), node)
        if segment > self.last_forward:
            raise self._refusal(node)
        return segment

    def _required_stage(self, node: fx.Node) -> int | None:
        """That of its weights, and of what is no tensor and cannot travel, such as a block's saved state."""
        held = (own for own in self._values.operands(node) if own in self._reach and not is_tensor(own))
        stages = {self._step.layout.bucket_named[name].stage for name in self._values.buckets[node]}
        stages |= {self._stage(self._ready[own]) for own in held}
        if len(stages) > 1:
            raise self._refusal(node)
        return next(iter(stages), None)

    def _deadlines(self) -> dict[fx.Node, int]:
        """For each node of the backward, the last segment that leaves its readers time on their stages."""
        step, latest = self._step, dict.fromkeys(self._values.backward, self.last_backward)

        def limit(node: fx.Node, stage: int | None) -> None:
            usable = (at for at in range(latest[node], 0, -1) if self.segments[at].kind == "backward")
            latest[node] = next((at for at in usable if stage in (None, self._stage(at))), 0)

        gradients = step.backward.outputs if step.backward else ()
        for node, name in zip(gradients, step.differentiated, strict=False):
            if node in latest:
                limit(node, step.layout.parameters[name].stage)
        for node in reversed(self._values.backward):
            limit(node, self._required_stage(node) if node in self._values.pinned else None)
            latest |= {own: min(latest[own], latest[node]) for own in node.all_input_nodes if own in latest}
        return latest

    def _operand(self, node: fx.Node, segment: int) -> Placed:
        if node in self._values.pinned:
            return self._made[node][0]
        in_forward, stage = node.graph is self._step.forward.graph, self._stage(segment)
        for name in self._values.buckets[node]:
            stage = self._step.layout.bucket_named[name].stage
        latest = min(segment, self.last_forward) if in_forward else segment
        usable = [at for at in range(self._ready[node], latest + 1) if self._stage(at) == stage]
        usable = [at for at in usable if self.segments[at].kind != "weights" or at == segment]
        if not usable:
            # The values that it follows from reach this stage too late, so another stage makes it.
            if self._values.buckets[node]:
                raise self._refusal(node)
            usable = [self._ready[node]]
        if usable[-1] <= self.last_forward and is_parameter(node):
            node = self._parameters[input_of(node)]
        earlier = (own for own in self._made.get(node, ()) if own.segment in usable)
        return next(earlier, None) or self._add(node, usable[-1])

    def _add(self, node: fx.Node, segment: int) -> Placed:
        pairs = zip(node.all_input_nodes, self._values.operands(node), strict=True)
        placed = Placed(node, segment, {own: self._operand(value, segment) for own, value in pairs})
        self._made.setdefault(node, []).append(placed)
        self.runs.append(placed)
        return placed

    def _stage(self, segment: int) -> int:
        return self.segments[segment].stage

    def _backward_of(self, chunk: int) -> int:
        return next(at for at, own in enumerate(self.segments) if own[:2] == ("backward", chunk))

    def _next_on(self, stage: int, segment: int, node: fx.Node) -> int:
        for at in range(segment, len(self.segments)):
            if self._stage(at) == stage and (at == segment or self.segments[at].kind != "weights"):
                return at
        raise self._refusal(node)

    @staticmethod
    def _refusal(node: fx.Node) -> UnsupportedError:
        return UnsupportedError(
            "The pipeline was cut for the order in which the example's step reads the parameters, but this "
            f"step reads them in another ({where(node)}). Compile with an example that runs the same "
            "modules, or leave the pipeline axis out."
        )
