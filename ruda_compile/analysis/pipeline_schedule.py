"""The order in which a pipeline's stages run their micro-batches, as data.

A micro-batch passes a list of segments: each chunk's forward, then each chunk's backward. A schedule is one
order of all stages' actions. Each rank runs its own, and posts its sends and receives, in that order. So the
earliest unfinished action waits for nothing, and a schedule that `verify_schedule` accepts cannot deadlock.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from ruda_compile.errors import GraphError
from ruda_compile.ir.layout import Chunk, Layout


class Segment(NamedTuple):
    """A segment of `weights` makes the gradients that the backward before it left out. None waits for it."""

    kind: Literal["forward", "backward", "weights"]
    chunk: int
    stage: int
    cost: float


class Action(NamedTuple):
    """`start` and `end` are predicted, in the unit of the segments' costs."""

    micro_batch: int
    segment: int
    start: float
    end: float


def segments_of(layout: Layout) -> tuple[Segment, ...]:
    return _segments(layout.chunks, layout.mesh.schedule == "interleaved")


@lru_cache(maxsize=64)
def _segments(chunks: tuple[Chunk, ...], splits: bool) -> tuple[Segment, ...]:
    found = [Segment("forward", at, own.stage, own.forward) for at, own in enumerate(chunks)]
    for at, own in reversed(list(enumerate(chunks))):
        found.append(Segment("backward", at, own.stage, own.backward / (1 + splits)))
        found += [Segment("weights", at, own.stage, own.backward / 2)] if splits else []
    return tuple(found)


@lru_cache(maxsize=64)
def schedule(segments: tuple[Segment, ...], spans: tuple[range, ...]) -> tuple[Action, ...]:
    """`spans` has the segments that each micro-batch runs.

    A free stage takes a backward before a forward, and either before weights' gradients. A micro-batch enters
    only while few are under way, which bounds the memory. With one chunk a stage, that is 1F1B.
    """
    waiting, under_way = list(enumerate(spans))[::-1], dict[int, list[int]]()
    free, ends, actions, entry = Counter[int](), dict[tuple[int, int], float](), [], dict[int, float]()
    now: float = 0
    while waiting or under_way:
        while waiting and len(under_way) < most_under_way(segments):
            number, span = waiting.pop()
            under_way[number], entry[number] = list(span), now
        choices = []
        for number, left in under_way.items():
            for index in left:
                needed = [(number, own) for own in _needs(segments, index) if own in spans[number]]
                needed += _displaced(segments, spans, number, index)
                if all(own in ends for own in needed):
                    start = max([free[segments[index].stage], entry[number], *map(ends.__getitem__, needed)])
                    choices.append((start, _rank(segments, index, left), number, index))
                if segments[index].kind != "weights":
                    break
        start, _, number, index = min(choices)
        end = ends[number, index] = free[segments[index].stage] = start + segments[index].cost  # type: ignore[assignment]
        actions.append(Action(number, index, start, end))
        under_way[number].remove(index)
        if not under_way[number]:
            del under_way[number]
            now = end
    verify_schedule(segments, spans, actions)
    return tuple(actions)


def most_under_way(segments: Sequence[Segment]) -> int:
    forwards = [own.stage for own in segments if own.kind == "forward"]
    stages = len(set(forwards))
    return stages if len(forwards) == stages else stages + -(-stages // 2)


def verify_schedule(segments: tuple[Segment, ...], spans: Sequence[range], actions: Sequence[Action]) -> None:
    done: set[tuple[int, int]] = set()
    for number, index, _, _ in actions:
        missing = [
            own for own in _needs(segments, index) if own in spans[number] and (number, own) not in done
        ]
        if missing or (number, index) in done:
            what = f"before segment {missing[0]}" if missing else "twice"
            raise GraphError(f"The pipeline's schedule runs segment {index} of micro-batch {number} {what}.")
        done.add((number, index))
    if done != {(number, index) for number, span in enumerate(spans) for index in span}:
        raise GraphError("The pipeline's schedule does not run every segment of every micro-batch.")


def full_schedule(segments: tuple[Segment, ...], micro_batches: int) -> tuple[Action, ...]:
    return schedule(segments, (range(len(segments)),) * micro_batches)


@lru_cache(maxsize=256)
def most_held(segments: tuple[Segment, ...], stage: int) -> float:
    """The most that a stage keeps for its backward at once, as a multiple of what one micro-batch needs."""
    shares = {own.chunk: own.cost for own in segments if own.kind == "backward" and own.stage == stage}
    last = {own.chunk: index for index, own in enumerate(segments)}
    held = most = 0.0
    for action in full_schedule(segments, 3 * most_under_way(segments)):
        kind, chunk, _, _ = segments[action.segment]
        held += shares.get(chunk, 0) * ((kind == "forward") - (action.segment == last[chunk]))
        most = max(most, held)
    return max(most / (sum(shares.values()) or 1), 1)


@lru_cache(maxsize=4096)
def _needs(segments: tuple[Segment, ...], index: int) -> tuple[int, ...]:
    """The segment whose results it goes on from, and the one before it in its stage's program."""

    def earlier() -> Iterator[tuple[int, Segment]]:
        return reversed(list(enumerate(segments[:index])))

    source = next((at for at, own in earlier() if own.kind != "weights"), None)
    before = next((at for at, own in earlier() if own.stage == segments[index].stage), None)
    return tuple(own for own in (source, before) if own is not None)


def _displaced(
    segments: tuple[Segment, ...], spans: Sequence[range], number: int, index: int
) -> list[tuple[int, int]]:
    """In 1F1B, each stage keeps one micro-batch less than the stage before it."""
    chunks = len(segments) // 2
    if index >= chunks or [own.stage for own in segments] != [*range(chunks), *reversed(range(chunks))]:
        return []
    earlier, backward = number - (chunks - index), len(segments) - 1 - index
    return [(earlier, backward)] if earlier >= 0 and backward in spans[earlier] else []


def _rank(segments: tuple[Segment, ...], index: int, left: list[int]) -> tuple[int, int]:
    kind, chunk, _, _ = segments[index]
    if kind != "weights":
        return (0, 0) if kind == "backward" else (1, -chunk)
    following = next((own for own in left if segments[own].kind != "weights"), None)
    return (0 if following is not None and index in _needs(segments, following) else 2), 0
