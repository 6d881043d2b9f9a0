"""The work of a node."""

from __future__ import annotations

import enum
import math

import onnx_ir as ir

from onnx_memopt.ops import families
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.geometry import filters_of
from onnx_memopt.ops.nodes import attribute, operand, operator_name

_COPY_ONLY_WHAT_THEY_RETURN = ("Gather", "GatherElements", "GatherND", "Slice")


class WorkKind(enum.Enum):
    """Kernels of one kind take about equally long for an operation, and for a byte."""

    VIEW = "view"
    COPY = "copy"
    SHUFFLE = "shuffle"
    """Moves elements one at a time."""
    ARITHMETIC = "arithmetic"
    SELECTION = "selection"
    TRANSCENDENTAL = "transcendental"
    SOFTMAX = "softmax"
    NORMALISATION = "normalisation"
    REDUCTION = "reduction"
    POOL = "pool"
    RESIZE = "resize"
    PRODUCT = "product"
    INTEGER_PRODUCT = "integer product"
    CONVOLUTION = "convolution"


_KINDS = {
    name: kind
    for kind, names in (
        (WorkKind.ARITHMETIC, families.ELEMENTWISE | {"BatchNormalization"}),
        (WorkKind.VIEW, families.VIEWS | {"Shape", "Size"}),
        (WorkKind.COPY, "Concat ConstantOfShape Expand Gather Pad Slice Split Tile Transpose"),
        (WorkKind.SHUFFLE, "DepthToSpace GatherElements GatherND SpaceToDepth"),
        (WorkKind.SELECTION, "Where"),
        (WorkKind.TRANSCENDENTAL, families.TRANSCENDENTAL),
        (WorkKind.SOFTMAX, families.SOFTMAXES),
        (WorkKind.NORMALISATION, families.LAYER_NORMS | families.SKIP_NORMS),
        (WorkKind.NORMALISATION, "GroupNormalization InstanceNormalization"),
        (WorkKind.REDUCTION, families.REDUCTIONS),
        (WorkKind.POOL, families.POOLS),
        (WorkKind.RESIZE, "Resize Upsample"),
        (WorkKind.PRODUCT, {*families.MATMULS, *families.ATTENTIONS, *families.RECURRENT}),
        (WorkKind.PRODUCT, "Einsum Gemm com.microsoft.FusedGemm com.microsoft.MatMulNBits"),
        (WorkKind.INTEGER_PRODUCT, "MatMulInteger QLinearMatMul ConvInteger QLinearConv"),
        (WorkKind.INTEGER_PRODUCT, "com.microsoft.MatMulIntegerToFloat"),
        (WorkKind.INTEGER_PRODUCT, "com.microsoft.DynamicQuantizeMatMul"),
        (WorkKind.CONVOLUTION, "Conv ConvTranspose com.microsoft.FusedConv"),
    )
    for name in (names.split() if isinstance(names, str) else names)
}


def work_kind(node: ir.Node) -> WorkKind:
    return _KINDS.get(operator_name(node), WorkKind.ARITHMETIC)


def node_matrices(node: ir.Node) -> list[ir.Value]:
    """The right-hand matrices or the filters, which a call reads whole however few rows it has."""
    name = operator_name(node)
    if work_kind(node) not in (WorkKind.PRODUCT, WorkKind.INTEGER_PRODUCT, WorkKind.CONVOLUTION):
        return []
    has_two = name in families.ATTENTIONS or name in families.RECURRENT
    indices = (1, 2) if has_two else ({**families.MATMULS, **families.CONVOLUTIONS}.get(name, 1),)
    return [value for index in indices if (value := operand(node, index)) is not None]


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
    if name in families.POOLS:
        return float(results * math.prod(attribute(node, "kernel_shape", ())))
    return float(results)


def node_traffic_bytes(node: ir.Node, shapes: Shapes) -> int:
    """The bytes that the node reads and writes."""
    if node.op_type in families.VIEWS or node.op_type in ("Shape", "Size"):
        return 0
    written = sum(shapes.nbytes(value) or 0 for value in node.outputs)
    if node.op_type in _COPY_ONLY_WHAT_THEY_RETURN:
        return 2 * written
    return written + sum(shapes.nbytes(value) or 0 for value in node.inputs)
