"""Hides the sizes of large tensors from the runtime, so that it frees their buffers.

Where two tensors have the same numbers and names for their axes, it keeps the dead buffer of one
for the other. In a stack of like layers, one buffer of each shape then lasts through all of them.
So each gets names of its own, and shares them only where the runtime gains by knowing.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

import onnx_ir as ir

from onnx_memopt.analysis.interface import declared_dims
from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import PLAIN_TYPES, Builder, declared_size_name
from onnx_memopt.graph.editing import remove_unused, replace_value
from onnx_memopt.ops.aliasing import runtime_reuse
from onnx_memopt.ops.kinds import is_addition, is_convolution, is_shape, lengths_input
from onnx_memopt.ops.nodes import is_dequantiser, operand
from onnx_memopt.target.runtime_shapes import RuntimeShapes
from onnx_memopt.target.timeline import Timeline

_Groups = dict[ir.Value, list[ir.Value]]
"""For each value: all that must share its shape."""


def hide_sizes(
    model: ir.Model, timeline: Timeline, shapes: Shapes, nodes: Sequence[ir.Node], least_bytes: int
) -> None:
    """Hide the sizes of the nodes' results of `least_bytes` or more. Leaves the graph unsorted."""
    builder, graph = Builder(model), timeline.graph
    nodes = [node for node in nodes if node.graph is graph]
    large = (
        value
        for value in _results(nodes, shapes)
        if (shapes.nbytes(value) or 0) >= least_bytes and not _is_hidden(value)
    )
    groups = _groups(builder, shapes, timeline.known, nodes, large)
    for values in {id(each): each for each in groups.values()}.values():
        _rename(builder, shapes, values, _spare_axes(shapes, values[0]))
    graph.extend(builder.nodes)


def hide_all_sizes(
    model: ir.Model, timeline: Timeline, shapes: Shapes, known: RuntimeShapes, least_bytes: int
) -> None:
    """Hide the sizes throughout one graph, also where the runtime could work them out again.

    A number that it infers replaces a name, so it must not learn those of the inputs either.
    `known` is brought up to date. Leaves the graph unsorted.
    """
    builder, graph, before = Builder(model), timeline.graph, timeline.known

    def is_large(value: ir.Value) -> bool:
        """Never a shape: a Resize does not load if its `sizes` have no known length."""
        return (shapes.nbytes(value) or 0) >= least_bytes and shapes.elements(value) is None

    def is_telling(value: ir.Value) -> bool:
        """Whether it is data of a shape from which the runtime would infer others."""
        is_data = len(shapes.dims(value) or ()) > 1 and shapes.fact(value).contents is None
        return is_data and _is_told(shapes, before, value) and not before.is_constant(value)

    for value in filter(is_telling, graph.inputs if graph is model.graph else ()):
        _read_through_view(builder, shapes, known, value)
    hidden = (v for v in _results(timeline.order, shapes) if is_large(v) or is_telling(v))
    groups = _groups(builder, shapes, before, timeline.order, hidden)
    renamed: set[ir.Value] = set()
    for node in (node for node in timeline.order if node.graph is graph):
        for value in node.outputs:
            if value in groups and value not in renamed:
                _unfold_target(builder, shapes, value)
                renamed.update(groups[value])
                _rename(builder, shapes, groups[value], _axes_to_hide(shapes, known, value))
        if not before.is_constant(next(iter(node.outputs), None)):
            known.add_node(node)
        for value in node.outputs:
            is_told = value in groups and is_large(value) and _is_told(shapes, known, value)
            # A view of it would keep the next kernel from working in place.
            is_last = not any(_overwrites(reader, value) for reader in value.consumers())
            if is_told and is_last and value in timeline.buffer_of and not is_dequantiser(node):
                _read_through_view(builder, shapes, known, value)
    graph.extend(builder.nodes)
    remove_unused(builder.nodes)


def _is_told(shapes: Shapes, known: RuntimeShapes, value: ir.Value) -> bool:
    """Whether the runtime has numbers where it must not: for all axes, or all but a batch's."""
    shape = known.named_shape(value) or ("",)
    is_batch = len(shape) == 4 and bool(_spare_axes(shapes, value))
    return all(isinstance(length, int) for length in shape[is_batch:])


def _overwrites(node: ir.Node, value: ir.Value) -> bool:
    return runtime_reuse(node) == "overwrite" and node.inputs[0] is value


def _results(nodes: Iterable[ir.Node], shapes: Shapes) -> list[ir.Value]:
    """Those whose shapes are proven, and ours to declare."""
    return [
        value
        for node in nodes
        for value in node.outputs
        if value not in shapes.fixed and not value.is_graph_output()
        if shapes.dims(value) and shapes.dtype(value)
    ]


def _is_hidden(value: ir.Value) -> bool:
    return any(declared_size_name(value, axis) for axis in range(len(value.shape or ())))


def _groups(
    builder: Builder,
    shapes: Shapes,
    known: RuntimeShapes,
    nodes: Iterable[ir.Node],
    values: Iterable[ir.Value],
) -> _Groups:
    """Also folds the nodes' constant shapes, which the runtime will no longer do."""
    groups = {value: [value] for value in values}
    for node in nodes:
        if is_shape(node) and node.graph is not None:
            _fold_shape(builder, shapes, node)
        elif pair := _pair(node, shapes, known, groups):
            merged = list(dict.fromkeys(groups[pair[0]] + groups[pair[1]]))
            groups.update(dict.fromkeys(merged, merged))
    return groups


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


def _spare_axes(shapes: Shapes, value: ir.Value) -> set[int]:
    """The constant lengths to hide. Fusions need those of the channels and of the last axis.

    Tensors in the blocked layout cannot be given names, but a height that is hidden stays unknown.
    """
    lengths = [size.value for size in shapes.dims(value) or ()]
    is_picture = len(lengths) == 4 and None not in lengths[2:]
    return {axis for axis, is_spare in ((0, None not in lengths), (2, is_picture)) if is_spare}


def _axes_to_hide(shapes: Shapes, known: RuntimeShapes, value: ir.Value) -> set[int]:
    """The spare ones, or those that the runtime cannot infer if it can infer all of these."""
    spare, inferred = _spare_axes(shapes, value), known.inferred(value)
    unknown = {axis for axis, length in enumerate(inferred or ()) if not isinstance(length, int)}
    return unknown if spare and unknown and spare.isdisjoint(unknown) else spare


def _rename(
    builder: Builder, shapes: Shapes, values: Sequence[ir.Value], hidden_axes: Container[int]
) -> None:
    """Declare one new shape for all the values."""
    shape = [
        builder.size_name() if size.value is None or axis in hidden_axes else size.value
        for axis, size in enumerate(shapes.dims(values[0]) or ())
    ]
    for value in values:
        value.dtype, value.shape = shapes.dtype(value) or ir.DataType.UNDEFINED, ir.Shape(shape)
        _unfold_target(builder, shapes, value)


def _unfold_target(builder: Builder, shapes: Shapes, value: ir.Value) -> None:
    """Keep the node that makes the value from stating its lengths."""
    node = value.producer()
    if node is None or (index := lengths_input(node)) is None:
        return
    target = operand(node, index)
    is_constant = all(size.value is not None for size in shapes.dims(value) or ())
    if target and is_constant and shapes.constant(target) is not None and shapes.nbytes(target):
        node.replace_input_with(index, builder.unfoldable(target))


def _read_through_view(
    builder: Builder, shapes: Shapes, known: RuntimeShapes, value: ir.Value
) -> None:
    """Give the value's readers a view of it whose spare lengths the runtime does not know."""
    if shapes.dtype(value) not in PLAIN_TYPES:
        return
    uses = [use for use in value.uses() if not is_shape(use.node)]
    # A length of zero keeps the input's own.
    zeros = builder.constant([0] * len(shapes.dims(value) or ()))
    view = builder.op("Reshape", value, builder.unfoldable(zeros))
    shapes.record(view, shapes.fact(value))
    _rename(builder, shapes, [view], _spare_axes(shapes, value))
    known.add_input(view)
    for node, index in uses:
        node.replace_input_with(index, view)
