"""Runs one micro-batch on every rank at once.

The ranks have agreed on one order of events. A rank's program comes to its own events in that order, and
before each, the rank takes part with no data in those that only others have: it sends its shards, serves its
experts and adds zeros. A rank with no samples has no program, and takes part with no data in all of them.
"""

import random
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ruda_compile.analysis.collective_schedule import CollectiveSchedule, Event
from ruda_compile.compiler.executable import Executable, Prepared, checked_total
from ruda_compile.runtime.all_to_all import AllToAllContext, AllToAllPlan
from ruda_compile.runtime.buffers import BufferUpdates
from ruda_compile.runtime.communication import Communication
from ruda_compile.runtime.device_checks import agree_on_faults
from ruda_compile.runtime.step_sums import StepSums
from ruda_compile.support.allocator import to_device


class MicroBatch(AllToAllContext):
    """`servers` holds a program for each call of an expert layer that this rank may have to serve.

    The ranks of a tensor group all run it, and its results count on its `owner`, the one that brought it.
    """

    def __init__(
        self,
        communication: Communication,
        sums: StepSums,
        agreed: CollectiveSchedule,
        servers: Mapping[Event, Executable],
        prepared: Prepared | None,
        owner: int,
        seed: str,
    ) -> None:
        self._layout, ranks = communication.shards.layout, communication.shards.ranks
        self._layout_sizes = self._layout.sizes(ranks.rank)
        super().__init__((prepared.sizes if prepared else {}) | self._layout_sizes, ranks)
        self.owner, self.is_own = owner, owner == ranks.rank
        self.communication, self.agreed, self.servers = communication, agreed, servers
        self.prepared, self._sums, self._seed = prepared, sums, seed
        # The buffers' new values, and the user's tensors that the backward may read again.
        self.updates: dict[str, Tensor] = {}
        self.read: dict[str, Tensor] = {}
        keys = prepared.executable.differentiated_inputs if prepared and self.is_own else ()
        self.differentiated: list[Tensor] = [prepared.batch[key] for key in keys if prepared]
        self.input_gradients: list[Tensor | None] = [None] * len(keys)
        self._seeds = random.Random()
        self._late: list[Tensor] = []
        self._own = prepared.executable.schedule if prepared else CollectiveSchedule()
        self._own_events: deque[Event] = deque()
        self._agreed_events: deque[Event] = deque()
        self._saved: Any = None
        self._served_parameters: dict[str, dict[str, Tensor]] = {}
        self._served_state: dict[str, list[Any]] = {}
        self._served_gradients: dict[str, Tensor] = {}

    def forward(self, buffers: BufferUpdates, scale: Tensor | None) -> list[Tensor]:
        """This rank's loss sums or inference results; nothing unless the samples are its own."""
        self._own_events, self._agreed_events = deque(self._own.forward), deque(self.agreed.forward)
        self._seeds.seed(self._seed)
        results, self.checks = [], []
        if self.prepared:
            executable, batch = self.prepared.executable, self.prepared.batch
            sources: dict[str, Any] = {
                "batch": batch,
                "buffer": buffers.inputs(executable),
                "outside": self.prepared.outside,
                "prepared": self.prepared.values,
            }
            inputs = []
            for kind, key, stays_on_host in filter(None, executable.inputs["forward"]):
                value: Any = scale if kind == "scale" else sources[kind][key]
                if kind in ("batch", "buffer", "outside"):
                    self.read[f"The batch's {key}" if kind == "batch" else key] = value
                inputs.append(value if value is None or stays_on_host else to_device(value, self.device))
            results = list(executable.module.forward(self, *inputs))
            self._saved = results.pop() if "backward" in executable.inputs else None
            self.updates = {name: results.pop().clone() for name in reversed(executable.updated_buffers)}
            for name in () if self.is_own else executable.summed_buffers:
                del self.updates[name]
            if terms := len(self._own.terms):
                results, self._late = results[:terms], results[terms:]
        self._catch_up(None)
        if self.agreed.checks_values:
            agree_on_faults(self.communication, self.checks)
        return results if self.is_own else []

    def forget(self) -> None:
        """Drop what the forward kept, since it will run again."""
        self._saved = None
        self._served_state.clear()
        self._served_parameters.clear()

    def late_totals(self) -> list[tuple[int, float]]:
        """The count and weight of each term that only the forward could give. Waits for the device."""
        return [checked_total(*pair) for pair in zip(self._late[::2], self._late[1::2], strict=True)]

    def backward(self, term_gradients: Sequence[Tensor]) -> None:
        self._own_events, self._agreed_events = deque(self._own.backward), deque(self.agreed.backward)
        if self.prepared and self._saved is not None:
            gradients = self.prepared.executable.module.backward(self, self._saved, *term_gradients)
            pairs = zip(gradients or (), self.differentiated, strict=self.is_own)
            self.input_gradients = [gradient.to(like, copy=True) for gradient, like in pairs]
        self._catch_up(None)

    # What the generated program calls.

    def draw_seed(self) -> Tensor:
        return torch.full((), self._seeds.getrandbits(62), dtype=torch.int64, device=self.device)

    def gather(self, bucket: str) -> Callable[[], tuple[Tensor, ...]]:
        self._arrive()
        return self.communication.gather(self._layout.bucket_named[bucket])

    def reduce_scatter(self, bucket: str, names: list[str], gradients: list[Tensor]) -> Callable[[], None]:
        self._arrive()
        return self._reduce(bucket, dict(zip(names, gradients, strict=True)))

    def reduce_rows(
        self, bucket: str, names: list[str], rows: Tensor, ids: Tensor, skipped_id: int
    ) -> Callable[[], None]:
        self._arrive()
        return self.communication.reduce_rows(names[0], rows, ids, skipped_id)

    def step_total(self, sums: Tensor) -> Tensor:
        self._arrive()
        return self._sums.add(sums, self.is_own)

    def all_to_all_counts(self, counts: Tensor, variant: str) -> tuple[AllToAllPlan, int, int, int]:
        self._arrive()
        return super().all_to_all_counts(counts, variant)

    def start_all_to_all(self, rows: Tensor, plan: AllToAllPlan, phase: str) -> Callable[[], Tensor]:
        if phase == "return gradient":
            self._arrive()
        return super().start_all_to_all(rows, plan, phase)

    def _arrive(self) -> None:
        self._catch_up(self._own_events.popleft())

    def _catch_up(self, until: Event | None) -> None:
        while self._agreed_events and (event := self._agreed_events.popleft()) != until:
            self._take_part_without_data(event)

    def _take_part_without_data(self, event: Event) -> None:
        if event.kind == "total":
            self._sums.add(self.empty((event.inputs[0][0],), torch.float64), counted=False)
            return
        bucket = self._layout.bucket_named[event.bucket]
        if event.kind == "gather":
            unsharded = self.communication.gather(bucket)()
            if any(served.bucket == event.bucket for served in self.servers):
                names = (info.name for info in bucket.parameters)
                self._served_parameters[event.bucket] = dict(zip(names, unsharded, strict=True))
        elif event.kind == "reduce":
            served = [info.name for info in bucket.parameters if info.name in self._served_gradients]
            self._reduce(event.bucket, {name: self._served_gradients.pop(name) for name in served})()
        elif event.kind == "reduce rows":
            table = self._layout.parameters[event.parameter]
            width = table.owned_shape(self.ranks.rank)[1]
            rows, ids = self.empty((0, width), table.compute_dtype), self.empty((0,), torch.int64)
            self.communication.reduce_rows(table.name, rows, ids, -1)()
        else:
            self._serve(event)

    def _serve(self, event: Event) -> None:
        context = AllToAllContext(self._layout_sizes, self.ranks)
        later = any(other[:2] == event[:2] for other in self._agreed_events)
        parameters = (self._served_parameters.get if later else self._served_parameters.pop)(event.bucket, {})
        states = self._served_state.setdefault(event.bucket, [])
        server, results = (self.servers[event], None) if event.kind == "experts" else states.pop()
        weights = [
            parameters[feed.key] for feed in server.inputs["forward"] if feed and feed.kind == "parameter"
        ]
        if event.kind == "experts":
            nothing = [self.empty((0, width), getattr(torch, dtype)) for width, dtype in event.inputs]
            results = server.module.forward(context, *nothing, *weights)
            states += [(server, results)] if event.has_backward else []
            return
        assert results is not None
        no_gradient, saved = results
        gradients = server.module.backward(context, saved, *weights, no_gradient)
        for name, gradient in zip(server.differentiated, gradients, strict=False):
            earlier = self._served_gradients.get(name)
            self._served_gradients[name] = gradient if earlier is None else earlier + gradient

    def _reduce(self, name: str, gradients: dict[str, Tensor]) -> Callable[[], None]:
        bucket = self._layout.bucket_named[name]
        agreed = [info.name for info in bucket.parameters if info.name in self.agreed.gradient_set]
        return self.communication.reduce(bucket, {key: gradients.get(key) for key in agreed})
