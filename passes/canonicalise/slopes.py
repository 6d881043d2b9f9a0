"""PRelu by arithmetic. The CPU's kernel branches on each element, which takes several times longer.

In a tile the further passes stay in the cache, so this pays for much of what the loop costs.
"""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import remove_unused, replace_value, weight_of
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.ops.record import Trait


def finite_slopes(node: ir.Node, shapes: Shapes) -> npt.NDArray[np.float32] | None:
    """Those of a float32 PRelu, if they are a weight."""
    value = node.inputs[1] if operator_name(node) == "PRelu" else None
    if value not in shapes.fixed or shapes.dtype(value) != ir.DataType.FLOAT:
        return None
    while value and (maker := value.producer()) and has_trait(maker, Trait.VIEW):
        value = maker.inputs[0]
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
    assert node.graph is not None
    node.graph.insert_after(node, builder.nodes)
    shapes.record(result, shapes.fact(node.outputs[0]))
    replace_value(node.outputs[0], result)
    remove_unused([node])
