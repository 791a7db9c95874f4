"""Refuses a model whose forward changes from call to call, since a graph cannot."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ruda_compile.analysis.equality import are_same
from ruda_compile.capture.blocks import NotABlockError
from ruda_compile.capture.guards import is_same
from ruda_compile.capture.numbers import is_number
from ruda_compile.capture.outside import Knowledge
from ruda_compile.capture.python_state import Change, Snapshot, as_number, watching_draws
from ruda_compile.capture.session import Session
from ruda_compile.capture.slots import PLAIN, Walk
from ruda_compile.errors import CaptureError
from ruda_compile.ir.batch import BatchForm
from ruda_compile.ir.step import Step
from ruda_compile.support.patches import replaced_items
from ruda_compile.support.torch_private import FakeTensor, forward_hook_tables, pytree
from ruda_compile.tracing.recorder import ForeignTensorError

# Another thread may draw from a global generator while one trace runs, but hardly during each of these.
_TRACES_THAT_DRAW = 3


class Traced(NamedTuple):
    step: Step
    form: BatchForm
    session: Session


class Trace(Protocol):
    def __call__(self, varying: frozenset[str] = ..., after: Session | None = ...) -> Traced:
        """`varying` adds to the numbers that are followed. `after` accepts that trace's tensors."""


@dataclass
class Repetition:
    """`others` are the callables that run with the model."""

    model: nn.Module
    others: Mapping[str, Any]
    known: Knowledge
    trace: Trace

    def run(self) -> Traced:
        """The first trace, if all later ones would equal it. Python's state is left as it was."""
        walk = Walk(self.model, self.others, None)
        before = Snapshot(walk)
        try:
            first = self._without_draws(walk, before)
            changes = before.changes()
            self.known.written |= {(type(each.table.owner), each.key) for each in changes}
            carried = [each for each in changes if not _is_cache(each, first)]
            # The libraries keep no state where a walk cannot see it, and so need not pay for a second trace.
            if carried or (walk.own and first.step.results is None):
                unsettled = self._check_next_call(first, changes, carried)
                before.restore()
                self._check_side_effects(first, walk, carried, unsettled)
        finally:
            before.restore()
        return first

    def _without_draws(self, walk: Walk, before: Snapshot) -> Traced:
        for _ in range(_TRACES_THAT_DRAW):
            with watching_draws(walk) as drawn:
                first = self.trace()
            if not drawn:
                return first
            before.restore()
        raise CaptureError(
            f"The model draws from {drawn[-1]}, and a compiled step would keep one draw for ever. Draw with "
            "torch.rand instead, or draw outside the model and pass the number in the batch."
        )

    def _check_next_call(
        self, first: Traced, changes: Sequence[Change], carried: Sequence[Change]
    ) -> list[Change]:
        """Returns the numbers that every call changes, none of which reaches the loss."""

        def is_cache(tensor: Tensor) -> bool:
            return any(
                _is_cache(each, first) for each in changes if any(own is tensor for own in _leaves(each.new))
            )

        middle = Snapshot(Walk(self.model, self.others, None))
        repeats = _repeats(first.step, self.trace, is_cache)
        if repeats is None:
            middle.restore()
            self.trace(after=first.session)
        elif not repeats:
            raise _keeps_state(carried[0].label if carried else None)
        unsettled = [each for each in middle.changes() if not _is_settled(each)]
        counters = [each for each in unsettled if is_number(each.old) and is_number(as_number(each.new))]
        if others := [each for each in unsettled if all(each is not counter for counter in counters)]:
            raise CaptureError(
                f"The model changes {_named(others[0].label)} on each call, and a compiled step runs no "
                "Python, so that would happen only once. Keep such state in a buffer (register_buffer), or "
                "return it and read it with program.infer."
            )
        if counters:
            self._check_unread(counters, first.session if repeats is None else None)
        return counters

    def _check_unread(self, counters: Sequence[Change], after: Session | None) -> None:
        """A counter may pass a threshold long after the second call."""
        places = {(id(each.table.container), each.key): each.label for each in counters}
        slots = Walk(self.model, self.others, self.known.reads).slots
        labels = {
            slot.label: places[place]
            for slot in slots
            if (place := (id(slots[slot.parent].value), 0 if slot.key == "cell_contents" else slot.key))
            in places
        }
        # A class's attributes have no lasting container.
        labels |= {each.label: each.label for each in counters if isinstance(each.table.owner, type)}
        try:
            used = self.trace(frozenset(labels), after).session.outsiders.used() & labels.keys()
        except Exception as error:
            raise _keeps_state(counters[0].label) from error
        if used:
            raise _keeps_state(labels[min(used)])

    def _check_side_effects(
        self, first: Traced, walk: Walk, carried: Sequence[Change], counters: Sequence[Change]
    ) -> None:
        read = Walk(self.model, self.others, self.known.reads)
        for slot in read.slots if "next" in read.names else ():
            if isinstance(slot.value, Iterator):
                raise _keeps_state(slot.label)
        kept = [each for each in carried if any(isinstance(leaf, FakeTensor) for leaf in _leaves(each.new))]
        lost = [
            each
            for each in (*kept, *counters)
            if not isinstance(each.table.owner, nn.Module) or each.key in walk.names
        ]
        if not lost:
            return
        for name, hook, keys in _own_hooks(self.model, walk):
            with (
                ExitStack() as stack,
                suppress(LookupError, AttributeError, TypeError, ValueError, RuntimeError),
            ):
                stack.callback((untouched := Snapshot(walk)).restore)
                for table, key in keys:
                    stack.enter_context(replaced_items(table, {key: lambda *_, **__: None}))
                idle = are_same(first.step, self.trace().step)
                if idle and {each.label for each in lost} - {each.label for each in untouched.changes()}:
                    raise CaptureError(
                        f"The hook {getattr(hook, '__qualname__', hook)} on {name or 'the model'} only "
                        "records values, and a compiled step runs no Python, so it would never run. Remove "
                        "it, and read what you need with program.infer."
                    )
        warnings.warn(
            f"The forward sets {_named(lost[0].label)}. A compiled step runs no Python, so outside the "
            "forward it keeps its present value. The loss is not affected.",
            stacklevel=1,
        )


def _repeats(first: Step, trace: Trace, is_cache: Callable[[Tensor], bool]) -> bool | None:
    """None if the second call reads a table that the first has cached: the graphs then differ."""
    try:
        return are_same(first, trace().step)
    except (ForeignTensorError, NotABlockError) as error:
        cause = error.__cause__ if isinstance(error, NotABlockError) else error
        return None if isinstance(cause, ForeignTensorError) and is_cache(cause.tensor) else False


def _own_hooks(model: nn.Module, walk: Walk) -> Iterator[tuple[str, Any, list[tuple[Any, Any]]]]:
    """Each hook of the user's once: a module that has it, the hook, and all its places."""
    found: dict[Any, tuple[str, Any, list[tuple[Any, Any]]]] = {}
    for name, table in forward_hook_tables(model):
        for key, hook in table.items():
            function = getattr(hook, "func", hook)
            if walk.own.has(getattr(function, "__module__", None)):
                found.setdefault(getattr(function, "__code__", type(function)), (name, hook, []))[2].append(
                    (table, key)
                )
    return iter(found.values())


def _leaves(value: Any) -> list[Any]:
    return [as_number(leaf) for leaf in pytree.tree_leaves(value)]


def _is_cache(change: Change, first: Traced) -> bool:
    """Whether the change only adds tables that follow from sizes and constants."""
    earlier = _leaves(change.old)
    added = [leaf for leaf in _leaves(change.new) if not any(leaf is old for old in earlier)]
    return bool(added) and all(
        isinstance(leaf, Tensor) and first.session.is_cached(leaf, earlier, first.step) for leaf in added
    )


def _is_settled(change: Change) -> bool:
    """A tensor may be another. If a later call read the earlier one, its trace would have failed."""

    def alike(old: Any, new: Any) -> bool:
        if isinstance(old, torch.SymInt | torch.SymFloat):
            return str(old) == str(new)
        return is_same(old, new) if isinstance(old, (*PLAIN, frozenset)) else type(old) is type(new)

    olds, news = _leaves(change.old), _leaves(change.new)
    return len(olds) == len(news) and all(map(alike, olds, news))


def _named(label: str) -> str:
    return label if " " in label else f"its attribute {label}"


def _keeps_state(label: str | None) -> CaptureError:
    what = _named(label) if label else "something in Python, such as a global counter,"
    return CaptureError(
        f"The model changes {what} on each call, and its loss depends on it. Keep that value in a buffer "
        "(register_buffer), or set it from the training loop."
    )
