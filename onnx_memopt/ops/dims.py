"""Symbolic sizes: integer polynomials that also know their value at the target size.

General algebra systems are too slow to run on every axis of every node, and all that the passes
ask is whether two sizes are the same, whether one divides another, and how to compute one.
"""

from __future__ import annotations

import enum
import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

# Past these an expression is replaced by an unknown, which keeps work and recursion bounded.
_MAX_TERMS = 48
_MAX_DEPTH = 48
EXACT_FLOATS = 2**24  # float32 holds every integer up to here
END_OF_AXIS = 2**31 - 1

"""Exporters write "to the end" as the largest 32-bit or 64-bit integer."""


class Symbol:
    """A number known only at run time: the length of `axis` of `anchor`, or else its contents.

    A symbol without an anchor is *loose*: nothing in the graph can be asked for its value.
    """

    __slots__ = ("anchor", "axis", "formula", "hint", "key")
    depth = 0

    def __init__(
        self, hint: int | None, anchor: ir.Value | None = None, axis: int | None = None
    ) -> None:
        self.hint, self.anchor, self.axis = hint, anchor, axis
        self.formula: Dim | None = None
        """What it would be if no float were rounded. That may steer, and proves nothing."""
        # Terms are sorted by key, so it must not depend on addresses or the hash seed.
        self.key: int = hash((*((anchor.name or "").encode() if anchor else ()), axis or 0))

    @property
    def is_nonnegative(self) -> bool:
        return self.anchor is not None

    def __repr__(self) -> str:
        return f"{self.anchor.name}[{self.axis}]" if self.anchor else f"?{self.hint}"


class Element(Symbol):
    """Number `index` of a small tensor of whole numbers."""

    __slots__ = ("_is_nonnegative", "index")

    def __init__(
        self, hint: int | None, anchor: ir.Value, index: int, is_nonnegative: bool
    ) -> None:
        super().__init__(hint, anchor)
        self.index, self._is_nonnegative = index, is_nonnegative
        self.key = hash((self.key, index))

    @property
    def is_nonnegative(self) -> bool:
        return self._is_nonnegative


class Kind(enum.IntEnum):
    FLOORDIV = 0
    MIN = 1
    MAX = 2
    BROADCAST = 3
    CHOICE = 4
    FLOAT32 = 5


class Call:
    """A function of sizes that is not a polynomial. Equal ones are one object, made by `_call`."""

    __slots__ = ("__weakref__", "args", "depth", "hint", "is_nonnegative", "key", "kind")

    def __init__(self, kind: Kind, args: tuple[Dim, ...]) -> None:
        self.kind, self.args = kind, args
        self.key: int = hash((int(kind), *(arg.key for arg in args)))
        self.depth: int = 1 + max(arg.depth for arg in args)
        signs = [arg.is_nonnegative for arg in args]
        self.is_nonnegative: bool = kind in (Kind.BROADCAST, Kind.CHOICE) or (
            any(signs) if kind is Kind.MAX else all(signs)
        )
        hints = [arg.hint for arg in args if arg.hint is not None]
        # A least value is at most the known ones, and sizing by a bound errs on the safe side.
        is_sized = len(hints) == len(args) or (kind is Kind.MIN and any(hint > 1 for hint in hints))
        self.hint: int | None = _evaluate(kind, hints) if is_sized else None

    def __hash__(self) -> int:
        return self.key

    def __repr__(self) -> str:
        return f"{self.kind.name.lower()}{self.args}"


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]


def _evaluate(kind: Kind, numbers: list[int]) -> int:
    if kind is Kind.FLOORDIV:
        return numbers[0] // (numbers[1] or 1)
    if kind is Kind.FLOAT32:
        return int(np.float32(numbers[0]))
    if kind is Kind.CHOICE:
        return numbers[1] if numbers[0] else numbers[2]
    if kind is Kind.MIN or (kind is Kind.BROADCAST and 0 in numbers):
        return min(numbers)
    return max(numbers)


def _monomial(atoms: Iterable[Atom]) -> Monomial:
    return tuple(sorted(atoms, key=lambda atom: atom.key))


class Dim:
    """An immutable size. `==` means provably equal; `hint` is the value at the target size."""

    __slots__ = ("_symbols", "depth", "hint", "key", "terms", "value")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = {monomial: scale for monomial, scale in terms.items() if scale}
        hint: int | None = 0
        key = depth = 0
        for monomial, scale in self.terms.items():
            key += hash((scale, *(atom.key for atom in monomial))) if monomial else scale
            for atom in monomial:
                depth = max(depth, atom.depth)
                if atom.hint is None:
                    hint = None
                else:
                    scale *= atom.hint
            if hint is not None:
                hint += scale
        self.hint: int | None = hint
        self.key: int = hash(key)
        self.depth: int = depth
        self.value: int | None = None if any(self.terms) else self.terms.get((), 0)
        """The number, if it is the same at every size."""
        self._symbols: frozenset[Symbol] | None = None

    @property
    def symbols(self) -> frozenset[Symbol]:
        if self._symbols is None:
            found: set[Symbol] = set()
            for monomial in self.terms:
                for atom in monomial:
                    if isinstance(atom, Symbol):
                        found.add(atom)
                    else:
                        found.update(*(arg.symbols for arg in atom.args))
            self._symbols = frozenset(found)
        return self._symbols

    @property
    def is_loose(self) -> bool:
        """Whether the graph has no way to compute it."""
        return self.value is None and any(symbol.anchor is None for symbol in self.symbols)

    @property
    def is_nonnegative(self) -> bool:
        return all(
            scale > 0 and all(atom.is_nonnegative for atom in monomial)
            for monomial, scale in self.terms.items()
        )

    @property
    def has_signed_element(self) -> bool:
        """Whether a term holds a number of which nothing is known, not even its sign."""
        atoms = (atom for monomial in self.terms for atom in monomial)
        return any(isinstance(atom, Element) and not atom.is_nonnegative for atom in atoms)

    def is_at_least(self, other: Dim) -> bool:
        """Whether `self - other` is provably not negative."""
        for monomial in (*other.terms, *self.terms):
            gap = self.terms.get(monomial, 0) - other.terms.get(monomial, 0)
            if gap < 0 or (gap and not all(atom.is_nonnegative for atom in monomial)):
                return False
        return True

    @property
    def atom(self) -> Atom | None:
        """The one symbol or call that this is, if it is no more than that."""
        if len(self.terms) == 1:
            ((monomial, scale),) = self.terms.items()
            if scale == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    def __hash__(self) -> int:
        return self.key

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim):
            return self is other or (self.key == other.key and self.terms == other.terms)
        return self.value is not None and self.value == other

    def __add__(self, other: Dim | int) -> Dim:
        other = dim(other)
        if self.value is not None and other.value is not None:
            return dim(self.value + other.value)
        terms = dict(self.terms)
        for monomial, scale in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + scale
        return _bounded(Dim(terms))

    __radd__ = __add__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim | int) -> Dim:
        return self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __mul__(self, other: Dim | int) -> Dim:
        other = dim(other)
        if other.value == 1 or self.value == 1:
            return self if other.value == 1 else other
        if self.value is not None and other.value is not None:
            return dim(self.value * other.value)
        terms: dict[Monomial, int] = {}
        for left, left_scale in self.terms.items():
            for right, right_scale in other.terms.items():
                monomial = _monomial(left + right) if left and right else left + right
                terms[monomial] = terms.get(monomial, 0) + left_scale * right_scale
        return _bounded(Dim(terms))

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim | int) -> Dim:
        other = dim(other)
        if (exact := self.divided_exactly(other)) is not None:
            return exact
        if other.value is None or other.value <= 0:
            return _call(Kind.FLOORDIV, (self, other))
        return self._floored(other.value)

    def __mod__(self, other: Dim | int) -> Dim:
        return self - self // other * other

    def _floored(self, divisor: int) -> Dim:
        whole = {m: s // divisor for m, s in self.terms.items() if not m or s % divisor == 0}
        rest = self - Dim(whole) * divisor
        if rest.value is not None:
            return Dim(whole)
        offset = rest.terms.get((), 0)
        inner = (rest - offset).atom
        if isinstance(inner, Call) and inner.kind is Kind.FLOORDIV:
            numerator, first = inner.args[0], inner.args[1].value
            if first is not None and first > 0:
                return Dim(whole) + (numerator + offset * first) // (first * divisor)
        common = math.gcd(divisor, *(s for m, s in rest.terms.items() if m))
        rest = Dim({m: s // common for m, s in rest.terms.items()})
        return Dim(whole) + _call(Kind.FLOORDIV, (rest, dim(divisor // common)))

    def divided_exactly(self, other: Dim) -> Dim | None:
        """The quotient, if there is no remainder at any size."""
        if not other.terms:
            return None
        if other.value == 1 or self == other:
            return self if other.value == 1 else ONE
        if self.hint is not None and other.hint and self.hint % other.hint:
            return None
        if other.value is not None:
            if any(scale % other.value for scale in self.terms.values()):
                return None
            return Dim({m: scale // other.value for m, scale in self.terms.items()})
        lead = max(other.terms, key=_graded)
        quotient, rest = ZERO, self
        for _ in range(_MAX_TERMS):
            if not rest.terms:
                return quotient
            top = max(rest.terms, key=_graded)
            atoms = list(top)
            for atom in lead:
                if atom not in atoms:
                    return None
                atoms.remove(atom)
            scale, remainder = divmod(rest.terms[top], other.terms[lead])
            if remainder:
                return None
            term = Dim({tuple(atoms): scale})
            quotient, rest = quotient + term, rest - term * other
        return None

    def __repr__(self) -> str:
        words = [
            "*".join([*([str(scale)] if scale != 1 or not m else []), *map(repr, m)])
            for m, scale in self.terms.items()
        ]
        return " + ".join(words) or "0"


def _graded(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [atom.key for atom in monomial]


def _bounded(size: Dim) -> Dim:
    if len(size.terms) > _MAX_TERMS or max([size.depth, *map(len, size.terms)]) > _MAX_DEPTH:
        return unknown(size.hint)
    return size


@functools.lru_cache(maxsize=4096)
def _constant(number: int) -> Dim:
    return Dim({(): number})


def dim(size: Dim | int) -> Dim:
    return size if isinstance(size, Dim) else _constant(int(size))


def symbol(hint: int | None, anchor: ir.Value | None, axis: int | None = None) -> Dim:
    return Dim({(Symbol(hint, anchor, axis),): 1})


def element(hint: int | None, anchor: ir.Value, index: int, *, is_nonnegative: bool) -> Dim:
    return Dim({(Element(hint, anchor, index, is_nonnegative),): 1})


def unknown(hint: int | None = None) -> Dim:
    """A size that equals no other and cannot be computed."""
    return symbol(hint, None)


def nearly(formula: Dim, size: Dim) -> Dim:
    """`size`, a new symbol, which differs from the formula only where floats are rounded."""
    if isinstance(atom := size.atom, Symbol):
        atom.formula = formula
    return size


_CALLS = weakref.WeakValueDictionary[tuple[Kind, tuple[Dim, ...]], Call]()
"""Calls share their arguments, so comparing two by structure would take exponential time."""


def _call(kind: Kind, args: tuple[Dim, ...]) -> Dim:
    call = _CALLS.get((kind, args)) or _CALLS.setdefault((kind, args), Call(kind, args))
    return _bounded(Dim({(call,): 1}))


def _flattened(kind: Kind, sizes: Iterable[Dim | int]) -> list[Dim]:
    flat: dict[Dim, None] = {}
    for size in map(dim, sizes):
        atom = size.atom
        nested = atom.args if isinstance(atom, Call) and atom.kind is kind else (size,)
        flat.update(dict.fromkeys(nested))
    return sorted(flat, key=lambda size: size.key)


def _extreme(kind: Kind, sizes: Iterable[Dim | int]) -> Dim:
    def beats(a: Dim, b: Dim) -> bool:
        return a.is_at_least(b) if kind is Kind.MAX else b.is_at_least(a)

    kept: list[Dim] = []
    for size in _flattened(kind, sizes):
        if not any(beats(other, size) for other in kept):
            kept = [*(other for other in kept if not beats(size, other)), size]
    return kept[0] if len(kept) == 1 else _call(kind, tuple(kept))


def minimum(*sizes: Dim | int) -> Dim:
    return _extreme(Kind.MIN, sizes)


def maximum(*sizes: Dim | int) -> Dim:
    return _extreme(Kind.MAX, sizes)


def broadcast(*sizes: Dim) -> Dim:
    """The length that axes of these lengths broadcast to."""
    if all(size is sizes[0] for size in sizes):
        return sizes[0]
    others = [size for size in _flattened(Kind.BROADCAST, sizes) if size.value != 1]
    for size in others:
        if size.value is not None:
            return size
    others = [size for size in others if _uncapped(size) not in others]
    if len(others) <= 1:
        return others[0] if others else ONE
    return _call(Kind.BROADCAST, tuple(others))


def _uncapped(size: Dim) -> Dim | None:
    """`n` for `float32(n)` or `min(n, c > 1)`. The two broadcast only if they are equal."""
    atom = size.atom
    if not isinstance(atom, Call) or atom.kind not in (Kind.MIN, Kind.FLOAT32):
        return None
    rest = [arg for arg in atom.args if (arg.value or 0) <= 1]
    return rest[0] if len(rest) == 1 else None


def choice(count: Dim, length: Dim, otherwise: Dim) -> Dim:
    """`length`, unless `count` is zero."""
    if count.value is not None or length == otherwise:
        return otherwise if count == 0 else length
    return _call(Kind.CHOICE, (count, length, otherwise))


def as_float32(size: Dim) -> Dim:
    """The nearest number that a float32 holds."""
    if size.value is not None:
        return dim(int(np.float32(size.value)))
    is_shift = all(monomial and scale.bit_count() == 1 for monomial, scale in size.terms.items())
    return size if is_shift and unrounded(size) is not None else _call(Kind.FLOAT32, (size,))


def unrounded(size: Dim) -> Dim | None:
    """`a * n + b` for `a * float32(n) + b`. If that is not negative, neither is the size."""
    terms = [(monomial, scale) for monomial, scale in size.terms.items() if monomial]
    if len(terms) != 1 or abs(offset := size.terms.get((), 0)) >= EXACT_FLOATS:
        return None
    (atom, *others), scale = terms[0]
    if others or not isinstance(atom, Call) or atom.kind is not Kind.FLOAT32:
        return None
    return atom.args[0] * scale + offset


def substituted(size: Dim, replace: Callable[[Symbol], Dim]) -> Dim:
    """The size with another in the place of each symbol."""

    @functools.cache
    def of_atom(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return replace(atom)
        args = tuple(map(of_size, atom.args))
        numbers = [arg.value for arg in args if arg.value is not None]
        is_known = len(numbers) == len(args)
        return dim(_evaluate(atom.kind, numbers)) if is_known else _call(atom.kind, args)

    def of_size(each: Dim) -> Dim:
        return sum((product(map(of_atom, m)) * scale for m, scale in each.terms.items()), ZERO)

    return of_size(size)


def ceil_div(size: Dim, divisor: Dim | int) -> Dim:
    return (size + divisor - 1) // divisor


def product(sizes: Iterable[Dim]) -> Dim:
    return functools.reduce(Dim.__mul__, sizes, ONE)


ZERO = dim(0)
ONE = dim(1)
