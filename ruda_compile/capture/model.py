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
from ruda_compile.capture.batch_size_branches import check_batch_size_branches
from ruda_compile.capture.blocks import Blocks, NotABlockError
from ruda_compile.capture.guards import Guards, in_batch
from ruda_compile.capture.outside import Knowledge, Outsiders
from ruda_compile.capture.repetition import Repetition, Trace, Traced
from ruda_compile.capture.selections import resolve_selections
from ruda_compile.capture.session import Session
from ruda_compile.capture.skeleton import repeated_blocks
from ruda_compile.capture.slots import Walk
from ruda_compile.capture.tasks import LossTask, Task
from ruda_compile.errors import BatchError, CaptureError, RudaError, UnsupportedError
from ruda_compile.hf import models
from ruda_compile.hf.masks import whole_masks
from ruda_compile.ir.batch import BatchForm, Number, is_batch_symbol
from ruda_compile.ir.graph import map_sizes
from ruda_compile.ir.layout import Layout
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.sizes import substitute, symbol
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
from ruda_compile.tracing.intercepts import Intercepts
from ruda_compile.tracing.recorder import ForeignTensorError, Recorder
from ruda_compile.tracing.selections import Selecting
from ruda_compile.tracing.shapes import GENERIC_SIZE, SymbolicSizes
from ruda_compile.tracing.source import last_model_line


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
) -> Captured:
    """The graph of `task`, by default the model's loss.

    `model` is a copy of the user's, and is left as it was. If nothing is trained, it runs under `no_grad`.
    """
    refuse_trained_parts(model, trainable)
    _refuse_backward_hooks(model)
    known, task = known or Knowledge(), task or LossTask()
    form, found = BatchForm.of(batch)
    tracer = _Capture(model, layout, form, trainable, task, known)
    actual = {name: size or 2 for name, size in found.items()}
    traced = tracer.at(actual)
    if traced.step.results is None:
        check_batch_size_branches(traced, actual, tracer.at)
    step, settled, session = traced
    resolve_selections(step, lambda: tracer.at(actual).step)
    guards = session.outsiders.guards(Walk(model, tracer.others, known.reads))
    varying = {key: Number(type(batch[key])) for key in batch if in_batch(key) in session.outsiders.varying}
    outside = guards.check(batch)
    if outside is None:
        changed = min(guards.changes(), default="a value")
        raise CaptureError(f"The model reads {changed}, which changes from one reading to the next.")
    step.outside = outside.inputs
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
        form: BatchForm,
        trainable: frozenset[str],
        task: Task,
        known: Knowledge,
    ) -> None:
        self.model, self.layout, self.form, self.trainable = model, layout, form, trainable
        self.task, self.known = task, known
        objective = task.objective if isinstance(task, LossTask) else None
        self.others = {} if objective is None else {"objective": objective}
        self.blocks = repeated_blocks(model)

    def at(self, actual: dict[str, int]) -> Traced:
        hints = {name: max(size, 2) for name, size in actual.items()}
        failure: RudaError | None = None
        # The true batch size might equal a width by chance, so a generic one is tried first.
        for attempt in ({**hints, "batch": GENERIC_SIZE}, hints):
            try:
                traced = self._run(partial(self._trace, attempt, actual))
            except (CaptureError, UnsupportedError) as error:
                failure = error
                continue
            if all(guard.holds({**traced.step.hints, **actual}) for guard in traced.step.guards):
                return traced
        raise failure or BatchError(f"The model cannot run on a batch of these sizes: {actual}.")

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
        hints: dict[str, int],
        actual: dict[str, int],
        varying: frozenset[str] = frozenset(),
        after: Session | None = None,
    ) -> Traced:
        sizes = after.sizes if after else SymbolicSizes(hints, actual)
        outsiders = partial(Outsiders, self.model, self.others, self.known, varying | self.known.varying)
        session = Session(self.model, sizes, outsiders, after)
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
            stack.enter_context(torch.set_grad_enabled(bool(self.trainable or self.form.differentiable)))
            recorder = stack.enter_context(session.recording("forward", self.model))
            batch = {key: self._batch_entry(session, key) for key in self.form.entries}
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
        form = self._settle_sizes(step, sizes)
        selecting.settle(step)
        return Traced(step, form, session)

    def _batch_entry(self, session: Session, key: str) -> Any:
        entry = self.form.entries[key]
        if not isinstance(entry, TensorSpec):
            return session.outsiders.in_batch(key, entry)
        value = session.recorder.example(entry).requires_grad_(key in self.form.differentiable)
        node = session.recorder.add_input(key, value, Input("batch", key))
        node.meta["trainable"] = node.meta["needs_gradient"] = value.requires_grad
        return value

    def _mixed_precision(self) -> Any:
        """Floating inputs keep their dtype, and are narrowed only where they meet bf16 weights."""
        narrow = any(info.compute_dtype == torch.bfloat16 for info in self.layout.parameters.values())
        specs = [entry for entry in self.form.entries.values() if isinstance(entry, TensorSpec)]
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

    def _settle_sizes(self, step: Step, sizes: SymbolicSizes) -> BatchForm:
        """Apply what the trace learnt about the symbols, such as that a width is fixed by a weight."""
        replacements = sizes.replacements()
        if step.results is None and (line := sizes.batch_size_fixed_at()):
            raise UnsupportedError(
                f"The model fixes the batch size (near {line}), "
                "so its loss cannot be completed over ranks. Use x.shape[0] rather than len(x) or "
                "int(...), and do not loop over samples in Python."
            )

        def settled(value: Any) -> Any:
            return map_sizes(value, lambda size: substitute(size, replacements))

        step.substitute(replacements)
        for function in step.functions():
            simplify(function)
        form = replace(self.form, entries={key: settled(entry) for key, entry in self.form.entries.items()})
        step.hints = dict(sizes.hints)
        step.guards = [Guard(settled(guard.size), guard.relation) for guard in sizes.guards()]
        step.guards = [guard for guard in step.guards if guard.size != 0]
        firsts = [symbol(name) for name in sizes.actual if is_batch_symbol(name)]
        step.batch_symbols = frozenset(str(size) for size in firsts if settled(size) == size)
        return form


def _explained(error: Exception) -> CaptureError:
    line = last_model_line(traceback.walk_tb(error.__traceback__))
    place = f" at {line}" if line else ""
    if isinstance(error, VALUE_DEPENDENT_ERRORS):
        return CaptureError(
            f"The model cannot be traced{place}: its control flow or a shape depends on a tensor's values "
            f"({str(error).splitlines()[0]}). Write that step with torch.where or a mask, not with .item(), "
            "`if tensor` or boolean indexing."
        )
    return CaptureError(
        f"The model cannot be traced{place}: {type(error).__name__}: {error}. "
        "Check that model(**batch) runs in eager PyTorch on this batch, and uses only torch operators."
    )
