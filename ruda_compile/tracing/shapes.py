"""The bridge between torch's symbolic integers, which tracing needs, and the graph's own sizes."""

import functools
import operator
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import CodeType
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ruda_compile.ir import sizes
from ruda_compile.ir.batch import COUNTED, is_batch_symbol
from ruda_compile.ir.sizes import Size
from ruda_compile.ir.specs import TensorSpec
from ruda_compile.ir.step import Guard
from ruda_compile.support.patches import patched
from ruda_compile.support.torch_private import (
    expression_of,
    fake_like,
    fake_mode,
    plain_kernels,
    symbolic_int,
    unreplaced_expression,
)
from ruda_compile.tracing import layouts
from ruda_compile.tracing.source import is_library_line, is_model_code, model_line

# Unlikely to equal a width by chance, which would make torch take the size for a constant.
GENERIC_SIZE = 1009

_decide = torch.SymBool.__bool__
_FOLDS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Min": sizes.minimum,
    "Max": sizes.maximum,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}


class NotPolynomialError(Exception):
    pass


class SymbolicSizes:
    """The symbols of one trace, and the facts about them that the trace relies on.

    torch decides by `hints`. A comparison in the model's own code is decided by `actual` instead, because a
    hint cannot be 0 or 1.
    """

    def __init__(self, hints: Mapping[str, int], actual: Mapping[str, int] | None = None) -> None:
        self.hints = dict(hints)
        self.actual = dict(actual or hints)
        self.environment = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
        self.fake_mode = fake_mode(self.environment)
        self._templates: dict[layouts.Strided, torch.Tensor] = {}
        self._guard_lines: list[str] = []
        # Decides comparisons for the whole step, if they are not this batch's own to decide.
        self.step_branch: Callable[[Sequence[Guard], bool], list[bool] | None] = lambda *_: None
        self._may_be_zero: set[str] = set()
        self._symints: dict[str, Any] = {}
        self._names: dict[sympy.Expr, str] = {}
        self._converted: dict[sympy.Expr, Size] = {}
        self._own_guards: list[Guard] = []

    def symint(self, size: Size) -> Any:
        return sizes.evaluate(size, self._symbol, torch.sym_min, torch.sym_max)

    def add_symbol(self, name: str, actual: int, hint: int, may_be_zero: bool) -> None:
        self.actual[name], self.hints[name] = actual, hint
        self._may_be_zero |= {name} if may_be_zero else set()

    def size(self, value: Any) -> Any:
        """The graph's form of a size. One that has no such form is fixed at its present value."""
        if isinstance(value, torch.SymInt):
            try:
                return self.convert(expression_of(value))
            except NotPolynomialError:
                return int(value)
        if isinstance(value, torch.SymFloat):
            return float(value)
        return self._branch(value) if isinstance(value, torch.SymBool) else value

    def spec(self, tensor: torch.Tensor) -> TensorSpec:
        return TensorSpec(tuple(self.size(size) for size in tensor.shape), tensor.dtype)

    def tensor(self, spec: TensorSpec) -> torch.Tensor:
        return self._fake(layouts.dense(spec.shape, spec.dtype))

    def call(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """`op` on fake tensors."""
        found = None
        if layouts.has_rule(op):
            with suppress(NotPolynomialError):
                options = {key: self._plain(value) for key, value in kwargs.items()}
                found = layouts.result_of(op, self._plain(args), options)
        if isinstance(found, list):
            return tuple(own and self._fake(own) for own in found)
        return self._fake(found) if found else op(*args, **kwargs)

    def require_non_negative(self, size: Size) -> None:
        if not isinstance(size, int):
            self._own_guards.append(Guard(size, ">="))

    def replacements(self) -> dict[str, Size]:
        """The symbols that turned out to be constants, or to follow from others."""
        found = {name: self.size(value) for name, value in self._symints.items()}
        return {name: size for name, size in found.items() if size != sizes.symbol(name)}

    def guards(self) -> list[Guard]:
        """torch's own `!=` tests are left out: they only choose a general path over a shortcut."""
        found = list(self._own_guards)
        for guard in self.environment.guards:
            found += [fact for fact in self._facts(guard.expr, self.hints) if fact.relation != "!="]
        return [guard for guard in dict.fromkeys(found) if not _always_holds(self._from_one(guard))]

    def _from_one(self, guard: Guard) -> Guard:
        shifted = {name: sizes.symbol(name) - 1 for name in self._may_be_zero}
        return Guard(sizes.substitute(guard.size, shifted), guard.relation) if shifted else guard

    def note_new_guards(self) -> None:
        """Remember the model's line at which torch's latest guards were found."""
        if new := len(self.environment.guards) - len(self._guard_lines):
            self._guard_lines += [model_line()] * new

    def counts_samples(self, expression: sympy.Expr) -> bool:
        """Whether it follows the main tensor's first dimension. Another's may be that of a shared table."""
        return self._follows(
            expression, ["batch", *(own for own in self._symints if own.startswith(COUNTED))]
        )

    def _follows(self, expression: sympy.Expr, names: Sequence[str]) -> bool:
        own = {key for key, name in self._names.items() if name in names}
        own = own.union(*(expression_of(self._symints[self._names[key]]).free_symbols for key in own))
        return bool(expression.free_symbols & own)

    def batch_size_fixed_at(self, *counts: str) -> str | None:
        """The line near which a number made from the samples, or from `counts`, became a constant."""
        self.note_new_guards()
        more = {
            name: hint * (GENERIC_SIZE if is_batch_symbol(name) else 1) for name, hint in self.hints.items()
        }
        for guard, line in zip(self.environment.guards, self._guard_lines, strict=True):
            equal = isinstance(guard.expr, sympy.Eq) and self._follows(guard.expr, ["batch", *counts])
            if equal and not self._value(guard.expr, more):
                return line or "its end"
        return None

    @contextmanager
    def watching_branches(self, shortcuts: Container[CodeType] = ()) -> Iterator[None]:
        """Record the model's comparisons of sizes, including those that torch takes for granted.

        Code in `shortcuts` only treats a size of 1 specially to save time, so its general path serves there
        too.
        """

        def watched(condition: Any) -> bool:
            caller = sys._getframe(1)
            if caller.f_code is torch.SymInt.__bool__.__code__ and caller.f_back:
                caller = caller.f_back
            if not is_model_code(caller) or caller.f_code in shortcuts:
                return bool(_decide(condition))
            return self._branch(condition)

        def as_int(condition: Any) -> int:
            return int(self._branch(condition))

        with patched("torch:SymBool", __bool__=watched, __int__=as_int):
            yield

    def _branch(self, condition: Any) -> bool:
        expression = unreplaced_expression(condition)
        comparisons = sorted(expression.atoms(sympy.core.relational.Relational), key=str)
        with suppress(NotPolynomialError):
            gaps = list(map(self._as_guard, comparisons))
            if gaps and (truths := self.step_branch(gaps, not is_library_line(model_line()))) is not None:
                return bool(
                    expression.xreplace(dict(zip(comparisons, map(sympy.sympify, truths), strict=True)))
                )
        self._own_guards += self._facts(expression, self.actual)
        truth = self._value(expression, self.actual)
        # torch learns from the branch too, when its hints lead the same way.
        return bool(_decide(condition) if truth == self._value(expression, self.hints) else truth)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._plain, value))
        if isinstance(value, torch.Tensor):
            return layouts.Strided(self._plain(value.shape), self._plain(value.stride()), value.dtype)
        if isinstance(value, torch.SymFloat | torch.SymBool):
            raise NotPolynomialError
        return self.convert(expression_of(value)) if isinstance(value, torch.SymInt) else value

    def _fake(self, layout: layouts.Strided) -> torch.Tensor:
        if layout not in self._templates:
            shape, strides = ([self.symint(size) for size in sizes] for sizes in layout[:2])
            with plain_kernels():
                self._templates[layout] = torch.empty_strided(
                    shape, strides, dtype=layout.dtype, device="meta"
                )
        return fake_like(self.fake_mode, self._templates[layout])

    def _symbol(self, name: str) -> Any:
        if name not in self._symints:
            hint = self.hints.setdefault(name, GENERIC_SIZE)
            self._symints[name] = symbolic_int(self.environment, name, hint, name in self._may_be_zero)
            self._names[expression_of(self._symints[name])] = name
        return self._symints[name]

    def convert(self, expression: sympy.Expr) -> Size:
        if expression not in self._converted:
            self._converted[expression] = self._convert_anew(expression)
        return self._converted[expression]

    def _convert_anew(self, expression: sympy.Expr) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression in self._names:
            return sizes.symbol(self._names[expression])
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return sizes.product([self.convert(expression.base)] * int(expression.exp))
        fold = _FOLDS.get(type(expression).__name__)
        if fold is None:
            raise NotPolynomialError
        return functools.reduce(fold, map(self.convert, expression.args))

    def _value(self, expression: sympy.Expr, values: Mapping[str, int]) -> Any:
        known = {**self.hints, **values}
        return expression.xreplace({key: sympy.Integer(known[name]) for key, name in self._names.items()})

    def _facts(self, condition: sympy.Expr, values: Mapping[str, int]) -> list[Guard]:
        """Guards under which every comparison inside `condition` comes out as it does at `values`."""
        known = {**self.hints, **values}
        facts = []
        for comparison in condition.atoms(sympy.core.relational.Relational):
            if not self._value(comparison, values):
                comparison = comparison.negated
            try:
                facts.append(self._as_guard(comparison))
            except NotPolynomialError:
                names = [self._names[key] for key in comparison.free_symbols]
                facts += [Guard(sizes.symbol(name) - known[name], "==") for name in sorted(names)]
        return facts

    def _as_guard(self, comparison: Any) -> Guard:
        gap = self.convert(comparison.lhs) - self.convert(comparison.rhs)
        at_least = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}.get(comparison.rel_op)
        return Guard(gap, comparison.rel_op) if at_least is None else Guard(at_least, ">=")


def _always_holds(guard: Guard) -> bool:
    """Whether the guard is true for all sizes from 1 to the largest that a tensor can have."""
    if isinstance(guard.size, int):
        return guard.holds({})
    terms = guard.size.terms
    if guard.relation != ">=" or any(not isinstance(atom, str) for factors, _ in terms for atom in factors):
        return False
    if any(not factors and coefficient > 2**60 for factors, coefficient in terms):
        return True
    return all(c > 0 for factors, c in terms if factors) and sum(c for _, c in terms) >= 0
