"""A plan: one captured step, with the results of the passes and of code generation."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import fx

from ruda_compile import ops
from ruda_compile.analysis.collective_schedule import CollectiveSchedule
from ruda_compile.analysis.equality import step_digest
from ruda_compile.analysis.flatten import flat_graph
from ruda_compile.analysis.peak_memory import MemoryModel
from ruda_compile.analysis.scenario import Routed, Scenario
from ruda_compile.analysis.verifier import verify
from ruda_compile.capture.guards import Guards, Outside
from ruda_compile.codegen.host import HostProgram, generate_program
from ruda_compile.codegen.targets import Target
from ruda_compile.compiler.executable import Executable
from ruda_compile.compiler.report import Report, make_report
from ruda_compile.errors import RudaError
from ruda_compile.ir.batch import BatchForm
from ruda_compile.ir.facts import Facts
from ruda_compile.ir.layout import Layout
from ruda_compile.ir.levels import CHECKPOINTED, LEVELS
from ruda_compile.ir.listing import list_step, operator_names
from ruda_compile.ir.specs import arguments, is_tensor, spec_of
from ruda_compile.ir.step import Input, Step, input_of
from ruda_compile.passes.pipeline import Pass, pipeline
from ruda_compile.passes.user import with_user_passes
from ruda_compile.toolchain.cpp import multiplies_bf16

# The passes before this one do not depend on the level, nor on any axis but that of the experts.
_FIRST_LEVELLED_PASS = "recompute"


@contextmanager
def default_modes() -> Iterator[None]:
    """Tracing needs autograd and the host, whatever modes the caller is in."""
    host = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), host, _no_collections():
        yield


@contextmanager
def _no_collections() -> Iterator[None]:
    """Graphs are many small objects that stay alive, so collecting among them takes time and frees little."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@dataclass(eq=False)
class Plan:
    """Everything is made when first asked for. Only `executable` needs a device or a C++ compiler.

    `sizes` are those of the batch that was traced. `level` is an index into `LEVELS`.
    """

    captured: Step
    form: BatchForm
    sizes: dict[str, int]
    target: Target
    dtype: torch.dtype
    only: Sequence[str] | None = None
    level: int = 0
    user_passes: Any = None
    guards: Guards = field(default_factory=Guards)
    _levels: dict[int, Plan] = field(default_factory=dict)
    _common: list[Step] = field(default_factory=list)
    _operators: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.level = self._usable(self.level)

    @property
    def pass_names(self) -> list[str]:
        return ["capture", *self._passes]

    @cached_property
    def step(self) -> Step:
        names = self.pass_names
        if self.level == 0 and not self._common:
            step = self._run(self.captured, names)
        else:
            step = self._run(self._after_common_passes(), names[names.index(_FIRST_LEVELLED_PASS) :])
        verify(step, names[-1])
        return step

    @cached_property
    def executable(self) -> Executable:
        step = self.step
        return Executable(
            self.target.load(self._program, self.dtype),
            {entry.name: list(map(input_of, entry.inputs)) for entry in step.entries},
            CollectiveSchedule.of(step),
            step.checks,
            step.updated_buffers,
            step.shared_buffers,
            step.summed_buffers,
            step.differentiated,
            step.differentiated_inputs,
            {
                entry.name: [spec_of(node).dtype for node in entry.inputs if _is_seed(node)]
                for entry in step.entries
            },
            step.result_specs,
            {
                arguments(node): node.meta["spec"]
                for entry in step.entries
                for node in entry.graph.find_nodes(op="call_function", target=ops.receive)
            },
        )

    @cached_property
    def digest(self) -> str:
        """The same on all stages."""
        return (self.step.uncut or step_digest(self.step))[:16]

    @cached_property
    def memory(self) -> MemoryModel:
        return self.memory_model(gloo=self.target.name == "cpu")

    def memory_model(self, gloo: bool) -> MemoryModel:
        on_cpu = self.target.name == "cpu"
        return MemoryModel(
            self.step,
            self.target.library.logit_chunk_bytes,
            on_cpu,
            gloo,
            LEVELS[self.level].moments_on_host,
            on_cpu and multiplies_bf16(),
        )

    def recaptured(self, step: Step) -> Plan:
        return replace(self, captured=step, _levels={}, _common=[], _operators={})

    def elsewhere(self, layout: Layout, stage: int = 0, level: int = 0) -> Plan:
        """For a layout with the same owners of experts. The early passes do not run again."""
        captured, common = (
            replace(own, layout=layout, stage=stage) for own in (self.captured, self._after_common_passes())
        )
        operators = dict(self._operators)
        return replace(
            self, captured=captured, level=level, _levels={}, _common=[common], _operators=operators
        )

    def at_level(self, level: int) -> Plan:
        level = self._usable(level)
        self._levels.setdefault(self.level, self)
        if level not in self._levels:
            self._levels[level] = replace(self, level=level, _operators=dict(self._operators))
        return self._levels[level]

    def loaded_levels(self) -> list[Plan]:
        return [plan for plan in (self._levels or {0: self}).values() if "executable" in vars(plan)]

    def sizes_for(self, batch: Mapping[str, object], known: Mapping[str, int]) -> dict[str, int] | None:
        """The values of the symbols, if this plan holds for `batch`."""
        sizes = self.form.bind(batch)
        if sizes is None:
            return None
        sizes |= known
        sizes |= self.step.assumed_sizes(sizes)
        return sizes if all(guard.holds(sizes) for guard in self.step.guards) else None

    def step_after(self, name: str | None) -> Step:
        """Earlier stages are made again on request, which is cheaper than keeping each."""
        names = self.pass_names
        if name in (None, names[-1]):
            return self.step
        if name not in names:
            raise RudaError(f"There is no pass {name!r}. The passes are {', '.join(names)}.")
        return self._run(self.captured, names[: names.index(name) + 1])

    def stages(self) -> Iterator[tuple[str, Step]]:
        """Each pass's name, and the step as it leaves it."""
        step = self.captured
        for name in self.pass_names:
            step = self._run(step, [name])
            yield name, step

    def graph(self, after: str | None = None) -> fx.Graph:
        return flat_graph(self.step_after(after), in_chunks=True)

    def listing(self, after: str | None = None) -> str:
        return list_step(self.step_after(after))

    def source(self) -> dict[str, str]:
        return self.target.sources(self._program, self.dtype)

    def report(
        self,
        gathered_once: frozenset[str] = frozenset(),
        routing: Sequence[Routed] | None = None,
        accumulating: bool = False,
    ) -> Report:
        """`routing` has an entry for each call of an expert layer; without it, pairs spread evenly."""
        scenario = Scenario.of(
            self.memory.graph, self.step.layout, self.sizes, routing=routing, gathered_once=gathered_once
        )
        return make_report(self.step, self.memory, scenario, self.sizes, self._operators, accumulating)

    def _after_common_passes(self) -> Step:
        if not self._common:
            names = self.pass_names
            self._common.append(self._run(self.captured, names[: names.index(_FIRST_LEVELLED_PASS)]))
        return self._common[0]

    def _usable(self, level: int) -> int:
        """A model that asks for gradient checkpointing keeps only each block's inputs."""
        return max(level, CHECKPOINTED) if self.captured.checkpointed else level

    @cached_property
    def _passes(self) -> dict[str, Pass]:
        built_in = pipeline(self.target.name, self.level)
        skipped = () if self.only is None else built_in.keys() - self.only
        passes = with_user_passes(built_in, self.user_passes)
        return {name: run for name, run in passes.items() if name not in skipped}

    @cached_property
    def _program(self) -> HostProgram:
        return generate_program(self.step, self.target.name)

    def _run(self, start: Step, names: Sequence[str]) -> Step:
        step = start.copy()
        for name in names:
            if name in self._passes:
                with default_modes():
                    self._passes[name](step)
            self._operators[name] = operator_names(step)
        return step


def _is_seed(node: fx.Node) -> bool:
    return is_tensor(node) and input_of(node) in (None, Input("scale"))


class Planned(NamedTuple):
    """What the runtime is handed for a micro-batch: a plan that holds for it, and that plan's inputs.

    `facts` are this micro-batch's parts of the numbers that chose the plan.
    """

    batch: Mapping[str, Any]
    plan: Plan
    sizes: dict[str, int]
    outside: Outside
    facts: Facts = MappingProxyType({})
