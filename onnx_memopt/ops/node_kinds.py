"""Predicates for the code that runs models, so that it names no operator."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.ops.families import RECURRENT
from onnx_memopt.ops.nodes import operator_name

PACKED_PRODUCTS = ("MatMul", "Gemm", "LSTM", "GRU")
CONVOLUTIONS = ("Conv",)
CONTROL_FLOW = ("Scan", "Loop", "If")


def is_constant_node(node: ir.Node) -> bool:
    return operator_name(node) == "Constant"


def is_device_copy(node: ir.Node) -> bool:
    return node.op_type in ("MemcpyFromHost", "MemcpyToHost")


def may_pack_weights(node: ir.Node) -> bool:
    """Whether the kernel, fused or not, may copy its later inputs into a layout of its own."""
    return any(word in node.op_type for word in ("MatMul", "Gemm", "Attention", *RECURRENT))


def sums_whole_pictures(node: ir.Node) -> bool:
    """Whether it adds up all pixels, where float32 errs most, and has no float64 kernel."""
    return operator_name(node) in ("GlobalAveragePool", "InstanceNormalization")


def seed_attribute(node: ir.Node, seed: int) -> ir.Attr:
    """The seed of a random operator, in the type that it takes."""
    return ir.AttrInt64("seed", seed) if node.op_type == "Dropout" else ir.AttrFloat32("seed", seed)
