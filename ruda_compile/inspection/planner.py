"""Ranks the meshes and the activation checkpointing levels for a number of GPUs."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ruda_compile.analysis.collectives import once_a_step
from ruda_compile.analysis.costs import ROUTING_IMBALANCE
from ruda_compile.analysis.scenario import Scenario
from ruda_compile.compiler.plan import Plan
from ruda_compile.compiler.report import amount
from ruda_compile.inspection.cluster import Cluster
from ruda_compile.inspection.timeline import Timeline, compute_seconds, step_seconds
from ruda_compile.ir.layout import Layout
from ruda_compile.mesh import Mesh
from ruda_compile.passes.autodiff.activation_checkpointing import LEVELS

_MEMORY_ASSUMPTION = (
    f"The peak allows for a rank's experts getting {ROUTING_IMBALANCE} times their share, as memory_budget "
    "does. Parameters are gathered again for the backward."
)


@dataclass(frozen=True)
class Choice:
    data: int
    expert: int
    recompute: int
    peak_bytes_per_rank: int
    fits: bool
    step_seconds: float
    waiting_seconds: float


def ranked_choices(
    layouts: Sequence[Layout], plan_for: Callable[[Layout], Plan], cluster: Cluster
) -> list[Choice]:
    """Those that fit, the fastest first; then the others, the smallest first.

    Graphs with experts exchanged differ only in their sizes, so one trace serves all such meshes.
    """
    choices = []
    for exchanging in (False, True):
        alike = [layout for layout in layouts if (layout.mesh.expert > 1) == exchanging]
        traced = plan_for(alike[len(alike) // 2]) if alike else None
        for level in range(len(LEVELS)) if traced else ():
            plan = traced.at_level(level)  # type: ignore[union-attr]
            timeline = Timeline(plan.memory.graph)
            splits = plan.step.layout.splits
            choices += [_choice(plan, timeline, layout.with_splits(splits), cluster) for layout in alike]
    return sorted(choices, key=lambda c: (0, c.step_seconds) if c.fits else (1, c.peak_bytes_per_rank))


def _choice(plan: Plan, timeline: Timeline, layout: Layout, cluster: Cluster) -> Choice:
    sizes, degree, share = dict(plan.sizes), layout.mesh.expert, 1.0
    for traced, bucket in zip(plan.step.layout.buckets, layout.buckets, strict=True):
        if traced.ownership and bucket.ownership and degree > 1:
            sizes[str(traced.ownership.owned)] = owned = bucket.parameters[0].owned_shape(0)[0]
            share = max(share, owned * degree / bucket.ownership.experts)

    def scenario(imbalance: float) -> Scenario:
        return Scenario.of(plan.memory.graph, layout, sizes, imbalance=imbalance * share, degree=degree)

    peak = max(map(sum, plan.memory.usage(scenario(ROUTING_IMBALANCE))))
    spans = timeline.spans(scenario(1), cluster)
    # A tensor group runs a micro-batch for each of its ranks, and copies of shards are added up at the end.
    computing, seconds = (layout.mesh.tensor * rule(spans) for rule in (compute_seconds, step_seconds))
    for (kind, name, size), _ in once_a_step(layout, plan.step.stage, plan.step.differentiated):
        group = layout.partitions[name][0]
        seconds += cluster.transfer_seconds(kind, size, len(group), group.step)
    fits, waiting = peak <= cluster.memory * cluster.usable_share, max(seconds - computing, 0.0)
    return Choice(layout.mesh.shards // degree, degree, plan.level, peak, fits, seconds, waiting)


def assumptions(cluster: Cluster) -> list[str]:
    return [*cluster.assumptions(), _MEMORY_ASSUMPTION]


def describe(choices: list[Choice], tokens_per_rank: int, cluster: Cluster, mesh: Mesh) -> str:
    """A table with a row for each mesh, the best first, and a column for each level."""
    rows: dict[tuple[int, int], list[str]] = {}
    for choice in choices:
        time = _duration(choice.step_seconds) if choice.fits else "no fit"
        cells = rows.setdefault((choice.data, choice.expert), [""] * len(LEVELS))
        cells[choice.recompute] = f"{time} {amount(choice.peak_bytes_per_rank, 'B'):>7}"
    lines = [
        f"Step time and peak memory per rank, with {tokens_per_rank:,} tokens a rank, by what is recomputed:",
        "",
        f"{'data':>5}{'expert':>7}" + "".join(f"{_level_name(level):>17}" for level in range(len(LEVELS))),
        *(
            f"{data:>5}{expert:>7}" + "".join(f"{cell:>17}" for cell in cells)
            for (data, expert), cells in rows.items()
        ),
        "",
        *_verdict(choices, tokens_per_rank, cluster, mesh),
        "",
        "These are estimates. They assume:",
        *(
            textwrap.fill(text, 110, initial_indent="- ", subsequent_indent="  ")
            for text in assumptions(cluster)
        ),
    ]
    return "\n".join(lines)


def _verdict(choices: list[Choice], tokens_per_rank: int, cluster: Cluster, mesh: Mesh) -> list[str]:
    best = choices[0]
    flags = f"--expert-parallel {best.expert} --recompute {best.recompute}"
    if not best.fits:
        return [
            f"Nothing fits. The smallest is {flags}, at {amount(best.peak_bytes_per_rank, 'B')}.",
            "Add ranks, lower --batch-size or --seq-len, or use --precision bf16.",
        ]
    # A budget takes the first level that fits into it, so it must shut out the levels before this one.
    earlier = [c for c in choices if c.expert == best.expert and c.recompute < best.recompute]
    budget = min(
        [int(cluster.memory * cluster.usable_share), *(c.peak_bytes_per_rank * 99 // 100 for c in earlier)]
    )
    budget = max(budget, best.peak_bytes_per_rank)
    return [
        f"Fastest that fits: {flags}, at {tokens_per_rank / best.step_seconds:,.0f} tokens a second on each "
        f"GPU, waiting {best.waiting_seconds / best.step_seconds:.0%} of the time.",
        f"To run it: rc.compile(..., mesh=rc.{replace(mesh, data=best.data, expert=best.expert).call}, "
        f"memory_budget={budget:_})",
    ]


def _level_name(level: int) -> str:
    share = LEVELS[level].share
    name = "everything" if level == len(LEVELS) - 1 else f"{share:.0%} blocks" if share else "least"
    return f"{level}: {name}"


def _duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
