"""Runs micro-batches one after another, or on a pipeline in the order of its schedule."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ruda_compile.analysis.pipeline_schedule import schedule, segments_of
from ruda_compile.runtime.communication import Communication
from ruda_compile.runtime.device_checks import agree_on_faults
from ruda_compile.runtime.micro_batch import MicroBatch


class Job(NamedTuple):
    """The phases that are to run. Each pauses before every segment but its first."""

    micro_batch: MicroBatch
    forward: Iterator[None] | None = None
    backward: Iterator[None] | None = None


def run_jobs(jobs: Sequence[Job], communication: Communication) -> None:
    """Collective. Afterwards each micro-batch has its results, on the rank that brought it."""
    if any(job.backward for job in jobs):
        communication.skipped.before_backward()
    if (shards := communication.shards).layout.chunks:
        # The stages learn of a fault on the device only at the end, and must then drop what they have added.
        checked = any(job.forward and job.backward and job.micro_batch.agreed.checks_values for job in jobs)
        with shards.apart(shards.parameters if checked else ()) as gained:
            _run_on_stages(jobs, communication)
        for name, gradient in gained.items():
            if gradient is not None:
                shards.add_gradient(name, gradient.local)  # type: ignore[attr-defined]
        return
    for job in jobs:
        for _ in job.forward or ():
            pass
        _end_forwards([job], communication)
        communication.closing = job is jobs[-1]
        for _ in job.backward or ():
            pass
        _end_backwards([job])


def _run_on_stages(jobs: Sequence[Job], communication: Communication) -> None:
    layout, stage = communication.shards.layout, communication.shards.ranks.stage
    segments, middle = segments_of(layout), len(layout.chunks)
    spans = tuple(
        range(0 if job.forward else middle, len(segments) if job.backward else middle) for job in jobs
    )
    read: list[Callable[[], None]] = []
    for number, index, _, _ in schedule(segments, spans):
        current, forward, backward = jobs[number]
        if segments[index].stage != stage:
            current.messages.expect(index)
            read += current.messages.sent_to(index)
            continue
        next(forward if index < middle else backward, None)  # type: ignore[arg-type]
        while read:
            read.pop(0)()
    # A stage with no blocks has had no turn.
    for _ in chain(*(phase or () for job in jobs for phase in job[1:])):
        pass
    for finish in read:
        finish()
    _end_forwards(jobs, communication)
    _end_backwards(jobs)
    if any(job.backward for job in jobs):
        communication.add_remote_gradients()


def _end_forwards(jobs: Sequence[Job], communication: Communication) -> None:
    ran = [job.micro_batch for job in jobs if job.forward]
    if any(current.agreed.checks_values for current in ran):
        agree_on_faults(
            communication, [(current.owner, check) for current in ran for check in current.checks]
        )
    for current in ran:
        current.collect_results()


def _end_backwards(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.backward:
            job.micro_batch.collect_gradients()
