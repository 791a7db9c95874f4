"""The batch size as a number in the model's arithmetic, where a constant would be one rank's own."""

import functools
import operator
from typing import Any

import sympy
import torch
from torch import Tensor

from ruda_compile import ops
from ruda_compile.support.torch_private import expression_of
from ruda_compile.tracing.shapes import NotPolynomialError, SymbolicSizes

aten = torch.ops.aten

_WITH_A_NUMBER = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
_FOLDS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "IntTrueDiv": operator.truediv,
    "FloatTrueDiv": operator.truediv,
    "FloatPow": operator.pow,
    "ToFloat": operator.pos,
}


def takes_float_of_batch_size(sizes: SymbolicSizes, op: Any, args: Any) -> bool:
    """As in `total * (1 / x.shape[0])`."""
    return (
        op in _WITH_A_NUMBER
        and isinstance(args[0], Tensor)
        and isinstance(args[1], torch.SymFloat)
        and args[0].is_floating_point()
        and sizes.counts_samples(expression_of(args[1]))
    )


def with_float_as_tensor(sizes: SymbolicSizes, op: Any, x: Tensor, number: Any, **options: Any) -> Any:
    """The same call, with `number` computed in the graph; NotImplemented if it cannot be."""
    dtype = ops.accumulation_dtype(x.dtype)

    def value(expression: sympy.Expr) -> Any:
        if expression.is_Number:
            return float(expression)
        if fold := None if expression.is_integer else _FOLDS.get(type(expression).__name__):
            return functools.reduce(fold, map(value, expression.args))
        return torch.full((), sizes.symint(sizes.convert(expression)), dtype=dtype)

    try:
        return op(x, value(expression_of(number)), **options).to(x.dtype)
    except NotPolynomialError:
        return NotImplemented
