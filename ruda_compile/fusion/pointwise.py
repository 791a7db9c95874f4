"""Lowers the operators whose elements depend only on the same elements of their arguments."""

import inspect
import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch

from ruda_compile.fusion.arrays import Array, Scope, repeated_inputs
from ruda_compile.fusion.indexing import Index
from ruda_compile.fusion.values import Term
from ruda_compile.ir.loops import ELEMENTARY_FUNCTIONS
from ruda_compile.ir.sizes import Expr
from ruda_compile.ir.specs import TensorSpec

Formula = Callable[..., Term]

_FUNCTION_WORK = 10
_LARGEST_MULTIPLIED_EXPONENT = 16


def _plain(op: str) -> Formula:
    return lambda x, *others: x.apply(op, *others)


def _ceil(x: Term) -> Term:
    return x.apply("neg").apply("floor").apply("neg")


def _trunc(x: Term) -> Term:
    return (x < 0).choose(_ceil(x), x.apply("floor"))


def _round(x: Term) -> Term:
    """Floats from `spacing_one` up are integers, so adding it rounds to the nearest even."""
    size, spacing_one = x.apply("abs"), 1 / torch.finfo(x.value.dtype).eps
    rounded = (size + spacing_one) - spacing_one
    return (size < spacing_one).choose((x < 0).choose(rounded.apply("neg"), rounded), x)


def _on_floats(formula: Formula) -> Formula:
    return lambda x: formula(x) if x.is_float else x


def _log1p(x: Term) -> Term:
    """The quotient undoes the rounding of 1 + x."""
    total = x + 1
    plain = total.apply("eq", 1).apply("or", x.apply("eq", math.inf))
    return plain.choose(x, total.apply("log") * (x / (total - 1)))


def _expm1(x: Term) -> Term:
    """Near 0, the quotient undoes the rounding of exp(x)."""
    power = x.apply("exp")
    small = power.apply("eq", 1).choose(x, (power - 1) * x / power.apply("log"))
    return (x.apply("abs") < 0.5).choose(small, power - 1)


def _clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    x = x if min is None else x.apply("maximum", min)
    return x if max is None else x.apply("minimum", max)


def _power(base: Term, exponent: Term) -> Term:
    number = exponent.value.attribute if exponent.value.op == "constant" else math.nan
    if abs(number) == 0.5:
        return base.apply("sqrt" if number > 0 else "rsqrt")
    if abs(number) <= _LARGEST_MULTIPLIED_EXPONENT and number == int(number):
        result = reduce(Term.__mul__, [base] * abs(int(number)), base.like(1))
        return result if number >= 0 else base.like(1) / result
    return base.apply("pow", exponent)


def _truncated_remainder(left: Term, right: Term) -> Term:
    return left - left.apply("divide_ints", right) * right


def _rounds_up(left: Term, right: Term) -> Term:
    """Whether dividing towards zero gives more than the floor."""
    return _truncated_remainder(left, right).apply("ne", 0) & (left.apply("xor", right) < 0)


def floor_divide(left: Term, right: Term) -> Term:
    return left.apply("divide_ints", right) - _rounds_up(left, right).to(left.value.dtype)


def _divide(left: Term, right: Term, rounding_mode: str | None = None) -> Term:
    if left.is_float:
        return left / right if rounding_mode is None else _trunc(left / right)
    return floor_divide(left, right) if rounding_mode == "floor" else left.apply("divide_ints", right)


def _shift(op: str) -> Formula:
    def formula(x: Term, amount: Term) -> Term:
        bits = x.value.dtype.itemsize * 8
        beyond = x.like(0) if op == "shift_left" else x.apply(op, bits - 1)
        return ((amount > -1) & (amount < bits)).choose(x.apply(op, amount.apply("and", bits - 1)), beyond)

    return formula


# Arguments arrive in the result's dtype.
_ARITHMETIC: dict[str, Formula] = {
    **{name: _plain(name) for name in (*ELEMENTARY_FUNCTIONS, "mul", "neg", "minimum", "maximum")},
    "floor": _on_floats(_plain("floor")),
    "ceil": _on_floats(_ceil),
    "round": _on_floats(_round),
    "trunc": _on_floats(_trunc),
    "log1p": _log1p,
    "expm1": _expm1,
    **{f"bitwise_{name}": _plain(name) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _shift("shift_left")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shift("shift_right")),
    **dict.fromkeys(("clamp", "clamp_min", "hardtanh"), _clamp),
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "div": _divide,
    "floor_divide": floor_divide,
    "fmod": _truncated_remainder,
    "remainder": lambda x, y: _truncated_remainder(x, y) + _rounds_up(x, y).choose(y, 0),
    "pow": _power,
    "abs": lambda x: x if x.value.dtype == torch.bool else x.apply("abs"),
    "sign": lambda x: (x > 0).choose(x.like(1), (x < 0).choose(x.like(-1), 0)),
    "reciprocal": lambda x: x.like(1) / x,
    "relu": lambda x: x.apply("maximum", 0),
    "leaky_relu": lambda x, negative_slope=0.01: (x > 0).choose(x, x * negative_slope),
    "clamp_max": lambda x, max: x.apply("minimum", max),
    "min": lambda x, y: x.apply("minimum", y),
    "max": lambda x, y: x.apply("maximum", y),
    "exp2": lambda x: x.like(2).apply("pow", x),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    **{f"logical_{name}": _plain(name) for name in ("and", "or", "xor", "not")},
    "where": lambda condition, x, y: condition.choose(x, y),
    "masked_fill": lambda x, mask, value: mask.choose(value, x),
}
# Arguments arrive in their common dtype.
_PREDICATES: dict[str, Formula] = {
    **{name: _plain(name) for name in ("lt", "le", "eq", "ne")},
    "gt": lambda x, y: y.apply("lt", x),
    "ge": lambda x, y: y.apply("le", x),
    "isnan": lambda x: x.apply("ne", x),
    "isinf": lambda x: (
        x.to(torch.promote_types(x.value.dtype, torch.float32)).apply("abs").apply("eq", math.inf)
    ),
}
_FUNCTIONS = ELEMENTARY_FUNCTIONS | {"log1p", "expm1", "exp2", "log2", "log10", "tan"}
_CONDITION_POSITIONS = {"where": 0, "masked_fill": 1}
_ONLY_ON_INTEGERS = ("floor_divide", "fmod", "remainder")


def lower_pointwise(name: str, spec: TensorSpec, args: Any, kwargs: dict[str, Any]) -> Array | None:
    formula = _ARITHMETIC.get(name) or _PREDICATES.get(name)
    if formula is None or not _is_exact(name, formula, spec.dtype, args, kwargs):
        return None
    compares = name in _PREDICATES
    dtype = _common_dtype(args) if compares else spec.dtype
    condition = _CONDITION_POSITIONS.get(name)

    def operand(scope: Scope, index: Index, arg: Any, position: int | None) -> Any:
        if arg is None or isinstance(arg, str):
            return arg
        term = scope.broadcast(arg, index) if isinstance(arg, Array) else scope.number(arg, dtype)
        if position is not None and position == condition:
            return term
        # A comparison is not continuous, so it must see what eager sees: a maximum equals its source.
        return term.narrow(dtype) if compares or not dtype.is_floating_point else term.to(dtype)

    def element(scope: Scope, index: Index) -> Term:
        terms = [operand(scope, index, arg, position) for position, arg in enumerate(args)]
        result = formula(*terms, **{key: operand(scope, index, arg, None) for key, arg in kwargs.items()})
        return result if spec.dtype.is_floating_point else result.narrow(spec.dtype)

    inputs = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Array)]
    is_function = name in _FUNCTIONS and not (name == "pow" and args[1] in (1, 2, 3))
    work, repeated = _FUNCTION_WORK if is_function else 1, repeated_inputs(spec.shape, inputs)
    return Array("pointwise", spec.shape, spec.dtype, inputs, element, work=work, repeated=repeated)


def _is_exact(name: str, formula: Formula, dtype: torch.dtype, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the formula covers this overload and dtype."""
    try:
        _signature(formula).bind(*args, **kwargs)
    except TypeError:
        return False
    if not all(isinstance(arg, Array | Expr | int | float | str | None) for arg in (*args, *kwargs.values())):
        return False
    if name == "hardtanh":
        return len(args) == 3
    if dtype.is_floating_point:
        return name not in _ONLY_ON_INTEGERS and kwargs.get("rounding_mode") != "floor"
    if name == "div" or name in _ONLY_ON_INTEGERS:
        # A kernel cannot raise, so a divisor that may be 0 is left to ATen.
        return isinstance(args[1], int) and args[1] != 0
    return name != "pow" or (isinstance(args[1], int) and 0 <= args[1] <= _LARGEST_MULTIPLIED_EXPONENT)


@cache
def _signature(formula: Formula) -> inspect.Signature:
    return inspect.signature(formula)


def _common_dtype(args: Any) -> torch.dtype:
    def example(arg: Any) -> Any:
        if isinstance(arg, Array):
            return torch.empty((0,) if arg.shape else (), dtype=arg.dtype)
        return 1 if isinstance(arg, Expr) else arg

    return torch.result_type(example(args[0]), example(args[-1]))
