"""Searches the meshes, micro-batch sizes and levels for the fastest plan that fits."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from torch import nn

from ruda_compile.analysis.pipeline_schedule import segments_of, stage_loads
from ruda_compile.capture.ownership import with_loops
from ruda_compile.capture.skeleton import plan_layout, weightless_copy
from ruda_compile.codegen.targets import target_named
from ruda_compile.compiler import compiler
from ruda_compile.compiler.plan import Plan
from ruda_compile.errors import UnsupportedError
from ruda_compile.ir.levels import usable_levels
from ruda_compile.mesh import AXES, SCHEDULES, Mesh
from ruda_compile.planning.choices import Candidate, Choice, predicted, sizes_at
from ruda_compile.planning.cluster import Cluster
from ruda_compile.planning.estimates import Estimates

_MOST_COMPILED = 14
# Estimates are rough, so a mesh that is estimated to be this much slower may still be the best.
_DOUBT = 1.1
_MOST_STAGES = 16
_FEWEST_POSITIONS = 256  # of a context rank that has no head of its own


class Planner:
    """`options` are those of `compiler.plan`. The example gives the length of a sample.

    Without a `schedule`, each pipeline gets the one that suits its level.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Mapping[str, Any],
        cluster: Cluster,
        schedule: str | None = None,
        **options: Any,
    ) -> None:
        self._schedule = schedule
        self._model, self._example, self._options, self.cluster = model, example, options, cluster
        self._precision = options.get("precision", "fp32")
        self._skeleton, self._traced = weightless_copy(model, self._precision), cache(self._trace)
        self._levels, self._latest = (
            usable_levels(target_named(options.get("target", "cpu")).name),
            dict[Any, Plan](),
        )

    @cached_property
    def _estimates(self) -> Estimates:
        return Estimates(self._traced(1), self.cluster)

    def choices(
        self, ranks: int, samples: int, fixed: Mapping[str, int], rows: int | None = None, wanted: int = 5
    ) -> list[Choice]:
        """The `wanted` fastest that fit, one for each mesh; or if none does, the smallest.

        The axes in `fixed` have those sizes. Every mesh is estimated, and the most promising are compiled.
        """
        queue, smallest = self._estimated(ranks, samples, fixed, rows)
        fitting: dict[Mesh, Choice] = {}
        others: list[Choice] = []
        while queue and len(fitting) + len(others) < _MOST_COMPILED:
            estimate, order, candidate = heapq.heappop(queue)
            if len(fitting) >= wanted and estimate > _DOUBT * min(
                own.step_seconds for own in fitting.values()
            ):
                break
            if candidate.mesh in fitting or (choice := self._tried(candidate)) is None:
                continue
            if choice.fits:
                fitting[candidate.mesh] = choice
                continue
            others.append(choice)
            # The estimate was too low, and is likely to be so at the next level too.
            excess = choice.peak_bytes_per_rank - self._estimates.of(candidate).peak_bytes_per_rank
            if later := self._first_that_fits(candidate._replace(level=candidate.level + 1), excess):
                heapq.heappush(queue, (later.step_seconds, order, later.candidate))
        if fitting:
            return sorted(fitting.values(), key=lambda own: own.step_seconds)[:wanted]
        others.append(self.predict(smallest))
        fits = [own for own in others if own.fits]
        return fits or [min(others, key=lambda own: own.peak_bytes_per_rank)]

    def smallest_cluster(self, ranks: int, samples: int, fixed: Mapping[str, int]) -> Choice | None:
        """With more whole nodes than `ranks` fill, up to 64 times as many."""
        unit = math.lcm(self.cluster.gpus_per_node, math.prod(fixed.values()))
        count = ranks // unit + 1
        while count * unit <= 64 * max(ranks, unit):
            if self._estimated(count * unit, samples, fixed, None)[0]:
                (choice,) = self.choices(count * unit, samples, fixed, wanted=1)
                if choice.fits:
                    return choice
            count += 1 << max(count.bit_length() - 4, 0)
        return None

    def predict(self, candidate: Candidate) -> Choice:
        return predicted(candidate, self._stages(candidate), self.cluster)

    def as_train_would(self, candidate: Candidate, halves: bool) -> Choice:
        """With smaller micro-batches if it `halves` them, then the first level that fits or the smallest."""
        tried = [self.predict(candidate)]
        while not tried[-1].fits and ((halves and candidate.rows > 1) or candidate.level + 1 < self._levels):
            if halves and candidate.rows > 1:
                candidate = candidate._replace(rows=-(-candidate.rows // 2))
            else:
                candidate = candidate._replace(level=candidate.level + 1)
            tried.append(self.predict(candidate))
        return tried[-1] if tried[-1].fits else min(tried, key=lambda own: own.peak_bytes_per_rank)

    def plan(self, candidate: Candidate, stage: int = 0) -> Plan:
        """Those of the latest mesh and level are kept."""
        mesh, key = candidate.mesh, (candidate.mesh.call, candidate.level)
        if (key, stage) not in self._latest:
            first = self.plan(candidate).step.layout if stage else None
            loops = self._traced(1).captured.layout.loops or ()
            layout = first or with_loops(plan_layout(self._skeleton, mesh, self._precision), loops)
            traced = self._traced(mesh.expert if layout.ownerships else 1)
            self._latest = {own: plan for own, plan in self._latest.items() if own[0] == key}
            self._latest[key, stage] = traced.elsewhere(layout, stage, candidate.level)
        _ = self._latest[key, stage].memory  # made once, for the copies at all sizes
        plan = copy(self._latest[key, stage])
        plan.sizes = sizes_at(
            self._traced(mesh.expert if plan.captured.layout.ownerships else 1), candidate.rows
        )
        return plan

    def _stages(self, candidate: Candidate) -> list[Plan]:
        """The first keeps the most for its backward, and the last chunk's has the head."""
        first = self.plan(candidate)
        layout = first.step.layout
        loads = stage_loads(segments_of(layout), layout.mesh.pipeline)
        others = {loads.index(max(loads)), layout.mesh.pipeline - 1} - {0}
        return [first, *(self.plan(candidate, stage) for stage in sorted(others))]

    def _tried(self, candidate: Candidate) -> Choice | None:
        try:
            return self.predict(candidate)
        except UnsupportedError:  # on this mesh alone, since one rank's plan was made
            return None

    def _trace(self, degree: int) -> Plan:
        return compiler.plan(self._model, self._example, mesh=Mesh(1, degree), **self._options)

    def _estimated(
        self, ranks: int, samples: int, fixed: Mapping[str, int], rows: int | None
    ) -> tuple[list[tuple[float, int, Candidate]], Candidate]:
        """A heap of those that may fit, and the smallest of all."""
        most = -(-samples // ranks)
        if self._traced(1).step.join:
            # A group's micro-batches would run as one, so neither smaller ones nor larger groups save memory.
            rows, fixed = most, dict.fromkeys(("tensor", "context", "pipeline"), 1) | dict(fixed)
        sizes = (
            [min(rows, most)] if rows else sorted({-(-most // 2**at) for at in range(most.bit_length() + 1)})
        )
        meshes = list(self._meshes(ranks, fixed))
        found = (self._first_that_fits(Candidate(mesh, samples, own, 0)) for mesh in meshes for own in sizes)
        queue = [(own.step_seconds, at, own.candidate) for at, own in enumerate(filter(None, found))]
        heapq.heapify(queue)
        if queue:
            return queue, queue[0][2]._replace(rows=sizes[0], level=self._levels - 1)
        last = (self._estimates.of(Candidate(mesh, samples, sizes[0], self._levels - 1)) for mesh in meshes)
        return queue, min(last, key=lambda own: own.peak_bytes_per_rank).candidate

    def _first_that_fits(self, first: Candidate, excess: int = 0) -> Choice | None:
        """As a memory budget chooses. With recomputation, interleaving has no weights' gradients to defer."""
        for level in range(first.level, self._levels):
            mesh = replace(
                first.mesh, schedule=self._schedule or SCHEDULES[bool(level) and first.mesh.pipeline > 1]
            )
            estimate = self._estimates.of(first._replace(mesh=mesh, level=level))
            if estimate.peak_bytes_per_rank + excess <= self.cluster.usable_memory:
                return estimate
        return None

    def _meshes(self, ranks: int, fixed: Mapping[str, int]) -> Iterator[Mesh]:
        """Simpler ones first. A tensor group stays in a node, and each of its ranks has a head."""
        estimates, node = self._estimates, self.cluster.gpus_per_node
        heads, stages = estimates.heads or node, min(estimates.blocks, _MOST_STAGES)
        limits = {
            "pipeline": stages,
            "context": max(heads, self._traced(1).sizes.get("length", 0) // _FEWEST_POSITIONS),
            "tensor": min(node, heads),
            "expert": estimates.experts,
        }

        def dealt(left: int, axes: Sequence[str]) -> Iterator[dict[str, int]]:
            if not axes:
                yield {"data": left}
                return
            sizes = (
                [fixed[axes[0]]] if axes[0] in fixed else range(1, min(limits.get(axes[0], left), left) + 1)
            )
            for size in (size for size in sizes if left % size == 0):
                yield from ({axes[0]: size} | rest for rest in dealt(left // size, axes[1:]))

        return (Mesh(**sizes) for sizes in dealt(ranks, [axis for axis in AXES if axis != "data"]))  # type: ignore[arg-type]
