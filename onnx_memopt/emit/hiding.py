"""Hides the sizes of large tensors from the runtime, so that it frees their buffers.

Where two tensors have the same numbers and names for their axes, it keeps the dead buffer of one
for the other. In a stack of like layers, one buffer of each shape then lasts through all of them.
So each gets names of its own, and shares them only where the runtime gains by knowing.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

import onnx_ir as ir

from onnx_memopt.analysis.interface import declared_dims
from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder, declared_size_name
from onnx_memopt.graph.editing import remove_unused, replace_value
from onnx_memopt.ops.aliasing import runtime_reuse
from onnx_memopt.ops.kinds import is_addition, is_convolution, is_reshape, is_shape
from onnx_memopt.target.runtime_shapes import RuntimeShapes
from onnx_memopt.target.timeline import Timeline


def hide_sizes(
    model: ir.Model, timeline: Timeline, shapes: Shapes, nodes: Sequence[ir.Node], least_bytes: int
) -> None:
    """Hide the sizes of the nodes' results of `least_bytes` or more. Leaves the graph unsorted."""
    builder, graph = Builder(model), timeline.graph
    nodes = [node for node in nodes if node.graph is graph]
    alike = {
        value: [value]
        for node in nodes
        for value in node.outputs
        if value not in shapes.fixed and (shapes.nbytes(value) or 0) >= least_bytes
        if shapes.dims(value) and shapes.dtype(value) and not value.is_graph_output()
        if not _is_hidden(value)
    }
    for node in nodes:
        if is_shape(node):
            _fold_shape(builder, shapes, node)
        elif pair := _pair(node, shapes, timeline.known, alike):
            merged = list(dict.fromkeys(alike[pair[0]] + alike[pair[1]]))
            alike.update(dict.fromkeys(merged, merged))
    for values in {id(each): each for each in alike.values()}.values():
        _rename(builder, shapes, values)
    graph.extend(builder.nodes)


def _is_hidden(value: ir.Value) -> bool:
    return any(declared_size_name(value, axis) for axis in range(len(value.shape or ())))


def _fold_shape(builder: Builder, shapes: Shapes, node: ir.Node) -> None:
    """Replace a Shape of constant lengths by a Constant, as the runtime did before the hiding."""
    old = node.outputs[0]
    if (lengths := shapes.constant(old)) is not None and old.uses():
        new = builder.op("Constant", value=ir.tensor(lengths))
        shapes.record(new, shapes.fact(old))
        replace_value(old, new)
        remove_unused([node])


def _pair(
    node: ir.Node, shapes: Shapes, known: RuntimeShapes, among: Container[ir.Value]
) -> list[ir.Value]:
    """Two values whose equal shapes let a kernel work in place, or a sum be fused."""
    is_sum = is_addition(node)
    operands = node.inputs if is_sum else (*node.inputs[:1], *node.outputs[:1])
    pair = [value for value in operands if value is not None and value in among]
    if len(pair) != 2 or not (is_sum or runtime_reuse(node) == "overwrite"):
        return []
    first, second = ([*(known.named_shape(v) or declared_dims(v) or [None])] for v in pair)
    was_known = None not in first and first == second
    proven = [shapes.dims(value) or () for value in pair]
    if len({(*(size.value for size in dims),) for dims in proven}) > 1:
        return []
    # Elsewhere a new fusion would round otherwise, which a dynamic quantiser magnifies.
    may_fuse = not is_sum or was_known or any(map(is_convolution, node.predecessors()))
    return pair if may_fuse and (was_known or proven[0] == proven[1]) else []


def _rename(builder: Builder, shapes: Shapes, values: Sequence[ir.Value]) -> None:
    """Declare one new shape for all the values. Fusions need its other constant lengths."""
    lengths = [size.value for size in shapes.dims(values[0]) or ()]
    is_constant = None not in lengths
    lengths[0] = None if is_constant else lengths[0]
    shape = [builder.size_name() if length is None else length for length in lengths]
    for value in values:
        value.dtype, value.shape = shapes.dtype(value) or ir.DataType.UNDEFINED, ir.Shape(shape)
        node = value.producer()
        target = node.inputs[1] if node and is_reshape(node) else None
        if node and target and is_constant and shapes.constant(target) is not None:
            node.replace_input_with(1, builder.unfoldable(target))
