"""Checks of values that only the device knows. They record a fault and go on, so the host never waits."""

from typing import Any

import torch
from torch import Tensor

from ruda_compile.errors import BatchError
from ruda_compile.ops.base import Op, effect


def fault_text(what: str, low: int | None, high: int | None) -> str:
    if low is None:
        return f"The model computes 0 as {what}."
    return f"The model computes a value outside {low} to {high} as {what}."


@effect
def record_fault(found: Tensor, what: str, low: int | None, high: int | None) -> None:
    """Raises `BatchError` if the boolean scalar `found` is true. A program does so after its forward."""
    if found:
        raise BatchError(fault_text(what, low, high))


@record_fault.shape
def _(*_: object) -> None:
    return None


@effect
def record_reach(parameters: Tensor, *masks: Tensor) -> None:
    """Eager reads each of `parameters`, which are places among the sorted names, if its mask is not all 0."""


def _checked(values: Tensor, what: str, low: int | None, high: int | None, ignored: int | None) -> Tensor:
    """`values` must lie in [low, high] or equal `ignored`; with no bounds, they must not be 0.

    The result has harmless values in place of those that do not.
    """
    wide: Any = values if values.is_floating_point() else values.long()
    good = wide != 0 if low is None else (wide >= low) & (wide <= high)
    good = good if ignored is None else good | (wide == ignored)
    record_fault((~good).any(), what, low, high)
    return torch.where(good, values, torch.full([], int(low is None), dtype=values.dtype))


_checked.__name__ = "checked"
checked = Op(_checked, has_effect=True, composite=True)


@checked.shape
def _(values: Tensor, *_: object) -> Tensor:
    return values.new_empty(values.shape)
