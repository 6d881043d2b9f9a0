"""Where and PRelu as arithmetic. The CPU's kernels for them branch on each element.

That is too slow for every layer to repeat on its tiles. The further passes over a tile stay in
the cache, so this pays for much of what the loop costs.
"""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import origin
from onnx_memopt.graph.editing import replace_node, weight_of
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.kinds import copies_elements
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.ops.record import Trait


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
    value = origin(value, copies_elements)
    return weight_of(value) if value and value in shapes.fixed else None


def add_mask(model: ir.Model, shapes: Shapes, node: ir.Node, side: int) -> None:
    outer, is_kept, kept = Builder(model), node.inputs[0], node.inputs[3 - side]
    fill, only = shapes.constant(node.inputs[side]), shapes.constant(kept)
    assert fill is not None
    is_kept = outer.op("Not", is_kept) if side == 1 else is_kept
    ones = outer.op("Cast", is_kept, to=int(ir.DataType.FLOAT))
    result = outer.op("Sub", ones, outer.constant(1, np.float32))
    if np.isinf(fill):
        result = outer.op("Div", result, ones)
    else:
        result = outer.op("Mul", result, outer.constant(-fill, np.float32))
    if only is None or only.ndim or only:
        result = outer.op("Add", kept, result)
    replace_node(node, outer, result, shapes=shapes)


def finite_slopes(node: ir.Node, shapes: Shapes) -> npt.NDArray[np.float32] | None:
    """The slopes of a float32 PRelu, if they are a finite weight."""
    value = node.inputs[1] if operator_name(node) == "PRelu" else None
    if value not in shapes.fixed or shapes.dtype(value) != ir.DataType.FLOAT:
        return None
    value = origin(value, lambda maker: has_trait(maker, Trait.VIEW))
    slopes = tensor.numpy() if value and (tensor := weight_of(value)) else None
    return slopes if slopes is not None and np.isfinite(slopes).all() else None


def multiply_out(
    model: ir.Model, shapes: Shapes, node: ir.Node, slopes: npt.NDArray[np.float32]
) -> None:
    builder, (x, slope) = Builder(model), node.inputs
    if ((slopes <= 1) & (slopes != 0)).all():  # zero would make a NaN of infinity
        result = builder.op("Max", x, builder.op("Mul", x, slope))
    else:
        below = builder.op("Min", x, builder.constant(0, np.float32))
        result = builder.op("Add", builder.op("Relu", x), builder.op("Mul", below, slope))
    replace_node(node, builder, result, shapes=shapes)
