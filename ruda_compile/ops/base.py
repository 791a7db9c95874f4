"""`Op`, a semantic operator with a reference implementation, a shape rule and a gradient."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

# Set while a graph is being recorded; it then stands in for every operator's reference implementation.
recording: ContextVar[Callable[["Op", tuple[Any, ...]], Any] | None] = ContextVar("recording", default=None)


class Op:
    """An operator that stays whole in graphs. Arguments are positional.

    `reference` is plain PyTorch, and is what every kernel for the operator is tested against.
    `shape_rule(*args)` returns empty tensors like the results.
    `gradient_rule(args, results, *gradients)` returns `{argument position: gradient}`.
    A `composite` operator is whole only for the early passes; autodiff replaces it by its reference
    implementation.
    """

    def __init__(
        self, reference: Callable[..., Any], has_effect: bool = False, composite: bool = False
    ) -> None:
        self.reference = reference
        self.composite = composite
        self.has_effect = has_effect
        self.shape_rule = reference
        self.gradient_rule: Callable[..., dict[int, Any]] | None = None
        self.__name__ = reference.__name__
        self.__module__ = "ruda"
        self.__doc__ = reference.__doc__

    def shape(self, rule: Callable[..., Any]) -> None:
        self.shape_rule = rule

    def gradient(self, rule: Callable[..., dict[int, Any]]) -> None:
        self.gradient_rule = rule

    def __call__(self, *args: Any) -> Any:
        record = recording.get()
        return self.reference(*args) if record is None else record(self, args)

    def __repr__(self) -> str:
        return f"ruda.{self.__name__}"


class OwnFunction(Op):
    """A call of a `torch.autograd.Function` of the model's."""


def composite(reference: Callable[..., Any]) -> Op:
    return Op(reference, composite=True)


def effect(reference: Callable[..., Any]) -> Op:
    """An operator that must run even when nothing reads its result."""
    return Op(reference, has_effect=True)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums and losses are computed in."""
    return torch.promote_types(dtype, torch.float32)
