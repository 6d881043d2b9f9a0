"""Elementwise operators on symbolic sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from onnx_memopt.ops.contents import hinted
from onnx_memopt.ops.dims import ONE, Dim, dim, maximum, minimum
from onnx_memopt.ops.facts import Shapes


def truncated(shapes: Shapes, a: Dim, b: Dim) -> Dim:
    if (exact := a.divided_exactly(b)) is not None:
        return exact
    if not shapes.is_nonnegative(b):
        return hinted(lambda x, y: math.trunc(x / y), a, b)
    return a // b if shapes.is_nonnegative(a) else maximum(a, 0) // b - maximum(-a, 0) // b


def _less(shapes: Shapes, a: Dim, b: Dim) -> Dim:
    if shapes.is_nonnegative(a - b):
        return dim(0)
    if a == 0 and b.is_nonnegative:
        return minimum(b, 1)
    is_less = shapes.is_nonnegative(b - a - 1) or (
        shapes.is_nonnegative(b) and (-a - 1).is_nonnegative
    )
    return ONE if is_less else hinted(operator.lt, a, b)


def equal(shapes: Shapes, a: Dim, b: Dim) -> Dim:
    if a == b:
        return ONE
    is_apart = _less(shapes, a, b) == 1 or _less(shapes, b, a) == 1
    return dim(0) if is_apart else hinted(operator.eq, a, b)


def _where(_: Shapes, condition: Dim, a: Dim, b: Dim) -> Dim:
    if condition.value is not None or a == b:
        return b if condition == 0 else a
    return hinted(lambda c, x, y: x if c else y, condition, a, b)


def _modulo(shapes: Shapes, a: Dim, b: Dim) -> Dim:
    return a % b if shapes.is_nonnegative(b) else hinted(operator.mod, a, b)


ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Abs": lambda _, a: maximum(a, -a),
    "Add": lambda _, a, b: a + b,
    "And": lambda _, a, b: a * b,
    "Div": truncated,
    "Equal": equal,
    "Greater": lambda shapes, a, b: _less(shapes, b, a),
    "GreaterOrEqual": lambda shapes, a, b: 1 - _less(shapes, a, b),
    "Less": _less,
    "LessOrEqual": lambda shapes, a, b: 1 - _less(shapes, b, a),
    "Max": lambda _, *sizes: maximum(*sizes),
    "Min": lambda _, *sizes: minimum(*sizes),
    "Mod": _modulo,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: -a,
    "Not": lambda _, a: 1 - a,
    "Or": lambda _, a, b: maximum(a, b),
    "Sub": lambda _, a, b: a - b,
    "Where": _where,
}
