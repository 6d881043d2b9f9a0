"""Factors of arithmetic: elementwise operators, products, normalisations and reductions."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnx_memopt.ops import families
from onnx_memopt.ops.factors.records import (
    Combiner,
    Factor,
    Term,
    first_output,
    labels,
    one_axis,
    output_rank,
    parallel,
    proven_dims,
)
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.ops.nodes import (
    NotKnownError,
    attribute,
    einsum_terms,
    integers,
    is_used,
    operand,
    operator_name,
    reduced_axes,
)

_FIRST_OPSET_OF_SINGLE_AXIS_SOFTMAX = 13
# Narrower floats would round each tile's partial result.
_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_COMBINERS = {
    "GlobalAveragePool": Combiner.MEAN,
    "GlobalMaxPool": Combiner.POOLED_MAX,
    "ReduceL1": Combiner.SUM,
    "ReduceL2": Combiner.NORM,
    "ReduceLogSumExp": Combiner.LOG_SUM_EXP,
    "ReduceMax": Combiner.MAX,
    "ReduceMean": Combiner.MEAN,
    "ReduceMin": Combiner.MIN,
    "ReduceProd": Combiner.PRODUCT,
    "ReduceSum": Combiner.SUM,
    "ReduceSumSquare": Combiner.SUM,
}


def _aligned(node: ir.Node, shapes: Shapes, whole: list[int] | range) -> list[Factor]:
    term = labels(output_rank(node, shapes), whole)
    return parallel(node, shapes, [term] * len(node.inputs), [term] * len(node.outputs))


def _first_only(node: ir.Node, shapes: Shapes, whole: list[int] | range) -> list[Factor]:
    term = labels(output_rank(node, shapes), whole)
    return parallel(node, shapes, [term], [term] * len(node.outputs))


def _dropout(node: ir.Node, shapes: Shapes) -> list[Factor]:
    is_training = operand(node, 2) is not None and integers(node, shapes, "mode", 2) != [0]
    return [] if is_training else _first_only(node, shapes, [])


def _softmax(node: ir.Node, shapes: Shapes) -> list[Factor]:
    if shapes.opset >= _FIRST_OPSET_OF_SINGLE_AXIS_SOFTMAX:
        return _aligned(node, shapes, [attribute(node, "axis", -1)])
    return _trailing(node, shapes, attribute(node, "axis", 1))


def _trailing(node: ir.Node, shapes: Shapes, axis: int) -> list[Factor]:
    rank = output_rank(node, shapes)
    return _aligned(node, shapes, range(axis % rank, rank))


def _cumulative(node: ir.Node, shapes: Shapes) -> list[Factor]:
    return _first_only(node, shapes, integers(node, shapes, "axis", 1) or [0])


def _batch_norm(node: ir.Node, shapes: Shapes) -> list[Factor]:
    is_training = attribute(node, "training_mode") or len(node.outputs) > 1
    return [] if is_training else _first_only(node, shapes, [1])


def _over_axes(
    node: ir.Node, shapes: Shapes, axes: list[int] | range, combiner: Combiner, *, is_kept: bool
) -> list[Factor]:
    dims = proven_dims(node, shapes)
    return [
        Factor(
            one_axis(node, axis), first_output(node, axis if is_kept else None), combiner=combiner
        )
        for axis in axes
        if (dims[axis].hint or 0) > 1
    ]


def _instance_norm(node: ir.Node, shapes: Shapes) -> list[Factor]:
    dims = proven_dims(node, shapes)
    factors = _first_only(node, shapes, range(1, len(dims)))
    if shapes.dtype(node.inputs[0]) not in _WIDE_FLOATS or (
        node.op_type == "GroupNormalization" and dims[1].value is None
    ):
        return factors
    return factors + _over_axes(node, shapes, range(2, len(dims)), Combiner.MOMENTS, is_kept=True)


def _dynamic_quantize(node: ir.Node, shapes: Shapes) -> list[Factor]:
    axes = range(len(proven_dims(node, shapes)))
    return _over_axes(node, shapes, axes, Combiner.RANGE, is_kept=True)


def _quantize(node: ir.Node, shapes: Shapes) -> list[Factor]:
    dtypes = (shapes.dtype(node.inputs[0]), shapes.dtype(node.outputs[0]))
    if attribute(node, "block_size") or any(t is None or t.bitwidth < 8 for t in dtypes):
        return []
    is_per_tensor = all(size == 1 for size in proven_dims(node, shapes, 1))
    return _first_only(node, shapes, [] if is_per_tensor else [attribute(node, "axis", 1)])


def _reduce(node: ir.Node, shapes: Shapes) -> list[Factor]:
    rank = len(proven_dims(node, shapes))
    axes = reduced_axes(node, shapes, rank)
    term = labels(rank, axes)
    kept = term if attribute(node, "keepdims", 1) else [a for a in term if a is not None]
    factors = parallel(node, shapes, [term], [kept])
    combiner = _COMBINERS.get(node.op_type)
    if combiner is None or shapes.dtype(node.inputs[0]) not in _WIDE_FLOATS:
        return factors
    return factors + _over_axes(node, shapes, axes, combiner, is_kept=False)


def _columns(node: ir.Node, shapes: Shapes, index: int) -> str | None:
    """Weights stay whole: the runtime packs them once, and could not pack a slice."""
    return None if node.inputs[index] in shapes.fixed else "columns"


def _matmul(node: ir.Node, shapes: Shapes) -> list[Factor]:
    right_index = families.MATMULS[operator_name(node)]
    left_rank, right_rank = (len(proven_dims(node, shapes, i)) for i in (0, right_index))
    if min(left_rank, right_rank) < 2 or any(
        attribute(node, name) for name in ("transBatchA", "transBatchB")
    ):
        return []
    batch = labels(max(left_rank, right_rank) - 2)
    extras = [i for i, value in enumerate(node.inputs) if value and i not in (0, right_index)]
    # Scales and zero points that are given for each row or each batch are not followed.
    if any(len(proven_dims(node, shapes, i)) > 1 for i in extras):
        return []
    of_left = {"MatMulInteger": (2,), "QLinearMatMul": (1, 2), "MatMulIntegerToFloat": (2, 4)}
    for index in set(of_left.get(node.op_type, ())) & set(extras):
        if any(size != 1 for size in proven_dims(node, shapes, index)):
            return []
    columns = None if extras else _columns(node, shapes, right_index)
    terms: list[Term] = [()] * len(node.inputs)
    terms[0] = [*batch, *["rows", None][:: -1 if attribute(node, "transA") else 1]]
    terms[right_index] = [*batch, *[None, columns][:: -1 if attribute(node, "transB") else 1]]
    return parallel(node, shapes, terms, [[*batch, "rows", columns]])


def _gemm(node: ir.Node, shapes: Shapes) -> list[Factor]:
    columns = _columns(node, shapes, 1)
    left = ["rows", None][:: -1 if attribute(node, "transA") else 1]
    right = [None, columns][:: -1 if attribute(node, "transB") else 1]
    return parallel(node, shapes, [left, right, ["rows", columns]], [["rows", columns]])


def _einsum(node: ir.Node, shapes: Shapes) -> list[Factor]:
    ranks = [len(proven_dims(node, shapes, index)) for index in range(len(node.inputs))]
    terms, result = einsum_terms(node, ranks)
    return parallel(node, shapes, [list(term) for term in terms], [list(result)])


def _recurrent(node: ir.Node, shapes: Shapes) -> list[Factor]:
    if attribute(node, "layout") or not node.outputs[0].name or not is_used(node.outputs[0]):
        raise NotKnownError("a batch axis in the first output")
    rows: Term = ("rows", None)
    return parallel(node, shapes, [rows, (), (), (), ["rows"], rows, rows], [rows] * 3)


RULES: dict[str, Callable[[ir.Node, Shapes], list[Factor]]] = {
    **dict.fromkeys(families.ELEMENTWISE, lambda node, shapes: _aligned(node, shapes, [])),
    **dict.fromkeys(families.SOFTMAXES, _softmax),
    **dict.fromkeys(
        families.LAYER_NORMS | families.SKIP_NORMS,
        lambda node, shapes: _trailing(node, shapes, attribute(node, "axis", -1)),
    ),
    **dict.fromkeys(families.REDUCTIONS, _reduce),
    **dict.fromkeys(families.MATMULS, _matmul),
    **dict.fromkeys(families.RECURRENT, _recurrent),
    "BatchNormalization": _batch_norm,
    "CumSum": _cumulative,
    "DequantizeLinear": _quantize,
    "Dropout": _dropout,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "GroupNormalization": _instance_norm,
    "InstanceNormalization": _instance_norm,
    "LRN": lambda node, shapes: _first_only(node, shapes, [1]),
    "LpNormalization": lambda node, shapes: _first_only(
        node, shapes, [attribute(node, "axis", -1)]
    ),
    "QuantizeLinear": _quantize,
    "TopK": lambda node, shapes: _first_only(node, shapes, [attribute(node, "axis", -1)]),
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.MatMulNBits": lambda node, shapes: _first_only(node, shapes, [-1]),
}
# Their other inputs only name a type or a bound.
RULES["CastLike"] = RULES["Clip"] = lambda node, shapes: _first_only(node, shapes, [])
# It quantises by the range of its whole input.
del RULES["com.microsoft.DynamicQuantizeMatMul"]
