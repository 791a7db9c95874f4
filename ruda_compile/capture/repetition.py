"""Refuses a model whose second call would not do what its first did, as a graph always does."""

import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ruda_compile import ops
from ruda_compile.capture import python_state
from ruda_compile.capture.blocks import NotABlockError
from ruda_compile.capture.session import Session
from ruda_compile.errors import CaptureError
from ruda_compile.ir.batch import BatchForm
from ruda_compile.ir.graph import arguments
from ruda_compile.ir.listing import list_step
from ruda_compile.ir.step import Step
from ruda_compile.tracing.recorder import ForeignTensorError

_DRAWS = "The model draws from Python's or NumPy's random generator"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # of an object that an autograd function is given


class Traced(NamedTuple):
    step: Step
    form: BatchForm
    session: Session


def trace_repeatably(model: nn.Module, trace: Callable[[], Traced], always_twice: bool) -> Traced:
    """A second trace is compared if the first changed the model's attributes or drew a number in Python.

    `always_twice` also finds state that lies elsewhere, such as a global counter.
    """
    with python_state.restored(model):
        before, generators = python_state.attributes(model), python_state.generator_states()
        first = trace()
        after, drew = python_state.attributes(model), generators != python_state.generator_states()

        def is_cache(leaf: Any) -> bool:
            holders = (name for name, leaves in after.items() if any(own is leaf for own in leaves))
            earlier = before.get(next(holders, ""), [])
            return isinstance(leaf, Tensor) and first.session.is_cached(leaf, earlier, first.step)

        changed = python_state.changed(before, after)
        carried = [name for name in changed if not after[name] or not all(map(is_cache, after[name]))]
        if (carried or drew or always_twice) and not _repeats(first.step, trace, is_cache):
            raise CaptureError(_difference(carried, drew))
    if drew:
        warnings.warn(
            f"{_DRAWS}. A compiled step keeps the path that one draw took, so draw with torch.rand if the "
            "result matters.",
            stacklevel=2,
        )
    return first


def _repeats(first: Step, trace: Callable[[], Traced], is_cache: Callable[[Any], bool]) -> bool:
    try:
        second = trace().step
    except (ForeignTensorError, NotABlockError) as error:
        cause = error.__cause__ if isinstance(error, NotABlockError) else error
        return isinstance(cause, ForeignTensorError) and is_cache(cause.tensor)
    listings = {_ADDRESS.sub("", list_step(step)) for step in (first, second)}
    return len(listings) == 1 and all(
        ours.is_meta or torch.allclose(ours, theirs, 0, 0, equal_nan=True)
        for ours, theirs in zip(_constants(first), _constants(second), strict=True)
    )


def _constants(step: Step) -> list[Tensor]:
    nodes = (node for function in step.functions() for node in function.graph.nodes)
    return [arguments(node)[0].tensor for node in nodes if node.target is ops.constant]


def _difference(carried: list[str], drew: bool) -> str:
    if drew:
        return f"{_DRAWS}, and its loss depends on the result. Draw with torch.rand instead."
    what = f"its attribute {carried[0]}" if carried else "something in Python, such as a global counter,"
    return (
        f"The model changes {what} on each call, and its loss depends on it. Keep that value in a buffer "
        "(register_buffer)."
    )
