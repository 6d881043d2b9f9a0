"""Questions about a node's operator, for the code outside `ops/`, which compares no names."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_memopt.ops.nodes import operator_name
from onnx_memopt.ops.record import BLOCKED_LAYOUT, contrib


def _one_of(names: str) -> Callable[[ir.Node | None], bool]:
    wanted = frozenset(names.split())
    return lambda node: node is not None and operator_name(node) in wanted


is_constant = _one_of("Constant")
is_if = _one_of("If")
is_loop = _one_of("Loop")
is_shape = _one_of("Shape")
is_size = _one_of("Size")
is_transpose = _one_of("Transpose")
is_reshape = _one_of("Reshape")
is_identity = _one_of("Identity")
fuses_with_reshape = _one_of("Reshape Squeeze Unsqueeze")
is_concat = _one_of("Concat")
is_addition = _one_of("Add")
is_multiplication = _one_of("Mul")
is_sum = _one_of("Sum")
is_top_k = _one_of("TopK")
is_log_softmax = _one_of("LogSoftmax")
is_group_norm = _one_of("GroupNormalization")
is_cast = _one_of("Cast CastLike")
is_quantiser = _one_of("QuantizeLinear" + contrib("QuantizeLinear"))
is_dynamic_quantiser = _one_of("DynamicQuantizeLinear")
is_integer_product = _one_of("MatMulInteger")
is_layer_statistic = _one_of("LayerNormalization ReduceMean")
is_convolution = _one_of(f"Conv {BLOCKED_LAYOUT}.Conv")
is_matrix_product = _one_of("Gemm MatMul")
is_plain_product = _one_of("Einsum Gemm MatMul")
"""It runs the same kernel whether its operands are constants or not."""
broadcasts_operands = _one_of("Add And Div Mul Or Sub Where")
makes_a_copy = _one_of("Cast ConstantOfShape Expand Tile Transpose")
is_cheap_copy = _one_of("Cast Expand Gather ReverseSequence Slice Transpose")
"""It is worth repeating on a few rows even while another reader needs the whole."""
is_control_flow = _one_of("If Loop Scan")
reads_only_shape = _one_of("Shape Size")
copies_elements = _one_of(
    "Expand Flatten Gather Identity Reshape Slice Squeeze Tile Transpose Unsqueeze"
)
"""Each element of its result is an element of its first input."""
picks_elements = _one_of("Gather Slice")
"""It reads only the part of its first input that it returns, whatever the type."""
keeps_sign = _one_of(
    "Add Cast Ceil Clip Concat Div Floor Gather Identity Max Min Mul Pow Reshape Round Slice Sqrt "
    "Squeeze Unsqueeze Where"
)
"""It makes no negative number of inputs that have none, unless it overflows."""
takes_empty_batch = _one_of(
    "AveragePool BatchNormalization Concat ConstantOfShape Conv Expand Flatten Gather Gemm "
    "GlobalAveragePool LayerNormalization MatMul MaxPool ReduceMean ReduceSum Reshape Slice "
    "Softmax Split Squeeze Transpose Unsqueeze"
)
"""Its kernel returns at once, without an error, if the first axis is empty."""
may_overflow = _one_of("Add Cast Mul Pow")
starts_with_cast = _one_of("Cast CastLike GroupNormalization")  # as the runtime expands it
folds_into_convolution = _one_of("Add BatchNormalization Div Mul Sub Transpose")
"""The runtime may remove it after a Conv, if its other inputs are constants."""
needs_local_constants = _one_of("QLinearConv" + contrib("QLinearConv"))
"""Its integer filters are packed only if they lie near its own graph."""


def lengths_input(node: ir.Node) -> int | None:
    """The input that can state every length of the result."""
    return {"Expand": 1, "Reshape": 1, "Resize": 3}.get(operator_name(node))


def is_convolution_or_pool(node: ir.Node) -> bool:
    return node.op_type.endswith(("Conv", "Pool"))


def is_opaque_zero(node: ir.Node) -> bool:
    """Whether it is the length of an empty sequence: a zero that the runtime cannot fold."""
    sequence = node.inputs[0] if operator_name(node) == "SequenceLength" else None
    maker = sequence.producer() if sequence else None
    return maker is not None and operator_name(maker) == "SequenceEmpty"


PACKED_PRODUCTS = ("MatMul", "Gemm", "LSTM", "GRU")
CONVOLUTIONS = ("Conv",)
CONTROL_FLOW = ("Scan", "Loop", "If")


def is_device_copy(node: ir.Node) -> bool:
    return node.op_type in ("MemcpyFromHost", "MemcpyToHost")


def may_pack_weights(node: ir.Node) -> bool:
    """Whether the kernel, fused or not, may copy its later inputs into a layout of its own."""
    return any(word in node.op_type for word in (*PACKED_PRODUCTS, "RNN", "Attention"))


def sums_whole_pictures(node: ir.Node) -> bool:
    """Whether it adds up all pixels, where float32 errs most, and has no float64 kernel."""
    return operator_name(node) in ("GlobalAveragePool", "InstanceNormalization")


def seed_attribute(node: ir.Node, seed: int) -> ir.Attr:
    """The seed of a random operator, in the type that it takes."""
    return ir.AttrInt64("seed", seed) if node.op_type == "Dropout" else ir.AttrFloat32("seed", seed)
