"""Runs one micro-batch on every rank at once.

The ranks have agreed on one order of events. A rank's program comes to its own events in that order, and
before each, the rank takes part with no data in those that only others have: it sends its shards, serves its
experts and adds zeros. A rank with no samples has no program, and takes part with no data in all of them.
"""

import random
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ruda_compile.analysis.collective_schedule import CollectiveSchedule, Event
from ruda_compile.analysis.pipeline_schedule import segments_of
from ruda_compile.compiler.executable import Executable, Prepared, checked_total
from ruda_compile.runtime.all_to_all import AllToAllContext, AllToAllPlan
from ruda_compile.runtime.buffers import BufferUpdates
from ruda_compile.runtime.communication import Communication
from ruda_compile.runtime.messages import Messages
from ruda_compile.runtime.step_sums import StepSums
from ruda_compile.support.allocator import to_device


class MicroBatch(AllToAllContext):
    """`servers` holds a program for each call of an expert layer that this rank may have to serve.

    The ranks of a model-parallel group all run it, and its results count on its `owner`, which brought it.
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
        sum_lengths: Mapping[str, int],
    ) -> None:
        self._layout, ranks = communication.shards.layout, communication.shards.ranks
        self._layout_sizes = self._layout.sizes(ranks.rank)
        super().__init__((prepared.sizes if prepared else {}) | self._layout_sizes, ranks)
        self.owner, self.is_own = owner, owner == ranks.rank
        self.communication, self.agreed, self.servers = communication, agreed, servers
        self.prepared, self._sums, self._seed, self._sum_lengths = prepared, sums, seed, sum_lengths
        # Of the ranks that run it together, one adds its sums.
        self._counted = (owner - ranks.rank) % ranks.mesh.stage_ranks == 0
        self._valid_checks: int | None = None
        # The buffers' new values, and the user's tensors that the backward may read again.
        self.updates: dict[str, Tensor] = {}
        self.read: dict[str, Tensor] = {}
        keys = prepared.executable.differentiated_inputs if prepared and self.is_own else ()
        self.differentiated: list[Tensor] = [prepared.batch[key] for key in keys if prepared]
        self.input_gradients: list[Tensor | None] = [None] * len(keys)
        self.results: list[Tensor] = []
        incoming = prepared.executable.messages if prepared else {}
        self.messages = Messages(ranks, segments_of(self._layout), self.sizes, incoming)
        self.send, self.receive = self.messages.send, self.messages.receive
        self._returned: list[Any] = []
        self._gradients: list[Any] = []
        self._seeds = random.Random()
        self._late: list[Tensor] = []
        self._own = prepared.executable.schedule if prepared else CollectiveSchedule()
        self._own_events: deque[Event] = deque()
        self._agreed_events: deque[Event] = deque()
        self._saved: Any = None
        self._served_parameters: dict[str, dict[str, Tensor]] = {}
        self._served_state: dict[str, list[Any]] = {}
        self._served_gradients: dict[str, Tensor] = {}

    def forward(self, buffers: BufferUpdates, scale: Tensor | None, keep: bool = True) -> Iterator[None]:
        """Nothing runs before it is iterated; see `runtime.jobs`. Without `keep`, no backward can follow."""
        yield from islice(self._forward(buffers, scale), 1, None)
        if not keep:
            self._saved = None
            self._served_state.clear()
            self._served_parameters.clear()

    def backward(self, term_gradients: Callable[[], Sequence[Tensor]]) -> Iterator[None]:
        return islice(self._backward(term_gradients), 1, None)

    def collect_results(self) -> None:
        """`results` are then this rank's loss sums or inference results, if the samples are its own."""
        if not self.prepared:
            return
        executable, returned, self._returned = self.prepared.executable, self._returned, []
        count, specs = (
            len(returned) - len(executable.updated_buffers),
            executable.result_specs.get("forward", []),
        )
        source = self._layout.chunks[-1].stage if self._layout.chunks else 0
        results = self.messages.deliver(returned[:count], specs[:count], source, self._owners_stage)
        updates = self.messages.deliver(returned[count:], specs[count:], source, None)
        self.updates = {
            name: own.clone() for name, own in zip(executable.updated_buffers, updates, strict=True)
        }
        for name in () if self.is_own else executable.summed_buffers:
            del self.updates[name]
        if terms := len(self._own.terms):
            results, self._late = results[:terms], results[terms:]
        self.results = results if self.is_own else []

    def collect_gradients(self) -> None:
        """Those of the batch's tensors."""
        if self.prepared and self._gradients:
            specs = self.prepared.executable.result_specs.get("backward", [])
            source = self._layout.chunks[0].stage if self._layout.chunks else 0
            gradients = self.messages.deliver(self._gradients, specs, source, self._owners_stage)
            pairs = zip(gradients, self.differentiated, strict=self.is_own)
            self.input_gradients, self._gradients = [own.to(like, copy=True) for own, like in pairs], []

    def late_totals(self) -> list[tuple[int, float]]:
        """The count and weight of each term that only the forward could give. Waits for the device."""
        return [checked_total(*pair) for pair in zip(self._late[::2], self._late[1::2], strict=True)]

    @property
    def _owners_stage(self) -> int:
        return self.ranks.mesh.stage_of(self.owner)

    def _forward(self, buffers: BufferUpdates, scale: Tensor | None) -> Iterator[None]:
        self._own_events, self._agreed_events = deque(self._own.forward), deque(self.agreed.forward)
        self._seeds.seed(self._seed)
        self.checks, self.reached, self._valid_checks = [], [], None
        if self.prepared:
            executable, batch = self.prepared.executable, self.prepared.batch
            sources: dict[str, Any] = {
                "batch": batch,
                "buffer": buffers.inputs(executable),
                "outside": self.prepared.outside,
                "prepared": self.prepared.values,
            }
            if scale is not None and (dtypes := executable.seed_dtypes["forward"]):
                sources["scale"] = {None: scale.to(dtypes[0])}
            inputs = []
            for kind, key, stays_on_host in filter(None, executable.inputs["forward"]):
                value = sources[kind][key]
                if kind in ("batch", "buffer", "outside"):
                    self.read[f"The batch's {key}" if kind == "batch" else key] = value
                inputs.append(value if value is None or stays_on_host else to_device(value, self.device))
            self._returned = yield from _results_of(executable.module.forward(self, *inputs))
            self._saved = self._returned.pop() if "backward" in executable.inputs else None
            self.checks = self.checks[: self._valid_checks]
        yield from self._rest()

    def _backward(self, term_gradients: Callable[[], Sequence[Tensor]]) -> Iterator[None]:
        self._own_events, self._agreed_events = deque(self._own.backward), deque(self.agreed.backward)
        if self.prepared and self._saved is not None:
            self.communication.skipped.reached += self.reached
            executable = self.prepared.executable
            seeds = map(Tensor.to, term_gradients(), executable.seed_dtypes["backward"])
            self._gradients = yield from _results_of(executable.module.backward(self, self._saved, *seeds))
        yield from self._rest()

    def _rest(self) -> Iterator[None]:
        """The events that follow this rank's last."""
        while self._agreed_events:
            if (event := self._agreed_events.popleft()).kind == "segment":
                yield
            else:
                self._take_part_without_data(event)

    # What the generated program calls.

    def begin_segment(self, segment: int) -> None:
        self._arrive()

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
        # What follows from a total that is not yet complete is never used, and may hold anything.
        self._valid_checks = len(self.checks) if self._sums.is_collecting else None
        return self._sums.add(sums, self._counted)

    def sum_over_ranks(self, sums: Tensor, place: str) -> Tensor:
        self._arrive()
        return self._sums.over_ranks(sums, self._counted)

    def all_to_all_counts(self, counts: Tensor, variant: str) -> tuple[AllToAllPlan, int, int, int]:
        self._arrive()
        return super().all_to_all_counts(counts, variant)

    def start_all_to_all(self, rows: Tensor, plan: AllToAllPlan, phase: str) -> Callable[[], Tensor]:
        if phase == "return gradient":
            self._arrive()
        return super().start_all_to_all(rows, plan, phase)

    def _arrive(self) -> None:
        own = self._own_events.popleft()
        while (event := self._agreed_events.popleft()) != own:
            self._take_part_without_data(event)

    def _take_part_without_data(self, event: Event) -> None:
        if event.kind in ("total", "sum"):
            add = self._sums.add if event.kind == "total" else self._sums.over_ranks
            add(self.empty((self._sum_lengths[event.variant],), torch.float64), counted=False)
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
        vars(context)["draw_seed"] = self.draw_seed  # for dropout within an expert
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


def _results_of(called: Any) -> Generator[None, None, list[Any]]:
    """The entry function of a pipeline's stage is a generator."""
    return list((yield from called) if isinstance(called, Generator) else called or ())
