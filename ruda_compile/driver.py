"""Runs the stages in order: capture, the passes, code generation, loading."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from ruda_compile.capture import huggingface
from ruda_compile.capture.model import capture, capture_expert_layer
from ruda_compile.capture.skeleton import plan_layout, weightless_copy
from ruda_compile.codegen.host import HostProgram, generate_program
from ruda_compile.codegen.targets import Target, target_named
from ruda_compile.errors import BatchError, RudaError, UnsupportedError
from ruda_compile.ir.batch import BatchForm
from ruda_compile.ir.flatten import flat_graph
from ruda_compile.ir.graph import TensorSpec
from ruda_compile.ir.itinerary import Event, Itinerary
from ruda_compile.ir.listing import list_step
from ruda_compile.ir.sizes import symbol
from ruda_compile.ir.step import Step, input_of
from ruda_compile.mesh import Mesh
from ruda_compile.passes.pipeline import EXPERT_LAYER_PASSES, pipeline
from ruda_compile.passes.verify import verify
from ruda_compile.report import Report, make_report
from ruda_compile.runtime.batches import checked_batch
from ruda_compile.runtime.executable import Executable


class Plan:
    """One captured step and what the passes make of it. Needs no ranks, weights, device or C++ compiler."""

    def __init__(
        self,
        captured: Step,
        form: BatchForm,
        sizes: dict[str, int],
        target: Target,
        dtype: torch.dtype,
        only: Sequence[str] | None = None,
    ) -> None:
        self._captured, self.form, self._sizes, self._target, self._dtype = (
            captured,
            form,
            sizes,
            target,
            dtype,
        )
        self._passes = {
            name: run for name, run in pipeline(target.name).items() if only is None or name in only
        }
        self.pass_names = ["capture", *self._passes]
        self._node_counts: dict[str, int] = {}
        self.step = self._run_passes(self.pass_names[-1])
        verify(self.step, self.pass_names[-1])

    def step_after(self, name: str | None) -> Step:
        """Earlier stages are made again on request, which is cheaper than keeping each."""
        if name is not None and name not in self.pass_names:
            raise RudaError(f"There is no pass {name!r}. The passes are {', '.join(self.pass_names)}.")
        return self.step if name in (None, self.pass_names[-1]) else self._run_passes(name)

    def graph(self, after: str | None = None) -> fx.Graph:
        return flat_graph(self.step_after(after))

    def listing(self, after: str | None = None) -> str:
        return list_step(self.step_after(after))

    def source(self) -> dict[str, str]:
        return self._target.sources(self._program, self._dtype)

    def report(self) -> Report:
        return make_report(self.step, self._sizes, dict(self._node_counts))

    def load(self) -> Executable:
        step = self.step
        return Executable(
            self._target.load(self._program, self._dtype),
            {entry.name: list(map(input_of, entry.inputs)) for entry in step.entries},
            Itinerary.of(step),
            self.form,
            step.guards,
            step.checks,
            step.updated_buffers,
            step.differentiated,
        )

    @cached_property
    def _program(self) -> HostProgram:
        return generate_program(self.step, self._target.name)

    def _run_passes(self, last: str | None) -> Step:
        step = self._captured.copy()
        for name in self.pass_names[: self.pass_names.index(last or "") + 1]:
            if name in self._passes:
                self._passes[name](step)
            self._node_counts[name] = sum(len(function.graph.nodes) for function in step.functions())
        return step


class Compiler:
    """Compiles a weightless copy of the model for each new kind of batch. Never communicates."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, target: Target, precision: str, position: int = 0
    ) -> None:
        if precision not in ("fp32", "bf16"):
            raise UnsupportedError(f'There is no precision {precision!r}. Choose "fp32" or "bf16".')
        self.model = weightless_copy(model, precision)
        self.layout = plan_layout(self.model, mesh, precision)
        self.target = target
        dtypes = {info.compute_dtype for info in self.layout.parameters.values()}
        self._dtype = next(
            (dtype for dtype in (torch.float64, torch.bfloat16) if dtype in dtypes), torch.float32
        )
        self.loss_dtype = torch.promote_types(self._dtype, torch.float32)
        self._layout_sizes = self.layout.sizes(position)
        self._modes = tuple(module.training for module in self.model.modules())
        self._plans: list[Plan] = []
        self._executables: dict[Any, list[Executable]] = {}
        self._servers: dict[Any, Executable] = {}

    @property
    def first_plan(self) -> Plan:
        return self._plans[0]

    @property
    def trainable(self) -> frozenset[str]:
        return frozenset(name for name, value in self.model.named_parameters() if value.requires_grad)

    def set_training(self, mode: bool) -> None:
        self.model.train(mode)
        self._modes = tuple(module.training for module in self.model.modules())

    def plan(self, batch: Mapping[str, Any], trainable: frozenset[str]) -> Plan:
        with _default_modes():
            step, form = capture(self.model, self.layout, batch, trainable)
            sizes = BatchForm.of(batch)[1]
            made = Plan(step, form, sizes, self.target, self._dtype)
            if all(guard.holds({**step.hints, **sizes}) for guard in made.step.guards[len(step.guards) :]):
                return made
            # A gradient formula depends on the number of rows, for which capture chose a generic value.
            step.hints |= {name: max(size, 2) for name, size in sizes.items()}
            return Plan(step, form, sizes, self.target, self._dtype)

    def compile(self, batch: Mapping[str, Any], trainable: frozenset[str]) -> Executable:
        plan = self.plan(batch, trainable)
        executable = plan.load()
        self._plans.append(plan)
        self._executables.setdefault((self._modes, trainable), []).append(executable)
        return executable

    def executable(
        self, batch: Mapping[str, Any], trainable: frozenset[str]
    ) -> tuple[Executable, dict[str, int]]:
        """A program that holds for `batch`, and the values of its size symbols."""
        for executable in self._executables.get((self._modes, trainable), ()):
            if (sizes := executable.sizes_for(batch, self._layout_sizes)) is not None:
                return executable, sizes
        executable = self.compile(batch, trainable)
        if (sizes := executable.sizes_for(batch, self._layout_sizes)) is None:
            shapes = {key: list(value.shape) for key, value in batch.items() if isinstance(value, Tensor)}
            raise BatchError(f"The model needs {executable.form.entries}, but the batch has shapes {shapes}.")
        return executable, sizes

    def expert_server(self, event: Event, trainable: frozenset[str], backward: bool) -> Executable:
        """A program that is one expert layer alone, for serving other ranks' tokens."""
        own = trainable & {info.name for info in self.layout.bucket_named[event.bucket].parameters}
        key = (event.bucket, event.inputs, own, backward)
        if key not in self._servers:
            specs = [
                TensorSpec((symbol("tokens"), width), getattr(torch, dtype)) for width, dtype in event.inputs
            ]
            with _default_modes():
                step = capture_expert_layer(
                    self.model.get_submodule(event.bucket), self.layout, event.bucket, specs
                )
                step.trainable = own
                step.forward.inputs[0].meta["needs_gradient"] = backward
                plan = Plan(step, BatchForm({}), {}, self.target, self._dtype, EXPERT_LAYER_PASSES)
            self._servers[key] = plan.load()
        return self._servers[key]

    def sources(self) -> dict[str, str]:
        files: dict[str, str] = {}
        for index, plan in enumerate(self._plans):
            own = plan.source()
            files |= {f"program_{index + 1}.py" if index else "program.py": own.pop("program.py"), **own}
        return files

    def save_pretrained(self, state: dict[str, Tensor] | None, path: Path) -> None:
        """Only a rank that is given the state writes."""
        if not huggingface.can_save_pretrained(self.model):
            raise UnsupportedError(
                "save_pretrained needs a transformers model. Save full_state_dict() instead."
            )
        if state is not None:
            huggingface.save_pretrained(self.model, state, path)


@contextmanager
def _default_modes() -> Iterator[None]:
    """Tracing needs autograd and the host, whatever modes the caller is in."""
    host = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), host:
        yield


def plan(
    model: nn.Module, example: Mapping[str, Any], *, mesh: Mesh, target: str = "cpu", precision: str = "fp32"
) -> Plan:
    """The training step that `compile` would make for `mesh`, with no ranks running."""
    compiler = Compiler(model, mesh.fitted(mesh.ranks), target_named(target), precision)
    return compiler.plan(checked_batch(example), compiler.trainable)
