"""What the operators that read a value suggest about it. Guesses: no rewrite relies on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import onnx_ir as ir

from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.families.attention import CACHE_INPUTS
from onnx_memopt.ops.nodes import operand, operator_name
from onnx_memopt.ops.record import Trait

_REARRANGERS = ("Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Pad", "Where")
_KEEPS_ANY_INPUT = ("Identity", "Cast", *_REARRANGERS)
_KEEPS_FIRST_INPUT = ("Reshape", "Expand", "Slice", "Tile", "Split", "Gather")
_INDEXERS = {"Gather", "GatherElements", "GatherND", "Scatter", "ScatterElements", "ScatterND"}


def demanded_length(node: ir.Node) -> tuple[int, int, int] | None:
    """The usual rank of the first input, an axis of it, and the length that the weight fixes."""
    weight, number = _constant_shape(operand(node, 1)), node.attributes.get_int
    if weight is None or len(weight) < 2:
        return None
    match node.op_type:
        case "MatMulNBits":
            return 2, -1, number("K", 0)
        case "Conv" | "ConvInteger":
            return len(weight), 1, weight[1] * number("group", 1)
        case "ConvTranspose":
            return len(weight), 1, weight[0]
        case "MatMul":
            return 2, -1, weight[-2]
        case "Gemm" if not number("transA", 0):
            return 2, 1, weight[number("transB", 0)]
    return (3, 2, weight[-1]) if has_trait(node, Trait.RECURRENT) else None


def extended_axis(value: ir.Value, rank: int) -> int | None:
    """The axis along which an output continues this input, as the next call's cache."""
    if rank < 3 or value.dtype is None or not value.dtype.is_floating_point():
        return None
    for node, index in value.uses():
        pasts = CACHE_INPUTS.get(operator_name(node), ())
        if index in pasts and any(map(_is_returned, node.outputs[1:])):
            return rank - 2
        if node.op_type == "Concat" and index == 0 and _is_returned(node.outputs[0]):
            return node.attributes.get_int("axis", 0) % rank
    return None


def _is_returned(value: ir.Value) -> bool:
    copies = (n.outputs[0] for n in value.consumers() if n.op_type in ("Identity", "Cast"))
    return value.is_graph_output() or any(map(_is_returned, copies))


def branches_chosen_by(value: ir.Value) -> list[tuple[ir.Graph, ir.Graph]]:
    """The then and else branches of each If whose condition is `value`."""
    choices = (node.attributes for node in value.consumers() if node.op_type == "If")
    return [(each["then_branch"].value, each["else_branch"].value) for each in choices]


def is_trip_count(value: ir.Value) -> bool:
    return any(node.op_type == "Loop" and index == 0 for node, index in value.uses())


def position_rows(node: ir.Node) -> int | None:
    """The length of the table in which this node's positions are looked up."""
    if node.op_type == "GroupQueryAttention":
        return next(iter(_constant_shape(operand(node, 7)) or ()), None)
    if node.op_type in ("Range", "CumSum"):
        rows = index_limit(node.outputs[0], ("Add", "Sub", "Mul"))
        return rows and rows - 2 * (node.op_type == "CumSum")  # Counts start after the padding id.
    if node.op_type == "Slice" and len(node.inputs) > 2 and _constant_shape(node.inputs[2]) is None:
        table, shape = node.inputs[0], _constant_shape(node.inputs[0]) or ()
        # A row of floats is a window or a filter: a table has a vector for each position.
        if not (len(shape) == 1 and table and table.dtype and table.dtype.is_floating_point()):
            return next((size for size in shape if size > 1), None)
    return None


def _constant_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if value is None:
        return None
    tensor, producer = value.const_value, value.producer()
    if tensor is None and producer is not None:
        if producer.op_type == "Constant":
            tensor = producer.attributes.get_tensor("value") if _is_plain(producer) else None
        elif producer.op_type in ("DequantizeLinear", "Cast") and producer.inputs[0] is not None:
            tensor = producer.inputs[0].const_value
    return None if tensor is None else tuple(tensor.shape.numpy())


def _is_plain(node: ir.Node) -> bool:
    return not any(attribute.is_ref() for attribute in node.attributes.values())


def _readers_of_contents(
    start: ir.Value, through: tuple[str, ...]
) -> Iterator[tuple[ir.Node, int]]:
    """Each node that reads the contents of `start`, with the index of that input."""
    queue, seen = deque([start]), {start}
    while queue:
        for node, index in queue.popleft().uses():
            yield node, index
            if node.op_type in _KEEPS_ANY_INPUT + through + _KEEPS_FIRST_INPUT * (index == 0):
                fresh = [output for output in node.outputs if output not in seen]
                seen.update(fresh)
                queue.extend(fresh)


def _axis(node: ir.Node) -> int:
    return node.attributes.get_int("axis", 0) if _is_plain(node) else 0


def index_limit(start: ir.Value, through: tuple[str, ...] = ()) -> int | None:
    """The rows of the shortest table that `start` indexes, also `through` these operators."""
    rows = []
    for node, index in _readers_of_contents(start, through):
        if node.op_type in ("Gather", "GatherBlockQuantized") and index == 1:
            table = _constant_shape(node.inputs[0])
            if table and -len(table) <= _axis(node) < len(table):
                rows.append(table[_axis(node)])
        elif node.op_type == "EmbedLayerNormalization" and index < 2:
            table = _constant_shape(node.inputs[2 + 2 * index])
            rows.extend(table[:1] if table else ())
    return min(rows, default=None)


def indexed_axes(value: ir.Value) -> list[tuple[ir.Value, int]]:
    """The computed tensors that an input indexes, such as a graph's nodes, each with its axis."""
    return [
        (table, node.attributes.get_int("batch_dims", 0) or _axis(node))
        for node, index in _readers_of_contents(value, ())
        if index == 1 and node.op_type in _INDEXERS and (table := node.inputs[0]) is not None
        if _constant_shape(table) is None
    ]
