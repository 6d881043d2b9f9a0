"""Which weights the CPU's kernels copy into a layout of their own while the model loads."""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.prices import PRICES
from onnx_memopt.target.work import Work, unpacked

_PACKED_INPUTS = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "ConvTranspose"), (1,)),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"), (1,)),
    **dict.fromkeys(("MatMulNBits", "Attention", "QAttention"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "DynamicQuantizeLSTM"), (1, 2)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), (3,)),
}


def packs(node: ir.Node, index: int, rank: int) -> bool:
    """Whether the kernel packs that input, given a constant of so many axes, and then drops it."""
    is_stack = node.op_type.endswith("MatMul") and rank != 2
    return index in _PACKED_INPUTS.get(node.op_type, ()) and not is_stack


def needs_local_filters(node: ir.Node, shapes: Shapes) -> bool:
    """Whether the runtime reorders or folds the node's weights, if they lie in its own graph."""
    if node.op_type != "Conv":
        return node.op_type == "BatchNormalization"
    folds = (
        reader.op_type in ("BatchNormalization", "Add", "Mul") and reader.inputs[1] in shapes.fixed
        for reader in node.outputs[0].consumers()
    )
    return len(shapes.concrete(node.inputs[1]) or ()) == 4 or any(folds)


def repacking_seconds(nbytes: int) -> float:
    """What products of a few rows lose on each call if so many bytes were not packed ahead."""
    work = Work("packed product", nbytes, 0, nbytes)
    return PRICES["cpu"].seconds([unpacked(work)]) - PRICES["cpu"].seconds([work])
