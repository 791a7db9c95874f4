"""Finds or compiles the plan for each batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ruda_compile.analysis.collective_schedule import Event
from ruda_compile.analysis.equality import step_digest
from ruda_compile.batches.validation import checked_batch, divided
from ruda_compile.capture.experts import capture_expert_layer
from ruda_compile.capture.guards import Guards
from ruda_compile.capture.model import capture
from ruda_compile.capture.model_copy import ModelCopy
from ruda_compile.capture.skeleton import plan_layout
from ruda_compile.capture.slots import Walk
from ruda_compile.capture.tasks import LossTask, Task
from ruda_compile.codegen.targets import Target, target_named
from ruda_compile.compiler.executable import Executable
from ruda_compile.compiler.inference_calls import Calls
from ruda_compile.compiler.packing import Packing
from ruda_compile.compiler.plan import Plan, Planned, default_modes
from ruda_compile.compiler.plan_cache import Plans
from ruda_compile.errors import BatchError, CaptureError, RudaError, UnsupportedError
from ruda_compile.hf.exporting import Export
from ruda_compile.hf.media import with_its_media
from ruda_compile.ir.batch import BatchForm, batch_size, is_batch_symbol, outline_of, stand_in_for
from ruda_compile.ir.facts import Facts
from ruda_compile.ir.levels import CHECKPOINTED, usable_levels
from ruda_compile.ir.sizes import symbol
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ir.step import Guard
from ruda_compile.mesh import Mesh
from ruda_compile.objectives.losses import CrossEntropyObjective
from ruda_compile.passes.pipeline import EXPERT_LAYER_PASSES
from ruda_compile.storage.lazy import Lazy
from ruda_compile.tracing.host_graph import WithDraw


class Compiler:
    """Compiles a weightless copy of the model for each new kind of batch. Never communicates."""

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
        original: nn.Module | None = None,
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
        self.copy = ModelCopy(model, precision, original)
        self.model = self.copy.model
        self.statistics, self._loss_task = statistics, LossTask(objective)
        self.packing = Packing(self.copy, objective)
        self.calls = Calls(self.model, self.packing, self.planned)
        self.layout = plan_layout(self.model, mesh, precision)
        self.target, self._user_passes, self.levels = target, passes, usable_levels(target.name)
        dtypes = {info.compute_dtype for info in self.layout.parameters.values()}
        self._dtype = next(
            (dtype for dtype in (torch.float64, torch.bfloat16) if dtype in dtypes), torch.float32
        )
        self.loss_dtype = torch.promote_types(self._dtype, torch.float32)
        self._plans = Plans(self.layout.sizes(rank), self.model.get_buffer)
        self._rank, self._stage = rank, mesh.stage_of(rank)
        # The labels of changing numbers that the model uses in a way that a trace cannot follow.
        self._unfollowed: set[str] = set()
        self._example: tuple[dict[str, Any], Plan]
        self.weights_source: str | None = None
        self.micro_batch_size: int | None = None  # if the planner has chosen one
        self._servers: dict[Any, Plan] = {}

    @property
    def example_plan(self) -> Plan:
        """For the model as it is now."""
        self.copy.follow()
        example, plan = self._example
        if plan.captured.trainable != self.trainable or plan.guards.check(example) is None:
            self._example = example, (plan := self._trace(example, self.trainable, self._loss_task))
        return plan

    @property
    def trainable(self) -> frozenset[str]:
        return frozenset(name for name, value in self.model.named_parameters() if value.requires_grad)

    @property
    def gathers_samples(self) -> bool:
        return any(plan.step.gathered for plan in self._plans)

    @property
    def objective_name(self) -> str:
        """The same in every process."""
        objective = self._loss_task.objective
        if objective is None or isinstance(objective, CrossEntropyObjective):
            return repr(objective)
        return str(getattr(objective, "__qualname__", type(objective).__qualname__))

    def new_plan(self, example: Mapping[str, Any], trainable: frozenset[str]) -> Plan:
        """The plan of the loss on `example`, which may have no samples."""

        def make(batch: Mapping[str, Any]) -> Plan:
            made = self._trace(batch, trainable, self._loss_task)
            self._plans.add((trainable, self._loss_task), made)
            self._example = (
                (stand_in_for(outline_of(batch)) if made.guards.host.is_empty else dict(batch)),
                made,
            )
            return made

        return next(self.packing.parts(with_its_media(self.model, example), make))

    def plan_loss(
        self, batch: Mapping[str, Any], trainable: frozenset[str], facts: Facts | None = None
    ) -> list[Planned]:
        """What has to run for a micro-batch: nothing, itself, its parts, or the documents that it packs.

        Where the step's `facts` lack a number, the micro-batch's own stands in for it.
        """
        facts = WithDraw(facts or {})
        make = partial(self.planned, trainable=trainable, task=self._loss_task, facts=facts)
        wholes = self.packing.parts(with_its_media(self.model, batch), make, empty_too=False)
        return [part for own in wholes for part in self._divided(own, facts)]

    def _divided(self, whole: Planned, facts: Facts) -> list[Planned]:
        """Only if its plan holds for every part, as it does not for half of a pair of samples."""
        if self.micro_batch_size is None or batch_size(whole.batch) <= self.micro_batch_size:
            return [whole]
        if whole.plan.step.join:
            return [whole]
        parts = [
            self._plans.bound(whole.plan, own, facts)
            for own in divided(whole.batch, self.micro_batch_size) or ()
        ]
        return list(filter(None, parts)) if parts and all(parts) else [whole]

    def planned(
        self, batch: Mapping[str, Any], trainable: frozenset[str], task: Task, facts: Facts | None = None
    ) -> Planned:
        """`batch` with a plan that holds for it, and the values of its size symbols."""
        key = trainable, task
        for plan in self._plans.of(key):
            if (found := self._plans.bound(plan, batch, facts)) is not None:
                return found
        try:
            trace = partial(self._trace, batch, trainable, task, facts)
            plan = self._trace_following(trace, self._plans.changed_numbers(key, batch))
        except CaptureError as error:
            known = next((plan.form for plan in reversed(self._plans.of(key))), None)
            if known is not None and known.bind(batch) is None:
                error.args = (f"This batch is unlike the first one: {known.contrast(batch)}. {error}",)
            raise
        if (found := self._plans.bound(plan, batch, facts)) is None:
            shapes = {key: list(value.shape) for key, value in batch.items() if isinstance(value, Tensor)}
            raise BatchError(
                f"The model needs {plan.form.entries} with {plan.step.guards}, but the batch has shapes "
                f"{shapes}."
            )
        self._plans.add(key, plan)
        return found

    def loss_digest(self, outline: Mapping[str, Any]) -> str:
        """Of the graph for such a batch, with each number at its present value."""
        known, batch = replace(self.copy.known, varying=set()), stand_in_for(outline)
        with default_modes():
            return step_digest(
                capture(self.model, self.layout, batch, self.trainable, self._loss_task, known).step
            )

    def _trace_following(self, trace: Callable[[], Plan], changed: set[str]) -> Plan:
        """Makes the `changed` numbers inputs of the graph from now on, if the model lets it."""
        varying = self.copy.known.varying
        varying |= changed - self._unfollowed
        try:
            return trace()
        except RudaError:
            if not (followed := set(varying)):
                raise
        varying.clear()
        try:
            return trace()
        except RudaError:
            changed = set()
            raise
        finally:
            self._unfollowed |= changed
            varying |= followed - changed

    def _trace(
        self, batch: Mapping[str, Any], trainable: frozenset[str], task: Task, facts: Facts | None = None
    ) -> Plan:
        with default_modes():
            step, form, guards = capture(
                self.model, self.layout, batch, trainable, task, self.copy.known, facts
            )
        if self.layout.loops is None:
            self.layout, self._plans = (
                step.layout,
                Plans(step.layout.sizes(self._rank), self.model.get_buffer),
            )
        self.copy.updated_buffers.update(step.updated_buffers)
        sizes = step.example_sizes
        step.stage = self._stage
        made = Plan(step, form, sizes, self.target, self._dtype, user_passes=self._user_passes, guards=guards)
        mesh = self.layout.mesh
        made.sizes = sizes | made.step.assumed_sizes(sizes, mesh.ranks // mesh.model_ranks)
        sizes = sizes | made.step.assumed_sizes(sizes)
        if not all(guard.holds({**step.hints, **sizes}) for guard in made.step.guards[len(step.guards) :]):
            # A gradient formula depends on the batch size, for which capture chose a generic value.
            hints = step.hints | {name: max(size, 2) for name, size in sizes.items()}
            made = made.recaptured(replace(step, hints=hints))
            if not all(guard.holds({**hints, **made.sizes}) for guard in made.step.guards):
                # It takes a product of sizes to be at least 2, so the batch's other sizes become constants.
                fixed = {name: size for name, size in sizes.items() if not is_batch_symbol(name)}
                (step := made.captured.copy()).substitute(fixed)
                step.guards += [Guard(symbol(name) - size, "==") for name, size in fixed.items()]
                made = made.recaptured(step)
        # The first graph settles how the parameters are split and dealt to the stages, for all that follow.
        self.layout = made.captured.layout = made.step.layout if made.step.layout.settled else self.layout
        return made

    def expert_server(self, event: Event, trainable: frozenset[str]) -> Executable:
        """A program that is one expert layer alone, for serving other ranks' tokens."""
        own = trainable & {info.name for info in self.layout.bucket_named[event.bucket].parameters}
        own = own if event.has_backward else frozenset()
        key = (event._replace(repeat=0), own)
        layer = self.model.get_submodule(event.bucket)
        if key not in self._servers or self._servers[key].guards.check({}) is None:
            specs = [
                TensorSpec((symbol("tokens"), width), getattr(torch, dtype)) for width, dtype in event.inputs
            ]
            with default_modes():
                step = capture_expert_layer(layer, self.layout, event.bucket, event.variant, specs)
            step.trainable = own
            step.forward.inputs[0].meta["needs_gradient"] = event.has_backward
            guards = Guards(Walk(layer, {}, None).slots)
            self._servers[key] = Plan(
                step, BatchForm({}), {}, self.target, self._dtype, EXPERT_LAYER_PASSES, guards=guards
            )
        return self._servers[key].at_level(CHECKPOINTED if event.repeats_dispatch else 0).executable

    def forget_plans(self) -> None:
        self._plans.clear()

    def note_updated(self, buffers: Iterable[str]) -> None:
        """Some rank's forward updates these, so they no longer follow the user's model."""
        self.copy.updated_buffers.update(buffers)

    def sources(self) -> dict[str, str]:
        files: dict[str, str] = {}
        for index, loaded in enumerate(level for plan in self._plans for level in plan.loaded_levels()):
            own = loaded.source()
            files |= {f"program_{index + 1}.py" if index else "program.py": own.pop("program.py"), **own}
        return files

    @contextmanager
    def export(self, tensors: Mapping[str, Lazy], trainable: list[str]) -> Iterator[Export]:
        with self.copy.weightless() as model:
            yield Export(model, tensors, trainable, self.weights_source)


def plan(
    model: nn.Module,
    example: Mapping[str, Any],
    *,
    mesh: Mesh,
    target: str = "cpu",
    precision: str = "fp32",
    objective: Any = None,
    statistics: str = "window",
    passes: Any = None,
) -> Plan:
    """The training step that `compile` would make for rank 0 of `mesh`, with no ranks running."""
    compiler = Compiler(
        model,
        mesh.fitted(mesh.ranks),
        target_named(target),
        precision,
        objective=objective,
        statistics=statistics,
        passes=passes,
    )
    return compiler.new_plan(checked_batch(example), compiler.trainable)
