"""Turns changing Python numbers, and tensors from outside the model, into graph inputs."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx, nn

from ruda_compile.capture.attributes import recording_reads
from ruda_compile.capture.guards import Guards, in_batch
from ruda_compile.capture.numbers import Formula, MeetingTensors, Varying, following, is_number, lifted
from ruda_compile.capture.own_code import mentions
from ruda_compile.capture.slots import Reads, Walk, assign
from ruda_compile.errors import CaptureError
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ir.step import Input
from ruda_compile.support.torch_private import has_own_dispatch, real_tensors
from ruda_compile.tracing.recorder import Recorder, outside_tensors
from ruda_compile.tracing.source import model_line


@dataclass
class Knowledge:
    """What the traces of one model have shown so far.

    `varying` has the labels of the numbers that were seen to change, and `written` the attributes that the
    forward sets. `left_behind` names the memory of the trained parameters of the model that was compiled.
    """

    reads: Reads = field(default_factory=dict)
    varying: set[str] = field(default_factory=set)
    written: set[tuple[type, str]] = field(default_factory=set)
    left_behind: Mapping[Any, str] = field(default_factory=WeakKeyDictionary)
    # Whether the model has needed the number and sizes of its images as constants.
    fixes_media: bool = False

    @contextmanager
    def noting_reads(self) -> Iterator[None]:
        with recording_reads(type) as reads:
            yield
        for kind, names in reads.items():
            self.reads.setdefault(kind, set()).update(names)


@dataclass(eq=False)
class Source:
    """What feeds one of the graph's outside inputs. `nodes` are its placeholders, in each function."""

    spec: TensorSpec
    tensor: Tensor | None = None
    number: Varying | None = None
    # The node of the host graph that computes it for each batch.
    host: fx.Node | None = None
    nodes: list[fx.Node] = field(default_factory=list)


class Outsiders:
    """Of one trace. `current` gives the recorder of the function that is being traced."""

    def __init__(
        self,
        model: nn.Module,
        others: Mapping[str, Any],
        known: Knowledge,
        varying: frozenset[str],
        current: Callable[[], Recorder],
    ) -> None:
        self._model, self._others, self._known, self._current = model, others, known, current
        self.varying = varying
        self._sources: dict[Any, Source] = {}
        self._fakes: dict[tuple[Recorder, Source], Tensor] = {}
        self._conditions: dict[str, tuple[Formula, Any]] = {}
        self._followed: set[str] = set()
        self.baked: dict[int, Tensor] = {}
        # Code that runs again when the backward is traced, and what it is given.
        self.run_later: list[Any] = []

    def in_batch(self, key: str, value: Any) -> Any:
        varies = is_number(value) and in_batch(key) in self.varying
        return Varying.named(in_batch(key), value) if varies else value

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(outside_tensors.reset, outside_tensors.set(self))
            if self.varying:
                self._stand_in_for_numbers(stack)
                stack.enter_context(following(self))
                stack.enter_context(MeetingTensors())
            yield
            if self.run_later:
                self._fix_what_runs_later()

    def require(self, formula: Formula, outcome: Any) -> None:
        self._conditions[formula.text] = formula, outcome

    def used(self) -> set[str]:
        """The labels of the varying numbers that reached the graph or a branch."""
        formulas = [formula for formula, _ in self._conditions.values()]
        formulas += [source.number.formula for source in self._sources.values() if source.number is not None]
        return {label for formula in formulas for label in formula.labels}

    def number(self, number: Varying, dtype: torch.dtype) -> Tensor | None:
        if not self._current().is_recording:
            return None
        source = Source(TensorSpec((), dtype), number=number)
        return self.fake(self._sources.setdefault((number.formula.text, dtype), source))

    def tensor(self, recorder: Recorder, tensor: Tensor) -> Tensor | None:
        """The input that stands for a real tensor. None where `recorder` has to take its present values."""
        self._refuse_stale(tensor)
        if recorder is not self._current() or tensor.is_meta:
            self.bake(tensor)
            return None
        return self.fake(self._source_of(tensor))

    def fed(self, name: str, spec: TensorSpec, made_by: fx.Node) -> Tensor:
        return self.fake(self._sources.setdefault(name, Source(spec, host=made_by)))

    def inputs_like(self, sources: Sequence[Source], counterparts: Mapping[int, Tensor]) -> list[Tensor]:
        """For a block that shares another's trace, but has its own tensors in place of the other's."""
        self.baked |= {id(own): own for key, own in counterparts.items() if key in self.baked}
        return [
            self.fake(
                self._source_of(counterparts[id(each.tensor)]) if id(each.tensor) in counterparts else each
            )
            for each in sources
        ]

    def _source_of(self, tensor: Tensor) -> Source:
        return self._sources.setdefault(
            id(tensor), Source(TensorSpec(tuple(tensor.shape), tensor.dtype), tensor)
        )

    def fake(self, source: Source) -> Tensor:
        recorder = self._current()
        if (recorder, source) not in self._fakes:
            fake = self._fakes[recorder, source] = recorder.example(source.spec)
            source.nodes.append(node := recorder.add_input("outside", fake, Input("outside")))
            node.meta.update(source.host.meta if source.host else {}, outside=source)
        return self._fakes[recorder, source]

    def value_of(self, node: fx.Node) -> Tensor | fx.Node | None:
        """The present value of an outside input, on which the model may then branch, or its host node."""
        source = node.meta["outside"]
        if source.host is not None or (isinstance(source.tensor, nn.Parameter) and source.tensor.dim() > 1):
            return source.host
        if source.tensor is None:
            return torch.tensor(source.number.fixed(), dtype=source.spec.dtype)
        return self.bake(source.tensor).detach().cpu()

    def bake(self, tensor: Tensor) -> Tensor:
        self._refuse_stale(tensor)
        if not tensor.is_meta:
            self.baked[id(tensor)] = tensor
        return tensor

    def guards(self, walk: Walk) -> Guards:
        """Also names the graph's outside inputs. `walk` is of the model as it was before the trace."""
        holders: dict[int, list[int]] = {}
        for index, slot in enumerate(walk.slots):
            if isinstance(slot.value, Tensor):
                holders.setdefault(id(slot.value), []).append(index)
        found: dict[str, Any] = {"formulas": {}, "tensors": {}, "strays": {}}
        for position, source in enumerate(self._sources.values()):
            if source.host is not None:
                name = str(source.host.args[0])
            elif source.number is not None:
                name = f"{source.number.formula.text} as {source.spec.dtype}"
                found["formulas"][name] = source.number.formula, source.spec.dtype
            elif indices := holders.get(id(source.tensor)):
                found["tensors"][name := walk.slots[indices[0]].label] = indices
            else:
                found["strays"][name := f"outside tensor {position}"] = source.tensor
            for node in source.nodes:
                node.meta.update(
                    input=Input("outside", name), weights=isinstance(source.tensor, nn.Parameter)
                )
                del node.meta["outside"]
        labels = {slot.label: index for index, slot in enumerate(walk.slots) if is_number(slot.value)}
        varying = {label: labels[label] for label in self._followed if label in labels}
        guards = Guards(
            walk.slots, varying, [*self._conditions.values()], baked=[*self.baked.values()], **found
        )
        if lost := guards.used & (self._followed - varying.keys()):
            raise CaptureError(f"{min(lost)} cannot be followed from step to step. Pass it in the batch.")
        return guards

    def _stand_in_for_numbers(self, stack: ExitStack) -> None:
        walk = Walk(self._model, self._others, self._known.reads)
        values = [slot.value for slot in walk.slots]

        def put_back(index: int, stand_in: Any) -> None:
            slot = walk.slots[index]
            holder = values[slot.parent]
            now = stand_in if isinstance(holder, tuple) else slot.get(holder, slot.key)
            # What the forward has written there has to be seen.
            written = now.value if type(now) is Varying else now
            assign(walk.slots, values, index, slot.value if now is stand_in else written)

        for index, slot in enumerate(walk.slots):
            if is_number(slot.value) and slot.label in self.varying and slot.is_assignable:
                stand_in: Any = Varying.named(slot.label, slot.value)
                self._followed.add(slot.label)
            elif getattr(slot.value, "__self__", None) is math and slot.label.startswith("the global"):
                stand_in = lifted(slot.value)
            else:
                continue
            assign(walk.slots, values, index, stand_in)
            stack.callback(put_back, index, stand_in)
        # float() and int() would have to return the number itself.
        for name in ("float", "int"):
            users = [(own.__globals__, mentions(own.__code__)) for own in walk.functions]
            tables = {
                id(table): table for table, found in users if name in found.called and name not in table
            }
            for table, found in users:
                if name in found.globals - found.called:
                    tables.pop(id(table), None)
            for table in tables.values():
                table[name] = lifted(getattr(builtins, name))
                stack.callback(table.pop, name)

    def _fix_what_runs_later(self) -> None:
        roots = {f"later {index}": each for index, each in enumerate(self.run_later)}
        for slot in Walk(nn.Module(), roots, self._known.reads).slots:
            if type(slot.value) is Varying:
                slot.value.fixed()
            elif isinstance(slot.value, Tensor) and not has_own_dispatch(slot.value):
                self.baked[id(slot.value)] = slot.value

    def _refuse_stale(self, tensor: Tensor) -> None:
        if has_own_dispatch(tensor):
            raise CaptureError(
                f"The model reads a {type(tensor).__name__} from outside itself at {model_line()}. Make that "
                "tensor a parameter or a buffer of the model, or read a plain copy of it."
            )
        with real_tensors():
            name = self._known.left_behind.get(tensor.untyped_storage())
        if name is not None:
            raise CaptureError(
                f"At {model_line()}, the step reads {name} of the model that was compiled, whose values "
                "training leaves behind. Read it from the model that the forward or the objective is given. "
                "For a frozen reference, use a copy.deepcopy of the model."
            )
