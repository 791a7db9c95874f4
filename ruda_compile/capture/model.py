"""Traces a model on one kind of batch."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ruda_compile.capture import experts
from ruda_compile.capture.attempts import Attempt, Attempts
from ruda_compile.capture.blocks import Blocks, NotABlockError
from ruda_compile.capture.clamps import Clamping, take_clamps
from ruda_compile.capture.guards import Guards, in_batch
from ruda_compile.capture.outside import Knowledge, Outsiders
from ruda_compile.capture.reads import reading_values, symbolic_lengths
from ruda_compile.capture.repetition import Repetition, Trace, Traced
from ruda_compile.capture.selections import resolve_selections
from ruda_compile.capture.session import Session
from ruda_compile.capture.skeleton import repeated_blocks
from ruda_compile.capture.slots import Walk
from ruda_compile.capture.splitting import find_samples
from ruda_compile.capture.tasks import LossTask, Task
from ruda_compile.errors import BatchError, CaptureError, RudaError, UnsupportedError
from ruda_compile.hf import models
from ruda_compile.hf.layer_drop import droppable_layers, gated_layers
from ruda_compile.hf.masks import whole_masks
from ruda_compile.hf.media import images_of_any_size
from ruda_compile.hf.rope import rotary_tables_by_length
from ruda_compile.ir.batch import BatchForm, Number
from ruda_compile.ir.facts import Fact, Facts
from ruda_compile.ir.graph import map_sizes
from ruda_compile.ir.layout import Layout
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.sizes import Size, substitute, symbol, symbols_in
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ir.step import Guard, Input, Step
from ruda_compile.quantization.layers import refuse_trained_parts
from ruda_compile.support.patches import replaced, replaced_items
from ruda_compile.support.torch_private import (
    VALUE_DEPENDENT_ERRORS,
    has_backward_hooks,
    intercepted_autograd_functions,
    own_buffers,
    own_parameters,
    plain_transformer_layers,
    unscripted_functions,
)
from ruda_compile.tracing.host_graph import DRAW, HostGraph
from ruda_compile.tracing.intercepts import Intercepts
from ruda_compile.tracing.recorder import ForeignTensorError, Recorder
from ruda_compile.tracing.selections import Selecting
from ruda_compile.tracing.shapes import SymbolicSizes
from ruda_compile.tracing.source import last_model_line
from ruda_compile.tracing.values import ValueReader


class Captured(NamedTuple):
    """The step holds for batches of this `form`, while the `guards` do."""

    step: Step
    form: BatchForm
    guards: Guards


def capture(
    model: nn.Module,
    layout: Layout,
    batch: Mapping[str, Any],
    trainable: frozenset[str],
    task: Task | None = None,
    known: Knowledge | None = None,
    facts: Facts | None = None,
) -> Captured:
    """The graph of `task`, by default the model's loss.

    `model` is a copy of the user's, and is left as it was. If nothing is trained, it runs under `no_grad`.
    """
    refuse_trained_parts(model, trainable)
    _refuse_backward_hooks(model)
    known, task = known or Knowledge(), task or LossTask()
    facts = {DRAW: Fact("max", 0)} if facts is None else facts
    attempts = Attempts(model, batch, facts if isinstance(task, LossTask) else None, known)
    tracer = _Capture(model, layout, attempts, trainable, task, known)
    step, settled, session = tracer.traced()
    take_clamps(step)
    step.skippable = droppable_layers(model)
    resolve_selections(step, lambda: tracer.traced().step)
    reader = session.reader
    if changing := reader.host.buffers.intersection(step.updated_buffers):
        raise CaptureError(
            f"The model's control flow or a shape depends on a tensor's values, those of {min(changing)}, "
            "which the forward updates. Write that step with torch.where or a mask."
        )
    guards = session.outsiders.guards(Walk(model, tracer.others, known.reads))
    varying = {key: Number(type(batch[key])) for key in batch if in_batch(key) in session.outsiders.varying}
    outside = guards.check(batch)
    if outside is None:
        changed = min(guards.changes(), default="a value")
        raise CaptureError(f"The model reads {changed}, which changes from one reading to the next.")
    guards.host, step.outside = reader.host, outside.inputs | reader.reading.inputs
    step.example_sizes = attempts.sizes | {name: reader.sizes.actual[name] for name in reader.symbols}
    return Captured(step, replace(settled, entries=settled.entries | varying), guards)


def _refuse_backward_hooks(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if has_backward_hooks(module):
            raise UnsupportedError(
                f"{name or 'The model'} has backward hooks, which would never run. Remove them, or register "
                "hooks on the program's parameters."
            )


class _Capture:
    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        attempts: Attempts,
        trainable: frozenset[str],
        task: Task,
        known: Knowledge,
    ) -> None:
        self.model, self.layout, self.attempts, self.trainable = model, layout, attempts, trainable
        self.task, self.known = task, known
        objective = task.objective if isinstance(task, LossTask) else None
        self.others = {} if objective is None else {"objective": objective}
        self.blocks = repeated_blocks(model)

    def traced(self) -> Traced:
        """The most general trace that holds for the batch."""
        failure: RudaError | None = None
        attempts = self.attempts
        for attempt in attempts:
            try:
                traced = self._run(partial(self._trace, attempt))
            except (CaptureError, UnsupportedError) as error:
                failure = error
                continue
            if attempts.accepts(attempt, traced):
                return traced
        raise failure or BatchError(f"The model cannot run on a batch of these sizes: {attempts.sizes}.")

    def _run(self, trace: Trace) -> Traced:
        while True:
            try:
                return Repetition(self.model, self.others, self.known, trace).run()
            except NotABlockError as error:
                self.blocks = {
                    name: block for name, block in self.blocks.items() if type(block) is not error.kind
                }
            except ForeignTensorError:
                if not self.blocks:
                    raise
                self.blocks = {}
            except RudaError:
                raise
            except Exception as error:
                raise _explained(error) from error

    def _trace(
        self,
        attempt: Attempt,
        varying: frozenset[str] = frozenset(),
        after: Session | None = None,
    ) -> Traced:
        form, sizes = attempt.form, after.sizes if after else SymbolicSizes(attempt.hints, attempt.actual)
        outsiders = partial(Outsiders, self.model, self.others, self.known, varying | self.known.varying)
        host, given = HostGraph(symbols=form.places()), self.attempts.given
        session = Session(
            self.model,
            sizes,
            outsiders,
            lambda own: ValueReader(sizes, own, given, host, attempt.style),
            after,
        )
        reader = self.attempts.latest = session.reader
        own_code = Walk(self.model, self.others, self.known.reads)
        with ExitStack() as stack:
            stack.enter_context(self.known.noting_reads())
            checkpointed = any(
                module.training and getattr(module, "gradient_checkpointing", False) is True
                for module in self.model.modules()
            )
            stack.enter_context(models.traceable(self.model))
            stack.enter_context(plain_transformer_layers())
            stack.enter_context(unscripted_functions())
            stack.enter_context(self._standing_in(session))
            session.wrappers.update(stack.enter_context(gated_layers(self.model, reader)))
            session.wrappers.update(stack.enter_context(rotary_tables_by_length(self.model, reader)))
            stack.enter_context(torch.set_grad_enabled(bool(self.trainable or form.differentiable)))
            recorder = stack.enter_context(session.recording("forward", self.model))
            batch = {key: self._batch_entry(session, form, key) for key in form.entries}
            parameters, buffers = stack.enter_context(self._fake_state(recorder))
            session.buffers = list(buffers.values())
            nodes = {name: recorder.node_of(value) for name, value in (*parameters.items(), *buffers.items())}
            with (
                sizes.watching_branches(models.shortcuts()),
                intercepted_autograd_functions(session.apply_autograd_function),
                self._mixed_precision(),
                whole_masks(batch),
                Intercepts(),
                session.outsiders.active(),
                Selecting(lambda: session.recorder).active() as selecting,
                Clamping(lambda: session.recorder),
                reading_values(reader),
                symbolic_lengths(reader, own_code, models.files_of(self.model)),
                images_of_any_size(self.model, reader),
            ):
                outputs, outline = self.task.run(self.model, batch)
            for name, value in parameters.items():
                if recorder.node_of(value) is not nodes[name]:
                    raise UnsupportedError(
                        f"The forward changes parameter {name}. Use a buffer for such state."
                    )
            updates = self._buffer_updates(recorder, buffers, nodes)
            forward = recorder.finish([*outputs, *updates.values()])
        step = Step(forward, self.layout, self.trainable, updated_buffers=list(updates), results=outline)
        step.checkpointed = checkpointed
        form = self._settle_sizes(step, form, reader)
        selecting.settle(step)
        return Traced(step, form, session)

    def _batch_entry(self, session: Session, form: BatchForm, key: str) -> Any:
        entry = form.entries[key]
        if not isinstance(entry, TensorSpec):
            return session.outsiders.in_batch(key, entry)
        value = session.recorder.example(entry).requires_grad_(key in form.differentiable)
        node = session.recorder.add_input(key, value, Input("batch", key))
        node.meta["trainable"] = node.meta["needs_gradient"] = value.requires_grad
        return value

    def _mixed_precision(self) -> Any:
        """Floating inputs keep their dtype, and are narrowed only where they meet bf16 weights."""
        narrow = any(info.compute_dtype == torch.bfloat16 for info in self.layout.parameters.values())
        specs = [entry for entry in self.attempts.form.entries.values() if isinstance(entry, TensorSpec)]
        floating = any(spec.dtype.is_floating_point for spec in specs)
        return torch.autocast("cpu", torch.bfloat16, enabled=narrow and floating, cache_enabled=False)

    @contextmanager
    def _standing_in(self, session: Session) -> Iterator[None]:
        blocks = Blocks(session)
        wrappers = {(block, "forward"): blocks.wrap(block) for block in self.blocks.values()}
        wrappers |= experts.stand_ins(self.model, self.layout, session.sizes)
        session.wrappers.update(map(id, wrappers.values()))
        with ExitStack() as stack:
            for (module, method), wrapper in wrappers.items():
                stack.enter_context(replaced(module, method, wrapper))
            yield

    @contextmanager
    def _fake_state(self, recorder: Recorder) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor]]]:
        """Put a placeholder in the place of each parameter and buffer."""
        real_parameters, real_buffers = dict(self.model.named_parameters()), dict(self.model.named_buffers())
        parameters, buffers = {}, {}
        for name, info in self.layout.parameters.items():
            parameters[name] = recorder.example(info.traced_spec).requires_grad_(name in self.trainable)
            node = recorder.add_input(name, parameters[name], Input("parameter", name))
            node.meta["trainable"] = name in self.trainable
        for name, buffer in real_buffers.items():
            buffers[name] = recorder.example(TensorSpec(tuple(buffer.shape), buffer.dtype))
            recorder.add_input(name, buffers[name], Input("buffer", name))
        fakes = {id(real): parameters[name] for name, real in real_parameters.items()}
        fakes |= {id(real): buffers[name] for name, real in real_buffers.items()}
        with ExitStack() as stack:
            for module in self.model.modules():
                for table in (own_parameters(module), own_buffers(module)):
                    swapped = {key: fakes.get(id(value), value) for key, value in table.items()}
                    stack.enter_context(replaced_items(table, swapped))
            yield parameters, buffers

    def _buffer_updates(
        self, recorder: Recorder, buffers: dict[str, Tensor], nodes: Any
    ) -> dict[str, Tensor]:
        updates = {}
        for name, value in self.model.named_buffers(remove_duplicate=False):
            if name in buffers and recorder.node_of(value) is not nodes[name]:
                if recorder.sizes.spec(value).shape != recorder.sizes.spec(buffers[name]).shape:
                    raise UnsupportedError(f"The forward changes the shape of buffer {name}. Keep it fixed.")
                updates[name] = value.detach().to(buffers[name].dtype)
        return updates

    def _settle_sizes(self, step: Step, form: BatchForm, reader: ValueReader) -> BatchForm:
        """Apply what the trace learnt about the symbols, such as that a width is fixed by a weight."""
        sizes, read = reader.sizes, set(reader.symbols)
        replacements = sizes.replacements()
        # The host gives what it has read after the form is bound, so only a guard can compare the two.
        compared = {name: size for name, size in replacements.items() if read & {name, *symbols_in(size)}}
        in_form = {name: size for name, size in replacements.items() if name not in compared}

        def settled(value: Any, known: Mapping[str, Size]) -> Any:
            return map_sizes(value, lambda size: substitute(size, known))

        step.substitute(replacements)
        for function in step.functions():
            simplify(function)
        step.hints = dict(sizes.hints)
        step.guards = [Guard(settled(guard.size, replacements), guard.relation) for guard in sizes.guards()]
        step.guards += [Guard(settled(symbol(name) - size, in_form), "==") for name, size in compared.items()]
        step.guards = [guard for guard in step.guards if guard.size != 0]
        find_samples(step, self.model, reader, replacements)
        return replace(form, entries={key: settled(entry, in_form) for key, entry in form.entries.items()})


def _explained(error: Exception) -> CaptureError:
    line = last_model_line(traceback.walk_tb(error.__traceback__))
    place = f" at {line}" if line else ""
    if isinstance(error, VALUE_DEPENDENT_ERRORS):
        return CaptureError(
            f"The model cannot be traced{place}: its control flow or a shape depends on a tensor's values "
            f"that only the device knows ({str(error).splitlines()[0]}). Write that step with torch.where "
            "or a mask, not with .item(), `if tensor` or boolean indexing."
        )
    return CaptureError(
        f"The model cannot be traced{place}: {type(error).__name__}: {error}. "
        "Check that model(**batch) runs in eager PyTorch on this batch, and uses only torch operators."
    )
