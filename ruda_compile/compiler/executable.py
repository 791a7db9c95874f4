"""A generated program, loaded, with what the runtime needs to call it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ruda_compile.analysis.collective_schedule import CollectiveSchedule
from ruda_compile.codegen.context import HOST, Context
from ruda_compile.errors import BatchError
from ruda_compile.ir.sizes import evaluate
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ir.step import IndexCheck, Input


@dataclass(frozen=True)
class Executable:
    """`inputs` lists what feeds each of the module's entry functions; see `ir.step.Step`."""

    module: ModuleType
    inputs: dict[str, list[Input | None]]
    schedule: CollectiveSchedule
    checks: list[IndexCheck]
    updated_buffers: list[str]
    shared_buffers: list[str]
    summed_buffers: list[str]
    differentiated: list[str]
    differentiated_inputs: list[str]
    # Those of the `scale`, and of the loss terms' gradients. A loss may be narrower or wider than its model.
    seed_dtypes: dict[str, list[torch.dtype]]
    result_specs: dict[str, list[Any]]
    # The specs of what it receives, by the segments that send it and that read it.
    messages: dict[tuple[int, ...], tuple[TensorSpec, ...]]

    @cached_property
    def fixed_buffers(self) -> list[str]:
        """Those that it reads and does not update."""
        feeds = (feed for own in self.inputs.values() for feed in own if feed and feed.kind == "buffer")
        return sorted({feed.key for feed in feeds} - set(self.updated_buffers))

    def prepare(
        self,
        batch: Mapping[str, Any],
        sizes: dict[str, int],
        buffers: Mapping[str, Tensor],
        outside: Mapping[str, Tensor],
    ) -> "Prepared":
        """Count and check a batch on the host."""
        if "prepare" not in self.inputs:
            return Prepared(self, batch, sizes, [], [], outside)
        sources: dict[str, Mapping[str, Any]] = {"batch": batch, "buffer": buffers, "outside": outside}
        feeds = filter(None, self.inputs["prepare"])
        values = [sources[feed.kind][feed.key].detach().cpu().contiguous() for feed in feeds]
        results = iter(self.module.prepare(Context(sizes, HOST), *values))
        totals = [checked_total(next(results), next(results)) for _ in self.schedule.terms]
        for check in self.checks:
            _check_indices(check, next(results), sizes)
        return Prepared(self, batch, sizes, totals, list(results), outside)


class Prepared(NamedTuple):
    """A checked micro-batch. `totals` holds each loss term's count and weight."""

    executable: Executable
    batch: Mapping[str, Any]
    sizes: dict[str, int]
    totals: list[tuple[int, float]]
    values: list[Tensor | None]
    outside: Mapping[str, Tensor]


def checked_total(count: Any, weight: Any) -> tuple[int, float]:
    count = int(count)
    weight = count if weight is None else float(weight)
    if count < 0 or not 0 <= weight < float("inf"):
        raise BatchError(f"The loss's denominator is {weight} here. It must be finite and not negative.")
    return count, weight


def _check_indices(check: IndexCheck, indices: Tensor, sizes: Mapping[str, int]) -> None:
    low, high = (evaluate(bound, sizes.__getitem__) for bound in (check.low, check.high))
    values = indices.numpy()
    bad = values[((values < low) | (values >= high)) & (values != check.ignored)]
    if numpy.size(bad):
        allowed = f"{low} to {high - 1}" + (
            "" if check.ignored is None else f", or {check.ignored} to ignore it"
        )
        if not check.keys:
            raise BatchError(
                f"The batch is too long: position {bad.max()} is {check.what}, which takes {allowed}."
            )
        raise BatchError(f"{' or '.join(check.keys)} gives {bad[0]} as {check.what}, which takes {allowed}.")
