"""Indices that only count along one of their own axes.

Exporters spell `x[:, :4] = y` and `x[arange(n), i]` with a coordinate for the batch too. Each row
of such indices addresses its own row of the data, so the two can be cut together.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_memopt.ops.dims import ONE, ZERO, Dim
from onnx_memopt.ops.factors.records import Factor, proven_dims
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import attribute, operator_name

_INDICES_INPUT = 1
_MOST_STEPS_BACK = 16
_COUNTING_TYPES = (ir.DataType.INT32, ir.DataType.INT64)


class Count(NamedTuple):
    """One coordinate of the indices is the position along `axis`, if that has this length."""

    coordinate: int
    axis: int
    length: Dim

    def factor(self, node: ir.Node, shapes: Shapes, result_axis: int) -> Factor:
        """Cuts the data along the coordinate, and every other input along `axis`."""
        axes = (self.coordinate, *[self.axis] * (len(node.inputs) - 1))
        guards = ((proven_dims(node, shapes, i)[axis], self.length) for i, axis in enumerate(axes))
        return Factor(axes, (result_axis,), tuple(guards), coordinate=self.coordinate)


def counts(node: ir.Node, shapes: Shapes) -> Iterator[Count]:
    """The coordinates that count through all of their axis of the data, at the target size."""
    data, indices = (shapes.concrete(value) or () for value in node.inputs[:2])
    for coordinate in range(min([len(data), *indices[-1:]]) if indices else 0):
        found = _coordinate(shapes, node.inputs[_INDICES_INPUT], coordinate, data[coordinate])
        is_whole = found is not None and found[1].hint == data[coordinate] == indices[found[0]]
        if found is not None and is_whole and found[0] < len(indices) - 1:
            yield Count(coordinate, *found)


def _coordinate(
    shapes: Shapes, indices: ir.Value | None, coordinate: int, length: int
) -> tuple[int, Dim] | None:
    maker = _maker(shapes, indices)
    while maker is not None and operator_name(maker) == "Cast":
        maker = _maker(shapes, indices := maker.inputs[0])
    dims = shapes.dims(indices) or ()
    if indices in shapes.fixed and (tensor := ir.convenience.get_const_tensor(indices)):
        numbers = tensor.numpy()[..., coordinate]
        for axis in (axis for axis, size in enumerate(numbers.shape) if size == length):
            if (np.moveaxis(numbers, axis, -1) == np.arange(length)).all():
                return axis, dims[axis]
    if maker is None or operator_name(maker) != "Concat" or not dims:
        return None
    widths = [(shapes.dims(part) or dims)[-1] for part in maker.inputs]
    if attribute(maker, "axis") % len(dims) != len(dims) - 1 or any(w != 1 for w in widths):
        return None
    return _counted(shapes, maker.inputs[coordinate], _MOST_STEPS_BACK)


def _maker(shapes: Shapes, value: ir.Value | None) -> ir.Node | None:
    return value.producer() if value and shapes.dtype(value) in _COUNTING_TYPES else None


def _counted(shapes: Shapes, value: ir.Value | None, steps: int) -> tuple[int, Dim] | None:
    """The axis along which the value is 0, 1, 2 and so on, and how far it counts."""
    maker, dims = _maker(shapes, value), shapes.dims(value)
    if maker is None or not dims or not steps:
        return None
    name = operator_name(maker)
    if name == "Range":
        is_plain = [shapes.elements(maker.inputs[index]) for index in (0, 2)] == [(ZERO,), (ONE,)]
        return (0, dims[0]) if is_plain else None
    if name not in ("Cast", "Expand", "Identity", "Reshape", "Unsqueeze"):
        return None
    found, source = _counted(shapes, maker.inputs[0], steps - 1), shapes.dims(maker.inputs[0])
    if found is None or source is None:
        return None
    axis, length = found
    if name == "Expand":
        return axis + len(dims) - len(source), length
    before, after = ([a for a, size in enumerate(each) if size != 1] for each in (source, dims))
    keeps_axes = [source[a] for a in before] == [dims[a] for a in after]
    return (after[before.index(axis)], length) if keeps_axes and axis in before else None
