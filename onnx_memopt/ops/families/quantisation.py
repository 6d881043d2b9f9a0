"""Conversions to and from quantised integers."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.ops.factors.records import Combiner, Factor, first_only, over_axes, proven_dims
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.nodes import NoRuleError, attribute, operand
from onnx_memopt.ops.record import Table, Trait, contrib
from onnx_memopt.ops.shaping import dims_of


def _quantised(node: ir.Node, shapes: Shapes) -> list[Fact]:
    stated = ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
    dtype = stated if operand(node, 2) is None else shapes.dtype(node.inputs[2])
    return [Fact(dtype, dims_of(node, shapes))]


def _dequantised(node: ir.Node, shapes: Shapes) -> list[Fact]:
    stated = ir.DataType(attribute(node, "output_dtype", 0))
    return [Fact(stated or shapes.dtype(node.inputs[1]), dims_of(node, shapes))]


def _dynamic_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    return [
        Fact(ir.DataType.UINT8, dims_of(node, shapes)),
        Fact(ir.DataType.FLOAT, ()),
        Fact(ir.DataType.UINT8, ()),
    ]


def _dynamic(node: ir.Node, shapes: Shapes) -> list[Factor]:
    axes = range(len(proven_dims(node, shapes)))
    return over_axes(node, shapes, axes, Combiner.RANGE, is_kept=True)


def _factors(node: ir.Node, shapes: Shapes) -> list[Factor]:
    dtypes = (shapes.dtype(node.inputs[0]), shapes.dtype(node.outputs[0]))
    if attribute(node, "block_size") or any(t is None or t.bitwidth < 8 for t in dtypes):
        raise NoRuleError("in blocks or below 8 bits")
    is_per_tensor = all(size == 1 for size in proven_dims(node, shapes, 1))
    return first_only(node, shapes, [] if is_per_tensor else [attribute(node, "axis", 1)])


TABLE = Table()
TABLE.add("DequantizeLinear QuantizeLinear", Trait.HALF_KERNEL, factors=_factors)
TABLE.add(
    "DequantizeLinear",
    shape=_dequantised,
    examples={"uint8[B,H] =0.05 uint8=2": 2, "uint8[B,{H,W|4,H}] =0.05{ uint8=2|}": 3},
)
TABLE.add("QuantizeLinear", shape=_quantised, examples={"<axis=1> [B,4,H,W] =[0.1,0.2,0.3,0.4]": 3})
TABLE.add(
    "DynamicQuantizeLinear", shape=_dynamic_shape, factors=_dynamic, examples={"[B,H] ->xxx": 2}
)
TABLE.add(contrib("DequantizeLinear QuantizeLinear QLinearAdd QLinearAveragePool QLinearConcat"))
TABLE.add(
    contrib("QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax")
)
