"""What the rules for shapes and work have in common."""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from onnx_memopt.ops.dims import Dim, broadcast, unknown
from onnx_memopt.ops.facts import MAX_CONTENTS, Dims, Fact, Shapes
from onnx_memopt.ops.nodes import NotKnownError, operand, required


def dims_of(node: ir.Node, shapes: Shapes, index: int = 0) -> Dims:
    return required(shapes.fact(operand(node, index)).dims, "shape")


def like_input(node: ir.Node, shapes: Shapes, dims: Iterable[Dim]) -> list[Fact]:
    return [Fact(shapes.dtype(node.inputs[0]), tuple(dims))]


def same_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    return like_input(node, shapes, dims_of(node, shapes))


def broadcast_dims(*shapes: Dims) -> Dims:
    rank = max(map(len, shapes))
    return tuple(
        broadcast(*(dims[axis] for dims in shapes if len(dims) >= -axis))
        for axis in range(-rank, 0)
    )


def stated_dims(node: ir.Node, shapes: Shapes, index: int) -> Dims:
    """The lengths in a shape input, as far as they are known."""
    (rank,) = dims_of(node, shapes, index)
    if rank.value is None or rank.value > MAX_CONTENTS:
        raise NotKnownError("rank")
    return shapes.elements(node.inputs[index]) or tuple(unknown() for _ in range(rank.value))


def product_type(node: ir.Node, shapes: Shapes) -> ir.DataType | None:
    if node.op_type.endswith("Integer"):
        return ir.DataType.INT32
    if node.op_type.startswith("QLinear"):
        return shapes.dtype(node.inputs[7])
    return shapes.dtype(node.inputs[2 if node.op_type.endswith("ToFloat") else 0])


def element_count(shapes: Shapes, value: ir.Value | None) -> int:
    return math.prod(shapes.concrete(value) or (0,))
