"""Masks that hide nothing at any size, as exporters build them where the caller gives none."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_memopt.graph.dependencies import origin
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.kinds import copies_elements
from onnx_memopt.ops.nodes import attribute, operator_name

_LOGIC: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Equal": operator.eq,
    "And": min,
    "Or": max,
    "Not": operator.not_,
    "Cast": float,
}


def only_element(value: ir.Value | None, shapes: Shapes) -> float | None:
    """The number that every element is in every run, if that can be shown."""
    value = origin(value, copies_elements)
    if (constant := shapes.constant(value)) is not None:
        return float(constant.flat[0]) if len(np.unique(constant)) == 1 else None
    if value is None or (node := value.producer()) is None:
        return None
    name = operator_name(node)
    if name == "ConstantOfShape":
        fill = attribute(node, "value")
        return 0.0 if fill is None else float(fill.numpy().item())
    if name == "Where":
        holds = only_element(node.inputs[0], shapes)
        return None if holds is None else only_element(node.inputs[1 if holds else 2], shapes)
    if name in ("GreaterOrEqual", "Less") and _counts_up_from(node, shapes):
        return float(name == "GreaterOrEqual")
    numbers = []
    for source in node.inputs if name in _LOGIC else ():
        if (number := only_element(source, shapes)) is None:
            return None
        numbers.append(number)
    if name == "Mul" and 0 in numbers and np.isfinite(numbers).all():
        return 0.0
    # Only zero and one are the same in every type.
    result = float(_LOGIC[name](*numbers)) if numbers else None
    return result if {*numbers, result} <= {0, 1} else None


def _counts_up_from(comparison: ir.Node, shapes: Shapes) -> bool:
    """Whether the left side is a Range that rises from at least the right side."""
    left = origin(comparison.inputs[0], copies_elements)
    if left is None or (counter := left.producer()) is None or operator_name(counter) != "Range":
        return False
    sources = (counter.inputs[0], counter.inputs[2], comparison.inputs[1])
    start, step, bound = (only_element(source, shapes) for source in sources)
    return start is not None and bound is not None and start >= bound and (step or 0) > 0
