"""Masks by arithmetic. The CPU's Where is too slow for every layer to repeat on its tiles."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import remove_unused, replace_value, weight_of
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.ops.record import Trait

_PICKING = ("Expand", "Gather", "Slice", "Tile", "Transpose")


def fill_side(node: ir.Node, shapes: Shapes) -> int | None:
    """The input of a Where that is a negative number, if adding it gives the same result."""
    if operator_name(node) != "Where" or shapes.dtype(node.outputs[0]) != ir.DataType.FLOAT:
        return None
    for side in (1, 2):
        fill = shapes.constant(node.inputs[side])
        if fill is None or fill.ndim or not fill < 0 or node.outputs[0] in shapes.fixed:
            continue
        kept = _weight_behind(node.inputs[3 - side], shapes)
        with np.errstate(all="ignore"):
            if kept is not None and (kept.numpy() + fill == fill).all():
                return side
    return None


def _weight_behind(value: ir.Value | None, shapes: Shapes) -> ir.TensorProtocol | None:
    """The weight that holds every element of the value."""
    while value and (node := value.producer()) and operator_name(node) != "Constant":
        if not (has_trait(node, Trait.VIEW) or operator_name(node) in _PICKING):
            return None
        value = node.inputs[0]
    return weight_of(value) if value and value in shapes.fixed else None


def add_mask(model: ir.Model, shapes: Shapes, node: ir.Node, side: int) -> None:
    outer, is_kept, kept = Builder(model), node.inputs[0], node.inputs[3 - side]
    fill, only = shapes.constant(node.inputs[side]), shapes.constant(kept)
    assert fill is not None and node.graph is not None
    is_kept = outer.op("Not", is_kept) if side == 1 else is_kept
    ones = outer.op("Cast", is_kept, to=int(ir.DataType.FLOAT))
    result = outer.op("Sub", ones, outer.constant(1, np.float32))
    if np.isinf(fill):
        result = outer.op("Div", result, ones)
    else:
        result = outer.op("Mul", result, outer.constant(-fill, np.float32))
    if only is None or only.ndim or only:
        result = outer.op("Add", kept, result)
    node.graph.insert_before(node, outer.nodes)
    shapes.record(result, shapes.fact(node.outputs[0]))
    replace_value(node.outputs[0], result)
    remove_unused([node])
