"""Which nodes give the same outputs, and do nothing else, when they are run again."""

from __future__ import annotations

from functools import cache

import onnx
import onnx_ir as ir

RANDOM_OPERATORS = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)

# Operators of the runtime's own that were checked to be plain functions of their inputs. The
# rest of its domain holds samplers, dropouts and kernels that update a cache in place.
_RUNTIME_OPERATORS = {
    "": frozenset({"SimplifiedLayerNormalization"}),
    "com.microsoft": frozenset(
        {
            "Attention",
            "BiasAdd",
            "BiasGelu",
            "BiasSoftmax",
            "BiasSplitGelu",
            "DequantizeLinear",
            "DynamicQuantizeMatMul",
            "EmbedLayerNormalization",
            "FastGelu",
            "FusedConv",
            "FusedGemm",
            "FusedMatMul",
            "GatherBlockQuantized",
            "Gelu",
            "GemmFastGelu",
            "GroupNorm",
            "MatMulIntegerToFloat",
            "MatMulNBits",
            "MultiHeadAttention",
            "QAttention",
            "QGemm",
            "QLinearAdd",
            "QLinearAveragePool",
            "QLinearConcat",
            "QLinearGlobalAveragePool",
            "QLinearLeakyRelu",
            "QLinearMul",
            "QLinearSigmoid",
            "QLinearSoftmax",
            "QuantizeLinear",
            "QuickGelu",
            "RotaryEmbedding",
            "SkipGroupNorm",
            "SkipLayerNormalization",
            "SkipSimplifiedLayerNormalization",
        }
    ),
}
_GRAPH_ATTRIBUTES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_TRAINING_MODE_INPUT = 2


def is_repeatable(node: ir.Node) -> bool:
    """Whether the operator is known and deterministic, and holds no subgraph."""
    if any(attribute.type in _GRAPH_ATTRIBUTES for attribute in node.attributes.values()):
        return False
    if node.domain == "" and node.op_type == "Dropout":
        return not _may_be_training(node)
    return _is_deterministic(node.domain, node.op_type)


@cache
def _is_deterministic(domain: str, op_type: str) -> bool:
    if op_type in _RUNTIME_OPERATORS.get(domain, ()):
        return True
    is_standard = domain in ("", "ai.onnx.ml") and onnx.defs.has(op_type, domain)
    return is_standard and op_type not in RANDOM_OPERATORS


def _may_be_training(dropout: ir.Node) -> bool:
    mode = next(iter(dropout.inputs[_TRAINING_MODE_INPUT:]), None)
    if mode is None:
        return False
    if mode.is_graph_input():  # An initializer that is also an input is only a default.
        return True
    tensor = ir.convenience.get_const_tensor(mode)
    return tensor is None or bool(tensor.numpy().any())
