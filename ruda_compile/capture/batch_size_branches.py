"""Refuses a branch on the batch size that the whole batch might take another way."""

from collections.abc import Callable, Mapping, Sequence

from ruda_compile.analysis.equality import are_same
from ruda_compile.capture.repetition import Traced
from ruda_compile.errors import CaptureError, UnsupportedError
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.sizes import substitute, symbols_in, terms_of
from ruda_compile.ir.step import Guard, Step

_MOST_PATHS = 8
_COUNTS = {*range(1, 66), *(2**power + odd for power in range(24) for odd in (0, 1))}


def check_batch_size_branches(
    first: Traced, sizes: Mapping[str, int], trace_at: Callable[[dict[str, int]], Traced]
) -> None:
    """The global batch may be larger. Every path that a larger one would take must give one graph."""
    for name in sorted(first.step.batch_symbols):
        branches = _branches_on(name, first)
        tried = [sizes[name]]
        while (found := _new_path(branches, name, sizes, tried)) is not None:
            count, line = found
            tried.append(count)
            try:
                other = trace_at({**sizes, name: count})
            except (CaptureError, UnsupportedError) as error:
                # A check of the model's own gives no wrong result.
                if isinstance(error.__cause__, AssertionError | ValueError | NotImplementedError):
                    continue
                raise _refusal(line, count) from error
            if len(tried) > _MOST_PATHS or not are_same(
                *(_at(each.step, name, count) for each in (first, other))
            ):
                raise _refusal(line, count)
            branches += _branches_on(name, other)


def _branches_on(name: str, traced: Traced) -> list[tuple[Guard, str]]:
    return [branch for branch in traced.session.sizes.branches if name in symbols_in(branch[0].size)]


def _new_path(
    branches: Sequence[tuple[Guard, str]], name: str, sizes: Mapping[str, int], tried: Sequence[int]
) -> tuple[int, str] | None:
    """A larger count at which the branches fall as at none that was tried, and the line of one that flips."""

    def path(count: int) -> list[bool]:
        return [guard.holds({**sizes, name: count}) for guard, _ in branches]

    counts = set(_COUNTS) if branches else set()
    for guard, _ in branches:
        terms = dict(
            terms_of(substitute(guard.size, {key: size for key, size in sizes.items() if key != name}))
        )
        counts |= {abs(terms.get((), 0) // terms.get((name,), 1)) + near for near in (-1, 0, 1)}
    known = list(map(path, tried))
    for count in sorted(counts):
        if count > tried[0] and (taken := path(count)) not in known:
            return count, next(
                line for (_, line), a, b in zip(branches, taken, known[0], strict=True) if a != b
            )
    return None


def _at(step: Step, name: str, count: int) -> Step:
    fixed = step.copy()
    fixed.substitute({name: count})
    for function in fixed.functions():
        simplify(function)
    return fixed


def _refusal(line: str, count: int) -> UnsupportedError:
    return UnsupportedError(
        f"The model branches on the batch size at {line}, and computes something else with {count} samples, "
        "so the loss would depend on how the batch is split over ranks. Take one branch for any number of "
        "rows, or choose it by an entry of the batch."
    )
