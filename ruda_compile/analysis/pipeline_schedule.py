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


def route_of(stages: int, schedule: str) -> list[int]:
    """The stages in the order in which a micro-batch's forward passes them."""
    return [*range(stages), *(range(stages - 2, -1, -1) if schedule == "interleaved" else ())]


def even_segments(stages: int, schedule: str) -> tuple[Segment, ...]:
    """Of a model that can be cut anywhere."""
    route = route_of(stages, schedule)
    chunks = tuple(Chunk(stage, 2 // route.count(stage), 4 // route.count(stage)) for stage in route)
    return _segments(chunks, schedule == "interleaved")


def stage_loads(segments: Sequence[Segment], stages: int) -> list[float]:
    return [sum(own.cost for own in segments if own.stage == stage) for stage in range(stages)]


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
    waiting, under_way, most = list(enumerate(spans))[::-1], dict[int, list[int]](), most_under_way(segments)
    free, ends, actions, entry = Counter[int](), dict[tuple[int, int], float](), [], dict[int, float]()
    needs, chunks = _needs(segments), len(segments) // 2
    is_1f1b = [own.stage for own in segments] == [*range(chunks), *reversed(range(chunks))]

    def choices(number: int, left: list[int]) -> Iterator[tuple[float, tuple[int, int], int, int]]:
        following = next((own for own in left if segments[own].kind != "weights"), None)
        for index in left if following is None else left[: left.index(following) + 1]:
            kind, chunk, stage, _ = segments[index]
            needed = [(number, own) for own in needs[index] if own in spans[number]]
            # Each stage then keeps one micro-batch less than the stage before it.
            earlier, its_backward = number - (chunks - index), len(segments) - 1 - index
            if is_1f1b and index < chunks and earlier >= 0 and its_backward in spans[earlier]:
                needed.append((earlier, its_backward))
            if all(own in ends for own in needed):
                can_wait = kind == "weights" and (following is None or index not in needs[following])
                urgency = (1, -chunk) if kind == "forward" else (2 * can_wait, 0)
                yield (
                    max([free[stage], entry[number], *map(ends.__getitem__, needed)]),
                    urgency,
                    number,
                    index,
                )

    now: float = 0
    while waiting or under_way:
        while waiting and len(under_way) < most:
            number, span = waiting.pop()
            under_way[number], entry[number] = list(span), now
        start, _, number, index = min(own for pair in under_way.items() for own in choices(*pair))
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
    done, needs = set[tuple[int, int]](), _needs(segments)
    for number, index, _, _ in actions:
        missing = [own for own in needs[index] if own in spans[number] and (number, own) not in done]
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
    for action in full_schedule(segments, 2 * most_under_way(segments)):
        kind, chunk, _, _ = segments[action.segment]
        held += shares.get(chunk, 0) * ((kind == "forward") - (action.segment == last[chunk]))
        most = max(most, held)
    return max(most / (sum(shares.values()) or 1), 1)


def _needs(segments: Sequence[Segment]) -> list[set[int]]:
    """For each: the segment whose results it goes on from, and the one before it in its stage's program."""
    found, source, latest = [], None, dict[int, int]()
    for index, segment in enumerate(segments):
        found.append({own for own in (source, latest.get(segment.stage)) if own is not None})
        source, latest[segment.stage] = source if segment.kind == "weights" else index, index
    return found
