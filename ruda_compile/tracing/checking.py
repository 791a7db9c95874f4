"""Checks indices inside a model's own autograd functions, which no pass can look into."""

from typing import Any

import torch
from torch import Tensor

from ruda_compile import ops
from ruda_compile.analysis.requirements import requirements
from ruda_compile.ops.base import OwnFunction
from ruda_compile.support.torch_private import TorchDispatchMode, pytree

aten = torch.ops.aten


def with_checks(function: OwnFunction, place: str) -> OwnFunction:
    """`function`, with `ops.checked` on every operand that its forward could raise on."""

    def autograd_function(*args: Any) -> Any:
        with _Checking(place):
            return function.reference(*args)

    checking = OwnFunction(autograd_function, composite=True)
    checking.shape(function.shape_rule)
    return checking


class _Checking(TorchDispatchMode):
    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), None)
        safe = {
            id(values): ops.checked.reference(values, f"{what} {self.place}", *limits)
            for values, what, *limits in requirements(kind, args, kwargs, lambda tensor: tensor)
        }
        others = pytree.tree_map_only(Tensor, lambda tensor: safe.get(id(tensor), tensor), args[1:])
        return op(*args[:1], *others, **kwargs)
