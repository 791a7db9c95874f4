"""Integer polynomials over named symbols: tensor sizes in graphs, and offsets in kernels.

A remainder is kept as `x - m * (x // m)`, so splitting an index and joining it again cancels by
plain polynomial arithmetic. That normal form is why this is not sympy. `repr` gives Python source.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias

_REMEMBERED = 4096


@dataclass(frozen=True)
class Call:
    """A factor that no polynomial can express."""

    function: Literal["floordiv", "min", "max"]
    left: Size
    right: Size

    def __repr__(self) -> str:
        if self.function == "floordiv":
            return f"({_operand(self.left)} // {_operand(self.right)})"
        return f"{self.function}({self.left}, {self.right})"


Atom: TypeAlias = str | Call
Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial that is not a constant; constants are plain `int`s. Equality is structural."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self._hash = hash(terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Size) -> Size:
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - (self // other) * other

    def __rmod__(self, other: Size) -> Size:
        return other - (other // self) * self

    def __repr__(self) -> str:
        return format_size(self, str)


Size: TypeAlias = int | Expr


def symbol(name: str) -> Expr:
    return Expr((((name,), 1),))


def symbol_name(size: object) -> str | None:
    """The name of `size` if it is one bare symbol."""
    atom = _bare_atom(size)
    return atom if isinstance(atom, str) else None


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def from_terms(terms: Iterable[tuple[Monomial, int]]) -> Size:
    merged: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        merged[monomial] = merged.get(monomial, 0) + coefficient
    kept = [term for term in merged.items() if term[1]]
    if all(not monomial for monomial, _ in kept):
        return merged.get((), 0)
    return Expr(tuple(sorted(kept, key=lambda term: (term[1] < 0, -len(term[0]), str(term[0])))))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is a polynomial."""
    if isinstance(size, int) and isinstance(divisor, int):
        return None if divisor == 0 or size % divisor else size // divisor
    if divisor == 0:
        return None

    def leading(value: Size) -> tuple[Monomial, int]:
        return max(terms_of(value), key=lambda term: (len(term[0]), sorted(map(str, term[0]), reverse=True)))

    factors, scale = leading(divisor)
    quotient: Size = 0
    while size != 0:
        monomial, coefficient = leading(size)
        if coefficient % scale or Counter(factors) - Counter(monomial):
            return None
        left = tuple(sorted((Counter(monomial) - Counter(factors)).elements(), key=str))
        term = from_terms([(left, coefficient // scale)])
        quotient, size = quotient + term, size - term * divisor
    return quotient


def minimum(left: Size, right: Size) -> Size:
    gap = left - right
    if isinstance(gap, int):
        return left if gap <= 0 else right
    return _from_atom(Call("min", left, right))


def maximum(left: Size, right: Size) -> Size:
    gap = left - right
    if isinstance(gap, int):
        return left if gap >= 0 else right
    return _from_atom(Call("max", left, right))


def symbols_in(size: Size) -> set[str]:
    found: set[str] = set()
    for monomial, _ in terms_of(size):
        for atom in monomial:
            found |= {atom} if isinstance(atom, str) else symbols_in(atom.left) | symbols_in(atom.right)
    return found


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """Replace the symbols that `values` names, and simplify."""
    return evaluate(size, lambda name: values.get(name, symbol(name)), minimum, maximum)


def evaluate(
    size: Size,
    value_of: Callable[[str], Any],
    smaller: Callable[[Any, Any], Any] = min,
    larger: Callable[[Any, Any], Any] = max,
) -> Any:
    """The value of `size` in any number type that has +, * and //."""
    if not isinstance(size, Expr):
        return size
    functions = {"floordiv": operator.floordiv, "min": smaller, "max": larger}
    total = None
    for monomial, coefficient in size.terms:
        term: Any = None if coefficient == 1 and monomial else coefficient
        for atom in monomial:
            if isinstance(atom, str):
                factor = value_of(atom)
            else:
                sides = (evaluate(side, value_of, smaller, larger) for side in (atom.left, atom.right))
                factor = functions[atom.function](*sides)
            term = factor if term is None else term * factor
        total = term if total is None else total + term
    return total


def format_size(size: Size, format_atom: Callable[[Atom], str]) -> str:
    """Source text for `size`, in any language with infix +, - and *."""
    text = ""
    for monomial, coefficient in terms_of(size):
        factors = [format_atom(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = ("-" if coefficient < 0 else "") if not text else (" - " if coefficient < 0 else " + ")
        text += sign + " * ".join(factors)
    return text or "0"


# Graphs repeat a few sizes many times.
@lru_cache(maxsize=_REMEMBERED, typed=True)
def _sum(left: Expr, right: Size) -> Size:
    return from_terms((*left.terms, *terms_of(right)))


@lru_cache(maxsize=_REMEMBERED, typed=True)
def _product(left: Expr, right: Size) -> Size:
    return from_terms(
        (tuple(sorted(a + b, key=str)), x * y) for a, x in left.terms for b, y in terms_of(right)
    )


def _from_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def _bare_atom(size: object) -> Atom | None:
    if isinstance(size, Expr) and len(size.terms) == 1:
        monomial, coefficient = size.terms[0]
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def _operand(size: Size) -> str:
    return str(size) if isinstance(size, int) or _bare_atom(size) else f"({size})"


def _floor_divide(numerator: Size, denominator: Size) -> Size:
    """Floor division by a positive size, with every term that divides evenly moved out of it."""
    if numerator == denominator:
        return 1
    if len(terms_of(denominator)) != 1:
        return _from_atom(Call("floordiv", numerator, denominator)) if numerator != 0 else 0
    ((factors, scale),) = terms_of(denominator)
    whole, rest = [], []
    for monomial, coefficient in terms_of(numerator):
        if not monomial and not factors:
            whole.append((monomial, coefficient // scale))
            rest.append((monomial, coefficient % scale))
        elif coefficient % scale == 0 and not Counter(factors) - Counter(monomial):
            left = (Counter(monomial) - Counter(factors)).elements()
            whole.append((tuple(sorted(left, key=str)), coefficient // scale))
        else:
            rest.append((monomial, coefficient))
    quotient, remainder = from_terms(whole), from_terms(rest)
    if remainder == 0 or (isinstance(remainder, int) and isinstance(denominator, int)):
        return quotient
    inner = _bare_atom(remainder)
    if isinstance(inner, Call) and inner.function == "floordiv":
        return quotient + inner.left // (inner.right * denominator)
    return quotient + _from_atom(Call("floordiv", remainder, denominator))
