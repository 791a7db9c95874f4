"""Finds or makes the plan for each batch."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.calls import Calls
from ruda_compile.capture.experts import capture_expert_layer
from ruda_compile.capture.exporting import Export
from ruda_compile.capture.model import capture
from ruda_compile.capture.skeleton import plan_layout, weightless_copy
from ruda_compile.capture.tasks import LossTask, Task
from ruda_compile.codegen.targets import Target, target_named
from ruda_compile.errors import BatchError, CaptureError, UnsupportedError
from ruda_compile.ir.batch import BatchForm
from ruda_compile.ir.graph import TensorSpec
from ruda_compile.ir.itinerary import Event
from ruda_compile.ir.sizes import symbol
from ruda_compile.mesh import Mesh
from ruda_compile.objectives import CrossEntropyObjective
from ruda_compile.packing import Packing
from ruda_compile.passes.pipeline import EXPERT_LAYER_PASSES
from ruda_compile.passes.recompute import LEVELS
from ruda_compile.plan import Plan, default_modes
from ruda_compile.runtime.batches import checked_batch, is_empty
from ruda_compile.runtime.executable import Executable
from ruda_compile.runtime.window import Planned
from ruda_compile.storage.lazy import Lazy


class Compiler:
    """Compiles a weightless copy of the model for each new kind of batch. Never communicates."""

    levels = len(LEVELS)

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        target: Target,
        precision: str,
        rank: int = 0,
        *,
        objective: Any = None,
        statistics: str = "window",
        passes: Any = None,
    ) -> None:
        if precision not in ("fp32", "bf16"):
            raise UnsupportedError(f'There is no precision {precision!r}. Choose "fp32" or "bf16".')
        if statistics not in ("window", "round"):
            raise UnsupportedError(f'There is no statistics={statistics!r}. Choose "window" or "round".')
        if objective is not None and (not callable(objective) or isinstance(objective, type)):
            raise UnsupportedError(
                f"The objective is {objective!r}. Give an instance, such as ruda_compile.CausalLM(), or a "
                "function of (model, batch)."
            )
        self.model = weightless_copy(model, precision)
        self.statistics, self._loss_task = statistics, LossTask(objective)
        self.packing, self.calls = Packing(self.model, objective), Calls(self)
        self.layout = plan_layout(self.model, mesh, precision)
        self.target, self._user_passes = target, passes
        dtypes = {info.compute_dtype for info in self.layout.parameters.values()}
        self._dtype = next(
            (dtype for dtype in (torch.float64, torch.bfloat16) if dtype in dtypes), torch.float32
        )
        self.loss_dtype = torch.promote_types(self._dtype, torch.float32)
        self._layout_sizes = self.layout.sizes(rank)
        self._modes = tuple(module.training for module in self.model.modules())
        self._plans: list[tuple[Any, Plan]] = []
        self.weights_source: str | None = None
        self._servers: dict[Any, Executable] = {}

    @property
    def first_plan(self) -> Plan:
        return self._plans[0][1]

    @property
    def trainable(self) -> frozenset[str]:
        return frozenset(name for name, value in self.model.named_parameters() if value.requires_grad)

    @property
    def objective_name(self) -> str:
        """The same in every process."""
        objective = self._loss_task.objective
        if objective is None or isinstance(objective, CrossEntropyObjective):
            return repr(objective)
        return str(getattr(objective, "__qualname__", type(objective).__qualname__))

    def set_training(self, mode: bool) -> None:
        self.model.train(mode)
        self._modes = tuple(module.training for module in self.model.modules())

    def new_plan(self, example: Mapping[str, Any], trainable: frozenset[str]) -> Plan:
        """The plan of the loss on `example`, which may have no rows."""
        packed = self.packing.documents_of(example)
        if packed is None:
            return self._trace(example, trainable, self._loss_task)
        make = partial(self._trace, trainable=trainable, task=self._loss_task)
        return self.packing.together(packed, "loss", make) or make(next(self.packing.apart(packed))[1])

    def plan_loss(self, batch: Mapping[str, Any], trainable: frozenset[str]) -> list[Planned]:
        """What has to run for a micro-batch: nothing, itself, or the documents that it packs."""
        packed = self.packing.documents_of(batch)
        make = partial(self.planned, trainable=trainable, task=self._loss_task)
        if is_empty(batch):
            return []
        if packed is None:
            return [make(batch)]
        if together := self.packing.together(packed, "loss", make):
            return [together]
        return [make(piece) for group, piece in self.packing.apart(packed) if len(group)]

    def planned(self, batch: Mapping[str, Any], trainable: frozenset[str], task: Task) -> Planned:
        """`batch` with a plan that holds for it, and the values of its size symbols."""
        for key, plan in self._plans:
            if (
                key == (self._modes, trainable, task)
                and (sizes := plan.sizes_for(batch, self._layout_sizes)) is not None
            ):
                return Planned(batch, plan, sizes)
        try:
            plan = self._trace(batch, trainable, task)
        except CaptureError as error:
            known = next((plan.form for key, plan in self._plans if key[2] == task), None)
            if known is not None and known.bind(batch) is None:
                error.args = (f"This batch is unlike the first one: {known.contrast(batch)}. {error}",)
            raise
        if (sizes := plan.sizes_for(batch, self._layout_sizes)) is None:
            self._plans.pop()
            shapes = {key: list(value.shape) for key, value in batch.items() if isinstance(value, Tensor)}
            raise BatchError(
                f"The model needs {plan.form.entries} with {plan.step.guards}, but the batch has shapes "
                f"{shapes}."
            )
        return Planned(batch, plan, sizes)

    def _trace(self, batch: Mapping[str, Any], trainable: frozenset[str], task: Task) -> Plan:
        with default_modes():
            step, form = capture(self.model, self.layout, batch, trainable, task)
        sizes = BatchForm.of(batch)[1]
        made = Plan(step, form, sizes, self.target, self._dtype, user_passes=self._user_passes)
        if not all(guard.holds({**step.hints, **sizes}) for guard in made.step.guards[len(step.guards) :]):
            # A gradient formula depends on the number of rows, for which capture chose a generic value.
            hints = step.hints | {name: max(size, 2) for name, size in sizes.items()}
            made = made.recaptured(replace(step, hints=hints))
        self._plans.append(((self._modes, trainable, task), made))
        return made

    def expert_server(self, event: Event, trainable: frozenset[str]) -> Executable:
        """A program that is one expert layer alone, for serving other ranks' tokens."""
        own = trainable & {info.name for info in self.layout.bucket_named[event.bucket].parameters}
        own = own if event.has_backward else frozenset()
        key = (event._replace(repeat=0), own)
        if key not in self._servers:
            specs = [
                TensorSpec((symbol("tokens"), width), getattr(torch, dtype)) for width, dtype in event.inputs
            ]
            with default_modes():
                step = capture_expert_layer(
                    self.model.get_submodule(event.bucket), self.layout, event.bucket, event.variant, specs
                )
            step.trainable = own
            step.forward.inputs[0].meta["needs_gradient"] = event.has_backward
            self._servers[key] = Plan(
                step, BatchForm({}), {}, self.target, self._dtype, EXPERT_LAYER_PASSES
            ).executable
        return self._servers[key]

    def sources(self) -> dict[str, str]:
        files: dict[str, str] = {}
        for index, loaded in enumerate(level for _, plan in self._plans for level in plan.loaded_levels()):
            own = loaded.source()
            files |= {f"program_{index + 1}.py" if index else "program.py": own.pop("program.py"), **own}
        return files

    def export(self, tensors: Mapping[str, Lazy], trainable: list[str]) -> Export:
        return Export(self.model, tensors, trainable, self.weights_source)


def plan(
    model: nn.Module,
    example: Mapping[str, Any],
    *,
    mesh: Mesh,
    target: str = "cpu",
    precision: str = "fp32",
    objective: Any = None,
    passes: Any = None,
) -> Plan:
    """The training step that `compile` would make for `mesh`, with no ranks running."""
    compiler = Compiler(
        model, mesh.fitted(mesh.ranks), target_named(target), precision, objective=objective, passes=passes
    )
    return compiler.new_plan(checked_batch(example), compiler.trainable)
