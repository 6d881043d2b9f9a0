"""The range of a size that makes up for a remainder, as `-n % 64` or `ceil(n / 7) * 7 - n` does."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from fractions import Fraction

from onnx_memopt.ops.dims import Atom, Dim, Kind, Monomial, Symbol, dim


def remainder_range(size: Dim) -> tuple[int, int] | None:
    """Bounds on its value, or None if it may grow with the input.

    Floats count as exact, so a rewrite that relies on this needs a guard.
    """

    @functools.cache
    def depth(monomial: Monomial) -> int:
        inner = _arguments(monomial[0]) if len(monomial) == 1 else ()
        return max((1 + depth(each) for argument in inner for each in argument.terms), default=0)

    terms = defaultdict[Monomial, Fraction](Fraction)
    terms.update((monomial, Fraction(scale)) for monomial, scale in size.terms.items())
    low = high = Fraction(0)
    # The outermost term first, so that what it holds can cancel the others.
    while varying := [monomial for monomial, scale in terms.items() if monomial and scale]:
        monomial = max(varying, key=depth)
        if len(monomial) > 1 or (found := _opened(monomial[0])) is None:
            return None
        inner, divisor, errors = found
        scale = terms.pop(monomial) / divisor
        for each, factor in inner.terms.items():
            terms[each] += scale * factor
        low += min(scale * error for error in errors)
        high += max(scale * error for error in errors)
    return math.ceil(terms[()] + low), math.floor(terms[()] + high)


def _arguments(atom: Atom) -> tuple[Dim, ...]:
    if isinstance(atom, Symbol):
        return () if atom.formula is None else (atom.formula,)
    return atom.args


def _opened(atom: Atom) -> tuple[Dim, int, tuple[int, int]] | None:
    """The atom as `(size + error) / divisor`, with the least and the greatest error."""
    if isinstance(atom, Symbol):
        return None if atom.formula is None else (atom.formula, 1, (0, 0))
    if atom.kind is Kind.FLOAT32:
        return atom.args[0], 1, (0, 0)
    if atom.kind is Kind.FLOORDIV and (divisor := atom.args[1].value or 0) > 0:
        if (bounds := remainder_range(atom.args[0])) is not None:
            return dim(0), 1, (bounds[0] // divisor, bounds[1] // divisor)
        return atom.args[0], divisor, (1 - divisor, 0)
    if atom.kind in (Kind.MIN, Kind.MAX):
        ranges = [each for each in map(remainder_range, atom.args) if each is not None]
        if len(ranges) == len(atom.args):
            low, high = map(min if atom.kind is Kind.MIN else max, zip(*ranges, strict=True))
            return dim(0), 1, (low, high)
    return None
