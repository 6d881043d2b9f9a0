"""Which weights the CPU's kernels copy into a layout of their own while the model loads."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_memopt.graph.builder import PLAIN_TYPES
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.graph.roles import is_added
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.kinds import needs_local_constants
from onnx_memopt.ops.nodes import is_dequantiser
from onnx_memopt.target.prices import PRICES
from onnx_memopt.target.work import Work, unpacked
from onnx_memopt.units import PAGE_BYTES

_PACKED_INPUTS = {
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "FusedGemm", "ConvTranspose"), (1,)),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"), (1,)),
    **dict.fromkeys(("MatMulNBits", "Attention", "QAttention"), (1,)),
    **dict.fromkeys(("LSTM", "GRU", "DynamicQuantizeLSTM"), (1, 2)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), (3,)),
}
_RESHAPED_TYPES = PLAIN_TYPES - {ir.DataType.STRING, ir.DataType.BFLOAT16}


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


def needs_local_quantised(node: ir.Node) -> bool:
    """Whether its quantised weights must lie in its own graph.

    The runtime fails to load a matrix from outside the graph that fuses it, and packs integer
    filters only from nearby.
    """
    return is_dequantiser(node) or needs_local_constants(node)


def foldable_weights(graph: ir.Graph) -> Iterator[ir.Value]:
    """The large initializers of added subgraphs that a Reshape could bring in from outside."""
    for body in (b for node in graph.all_nodes() if is_added(node) for b in subgraphs(node)):
        for value in body.initializers.values():
            if (tensor := value.const_value) is not None and can_fold_in(tensor):
                yield value


def can_fold_in(tensor: ir.TensorProtocol) -> bool:
    return tensor.nbytes > PAGE_BYTES and tensor.dtype in _RESHAPED_TYPES


def is_mapped(tensor: ir.TensorProtocol, external_data: bool) -> bool:
    """Whether the runtime will read the weight from a file of its own."""
    return external_data or isinstance(tensor, ir.ExternalTensor)


def repacking_seconds(nbytes: int) -> float:
    """What products of a few rows lose on each call if so many bytes were not packed ahead."""
    work = Work("packed product", nbytes, 0, nbytes)
    return PRICES["cpu"].seconds([unpacked(work)]) - PRICES["cpu"].seconds([work])
