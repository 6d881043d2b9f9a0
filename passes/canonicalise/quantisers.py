"""Makes the values of a quantised model independent of where a rewrite puts its nodes.

Two of the runtime's optimisations change values, and look only at neighbours in one graph. It
merges two quantise-dequantise pairs in a row, in the main graph alone. And it fuses a product with
a quantised matrix that shares nothing, which then rounds the other operand. So the merges are made
here, and a view, which costs nothing, goes wherever the runtime would not merge or fuse.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.emit.edges import is_requantised
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.graph.editing import (
    copy_node,
    is_no_op,
    remove_unused,
    replace_value,
    weight_of,
    working_copy,
)
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.nodes import (
    dequantising,
    is_dequantiser,
    operand,
    operator_name,
    reads_quantised_matrix,
)
from onnx_memopt.ops.record import Trait

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_MOST_SHARED_ELEMENTS = 8  # the runtime makes equal constants of up to so many into one


class _Grid(NamedTuple):
    scale: np.float32
    zero: int
    dtype: np.dtype[Any]


def settled(model: ir.Model, sizes: Sizes) -> ir.Model:
    """A copy of a sorted model with the same outputs, or the model itself if it needs no change."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    if not any(is_dequantiser(node) for graph in graphs for node in graph.all_nodes()):
        return model
    copy, is_changed = working_copy(model, inlined=True), False
    while _merge_pairs(copy, shapes := infer_shapes(copy, sizes)):
        is_changed = True
    uses = Counter(
        _identity(value, shapes)
        for value in shapes.fixed
        for node in _readers(value, shapes)
        if node is None or is_dequantiser(node) or node.outputs[0] not in shapes.fixed
    )
    views = [(n, 0) for n in copy.graph if _could_come_to_merge(n, shapes)]
    views += [(n, 1) for n in copy.graph.all_nodes() if _could_come_to_fuse(n, shapes, uses)]
    for node, index in views:
        builder, value = Builder(copy), node.inputs[index]
        assert value is not None and node.graph is not None
        zeros = [0] * len(shapes.dims(value) or ())
        view = builder.op("Flatten", value) if index else builder.reshape(value, zeros)
        node.graph.insert_before(node, builder.nodes)
        node.replace_input_with(index, view)
    return copy if is_changed or views else model


def _constant(value: ir.Value | None, shapes: Shapes) -> npt.NDArray[Any] | None:
    """The one number that a value holds, in any type."""
    dtype = shapes.dtype(value)
    if value not in shapes.fixed or dtype is None or shapes.concrete(value) not in ((), (1,)):
        return None
    if (maker := value.producer()) and operator_name(maker) in ("Cast", "Identity"):
        number = _constant(maker.inputs[0], shapes)
        return None if number is None else number.astype(dtype.numpy())
    return shapes.constant(value) if (tensor := weight_of(value)) is None else tensor.numpy()


def _grid(node: ir.Node | None, op_type: str, shapes: Shapes) -> _Grid | None:
    """The scale and zero point of a node of this type, if the runtime could merge it."""
    if node is None or node.op_type != op_type:
        return None
    scale, zero = (_constant(operand(node, index), shapes) for index in (1, 2))
    if scale is None or zero is None or scale.dtype != np.float32 or zero.dtype.kind not in "iu":
        return None
    return _Grid(np.float32(scale.item()), zero.item(), zero.dtype)


def _is_dropped(node: ir.Node, shapes: Shapes) -> bool:
    neutral = _NEUTRAL.get(operator_name(node))
    if neutral is None:
        return is_no_op(node, shapes)
    sides = [node.inputs, node.inputs[::-1]][: 1 + (node.op_type in ("Add", "Mul"))]
    dims = shapes.dims(node.outputs[0])
    return any(_constant(b, shapes) == neutral and shapes.dims(a) == dims for a, b in sides)


def _readers(value: ir.Value, shapes: Shapes) -> list[ir.Node | None]:
    """The readers that the runtime neither drops nor folds; None for one in another graph."""
    found: list[ir.Node | None] = [None] * value.is_graph_output()
    for node in value.consumers():
        if node.graph is not value.graph:
            found.append(None)
        elif _is_dropped(node, shapes) and (value is node.inputs[0] or value not in shapes.fixed):
            found += _readers(node.outputs[0], shapes)
        elif reads_bytes(node) or shapes.constant(node.outputs[0]) is None:
            found.append(node)
    return found


def _next(node: ir.Node | None, shapes: Shapes) -> ir.Node | None:
    readers = _readers(node.outputs[0], shapes) if node else []
    return readers[0] if len(readers) == 1 else None


def _merge_pairs(model: ir.Model, shapes: Shapes) -> bool:
    """Merge quantiser pairs as one round of the runtime does, onto the range that both have."""
    merged: set[ir.Node | None] = set()
    for first in list(model.graph):
        grid = None if first in merged else _grid(first, "QuantizeLinear", shapes)
        if not grid or _grid(between := _next(first, shapes), "DequantizeLinear", shapes) != grid:
            continue
        other = _grid(second := _next(between, shapes), "QuantizeLinear", shapes)
        ends = _readers(second.outputs[0], shapes) if second and other else []
        if not ends or any(_grid(end, "DequantizeLinear", shapes) != other for end in ends):
            continue
        if other and (common := _common(grid, other)):
            builder = Builder(model)
            scale = builder.constant(common.scale, np.float32)
            zero = builder.constant(common.zero, common.dtype)
            integers = copy_node(builder, first, [first.inputs[0], scale, zero]).outputs[0]
            for end in filter(None, ends):
                reals = copy_node(builder, end, [integers, scale, zero]).outputs[0]
                replace_value(end.outputs[0], reals)
            model.graph.insert_after(first, builder.nodes)
            merged.update([second, *ends])
    remove_unused(filter(None, merged))
    return bool(merged)


def _common(a: _Grid, b: _Grid) -> _Grid | None:
    """The grid of two merged pairs, in float32 as the runtime computes it."""
    if a == b or a.dtype != b.dtype:
        return a if a == b else None
    limits = np.iinfo(a.dtype)
    low = max(np.float32(limits.min - each.zero) * each.scale for each in (a, b))
    high = min(np.float32(limits.max - each.zero) * each.scale for each in (a, b))
    if not high > low:
        return None
    scale = (high - low) / np.float32(limits.max - limits.min)
    zero = float(np.float32(limits.min) - low / scale)
    return _Grid(scale, int(zero + np.copysign(0.5, zero)), a.dtype)


def _maker(node: ir.Node | None, shapes: Shapes) -> ir.Node | None:
    """What makes the node's varying input, beyond nodes that the runtime drops."""
    value = node and next((v for v in node.inputs if v not in shapes.fixed), None)
    maker = value.producer() if value else None
    return _maker(maker, shapes) if maker and _is_dropped(maker, shapes) else maker


def _could_come_to_merge(node: ir.Node, shapes: Shapes) -> bool:
    """Whether it quantises a pair's result anew. A rewrite may take away their other readers."""
    if not (grid := _grid(node, "QuantizeLinear", shapes)) or not shapes.dims(node.inputs[0]):
        return False
    earlier = _grid(between := _maker(node, shapes), "DequantizeLinear", shapes)
    is_pair = _grid(_maker(between, shapes), "QuantizeLinear", shapes) == earlier
    return bool(earlier and is_pair and earlier != grid and _common(earlier, grid))


def _identity(value: ir.Value, shapes: Shapes) -> object:
    """A key that is equal for the constants that the runtime makes into one."""
    tensor = weight_of(value)
    if (
        tensor is None
        or tensor.size > _MOST_SHARED_ELEMENTS
        or not tensor.dtype.is_floating_point()
    ):
        return value
    return value.graph, tensor.dtype, shapes.concrete(value), tensor.tobytes()


def _could_come_to_fuse(product: ir.Node, shapes: Shapes, uses: Counter[object]) -> bool:
    """Whether only its surroundings keep a product of floats apart from its quantised matrix."""
    matrix = operand(product, 1)
    if not reads_quantised_matrix(product, shapes) or len(shapes.dims(matrix) or ()) != 2:
        return False
    chain = dequantising(matrix, shapes)
    left = product.inputs[0].producer() if product.inputs[0] else None
    is_on_integers = left and (is_dequantiser(left) or is_requantised(product.inputs[0]))
    if is_on_integers or any(node.op_type == "Flatten" for node in chain):
        return False
    stored = [value for value in chain[-1].inputs[:2] if value]
    last = product
    while (after := _next(last, shapes)) and has_trait(after, Trait.PASSES_QUANTISATION):
        last = after
    quantisers = [
        node
        for node in _readers(last.outputs[0], shapes)
        if node and node.op_type == "QuantizeLinear"
        if last is product or _grid(node, node.op_type, shapes)
    ]
    return (
        bool(quantisers)
        or any(_next(node, shapes) is None for node in chain)
        or any(uses[_identity(value, shapes)] > 1 for value in stored)
    )
