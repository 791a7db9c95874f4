"""Runs the generated program as rank 0, with the other ranks simulated."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from ruda_compile.analysis.scenario import Scenario
from ruda_compile.compiler.report import Collective, amount
from ruda_compile.errors import UnsupportedError
from ruda_compile.inspection.measuring import TensorMemory, counted_communication
from ruda_compile.program import api
from ruda_compile.program.optimizer import AdamW
from ruda_compile.runtime.sharded_tensor import ShardedTensor
from ruda_compile.support.torch_private import fake_store


@dataclass(frozen=True)
class Simulation:
    """What one step did, and what was predicted for the routing that it had."""

    ranks: int
    collectives: list[Collective]
    predicted_collectives: list[Collective]
    peak_bytes: int
    predicted_peak_bytes: int

    def __str__(self) -> str:
        counted, predicted = (
            {(entry.group, entry.kind): f"{entry.bytes:,} B in {entry.count}" for entry in entries}
            for entries in (self.collectives, self.predicted_collectives)
        )
        rows = [
            ("", "counted", "predicted"),
            *(
                (f"{key[0]:<7}{key[1]}", counted.get(key, "none"), predicted.get(key, "none"))
                for key in counted | predicted
            ),
            ("peak memory", amount(self.peak_bytes, "B"), amount(self.predicted_peak_bytes, "B")),
        ]
        table = (f"{name:<22}{left:>28}{right:>28}" for name, left, right in rows)
        return "\n".join([f"One step ran as rank 0 of {self.ranks:,} simulated ranks.", *table])


@contextmanager
def simulated_ranks(count: int) -> Iterator[None]:
    if dist.is_initialized():
        raise UnsupportedError("This process is already a rank. Simulate in a process of its own.")
    dist.init_process_group("fake", store=fake_store(), rank=0, world_size=count)
    try:
        yield
    finally:
        dist.destroy_process_group()


def simulate(model: nn.Module, batch: Mapping[str, Any], **options: Any) -> Simulation:
    """`options` are those of `compile`, and name the mesh. A model on the meta device is never whole."""
    with simulated_ranks(options["mesh"].ranks):
        program = api.compile(model, batch, **options)
        optimizer = AdamW(program)
        with counted_communication(program) as counted, TensorMemory(program.parameters()) as memory:
            program.step(batch)
        optimizer.step()
    plan = program._compiler.example_plan
    report = plan.report(routing=counted.routing)
    # Simulated ranks reduce as NCCL does, whatever the target.
    model_of_memory = plan.memory_model(gloo=False)
    scenario = Scenario.of(model_of_memory.graph, plan.step.layout, plan.sizes, routing=counted.routing)
    moments = (value for state in optimizer.state.values() for value in state.values())
    state_bytes = sum(value.local.nbytes for value in moments if isinstance(value, ShardedTensor))
    predicted = max(map(sum, model_of_memory.usage(scenario)))
    return Simulation(
        options["mesh"].ranks, counted.collectives, report.collectives, memory.peak + state_bytes, predicted
    )
