"""Traces a model on one kind of batch."""

import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ruda_compile.capture import experts, huggingface
from ruda_compile.capture.blocks import Blocks, NotABlockError
from ruda_compile.capture.masks import whole_causal_masks
from ruda_compile.capture.repetition import Traced, trace_repeatably
from ruda_compile.capture.session import Session
from ruda_compile.capture.skeleton import repeated_blocks
from ruda_compile.capture.tasks import LossTask, Task
from ruda_compile.errors import BatchError, CaptureError, RudaError, UnsupportedError
from ruda_compile.ir.batch import BatchForm, is_row_symbol
from ruda_compile.ir.graph import TensorSpec, map_sizes
from ruda_compile.ir.layout import Layout
from ruda_compile.ir.simplify import simplify
from ruda_compile.ir.sizes import substitute, symbol, symbols_in
from ruda_compile.ir.step import Guard, Input, Step
from ruda_compile.quantization.layers import refuse_trained_parts
from ruda_compile.torch_private import (
    VALUE_DEPENDENT_ERRORS,
    intercepted_autograd_functions,
    own_buffers,
    own_parameters,
    plain_transformer_layers,
)
from ruda_compile.tracing.intercepts import Intercepts
from ruda_compile.tracing.recorder import ForeignTensorError, Recorder
from ruda_compile.tracing.shapes import GENERIC_SIZE, SymbolicSizes
from ruda_compile.tracing.source import is_library, last_model_line


def capture(
    model: nn.Module,
    layout: Layout,
    batch: Mapping[str, Any],
    trainable: frozenset[str],
    task: Task | None = None,
) -> tuple[Step, BatchForm]:
    """The graph of `task`, by default the model's loss, and the form of the batches that it holds for.

    `model` is a weightless copy, and is left as it was. With nothing `trainable`, it runs under `no_grad`.
    """
    refuse_trained_parts(model, trainable)
    form, found = BatchForm.of(batch)
    actual = {name: size or 2 for name, size in found.items()}
    hints = {name: max(size, 2) for name, size in actual.items()}
    failure: RudaError | None = None
    # The true number of rows might equal a width by chance, so a generic one is tried first.
    for attempt in ({**hints, "batch": GENERIC_SIZE}, hints):
        try:
            step, settled, session = _Capture(
                model, layout, form, trainable, task or LossTask(), attempt, actual
            ).run()
        except (CaptureError, UnsupportedError) as error:
            failure = error
            continue
        if all(guard.holds({**step.hints, **actual}) for guard in step.guards):
            _warn_of_branches_on_rows(step, session.sizes)
            return step, settled
    raise failure or BatchError(f"The model cannot run on a batch of these sizes: {found}.")


def _warn_of_branches_on_rows(step: Step, sizes: SymbolicSizes) -> None:
    """Most only choose between equal ways, so this is no refusal."""
    for guard, line in sizes.branches if step.results is None else ():
        names = symbols_in(guard.size)
        if len(names) == 1 and names <= step.row_symbols:
            counts = (2**power + odd for power in range(24) for odd in (0, 1))
            if not all(guard.holds(dict.fromkeys(names, count)) for count in counts):
                warnings.warn(
                    f"The model branches on the number of rows at {line}. Each rank and micro-batch takes "
                    "the branch for its own rows, so the branches must give the same result.",
                    stacklevel=2,
                )


class _Capture:
    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        form: BatchForm,
        trainable: frozenset[str],
        task: Task,
        hints: dict[str, int],
        actual: dict[str, int],
    ) -> None:
        self.model, self.layout, self.form, self.trainable = model, layout, form, trainable
        self.task, self.hints, self.actual = task, hints, actual
        self.blocks = repeated_blocks(model)

    def run(self) -> Traced:
        while True:
            try:
                return trace_repeatably(self.model, self._trace, self._has_own_code())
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

    def _has_own_code(self) -> bool:
        """The libraries keep no state in globals, and so need not pay for a second trace."""
        if not isinstance(self.task, LossTask):
            return False
        parts = [*map(type, self.model.modules()), *filter(None, [self.task.objective])]
        return not all(is_library(getattr(part, "__module__", None)) for part in parts)

    def _trace(self) -> Traced:
        sizes = SymbolicSizes(self.hints, self.actual)
        session = Session(self.model, sizes)
        with ExitStack() as stack:
            stack.enter_context(huggingface.traceable(self.model))
            stack.enter_context(plain_transformer_layers())
            stack.enter_context(self._standing_in(session))
            stack.enter_context(torch.set_grad_enabled(bool(self.trainable)))
            recorder = stack.enter_context(session.recording("forward", self.model))
            batch = {key: self._batch_entry(recorder, key) for key in self.form.entries}
            parameters, buffers = stack.enter_context(self._fake_state(recorder))
            session.buffers = list(buffers.values())
            nodes = {name: recorder.node_of(value) for name, value in (*parameters.items(), *buffers.items())}
            with (
                sizes.watching_branches(huggingface.shortcuts()),
                intercepted_autograd_functions(session.apply_autograd_function),
                self._mixed_precision(),
                whole_causal_masks(batch),
                Intercepts(),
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
        return Traced(step, self._settle_sizes(step, sizes), session)

    def _batch_entry(self, recorder: Recorder, key: str) -> Any:
        entry = self.form.entries[key]
        if isinstance(entry, TensorSpec):
            entry = recorder.example(entry)
            recorder.add_input(key, entry, Input("batch", key))
        return entry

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
                stack.enter_context(mock.patch.object(module, method, wrapper))
            yield

    @contextmanager
    def _fake_state(self, recorder: Recorder) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor]]]:
        """Put a placeholder in the place of each parameter and buffer."""
        real_parameters, real_buffers = dict(self.model.named_parameters()), dict(self.model.named_buffers())
        parameters, buffers = {}, {}
        for name, info in self.layout.parameters.items():
            parameters[name] = recorder.example(info.spec).requires_grad_(name in self.trainable)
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
                    stack.enter_context(mock.patch.dict(table, swapped))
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
        if step.results is None and (line := sizes.rows_fixed_at()):
            raise UnsupportedError(
                f"The model fixes the number of rows (near {line}), "
                "so its loss cannot be completed over ranks. Use x.shape[0] rather than len(x) or "
                "int(...), and do not loop over rows in Python."
            )

        def settled(value: Any) -> Any:
            return map_sizes(value, lambda size: substitute(size, replacements))

        step.substitute(replacements)
        for function in step.functions():
            simplify(function)
        form = BatchForm({key: settled(entry) for key, entry in self.form.entries.items()})
        step.hints = dict(sizes.hints)
        step.guards = [Guard(settled(guard.size), guard.relation) for guard in sizes.guards()]
        step.guards = [guard for guard in step.guards if guard.size != 0]
        firsts = [symbol(name) for name in self.actual if is_row_symbol(name)]
        step.row_symbols = frozenset(str(size) for size in firsts if settled(size) == size)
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
