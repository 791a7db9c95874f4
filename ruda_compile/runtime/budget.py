"""Fits a step into `memory_budget`, the same way on every rank."""

from collections.abc import Callable
from typing import NamedTuple

from ruda_compile.analysis.costs import ROUTING_IMBALANCE, gathered_bytes, shard_bytes
from ruda_compile.distributed.control import Control
from ruda_compile.errors import BudgetError
from ruda_compile.ir.layout import Layout
from ruda_compile.runtime.communication import Residency
from ruda_compile.runtime.shards import Shards


class Budget(NamedTuple):
    """Bytes for each rank. One that the user did not give is the device's memory: a step then saves what it
    must to fit, but keeps nothing gathered, and is tried even if it is predicted not to fit."""

    bytes: int
    is_given: bool = True


class Needs(NamedTuple):
    """A rank's largest predicted peak, without and with gradients from an earlier micro-batch."""

    fresh: int
    accumulating: int
    micro_batches: int
    has_gradients: bool


def fit_budget(
    control: Control, action: str, budget: Budget, levels: int, needs_at: Callable[[int], Needs]
) -> tuple[int, int, int]:
    """Collective. The first checkpointing level that fits, the spare bytes, and the micro-batch count."""
    peaks = []
    for level in range(levels):
        _, replies = control.agree(action, lambda level=level: (None, needs_at(level)))  # type: ignore[misc]
        needs = Needs(*map(max, zip(*replies, strict=True)))
        peaks.append(needs.accumulating if needs.micro_batches > 1 or needs.has_gradients else needs.fresh)
        if peaks[-1] <= budget.bytes:
            return level, (budget.bytes - peaks[-1]) * budget.is_given, needs.micro_batches
    if not budget.is_given:
        return peaks.index(min(peaks)), 0, needs.micro_batches
    raise BudgetError(
        f"This step does not fit the memory budget. The smallest budget that would do is {min(peaks)} "
        f"bytes per rank ({min(peaks) / 2**20:,.1f} MiB), but memory_budget is {budget.bytes}. That counts "
        "shards, gradients, AdamW's state and the largest micro-batch, with experts getting up to "
        f"{ROUTING_IMBALANCE} times their share. Raise the budget, use smaller micro-batches, or add ranks."
    )


def state_bytes(shards: Shards) -> int:
    """This rank's shards, with a gradient and two moments for each that is trained."""
    return sum(own.local.nbytes * (1 + 3 * own.requires_grad) for own in shards.parameters.values())


def spend(layout: Layout, stage: int, spare: int, micro_batches: int, trainable: frozenset[str]) -> Residency:
    """Keep whole buckets while they fit. Gathers come first: one kept saves two transfers a micro-batch."""
    gathered, reduced, shards = set(), set(), shard_bytes(layout, stage)
    for bucket in reversed(layout.buckets_on(stage)):
        if 0 < (cost := gathered_bytes(layout, bucket)) <= spare:
            gathered.add(bucket.name)
            spare -= cost
    for bucket in layout.buckets_on(stage) if micro_batches > 1 else ():
        local_shards = layout.group_size(bucket.group)
        cost = local_shards * sum(shards[info.name] for info in bucket.parameters if info.name in trainable)
        if local_shards > 1 and 0 < cost <= spare:
            reduced.add(bucket.name)
            spare -= cost
    return Residency(frozenset(gathered), frozenset(reduced))
