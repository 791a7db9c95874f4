"""Traces rows that are selected by values computed from weights, as in a loop over experts.

Their number is a symbol, and work that is skipped when there are none is always traced. `capture.selections`
then checks that skipping changes nothing, and runs the rows at full size under their mask.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ruda_compile import ops
from ruda_compile.analysis.bounds import BoundsFinder
from ruda_compile.analysis.selections import Numbering, choices_of, zero_with
from ruda_compile.analysis.sharding_rules import kind_of
from ruda_compile.errors import CaptureError, RudaError
from ruda_compile.ir.graph import add_node, ancestors, symbols_of
from ruda_compile.ir.sizes import symbol, symbols_in
from ruda_compile.ir.specs import arguments, spec_of
from ruda_compile.ir.step import Guard, Step, is_parameter
from ruda_compile.ops.selections import SELECTED, coordinate, skips_when_empty
from ruda_compile.support.torch_private import FakeTensor
from ruda_compile.tracing.lookahead import only_tests_for_zero, truth_that_does_not_raise
from ruda_compile.tracing.recorder import Recorder
from ruda_compile.tracing.shapes import GENERIC_SIZE
from ruda_compile.tracing.source import last_model_line, model_line

aten = torch.ops.aten

# While it is set, a trace takes every selection to be empty.
skipping: ContextVar[bool] = ContextVar("skipping", default=False)


def depends_on_values(place: str, cause: str) -> CaptureError:
    return CaptureError(
        f"The model cannot be traced at {place}: its control flow or a shape depends on a tensor's values "
        f"that follow from the weights, and {cause}. Write that step with torch.where or a mask."
    )


def selections_in(value: Any) -> set[str]:
    """The symbols in a spec or an argument list that count selected rows."""
    return {name for name in symbols_of(value) if name.startswith(SELECTED)}


class Selecting(TorchFunctionMode):
    def __init__(self, recorder: Callable[[], Recorder]) -> None:
        super().__init__()
        self._recorder, self._numbering = recorder, Numbering()
        self._found: dict[int, list[Tensor]] = {}
        self._branch_line = ""
        self._handlers: dict[Any, Callable[..., Any]] = {
            **dict.fromkeys((torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere), self._nonzero),
            **dict.fromkeys((torch.masked_select, Tensor.masked_select), self._masked_select),
            **dict.fromkeys((torch.unique, Tensor.unique), self._unique),
            torch.where: self._where,
            Tensor.__getitem__: self._get,
            Tensor.__setitem__: self._set,
            Tensor.__bool__: self._truth,
            Tensor.item: self._item,
            Tensor.__format__: self._format,
            Tensor.__len__: self._length,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self._handlers.get(func) if args and self._recorder().is_recording else None
        result = NotImplemented if handler is None else handler(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {})) if result is NotImplemented else result

    @contextmanager
    def active(self) -> Iterator["Selecting"]:
        try:
            with self:
                yield self
        except Exception as error:
            if not (self._branch_line or self._found) or isinstance(error, RudaError):
                raise
            line = last_model_line(traceback.walk_tb(error.__traceback__))
            cause = f"for some of those it raises {type(error).__name__}: {error}"
            raise depends_on_values(line or self._branch_line, cause) from error

    def settle(self, step: Step) -> None:
        """Drops the guards on the numbers of rows, and marks the selections that a branch found not empty."""
        coordinates = {
            str(node.args[1]): node
            for function in step.functions()
            for node in function.graph.find_nodes(op="call_function", target=coordinate)
        }
        for guard in [guard for guard in step.guards if selections_in(guard.size)]:
            step.guards.remove(guard)
            name = min(selections_in(guard.size))
            if name not in coordinates or skipping.get():
                continue
            node = coordinates[name]
            if not _holds_for_any_rows(guard, name):
                raise depends_on_values(node.meta["source"], "it reads how many rows they select")
            if not guard.holds({name: 0}):
                with node.graph.inserting_before(node):
                    add_node(node.graph, skips_when_empty, (node.args[0], False), None, like=node)
        step.hints = {name: size for name, size in step.hints.items() if not name.startswith(SELECTED)}

    def _is_learnt(self, tensor: Any) -> bool:
        if not isinstance(tensor, FakeTensor):
            return False
        sources = ancestors(self._recorder().node_of(tensor))
        return any(is_parameter(node) or node.meta.get("trainable") for node in sources)

    def _is_mask(self, index: Any) -> bool:
        return isinstance(index, Tensor) and index.dtype == torch.bool and self._is_learnt(index)

    def _coordinates(self, values: Tensor) -> tuple[Tensor, ...]:
        recorder, mask = self._recorder(), values if values.dtype == torch.bool else values != 0
        if (number := self._numbering.of(recorder.node_of(mask))) not in self._found:
            # Different sizes, so that torch never takes two selections for one.
            name, size = f"{SELECTED}{len(self._found)}", GENERIC_SIZE + 2 + len(self._found)
            recorder.sizes.add_symbol(name, 0 if skipping.get() else size, size, may_be_zero=True)
            count = recorder.sizes.symint(symbol(name))
            self._found[number] = [coordinate(mask, count, dim) for dim in range(mask.dim())]
        return tuple(own.clone() for own in self._found[number])

    def _note_skip(self, values: Tensor, are_ids: bool = False) -> None:
        self._branch_line = model_line()
        skips_when_empty(values, are_ids)

    def _every_position(self, values: Tensor, count: int, are_ids: bool = False) -> Tensor:
        self._note_skip(values, are_ids)
        return torch.arange(0 if skipping.get() else count)

    def _nonzero(self, values: Tensor, as_tuple: bool = False) -> Any:
        if not self._is_learnt(values) or not values.dim():
            return NotImplemented
        node = self._recorder().node_of(values)
        if values.dim() == 1 and not symbols_of(spec_of(node)):
            found: tuple[Tensor, ...] = (self._every_position(values, _possible(node)),)
        else:
            found = self._coordinates(values)
        return found if as_tuple else found[0].unsqueeze(1) if len(found) == 1 else torch.stack(found, 1)

    def _where(self, mask: Tensor, *others: Any, **named: Any) -> Any:
        return NotImplemented if others or named else self._nonzero(mask, as_tuple=True)

    def _unique(self, ids: Tensor, **options: Any) -> Any:
        choices = self._is_learnt(ids) and choices_of(self._recorder().node_of(ids))
        if not choices or options.get("dim") is not None or any(map(options.get, _UNIQUE_EXTRAS)):
            return NotImplemented
        return self._every_position(ids, choices[1], are_ids=True)

    def _masked_select(self, table: Tensor, mask: Tensor) -> Any:
        if not self._is_mask(mask):
            return NotImplemented
        table, mask = torch.broadcast_tensors(table, mask)
        return table[self._coordinates(mask)]

    def _by_coordinates(self, index: Any) -> tuple[Any, ...] | None:
        parts = index if isinstance(index, tuple) else (index,)
        if not any(map(self._is_mask, parts)):
            return None
        return tuple(
            own for part in parts for own in (self._coordinates(part) if self._is_mask(part) else [part])
        )

    def _get(self, table: Tensor, index: Any) -> Any:
        return NotImplemented if (found := self._by_coordinates(index)) is None else table[found]

    def _set(self, table: Tensor, index: Any, values: Any) -> Any:
        has_rows = isinstance(values, FakeTensor) and selections_in(self._recorder().sizes.spec(values))
        found = self._by_coordinates(index) if has_rows else None
        return NotImplemented if found is None else table.__setitem__(found, values)

    def _truth(self, condition: Tensor) -> Any:
        """For `mask.any()`, `mask.sum() > 0` and their opposites. An assertion is left to the device."""
        if not self._is_learnt(condition):
            return NotImplemented
        if (expected := truth_that_does_not_raise()) is not None:
            ops.checked(condition.bool() == expected, "the condition of an assertion", None, None, None)
            return expected
        for has_some, truth in ((condition, True), (~condition.bool(), False)):
            sources = zero_with(self._recorder().node_of(has_some))
            if any(kind_of(own) in (aten.any, aten.sum) for own in sources):
                self._note_skip(has_some)
                return truth != skipping.get()
        return NotImplemented

    def _item(self, value: Tensor) -> Any:
        return self._truth(value) if value.dtype == torch.bool else NotImplemented

    def _format(self, value: Tensor, form: str) -> Any:
        """For the name of an expert."""
        is_number = self._branch_line and not value.dim() and value.dtype == torch.int64
        return format(value.item(), form) if is_number and not self._is_learnt(value) else NotImplemented

    def _length(self, rows: Tensor) -> Any:
        """`len` has to be a plain number, which will do if it is only compared with 0."""
        if not isinstance(rows, FakeTensor) or not rows.dim():
            return NotImplemented
        if not selections_in(self._recorder().sizes.size(rows.shape[0])) or not only_tests_for_zero():
            return NotImplemented
        self._branch_line = model_line()
        self._recorder().sizes.require_non_negative(self._recorder().sizes.size(rows.shape[0]) - 1)
        return int(not skipping.get())


_UNIQUE_EXTRAS = ("return_inverse", "return_counts")


def _holds_for_any_rows(guard: Guard, name: str) -> bool:
    if symbols_in(guard.size) != {name} or guard.relation == "==":
        return False
    return (
        guard.holds({name: 1})
        and guard.holds({name: 2**31})
        and (guard.relation == ">=" or not guard.holds({name: 0}))
    )


def _possible(counts: fx.Node) -> int:
    """How many of the first entries can be other than zero. `one_hot` may have classes that none chooses."""
    size, base = int(str(spec_of(counts).numel)), zero_with(counts)[-1]
    ids, classes = arguments(base) if kind_of(base) is aten.eq else (None, None)
    if isinstance(classes, fx.Node) and kind_of(classes) is aten.arange and classes.args == (size,):
        largest = BoundsFinder(None).of(ids).high
        return min(size, largest + 1) if isinstance(largest, int) else size
    return size
