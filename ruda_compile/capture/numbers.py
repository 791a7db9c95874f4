"""A Python number that changes from step to step, followed through the model's arithmetic.

Where it meets a tensor, it becomes an input of the graph. Where Python needs its value, as in a comparison,
the outcome becomes a condition of the plan.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import BuiltinFunctionType
from typing import Any, NamedTuple, Protocol

import numpy
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ruda_compile import ops
from ruda_compile.support.patches import patched
from ruda_compile.support.torch_private import pytree


class Formula(NamedTuple):
    """`compute` takes the present values of the numbers that `labels` names."""

    text: str
    labels: frozenset[str]
    compute: Callable[[Mapping[str, Any]], Any]


class Listener(Protocol):
    def require(self, formula: Formula, outcome: Any) -> None: ...

    def number(self, number: Varying, dtype: torch.dtype) -> Tensor | None:
        """The graph's input for it, or None where the graph cannot take one."""


_listener: ContextVar[Listener] = ContextVar("listener")


def is_number(value: object) -> bool:
    return isinstance(value, int | float | numpy.integer | numpy.floating) and not isinstance(value, bool)


class Varying:
    __slots__ = ("formula", "value")

    def __init__(self, value: Any, formula: Formula) -> None:
        self.value, self.formula = value, formula

    @staticmethod
    def named(label: str, value: Any) -> Varying:
        return Varying(value, Formula(label, frozenset({label}), operator.itemgetter(label)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. As a subclass of float, C code would read its value unseen."""
        return type(self.value)

    def fixed(self) -> Any:
        """Its value, for which alone the plan then holds."""
        if (listener := _listener.get(None)) is not None:
            listener.require(self.formula, self.value)
        return self.value

    def __bool__(self) -> bool:
        return bool(apply(bool, self))

    def __getattr__(self, name: str) -> Any:
        if not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(self.fixed(), name)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return numpy.array(self.fixed(), *args, **kwargs)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return apply(function if method == "__call__" else getattr(function, method), *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function, args, kwargs or {})


def apply(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`function` of numbers, some of which vary."""
    formulas = [arg.formula if type(arg) is Varying else None for arg in args]
    if not any(formulas) or kwargs or not all(is_number(arg) or isinstance(arg, bool) for arg in args):
        args, kwargs = _fixed((args, kwargs))
        return function(*args, **kwargs)
    values = [arg.value if type(arg) is Varying else arg for arg in args]
    pairs = list(zip(formulas, values, strict=True))
    formula = Formula(
        f"{function.__name__}({', '.join(own.text if own else repr(value) for own, value in pairs)})",
        frozenset(label for own in formulas if own for label in own.labels),
        lambda numbers: function(*(own.compute(numbers) if own else value for own, value in pairs)),
    )
    result = Varying(function(*values), formula)
    return result if is_number(result.value) else result.fixed()


def _define_operators() -> None:
    def binary(function: Any, reflected: bool, self: Varying, other: Any) -> Any:
        args = (other, self) if reflected else (self, other)
        return _call(function, args, {}) if isinstance(other, Tensor) else apply(function, *args)

    def define(name: str, method: Callable[..., Any]) -> None:
        setattr(Varying, f"__{name}__", lambda *args: method(*args))

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        define(name, partial(binary, getattr(operator, name), False))
        define(f"r{name}", partial(binary, getattr(operator, name), True))
    for name in ("lt", "le", "eq", "ne", "gt", "ge"):
        define(name, partial(binary, getattr(operator, name), False))
    for function in (operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc):
        define(function.__name__, partial(apply, function))
    for name in ("float", "int", "index", "hash", "repr", "str", "format"):
        convert = operator.index if name == "index" else getattr(builtins, name)
        define(name, lambda self, *args, convert=convert: convert(self.fixed(), *args))


_define_operators()


@contextmanager
def following(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        functions = {
            name: lifted(each) for name, each in vars(math).items() if isinstance(each, BuiltinFunctionType)
        }
        with patched("math", **functions):
            yield
    finally:
        _listener.reset(token)


def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        varies = any(type(arg) is Varying for arg in args)
        return apply(function, *args, **kwargs) if varies else function(*args, **kwargs)

    return call


def as_tensor(number: Any, dtype: torch.dtype) -> Any:
    """A scalar of the graph, or else the fixed number."""
    found = _listener.get().number(number, dtype)
    return number.fixed() if found is None else found


class MeetingTensors(TorchFunctionMode):
    """Sees each torch call before another mode can put one of its numbers into the graph."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function, args, kwargs or {})


_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply", "div", "divide", "truediv", "true_divide", "pow"}
_ARITHMETIC |= {"lerp", "where", "masked_fill", "fill"}
_COMPARISONS = {"lt", "le", "eq", "ne", "gt", "ge"}
_BOUNDS = {"clamp", "clip", "clamp_min", "clamp_max"}


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if any(type(leaf) is Varying for leaf in pytree.tree_leaves((args, kwargs))):
        result = _on_scalars(function, args, kwargs)
        if result is not NotImplemented:
            return result
        args, kwargs = _fixed((args, kwargs))
    return function(*args, **kwargs)


def _fixed(values: Any) -> Any:
    def fix(leaf: Any) -> Any:
        if isinstance(leaf, slice):
            return slice(*map(fix, (leaf.start, leaf.stop, leaf.step)))
        return leaf.fixed() if type(leaf) is Varying else leaf

    return pytree.tree_map(fix, values)


def _on_scalars(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call with tensors for its numbers, in the dtype that it has with the numbers themselves."""
    name = getattr(function, "__name__", "").strip("_")
    name = name[1:] if name[:1] in "ri" and name[1:] in _ARITHMETIC else name
    if function is functional.dropout:
        return _dropout(*args, **kwargs)
    if name in ("tensor", "as_tensor", "scalar_tensor", "new_tensor", "full", "full_like", "new_full"):
        return _filled(function, args, kwargs)
    if name not in _ARITHMETIC | _COMPARISONS | _BOUNDS:
        return NotImplemented
    if name in ("add", "sub") and "alpha" in kwargs and len(args) == 2:
        return _call(function, (args[0], args[1] * kwargs.pop("alpha")), kwargs)
    operands = [leaf for leaf in (*args, *kwargs.values()) if isinstance(leaf, Tensor) or is_number(leaf)]
    tensors = [leaf for leaf in operands if isinstance(leaf, Tensor) and leaf.dtype != torch.bool]
    floats = [leaf.dtype for leaf in tensors if leaf.is_floating_point()]
    whole = not floats and all(isinstance(leaf, Tensor | int | numpy.integer) for leaf in operands)
    dtype = floats[0] if floats else torch.get_default_dtype()
    dtype = (tensors[0].dtype if tensors else torch.int64) if whole else dtype

    def scalar(leaf: Any) -> Any:
        if type(leaf) is Varying:
            return as_tensor(leaf, dtype if whole else ops.accumulation_dtype(dtype))
        # Bounds are either both numbers or both tensors.
        return torch.full((), leaf, dtype=dtype) if name in _BOUNDS and is_number(leaf) else leaf

    result = function(*map(scalar, args), **{key: scalar(value) for key, value in kwargs.items()})
    return result.to(dtype) if len(set(floats)) == 1 and result.is_floating_point() else result


def _dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if inplace or not training or not 0 < p < 1:
        return input if not training else NotImplemented
    return input * (torch.rand(input.shape) >= p) * (1 / (1 - p))


def _filled(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    *shape, number = args
    if type(number) is not Varying:
        return NotImplemented
    ones = function(*_fixed(shape), type(number.value)(1), **_fixed(kwargs))
    dtype = ops.accumulation_dtype(ones.dtype) if ones.is_floating_point() else ones.dtype
    return (ones * as_tensor(number, dtype)).to(ones.dtype)
