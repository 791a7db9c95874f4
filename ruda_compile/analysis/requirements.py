"""The valid range of each operator's indices, which generated kernels do not check."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ruda_compile import ops
from ruda_compile.analysis.lookups import is_mask, lookups
from ruda_compile.ops.ctc import ctc

aten = torch.ops.aten

INDEX = "an index"


class Requirement(NamedTuple):
    """`values` must lie in [low, high] or equal `ignored`; with no bounds, they must not be 0."""

    values: Any
    what: str
    low: Any = None
    high: Any = None
    ignored: int | None = None


def requirements(
    kind: Any, args: Sequence[Any], kwargs: Mapping[str, Any], spec: Callable[[Any], Any]
) -> list[Requirement]:
    """For a call of an `Op`, or of any overload of an ATen operator. `spec` gives `shape` and `dtype`."""
    if kind is ops.checked:
        return [Requirement(*args)]
    if kind is ops.cross_entropy:
        return [Requirement(args[1], "a class of the loss", 0, spec(args[0]).shape[1] - 1, args[2])]
    if kind is ops.routed_experts:
        # In transformers, the id after the last stands for no expert.
        experts = args[1].boundaries[-1]
        return [Requirement(args[4], "an expert", 0, experts - 1, experts)]
    if kind is ctc:
        limits = spec(args[0]).shape[0], spec(args[1]).shape[-1]
        return [
            Requirement(own, "a length of CTC", 0, most) for own, most in zip(args[2:4], limits, strict=True)
        ]
    if kind is aten.binary_cross_entropy:
        return [Requirement(values, "a probability", 0, 1) for values in args[:2]]
    if kind in (aten.floor_divide, aten.remainder, aten.fmod) or kwargs.get("rounding_mode"):
        tensors = [arg for arg in args[:2] if isinstance(arg, fx.Node | Tensor)]
        real = isinstance(args[0], float) or any(spec(arg).dtype.is_floating_point for arg in tensors)
        divides = not real and isinstance(args[1], fx.Node | Tensor)
        return [Requirement(args[1], "an integer divisor")] if divides else []
    found = []
    for index, dims, wraps in lookups(kind, args, spec):
        size = math.prod(spec(args[0]).shape[dim] for dim in dims)
        if not is_mask(spec(index)):
            found.append(Requirement(index, INDEX, -size if wraps else 0, size - 1))
    return found
