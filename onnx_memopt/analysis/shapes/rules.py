"""The table of shape rules, and the rules of operators that compute."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import contents, layout
from onnx_memopt.analysis.shapes.layout import broadcast_dims, dims_of, like_input
from onnx_memopt.ops import families
from onnx_memopt.ops.dims import (
    ONE,
    Dim,
    as_float32,
    broadcast,
    ceil_div,
    dim,
    maximum,
    minimum,
    unknown,
)
from onnx_memopt.ops.facts import Dims, Fact, Shapes
from onnx_memopt.ops.geometry import Kernel, filters_of, kernels, resize_request
from onnx_memopt.ops.nodes import (
    NotKnownError,
    attribute,
    einsum_terms,
    operand,
    operator_name,
    reduced_axes,
)

_TYPE = ir.DataType
_FIRST_OPSET_OF_NUMPY_BROADCAST = 7
_FIRST_OPSET_OF_BOOL_MASK = 10


def _constant(node: ir.Node, _: Shapes) -> list[Fact]:
    ((name, found),) = node.attributes.items()
    if name == "value" and found.value is not None:
        return [contents.tensor_fact(found.value)]
    dtype = {"int": np.int64, "float": np.float32}[name.removeprefix("value_").removesuffix("s")]
    if found.value is None:
        raise NotKnownError("value")
    return [contents.tensor_fact(ir.tensor(np.array(found.value, dtype)))]


def _sequence_length(node: ir.Node, _: Shapes) -> list[Fact]:
    producer = node.inputs[0].producer() if node.inputs[0] is not None else None
    is_empty = producer is not None and producer.op_type == "SequenceEmpty"
    return [Fact(_TYPE.INT64, (), contents.array([dim(0) if is_empty else unknown()], ()))]


def _elementwise(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dtype = shapes.dtype(node.inputs[1 if node.op_type == "Where" else 0])
    if node.op_type in families.PREDICATES:
        dtype = _TYPE.BOOL
    elif node.op_type == "Cast":
        dtype = _TYPE(attribute(node, "to"))
    # Clip's bounds may be vectors of one element without raising the rank.
    follows_first = node.op_type == "Clip" or shapes.opset < _FIRST_OPSET_OF_NUMPY_BROADCAST
    operands = node.inputs[:1] if follows_first else node.inputs
    known = [shapes.fact(value).dims for value in operands if value is not None]
    if None in known:
        return [Fact(dtype)]
    return [Fact(dtype, broadcast_dims(*(dims for dims in known if dims is not None)))]


def _same(node: ir.Node, shapes: Shapes) -> list[Fact]:
    return [Fact(shapes.dtype(node.inputs[0]), dims_of(node, shapes))]


def _retyped(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dtype = shapes.dtype(node.inputs[0])
    if node.op_type == "QuantizeLinear":
        stated = _TYPE(attribute(node, "output_dtype") or _TYPE.UINT8)
        dtype = stated if operand(node, 2) is None else shapes.dtype(node.inputs[2])
    elif node.op_type in ("CastLike", "DequantizeLinear"):
        stated = _TYPE(attribute(node, "output_dtype", 0))
        dtype = stated or shapes.dtype(node.inputs[1])
    elif attribute(node, "dtype"):
        dtype = _TYPE(attribute(node, "dtype"))
    return [Fact(dtype, dims_of(node, shapes))]


def _dynamic_quantize(node: ir.Node, shapes: Shapes) -> list[Fact]:
    return [Fact(_TYPE.UINT8, dims_of(node, shapes)), Fact(_TYPE.FLOAT, ()), Fact(_TYPE.UINT8, ())]


def _dropout(node: ir.Node, shapes: Shapes) -> list[Fact]:
    is_bool = shapes.opset >= _FIRST_OPSET_OF_BOOL_MASK
    mask_type = _TYPE.BOOL if is_bool else shapes.dtype(node.inputs[0])
    return [*_same(node, shapes), Fact(mask_type, dims_of(node, shapes))]


def _layer_norm(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = dims_of(node, shapes)
    axis = attribute(node, "axis", -1) % len(dims)
    stash = _TYPE(attribute(node, "stash_type", _TYPE.FLOAT))
    statistic = Fact(stash, (*dims[:axis], *contents.ones(len(dims) - axis)))
    (result,) = _same(node, shapes)
    if node.op_type in ("RMSNormalization", "SimplifiedLayerNormalization"):
        result = Fact(shapes.dtype(node.inputs[1]), dims)
    return [result, statistic, statistic, result]


def _reduce(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = dims_of(node, shapes)
    axes = reduced_axes(node, shapes, len(dims))
    if attribute(node, "keepdims", 1):
        dims = tuple(ONE if axis in axes else size for axis, size in enumerate(dims))
    else:
        dims = tuple(size for axis, size in enumerate(dims) if axis not in axes)
    is_index = node.op_type.startswith("Arg")
    return [Fact(_TYPE.INT64 if is_index else shapes.dtype(node.inputs[0]), dims)]


def _top_k(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = list(dims_of(node, shapes))
    stated = attribute(node, "k")
    count = (shapes.elements(operand(node, 1)) or (unknown(),))[0]
    dims[attribute(node, "axis", -1)] = count if stated is None else dim(stated)
    return [*like_input(node, shapes, dims), Fact(_TYPE.INT64, tuple(dims))]


def _product_type(node: ir.Node, shapes: Shapes) -> ir.DataType | None:
    if node.op_type.endswith("Integer"):
        return _TYPE.INT32
    if node.op_type.startswith("QLinear"):
        return shapes.dtype(node.inputs[7])
    return shapes.dtype(node.inputs[2 if node.op_type.endswith("ToFloat") else 0])


def _matmul(node: ir.Node, shapes: Shapes) -> list[Fact]:
    left, right = (
        dims_of(node, shapes),
        dims_of(node, shapes, families.MATMULS[operator_name(node)]),
    )
    if attribute(node, "transBatchA") or attribute(node, "transBatchB"):
        raise NotKnownError("transposed batches")
    rows = left[-1 if attribute(node, "transA") else -2 :][:1] if len(left) > 1 else ()
    columns = right[-2 if attribute(node, "transB") else -1 :][:1] if len(right) > 1 else ()
    dims = (*broadcast_dims(left[:-2], right[:-2]), *rows, *columns)
    return [Fact(_product_type(node, shapes), dims)]


def _gemm(node: ir.Node, shapes: Shapes) -> list[Fact]:
    rows = dims_of(node, shapes)[1 if attribute(node, "transA") else 0]
    columns = dims_of(node, shapes, 1)[0 if attribute(node, "transB") else 1]
    return like_input(node, shapes, (rows, columns))


def _einsum(node: ir.Node, shapes: Shapes) -> list[Fact]:
    operands = [dims_of(node, shapes, index) for index in range(len(node.inputs))]
    terms, result = einsum_terms(node, [len(dims) for dims in operands])
    axes = list(zip("".join(terms), itertools.chain(*operands), strict=True))
    dims = [broadcast(*(size for name, size in axes if name == letter)) for letter in result]
    return like_input(node, shapes, dims)


def _slid(length: Dim, kernel: Kernel, is_ceil: bool, is_pool: bool) -> Dim:
    if kernel.is_same:
        return ceil_div(length, kernel.stride)
    room = length + kernel.pad_before + kernel.pad_after - kernel.span
    if not is_ceil:
        if is_pool and kernel.stride > 1:
            # It divides towards zero, so an axis shorter than the kernel may give a row.
            room = maximum(room, minimum(room + kernel.stride - 1, 0))
        return room // kernel.stride + 1
    # A last window that would start in the padding is dropped.
    starts = ceil_div(length + kernel.pad_before, kernel.stride)
    return minimum(ceil_div(room, kernel.stride) + 1, starts)


def _spatial(node: ir.Node, shapes: Shapes) -> Dims:
    pairs = zip(dims_of(node, shapes)[2:], kernels(node, shapes), strict=True)
    is_ceil, is_pool = bool(attribute(node, "ceil_mode")), filters_of(node) is None
    return tuple(_slid(size, kernel, is_ceil, is_pool) for size, kernel in pairs)


def _conv(node: ir.Node, shapes: Shapes) -> list[Fact]:
    channels = (shapes.fact(filters_of(node)).dims or ())[0]
    dims = (dims_of(node, shapes)[0], channels, *_spatial(node, shapes))
    return [Fact(_product_type(node, shapes), dims)]


def _pool(node: ir.Node, shapes: Shapes) -> list[Fact]:
    spatial = _spatial(node, shapes)
    if attribute(node, "auto_pad", "").startswith("SAME") and (
        attribute(node, "ceil_mode") or max(attribute(node, "dilations") or [1]) > 1
    ):
        # The runtime departs from the standard here.
        spatial = tuple(unknown(size.hint) for size in spatial)
    dims = (*dims_of(node, shapes)[:2], *spatial)
    return [*like_input(node, shapes, dims), Fact(_TYPE.INT64, dims)]


def _conv_transpose(node: ir.Node, shapes: Shapes) -> list[Fact]:
    def spread(length: Dim, kernel: Kernel) -> Dim:
        full = (length - 1) * kernel.stride + kernel.span + kernel.output_padding
        if not kernel.is_same:
            return full - kernel.pad_before - kernel.pad_after
        same = length * kernel.stride
        return same if kernel.span >= kernel.stride else unknown(same.hint)

    batch, _, *lengths = dims_of(node, shapes)
    spatial = [spread(*pair) for pair in zip(lengths, kernels(node, shapes), strict=True)]
    if stated := attribute(node, "output_shape"):
        spatial = [dim(length) for length in stated[-len(lengths) :]]
    channels = dims_of(node, shapes, 1)[1] * attribute(node, "group", 1)
    return like_input(node, shapes, (batch, channels, *spatial))


def _resize(node: ir.Node, shapes: Shapes) -> list[Fact]:
    def scaled(length: Dim, scale: float) -> Dim:
        ratio = Fraction(scale)
        if ratio.denominator <= 64:
            total = length * ratio.numerator
            is_shift = ratio.numerator.bit_count() == 1  # which float32 does not round
            return (total if is_shift else as_float32(total)) // ratio.denominator
        # The product is rounded as a float, which integers cannot follow.
        if length.hint is None:
            return unknown()
        number = int(np.float32(scale) * np.float32(length.hint))
        return unknown(number) if length.value is None else dim(number)

    dims = dims_of(node, shapes)
    try:
        scales, sizes = resize_request(node, shapes, len(dims))
    except NotKnownError:
        return like_input(node, shapes, [unknown() for _ in dims])
    resized = [sizes.get(i) or scaled(size, scales.get(i, 1.0)) for i, size in enumerate(dims)]
    return like_input(node, shapes, resized)


_SAME_SHAPE = (
    "BatchNormalization CumSum GroupNormalization InstanceNormalization LRN LpNormalization "
    "MeanVarianceNormalization ReverseSequence RotaryEmbedding ScatterElements ScatterND Trilu "
    "com.microsoft.RotaryEmbedding"
)
_RETYPED = "Bernoulli CastLike DequantizeLinear QuantizeLinear RandomNormalLike RandomUniformLike"

RULES: dict[str, Callable[[ir.Node, Shapes], list[Fact]]] = {
    **layout.RULES,
    **dict.fromkeys(families.ELEMENTWISE, _elementwise),
    **dict.fromkeys((*_SAME_SHAPE.split(), *families.SOFTMAXES), _same),
    **dict.fromkeys(_RETYPED.split(), _retyped),
    **dict.fromkeys(families.LAYER_NORMS | families.SKIP_NORMS, _layer_norm),
    **dict.fromkeys(families.REDUCTIONS, _reduce),
    **dict.fromkeys(families.MATMULS, _matmul),
    **dict.fromkeys(families.CONVOLUTIONS, _conv),
    **dict.fromkeys(families.POOLS, _pool),
    "Constant": _constant,
    "ConvTranspose": _conv_transpose,
    "Dropout": _dropout,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "Resize": _resize,
    "SequenceEmpty": lambda node, shapes: [],
    "SequenceLength": _sequence_length,
    "TopK": _top_k,
    "Upsample": _resize,
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.MatMulNBits": lambda node, shapes: like_input(
        node, shapes, (*dims_of(node, shapes)[:-1], dim(attribute(node, "N")))
    ),
}
