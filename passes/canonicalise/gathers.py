"""Rows that are picked by position: a roll as one Gather, and a Gather by a Range as a Slice.

Exporters write a roll, or a padding that wraps around, as a Concat of Slices of one tensor. No tile
can follow that, since its far end comes first. Any part of a Gather can be made alone.
The runtime itself makes a Slice of a Gather by a Range, but not across a loop's edge.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import PLAIN_TYPES, Builder
from onnx_memopt.graph.editing import copy_node, replace_node
from onnx_memopt.ops.dims import Dim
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
    """Replace the roll by a Gather. The same Slices and Concat of positions give its indices."""
    builder, source = Builder(model), rolled_source(concat, shapes)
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
    replace_node(concat, builder, picked, shapes=shapes)


def gathered_span(node: ir.Node, shapes: Shapes) -> tuple[Dim, Dim] | None:
    """The start and the end of a run of neighbours that it gathers one element at a time."""
    if operator_name(node) != "Gather":
        return None
    last_axes = -1, len(shapes.dims(node.inputs[0]) or ()) - 1
    indices = node.inputs[1] if attribute(node, "axis", 0) in last_axes else None
    if indices is None or (maker := indices.producer()) is None or operator_name(maker) != "Range":
        return None
    start, _, step = map(shapes.elements, maker.inputs)
    lengths = shapes.dims(indices)
    if not (start and step and lengths) or step[0] != 1 or not shapes.is_nonnegative(start[0]):
        return None
    return start[0], start[0] + lengths[0]


def slice_span(model: ir.Model, shapes: Shapes, node: ir.Node, span: tuple[Dim, Dim]) -> None:
    builder, source = Builder(model), node.inputs[0]
    assert source is not None
    result = builder.slice(source, attribute(node, "axis", 0), *span)
    replace_node(node, builder, result, shapes=shapes)
