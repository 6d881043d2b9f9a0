"""Keeping the sizes of the large tensors between loops from the runtime.

Where it has a number or a name for every axis, it keeps the dead buffer for the next tensor of
that shape. In a stack of like layers, one buffer of each shape then lasts through all of them.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import remove_unused, replace_value
from onnx_memopt.ops.nodes import operator_name


def hide_sizes(
    model: ir.Model, graph: ir.Graph, shapes: Shapes, nodes: Sequence[ir.Node], least_bytes: int
) -> None:
    """Those of the nodes' results, from `least_bytes` up. Leaves the graph unsorted."""
    builder = Builder(model)
    for node in (node for node in nodes if node.graph is graph):
        if operator_name(node) == "Shape":
            _fold_shape(builder, shapes, node)
        for value in node.outputs:
            if value not in shapes.fixed and (shapes.nbytes(value) or 0) >= least_bytes:
                _hide(builder, shapes, node, value)
    graph.extend(builder.nodes)


def _fold_shape(builder: Builder, shapes: Shapes, node: ir.Node) -> None:
    """What the runtime worked out from constant lengths while loading, it still should."""
    old = node.outputs[0]
    if (lengths := shapes.constant(old)) is not None and old.uses():
        new = builder.op("Constant", value=ir.tensor(lengths))
        shapes.record(new, shapes.fact(old))
        replace_value(old, new)
        remove_unused([node])


def _hide(builder: Builder, shapes: Shapes, node: ir.Node, value: ir.Value) -> None:
    """One unknown axis is enough, and the runtime's fusions need the others."""
    lengths = [size.value for size in shapes.dims(value) or ()]
    if not lengths or value.is_graph_output():
        return
    if None not in lengths:
        lengths[0] = None
        target = node.inputs[-1] if operator_name(node) == "Reshape" else None
        if target is not None and shapes.constant(target) is not None and not _is_hidden(target):
            zero = builder.op("SequenceLength", builder.empty_sequence())
            node.replace_input_with(1, builder.op("Add", target, zero))
            if (dtype := shapes.dtype(value)) is not None:
                value.type, value.shape = ir.TensorType(dtype), ir.Shape(lengths)
    if value.shape is not None:
        value.shape = ir.Shape(lengths)


def _is_hidden(target: ir.Value) -> bool:
    node = target.producer()
    return node is not None and any(n.op_type == "SequenceLength" for n in node.predecessors())
