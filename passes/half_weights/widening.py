"""The edit: a weight is stored in 16 bits, and cast to float32 as its readers are about to run.

Each Cast stands behind a gate, so the runtime can neither fold it nor run it early.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.emit.gates import gate
from onnx_memopt.graph.builder import FIRST_OPSET, Builder
from onnx_memopt.graph.editing import copy_node, declare_shape, remove_unused_weights, replace_value
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.kinds import is_shape
from onnx_memopt.ops.nodes import operand
from onnx_memopt.passes.half_weights.exact import HalfTensor
from onnx_memopt.passes.half_weights.readers import Reader

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True, eq=False)
class HalfWeight:
    value: ir.Value
    """The weight in float32."""
    tensor: HalfTensor
    readers: Sequence[Reader]

    @property
    def widened_bytes(self) -> int:
        return 2 * self.tensor.nbytes


@dataclass(frozen=True)
class Widening:
    """One float32 copy of a weight."""

    weight: HalfWeight
    readers: Sequence[Reader]
    before: ir.Node
    """The only reader, or a loop around all of them."""
    triggers: Sequence[ir.Value]
    slice_count: int = 1


def slices_save(weight: HalfWeight, reader: Reader, shapes: Shapes, slice_bytes: int) -> bool:
    """Whether a product by slices of columns holds less. Joining them holds its result twice."""
    is_matrix = reader.contracted_axis is not None and len(weight.tensor.shape) == 2
    result_bytes = shapes.nbytes(reader.node.outputs[0])
    if not is_matrix or result_bytes is None or shapes.opset < FIRST_OPSET:
        return False
    if (addend := operand(reader.node, 2)) and _columns(addend, shapes) is None:
        return False
    return 3 * slice_bytes // 2 + result_bytes < weight.widened_bytes


def _columns(addend: ir.Value, shapes: Shapes) -> int | None:
    dims = shapes.dims(addend)
    return None if dims is None else dims[-1].value if dims else 1


def store_halves(model: ir.Model, shapes: Shapes, widenings: Sequence[Widening]) -> None:
    """Replace weights by their halves. `widenings` must serve every reader of each."""
    weights = dict.fromkeys(each.weight for each in widenings)
    halves = {weight: _stored(model, weight) for weight in weights}
    views = [r.node.inputs[r.index] for weight in weights for r in weight.readers]
    position = {node: index for index, node in enumerate(model.graph.all_nodes())}

    def lateness(each: Widening) -> tuple[int, bool]:
        return -position[each.before], each.slice_count > 1 or each.readers[0].is_lookup

    # The last first, and a node's other operands before itself: a replaced one may be a trigger.
    for each in sorted(widenings, key=lateness):
        builder, half, reader = Builder(model), halves[each.weight], each.readers[0]
        if is_shape(reader.node):
            reader.node.replace_input_with(0, half)
        elif reader.is_lookup:
            rows = copy_node(builder, reader.node, [half, *reader.node.inputs[1:]]).outputs[0]
            _replace(reader.node, builder, builder.op("Cast", rows, to=int(_FLOAT)))
        elif each.slice_count > 1:
            _replace(reader.node, builder, _sliced_product(builder, shapes, each, half))
        else:
            _widen_whole(builder, shapes, each, half)
    remove_unused_weights([*filter(None, views), *halves.values()])


def _stored(model: ir.Model, weight: HalfWeight) -> ir.Value:
    builder, graph = Builder(model), weight.value.graph
    assert isinstance(graph, ir.Graph)
    half = builder.weight(weight.tensor, weight.value.name)
    graph.insert_before(graph[0], builder.nodes)
    for initializer in builder.initializers:
        graph.register_initializer(initializer)
    return half


def _widen_whole(builder: Builder, shapes: Shapes, widening: Widening, half: ir.Value) -> None:
    shape = widening.weight.tensor.shape.numpy()
    view = gate(builder, half, len(shape), *widening.triggers)
    wide = _widened(builder, view, shape, widening.readers)
    _insert_before(widening.before, builder)
    for reader in widening.readers:
        beside = Builder(builder.model)
        new = _as_read(beside, reader, wide)
        shapes.record(new, shapes.fact(reader.node.inputs[reader.index]))
        reader.node.replace_input_with(reader.index, new)
        _insert_before(reader.node, beside)


def _sliced_product(
    builder: Builder, shapes: Shapes, widening: Widening, half: ir.Value
) -> ir.Value:
    """The product by a few columns at a time. Each slice waits for the product before it."""
    (reader,) = widening.readers
    axis = 0 if reader.contracted_axis == -1 else 1
    shape = [*widening.weight.tensor.shape.numpy()]
    columns, triggers, parts = shape[axis], widening.triggers, list[ir.Value]()
    count = min(widening.slice_count, columns)
    for start, end in itertools.pairwise(columns * i // count for i in range(count + 1)):
        shape[axis] = end - start
        piece = builder.slice(gate(builder, half, 2, *triggers), axis, start, end)
        matrix = _as_read(builder, reader, _widened(builder, piece, shape, [reader]))
        left, _, *addends = reader.node.inputs
        if addends and addends[0] and _columns(addends[0], shapes) == columns:
            addends = [builder.slice(addends[0], -1, start, end)]
        triggers = copy_node(builder, reader.node, [left, matrix, *addends]).outputs
        parts += triggers
    return builder.op("Concat", *parts, axis=-1)


def _widened(
    builder: Builder, half: ir.Value, shape: Sequence[int], readers: Sequence[Reader]
) -> ir.Value:
    """The Cast, with the shape that fusions need.

    A contracted axis gets a name of its own, or else the dead buffer would wait for the next layer.
    """
    lengths: list[int | ir.SymbolicDim] = [*shape]
    axes = {reader.contracted_axis for reader in readers}
    if len(axes) == 1 and (axis := axes.pop()) is not None and len(shape) > 1:
        lengths[axis] = builder.size_name()
    wide = builder.op("Cast", half, to=int(_FLOAT))
    declare_shape(wide, _FLOAT, lengths)
    return wide


def _as_read(builder: Builder, reader: Reader, wide: ir.Value) -> ir.Value:
    return builder.op("Transpose", wide, perm=[1, 0]) if reader.is_transposed else wide


def _insert_before(node: ir.Node, builder: Builder) -> None:
    assert node.graph is not None
    node.graph.insert_before(node, builder.nodes)


def _replace(node: ir.Node, builder: Builder, result: ir.Value) -> None:
    """Remove this node alone, even if nothing reads it: other widenings stand by its makers."""
    assert node.graph is not None
    _insert_before(node, builder)
    replace_value(node.outputs[0], result)
    node.graph.remove(node, safe=True)
