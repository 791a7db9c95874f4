"""One way to run a job, and what its compiled step is predicted to take."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ruda_compile.analysis.collectives import once_a_step
from ruda_compile.analysis.costs import shard_bytes
from ruda_compile.analysis.pipeline_schedule import (
    Segment,
    full_schedule,
    most_under_way,
    segments_of,
    stage_loads,
)
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.compiler.plan import Plan
from ruda_compile.ir.batch import is_batch_symbol
from ruda_compile.ir.levels import LEVELS
from ruda_compile.mesh import AXES, Mesh
from ruda_compile.planning.cluster import Cluster
from ruda_compile.planning.timeline import Timeline, compute_seconds, step_seconds

# Passes over a shard's bytes: of AdamW with the norm before it, and of adding a micro-batch's gradient.
_UPDATE_PASSES, _ADDING_PASSES = 8, 3


class Candidate(NamedTuple):
    """A step of `samples` over all ranks, in micro-batches of `rows`."""

    mesh: Mesh
    samples: int
    rows: int
    level: int

    @property
    def micro_batches(self) -> int:
        """Of the fullest model-parallel group. Each of its ranks brings its own."""
        share, longer = divmod(
            -(-self.samples * self.mesh.model_ranks // self.mesh.ranks), self.mesh.model_ranks
        )
        each = [-(-(share + (rank < longer)) // self.rows) for rank in range(self.mesh.model_ranks)]
        return sum(each)


@dataclass(frozen=True)
class Choice:
    """`seconds` says what the step's time goes to: computation, or waiting for an axis."""

    candidate: Candidate
    peak_bytes_per_rank: int
    fits: bool
    seconds: Mapping[str, float]
    stage: int = 0

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def waiting_seconds(self) -> float:
        return self.step_seconds - self.seconds["computation"]

    @property
    def bound(self) -> str:
        """Computation, unless a fifth of the time goes to something else."""
        others = {name: own for name, own in self.seconds.items() if name != "computation"}
        worst = max(others, key=others.__getitem__, default="computation")
        return worst if self.waiting_seconds > self.step_seconds / 5 else "computation"

    def as_dict(self) -> dict[str, Any]:
        mesh, _, rows, level = self.candidate
        figures = ("peak_bytes_per_rank", "fits", "step_seconds", "waiting_seconds", "bound")
        settings = {"schedule": mesh.schedule, "micro_batch_size": rows, "recompute": level}
        return (
            {axis: getattr(mesh, axis) for axis in AXES}
            | settings
            | {key: getattr(self, key) for key in figures}
        )


def sizes_at(plan: Plan, rows: int) -> dict[str, int]:
    """The example's sizes, with so many samples."""
    first = next((size for name, size in plan.sizes.items() if is_batch_symbol(name)), 0)
    return {
        name: (size * rows // first if first else rows) if is_batch_symbol(name) else size
        for name, size in plan.sizes.items()
    }


def predicted(candidate: Candidate, stages: Sequence[Plan], cluster: Cluster) -> Choice:
    """`stages` has the candidate's plan for each stage that may be the fullest or the slowest."""
    count, sizes = candidate.micro_batches, stages[0].sizes
    peaks = {plan.step.stage: plan.memory.peak(sizes, accumulating=count > 1) for plan in stages}
    seconds = max((_seconds(plan, sizes, count, cluster) for plan in stages), key=Counter.total)
    fullest = max(peaks, key=peaks.__getitem__)
    return Choice(candidate, peaks[fullest], peaks[fullest] <= cluster.usable_memory, seconds, fullest)


def update_seconds(gradient_bytes: float, micro_batches: int, level: int, cluster: Cluster) -> float:
    passes = _UPDATE_PASSES + _ADDING_PASSES * (micro_batches - 1)
    copies = 4 * LEVELS[level].moments_on_host / cluster.host_bandwidth
    return gradient_bytes * (passes / cluster.memory_bandwidth + copies)


@lru_cache(maxsize=1024)
def bubble_share(segments: tuple[Segment, ...], micro_batches: int) -> float:
    """The time for which the fullest stage waits, as a multiple of that for which it works."""
    loads = stage_loads(segments, 1 + max(own.stage for own in segments))
    # In a long schedule, each further micro-batch adds what the later ones of a short schedule did.
    tried = min(micro_batches, 4 * most_under_way(segments))
    end, half = (max((own.end for own in full_schedule(segments, n)), default=0) for n in (tried, tried // 2))
    end += (micro_batches - tried) * (end - half) / (tried - tried // 2)
    return max(end / (micro_batches * max(loads) or 1) - 1, 0)


def _seconds(plan: Plan, sizes: Mapping[str, int], count: int, cluster: Cluster) -> Counter[str]:
    step, graph = plan.step, plan.memory.graph
    layout, shards = step.layout, shard_bytes(step.layout, step.stage)
    spans = Timeline(graph).spans(Scenario.of(graph, layout, sizes), cluster)
    travelling: Any = Counter()
    for span in spans:
        if span.transfer:
            travelling[_axis_of(span.transfer.group)] += span.end - span.start
    waiting = max(step_seconds(spans) - compute_seconds(spans), 0)
    seconds: Any = Counter(
        {name: count * waiting * own / travelling.total() for name, own in travelling.items()}
    )
    seconds["computation"] = count * compute_seconds(spans)
    if layout.chunks:
        seconds["pipeline"] += seconds.total() * bubble_share(segments_of(layout), count)
    seconds["computation"] += update_seconds(
        sum(map(shards.__getitem__, step.differentiated)), count, plan.level, cluster
    )
    for (kind, name, size), _ in once_a_step(layout, step.stage, step.differentiated):
        group = layout.partitions[name][0]
        seconds[name] += cluster.transfer_seconds(kind, size, len(group), group.step)
    return seconds


def _axis_of(group: str) -> str:
    return next((axis for axis in AXES if group.startswith(axis)), "data")
