"""Index arithmetic: polynomials over sizes and loop variables, simplified with the variables' ranges."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

from ruda_compile.ir.sizes import (
    Atom,
    Call,
    Expr,
    Size,
    evaluate,
    from_terms,
    product,
    symbol,
    symbols_in,
    terms_of,
)

Index: TypeAlias = tuple[Size, ...]
Shape: TypeAlias = tuple[Size, ...]

# No size symbol starts with this, so it marks loop variables and gathered indices.
_VARIABLE_MARK = "%"
ROW, COLUMN, STEP = "%row", "%column", "%step"
_TYPICAL_SYMBOL = 512


def variable_name(name: object) -> str:
    return f"{_VARIABLE_MARK}{name}"


def variables_in(size: Size) -> set[str]:
    return {name for name in symbols_in(size) if name.startswith(_VARIABLE_MARK)}


def varies(atom: Atom) -> bool:
    if isinstance(atom, str):
        return atom.startswith(_VARIABLE_MARK)
    return any(varies(inner) for side in (atom.left, atom.right) for inner in atoms_of(side))


def atoms_of(size: Size) -> Iterator[Atom]:
    return (atom for monomial, _ in terms_of(size) for atom in monomial)


def divisions_of(size: Size, name: str) -> list[Call]:
    """The floor divisions in `size` whose numerator holds the variable."""
    return [atom for atom in atoms_of(size) if isinstance(atom, Call) and name in symbols_in(atom.left)]


def coefficient(size: Size, name: str) -> Size:
    """What multiplies the variable in `size`, outside any division."""
    terms = (term for term in terms_of(size) if name in term[0])
    return from_terms((tuple(atom for atom in monomial if atom != name), scale) for monomial, scale in terms)


@lru_cache(maxsize=4096)
def typical(size: Size) -> int:
    """A stand-in for a symbolic size, for choices that affect only speed."""
    return int(evaluate(size, lambda _: _TYPICAL_SYMBOL))


@lru_cache(maxsize=4096)
def strides_of(shape: Shape) -> Shape:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


@lru_cache(maxsize=16384)
def flatten(index: Index, shape: Shape) -> Size:
    parts = (part * stride for part, stride in zip(index, strides_of(shape), strict=True))
    return from_terms(term for part in parts for term in terms_of(part))


def static_ratio(larger: Size, smaller: Size) -> int | None:
    """The positive integer m with `larger == m * smaller`."""
    if larger == 0 or smaller == 0:
        return None
    ratio = terms_of(larger)[0][1] // terms_of(smaller)[0][1]
    return ratio if ratio > 0 and smaller * ratio == larger else None


def is_multiple(size: Size, factor: int) -> bool:
    return all(scale % factor == 0 for _, scale in terms_of(size))


@lru_cache(maxsize=4096)
def matching_runs(left: Shape, right: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that a reshape turns into each other. Dimensions of 1 are in none."""
    lefts, rights = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (left, right))
    runs = []
    while lefts or rights:
        ends = {product(right[dim] for dim in rights[:n]): n for n in range(len(rights), 0, -1)}
        totals = ((n, product(left[dim] for dim in lefts[:n])) for n in range(1, len(lefts) + 1))
        taken, given = next(((n, ends[total]) for n, total in totals if total in ends), (None, None))
        runs.append((lefts[:taken], rights[:given]))
        lefts, rights = (lefts[taken:], rights[given:]) if taken else ([], [])
    return runs


class Ranges:
    """Loop variables, each running from 0 up to its extent."""

    def __init__(self, extents: Mapping[str, Size]) -> None:
        self.extents = extents
        self._quotients: dict[tuple[Size, Size], Size] = {}

    def is_nonnegative(self, size: Size) -> bool:
        """True only if that is certain."""
        lowest = self._bound(size, upper=False)
        return lowest is not None and _has_no_negative_part(lowest)

    def coarsen(self, size: Size) -> Size:
        """A polynomial that is negative exactly where `size` is, without the terms too small to matter."""
        found = self._without_fine_part(size, {abs(scale) for monomial, scale in terms_of(size) if monomial})
        return size if found is None else found[0]

    def divide(self, numerator: Size, denominator: Size) -> Size:
        if denominator == 1:
            return numerator
        key = numerator, denominator
        if key not in self._quotients:
            self._quotients[key] = self._divide(numerator, denominator)
        return self._quotients[key]

    def unflatten(self, position: Size, shape: Sequence[Size]) -> Index:
        """Built from shared quotients, so that flattening the result gives `position` back."""
        if 0 in shape:
            return (0,) * len(shape)
        index: list[Size] = []
        outer: Size = 0
        for size, stride in zip(shape, strides_of(tuple(shape)), strict=True):
            quotient = outer if size == 1 else self.divide(position, stride)
            index.append(0 if size == 1 else quotient - outer * size)
            outer = quotient
        return tuple(index)

    def reshape(self, index: Index, shape: Shape, new_shape: Shape) -> Index:
        result: list[Size] = [0] * len(new_shape)
        for dims, new_dims in matching_runs(shape, new_shape):
            position = flatten(tuple(index[dim] for dim in dims), tuple(shape[dim] for dim in dims))
            parts = self.unflatten(position, [new_shape[dim] for dim in new_dims])
            for dim, part in zip(new_dims, parts, strict=True):
                result[dim] = part
        return tuple(result)

    def substitute(self, size: Size, values: Mapping[str, Size]) -> Size:
        """Replace variables. The result is simplified for these ranges."""
        terms: list[tuple[tuple[Atom, ...], int]] = []
        for monomial, scale in terms_of(size):
            term = from_terms([(tuple(atom for atom in monomial if not varies(atom)), scale)])
            for atom in filter(varies, monomial):
                if isinstance(atom, str):
                    term = term * values.get(atom, symbol(atom))
                else:
                    term = term * self.divide(self.substitute(atom.left, values), atom.right)
            terms.extend(terms_of(term))
        return from_terms(terms)

    def _divide(self, numerator: Size, denominator: Size) -> Size:
        if denominator == 0 or self._is_below(numerator, denominator):
            return 0
        if isinstance(denominator, int):
            # (g * a + b) // (g * m) is a // m when 0 <= b < g.
            factors = {math.gcd(scale, denominator) for _, scale in terms_of(numerator)}
            if found := self._without_fine_part(numerator, factors):
                return self.divide(found[0], denominator // found[1])
        quotient = numerator // denominator
        return from_terms(term for term in terms_of(quotient) if not any(map(self._is_zero, term[0])))

    def _without_fine_part(self, size: Size, factors: set[int]) -> tuple[Size, int] | None:
        """The a and g of `size == g * a + b` with 0 <= b < g, for the largest such g among `factors`."""
        for factor in sorted(factors - {1}, reverse=True):
            whole = (term for term in terms_of(size) if term[1] % factor == 0 or not term[0])
            coarse = from_terms((monomial, scale // factor) for monomial, scale in whole)
            if self._is_below(size - coarse * factor, factor):
                return coarse, factor
        return None

    def _is_zero(self, atom: Atom) -> bool:
        return isinstance(atom, Call) and varies(atom) and self._is_below(atom.left, atom.right)

    def _is_below(self, size: Size, limit: Size) -> bool:
        return self.is_nonnegative(size) and self.is_nonnegative(limit - 1 - size)

    def _bound(self, size: Size, upper: bool) -> Size | None:
        total: Size = 0
        for monomial, scale in terms_of(size):
            term: Size = scale
            for atom in monomial:
                factor = self._atom_bound(atom, upper == (scale > 0))
                if factor is None:
                    return None
                term = term * factor
            total = total + term
        return total

    def _atom_bound(self, atom: Atom, upper: bool) -> Size | None:
        """None also if the atom may be negative, since the bounds of a product would then swap."""
        if not varies(atom):
            itself = Expr((((atom,), 1),))
            return itself if _has_no_negative_part(itself) else None
        if isinstance(atom, str):
            if atom not in self.extents:
                return None
            return self.extents[atom] - 1 if upper else 0
        if not self.is_nonnegative(atom.left):
            return None
        bound = self._bound(atom.left, upper)
        return None if bound is None else bound // atom.right


def _has_no_negative_part(size: Size) -> bool:
    calls = (atom for atom in atoms_of(size) if isinstance(atom, Call))
    return all(scale > 0 for _, scale in terms_of(size)) and all(
        _has_no_negative_part(call.left) and _has_no_negative_part(call.right) for call in calls
    )
