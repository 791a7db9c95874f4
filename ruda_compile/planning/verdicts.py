"""The planner's findings in words. Memory is always in GB."""

from collections.abc import Sequence

from ruda_compile.ir.levels import LEVELS
from ruda_compile.mesh import AXES
from ruda_compile.planning.choices import Choice
from ruda_compile.planning.cluster import Cluster


def verdict(choice: Choice, cluster: Cluster) -> str:
    mesh, _, rows, level = choice.candidate
    return (
        f"{'It fits' if choice.fits else 'It does not fit'}: {gigabytes(choice.peak_bytes_per_rank)} of the "
        f"{gigabytes(cluster.usable_memory)} that tensors may take on each {cluster.name}, with {mesh.call}, "
        f"micro-batches of {rows} and level {level}, which {LEVELS[level].name}. A step is predicted to take "
        f"{_duration(choice.step_seconds)}, bound by {_bound(choice)}."
    )


def table(choices: Sequence[Choice], tokens_per_sample: int) -> str:
    """Of the axes, those that some choice uses."""
    axes = [axis for axis in AXES if any(axis in own.candidate.mesh.sizes for own in choices)]
    rows = [[*axes, "micro-batch", "level", "memory", "step", "tokens/s a rank", "bound by"]]
    for choice in choices:
        mesh, samples, size, level = choice.candidate
        rate = samples * tokens_per_sample / mesh.ranks / choice.step_seconds
        figures = gigabytes(choice.peak_bytes_per_rank), _duration(choice.step_seconds), f"{rate:,.0f}"
        rows.append(
            [*map(str, (*(getattr(mesh, axis) for axis in axes), size, level)), *figures, _bound(choice)]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e9:.2g} GB"


def _bound(choice: Choice) -> str:
    return choice.bound if choice.bound == "computation" else f"the {choice.bound} axis"


def _duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
