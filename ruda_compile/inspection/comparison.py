"""Compares a step's loss and gradients with eager PyTorch's."""

import copy
import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ruda_compile.capture.python_state import tensors_with_graphs
from ruda_compile.inspection.reference import Outcome

TOLERANCE = 1e-4
# Some true gradients are zero, so none is measured against less than this share of the model's largest.
_SMALLEST_SCALE = 1e-3


class Comparison(NamedTuple):
    """Errors relative to the eager value; infinite for a NaN, or for a gradient that only one side has."""

    loss_error: float
    gradient_errors: dict[str, float]

    def differing(self, tolerance: float = TOLERANCE) -> list[str]:
        return [name for name, error in self.gradient_errors.items() if error > tolerance]

    def matches(self, tolerance: float = TOLERANCE) -> bool:
        return self.loss_error <= tolerance and not self.differing(tolerance)


def eager_outcome(model: nn.Module, batch: Mapping[str, Any]) -> Outcome:
    """The model's own loss and autograd's gradients. `.grad`, buffers and batch are left as they are."""
    parameters = dict(model.named_parameters())
    stand_ins = {id(tensor): stand_in for tensor, stand_in in tensors_with_graphs(model)}
    model = copy.deepcopy(model, stand_ins | {id(value): value for value in parameters.values()})
    with torch.enable_grad():
        output = model(**copy.deepcopy(batch))
    loss = output["loss"] if isinstance(output, Mapping) else getattr(output, "loss", output)
    loss = (loss[0] if isinstance(loss, tuple | list) else loss).reshape(())
    # Not `autograd.grad`: an autograd function may add to `.grad` itself, as Reformer's does.
    with ExitStack() as restoring:
        for own in parameters.values():
            restoring.callback(setattr, own, "grad", own.grad)
            own.grad = None
        if loss.requires_grad:
            loss.backward()
        return Outcome(loss.detach(), {name: own.grad for name, own in parameters.items()})


def compare(actual: Outcome, expected: Outcome) -> Comparison:
    floor = _SMALLEST_SCALE * max(map(_largest, expected.gradients.values()), default=0)
    errors = {
        name: _error(actual.gradients[name], gradient, floor) for name, gradient in expected.gradients.items()
    }
    return Comparison(_error(actual.loss, expected.loss, _SMALLEST_SCALE), errors)


def _largest(values: Tensor | None) -> float:
    return float(values.abs().max()) if values is not None and values.numel() else 0.0


def _error(actual: Tensor | None, expected: Tensor | None, floor: float) -> float:
    if actual is None or expected is None:
        return 0.0 if actual is expected else math.inf
    gap, scale = _largest(actual.cpu() - expected), max(_largest(expected), floor)
    return 0.0 if gap == 0 else gap / scale if math.isfinite(gap) and scale else math.inf
