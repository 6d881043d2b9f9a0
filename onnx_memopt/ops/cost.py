"""The work of a node."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnx_memopt.ops import families
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.geometry import filters_of
from onnx_memopt.ops.nodes import attribute, operand, operator_name

_FLOPS_OF_TRANSCENDENTAL = 16
_COPY_ONLY_WHAT_THEY_RETURN = ("Gather", "GatherElements", "GatherND", "Slice")


def _count(shapes: Shapes, value: ir.Value | None) -> int:
    return math.prod(shapes.concrete(value) or (0,))


def node_flops(node: ir.Node, shapes: Shapes) -> float:
    name = operator_name(node)
    results = _count(shapes, node.outputs[0]) if node.outputs else 0
    first = shapes.concrete(operand(node, 0)) or (1,)
    if (filters := shapes.concrete(filters_of(node))) is not None:
        positions = math.prod(first) if name == "ConvTranspose" else results
        return 2.0 * positions * math.prod(filters[1:])
    if name in families.MATMULS or node.op_type in ("Gemm", "FusedGemm", "MatMulNBits"):
        return 2.0 * results * first[-2 if attribute(node, "transA") and len(first) > 1 else -1]
    if name == "Einsum":
        return 2.0 * results * first[-1]
    if name in families.RECURRENT:
        weights = _count(shapes, node.inputs[1]) + _count(shapes, node.inputs[2])
        return 2.0 * math.prod(first[:2]) * weights
    if name == "com.microsoft.Attention":
        return (
            2.0 * math.prod(first[:2]) * _count(shapes, node.inputs[1]) + 4.0 * results * first[1]
        )
    if name in families.ATTENTIONS:
        keys = shapes.concrete(operand(node, 1)) or first
        return 4.0 * results * keys[2 if len(keys) == 4 else 1]
    is_slow = name in families.TRANSCENDENTAL or name in families.SOFTMAXES
    return results * (_FLOPS_OF_TRANSCENDENTAL if is_slow else 1.0)


def node_traffic_bytes(node: ir.Node, shapes: Shapes) -> int:
    """The bytes that the node reads and writes."""
    if node.op_type in families.VIEWS or node.op_type in ("Shape", "Size"):
        return 0
    written = sum(shapes.nbytes(value) or 0 for value in node.outputs)
    if node.op_type in _COPY_ONLY_WHAT_THEY_RETURN:
        return 2 * written
    return written + sum(shapes.nbytes(value) or 0 for value in node.inputs)
