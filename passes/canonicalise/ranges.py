"""A Gather by a Range as the Slice that the runtime makes of it, but not across a loop's edge."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import remove_unused, replace_value
from onnx_memopt.ops.dims import Dim
from onnx_memopt.ops.nodes import attribute, operator_name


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
    assert source is not None and node.graph is not None
    result = builder.slice(source, attribute(node, "axis", 0), *span)
    node.graph.insert_after(node, builder.nodes)
    shapes.record(result, shapes.fact(node.outputs[0]))
    replace_value(node.outputs[0], result)
    remove_unused([node])
