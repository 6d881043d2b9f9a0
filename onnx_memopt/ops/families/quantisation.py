"""Conversions to and from quantised integers, and the runtime's operators on them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnx_memopt.ops.dims import ZERO, Dim
from onnx_memopt.ops.factors.records import Combiner, Factor, first_only, over_axes, proven_dims
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.families import convolution
from onnx_memopt.ops.nodes import NoRuleError, NotKnownError, attribute, operand, softmax_axes
from onnx_memopt.ops.record import Table, Trait, WorkKind, contrib
from onnx_memopt.ops.shaping import dims_of
from onnx_memopt.ops.signature import letters, signature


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


def _softmax(node: ir.Node, shapes: Shapes) -> str:
    rank, axis = len(dims_of(node, shapes)), attribute(node, "axis", -1)
    axes = letters(rank, *softmax_axes(node, attribute(node, "opset"), rank, axis))
    return f"{axes},*,*,*,*->{axes}"


def _concat(node: ir.Node, shapes: Shapes) -> str:
    """The result's scale and zero point come first, and then each part with its own."""
    rank = len(dims_of(node, shapes, 2))
    axes = letters(rank, attribute(node, "axis"))
    result = "".join("{total}" if name.isupper() else name for name in axes)
    return "*,*" + f",{axes},*,*" * (len(node.inputs) // 3) + f"->{result}"


def _joined_length(node: ir.Node, shapes: Shapes) -> Dim:
    parts = (dims_of(node, shapes, index) for index in range(2, len(node.inputs), 3))
    return sum((part[attribute(node, "axis")] for part in parts), ZERO)


def _global_pool(node: ir.Node, shapes: Shapes) -> str:
    ones = " 1" * (len(dims_of(node, shapes)) - 2)
    data, result = (
        ("n*c", f"n{ones}c") if attribute(node, "channels_last") else ("nc*", f"nc{ones}")
    )
    return f"{data},*,*,*,*->{result}"


def _as_float_pool(rule: Any) -> Callable[[ir.Node, Shapes], Any]:
    def apply(node: ir.Node, shapes: Shapes) -> Any:
        if attribute(node, "channels_last") or attribute(node, "ceil_mode"):
            raise NotKnownError("layout")
        standard = copy.copy(node)  # Shallow, so that the inputs gain no user.
        standard.domain, standard.op_type = "", "AveragePool"
        return rule(standard, shapes)

    return apply


_POOL = convolution.TABLE["AveragePool"]
TABLE = Table()
TABLE.add("DequantizeLinear" + contrib("DequantizeLinear"), shape=_dequantised, factors=_factors)
TABLE.add("QuantizeLinear" + contrib("QuantizeLinear"), shape=_quantised, factors=_factors)
TABLE.add("DequantizeLinear QuantizeLinear", Trait.HALF_KERNEL)
TABLE.add("DynamicQuantizeLinear", shape=_dynamic_shape, factors=_dynamic)

TABLE.add(contrib("QLinearAdd QLinearMul"), **signature("...,*,*,...,*,*,*,*->..."))
TABLE.add(contrib("QLinearLeakyRelu QLinearSigmoid"), **signature("...,*,*,*,*->..."))
TABLE.add(
    contrib("QLinearWhere"), **signature("...,...,*,*,...,*,*,*,*->...", 1), work=WorkKind.SELECTION
)
TABLE.add(contrib("QLinearSoftmax"), **signature(_softmax), work=WorkKind.SOFTMAX)
TABLE.add(
    contrib("QLinearConcat"), **signature(_concat, 1, total=_joined_length), work=WorkKind.COPY
)
TABLE.add(contrib("QLinearGlobalAveragePool"), **signature(_global_pool), work=WorkKind.REDUCTION)
TABLE.add(
    contrib("QLinearAveragePool"),
    shape=_as_float_pool(_POOL.shape),
    factors=_as_float_pool(_POOL.factors),
    work=WorkKind.POOL,
    scratch=lambda call: call.nbytes() * ir.DataType.FLOAT.bitwidth // 8,
)
