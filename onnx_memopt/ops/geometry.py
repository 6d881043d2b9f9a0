"""Where Slice reads, axis by axis."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.ops.dims import ONE, Dim, dim
from onnx_memopt.ops.facts import Dims, Shapes
from onnx_memopt.ops.nodes import NotKnownError, attribute, integers, operand

END_OF_AXIS = 2**31 - 1

"""Exporters write "to the end" as the largest 32-bit or 64-bit integer."""


def stated_sizes(node: ir.Node, shapes: Shapes, name: str, index: int) -> Dims | None:
    value = operand(node, index)
    if value is None:
        found = attribute(node, name)
        return None if found is None else tuple(map(dim, found))
    if (elements := shapes.elements(value)) is None:
        raise NotKnownError(name)
    return elements


def slices(node: ir.Node, shapes: Shapes, rank: int) -> dict[int, tuple[Dim, Dim, Dim] | None]:
    """Start, end and step of each axis that Slice names; None where they depend on the data."""
    count = shapes.fact(operand(node, 1)).dims
    named = len(attribute(node, "starts", ())) if count is None else count[0].value
    axes = integers(node, shapes, "axes", 3)
    if axes is None and not named:
        raise NotKnownError("axes")
    axes = [axis % rank for axis in axes or range(named or 0)]
    try:
        starts, ends = (
            stated_sizes(node, shapes, "starts", 1),
            stated_sizes(node, shapes, "ends", 2),
        )
        steps = stated_sizes(node, shapes, "steps", 4) or (ONE,) * len(axes)
    except NotKnownError:
        return dict.fromkeys(axes)
    return dict(zip(axes, zip(starts or (), ends or (), steps, strict=True), strict=True))
