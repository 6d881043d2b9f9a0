"""A roll, or a padding that wraps around, as one Gather.

Exporters write these as a Concat of Slices of one tensor, which no tile can follow, since its far
end comes first. Any part of the Gather can be made alone, and it copies once and not twice.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import PLAIN_TYPES, Builder
from onnx_memopt.graph.editing import copy_node, remove_unused, replace_value
from onnx_memopt.ops.nodes import attribute, operand, operator_name
from onnx_memopt.target.work import LEAST_ROW_ELEMENTS


def rolled_source(concat: ir.Node, shapes: Shapes) -> ir.Value | None:
    """The one tensor whose rows the node puts in another order, if they are long enough to pick."""
    shape = shapes.concrete(concat.outputs[0])
    if operator_name(concat) != "Concat" or not shape or concat.outputs[0] in shapes.fixed:
        return None
    axis = attribute(concat, "axis") % len(shape)
    cuts = [_slice_along(part, axis, shapes) for part in concat.inputs]
    pairs = zip(cuts, concat.inputs, strict=True)
    sources = {cut.inputs[0] if cut else part for cut, part in pairs}
    source = sources.pop()
    is_roll = not sources and any(cuts) and math.prod(shape[axis + 1 :]) >= LEAST_ROW_ELEMENTS
    is_known = shapes.dims(source) is not None and shapes.dtype(source) in PLAIN_TYPES
    return source if is_roll and is_known else None


def _slice_along(part: ir.Value | None, axis: int, shapes: Shapes) -> ir.Node | None:
    node = part.producer() if part else None
    if node is None or operator_name(node) != "Slice":
        return None
    axes, rank = shapes.constant(operand(node, 3)), len(shapes.dims(part) or ())
    return node if axes is not None and axes.tolist() in ([axis], [axis - rank]) else None


def gather_roll(model: ir.Model, shapes: Shapes, concat: ir.Node) -> None:
    """The same Slices and Concat, of the positions, give the indices."""
    builder, source, result = Builder(model), rolled_source(concat, shapes), concat.outputs[0]
    dims = shapes.dims(source) or ()
    axis = attribute(concat, "axis") % len(dims)
    positions = builder.range(0, dims[axis])
    parts: list[ir.Value] = []
    for part in concat.inputs:
        if cut := _slice_along(part, axis, shapes):
            _, starts, ends, axes, *steps = cut.inputs
            # Without axes, the runtime drops a Slice from start to end whatever its step.
            first = builder.constant([0], (shapes.dtype(axes) or ir.DataType.INT64).numpy())
            parts += copy_node(builder, cut, [positions, starts, ends, first, *steps]).outputs
        else:
            parts.append(positions)
    picked = builder.op("Gather", source, builder.op("Concat", *parts, axis=0), axis=axis)
    assert concat.graph is not None
    concat.graph.insert_after(concat, builder.nodes)
    shapes.record(picked, shapes.fact(result))
    replace_value(result, picked)
    remove_unused([concat])
