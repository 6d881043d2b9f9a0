"""Products of matrices."""

from __future__ import annotations

import itertools
import math
from functools import partial

import onnx_ir as ir

from onnx_memopt.ops.dims import broadcast, dim
from onnx_memopt.ops.factors.records import (
    Factor,
    Merge,
    Term,
    accumulating,
    first_only,
    labels,
    parallel,
    proven_dims,
)
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.nodes import NoRuleError, NotKnownError, attribute, operand, operator_name
from onnx_memopt.ops.record import KernelCall, Table, Trait, WorkKind, contrib
from onnx_memopt.ops.shaping import broadcast_dims, dims_of, element_count, like_input, product_type
from onnx_memopt.ops.signature import signature


def _right_index(node: ir.Node) -> int:
    return TABLE[operator_name(node)].matrices[0]


def _einsum_terms(node: ir.Node, ranks: list[int]) -> tuple[list[str], str]:
    """One letter for each axis of the inputs and of the output; digits stand for `...`."""
    equation = attribute(node, "equation").replace(" ", "")
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    digits = "0123456789"[: max(spare)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    spelled = [
        term.replace("...", digits[len(digits) - count :])
        for term, count in zip(terms, spare, strict=True)
    ]
    return spelled, result.replace("...", digits)


def product_terms(node: ir.Node, shapes: Shapes) -> tuple[str, str, str] | None:
    """A plain product of two tensors as an einsum: the letters of both, and of the result."""
    name, ranks = operator_name(node), [len(shapes.dims(value) or ()) for value in node.inputs]
    if len(ranks) != 2 or min(ranks) < 2 or shapes.dims(node.outputs[0]) is None:
        return None
    if name == "Einsum":
        (left, right), result = _einsum_terms(node, ranks)
        return left, right, result
    is_turned = any(attribute(node, key) for key in ("transBatchA", "transBatchB"))
    if name not in ("MatMul", "com.microsoft.FusedMatMul") or is_turned:
        return None
    batch = "".join(chr(ord("A") + axis) for axis in range(max(ranks) - 2))
    left = batch + ("km" if attribute(node, "transA") else "mk")
    right = batch + ("nk" if attribute(node, "transB") else "kn")
    return left[-ranks[0] :], right[-ranks[1] :], batch + "mn"


def _matmul_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    left, right = (dims_of(node, shapes), dims_of(node, shapes, _right_index(node)))
    if attribute(node, "transBatchA") or attribute(node, "transBatchB"):
        raise NotKnownError("transposed batches")
    rows = left[-1 if attribute(node, "transA") else -2 :][:1] if len(left) > 1 else ()
    columns = right[-2 if attribute(node, "transB") else -1 :][:1] if len(right) > 1 else ()
    dims = (*broadcast_dims(left[:-2], right[:-2]), *rows, *columns)
    return [Fact(product_type(node, shapes), dims)]


def _gemm_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    rows = dims_of(node, shapes)[1 if attribute(node, "transA") else 0]
    columns = dims_of(node, shapes, 1)[0 if attribute(node, "transB") else 1]
    return like_input(node, shapes, (rows, columns))


def _einsum_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    operands = [dims_of(node, shapes, index) for index in range(len(node.inputs))]
    terms, result = _einsum_terms(node, [len(dims) for dims in operands])
    axes = list(zip("".join(terms), itertools.chain(*operands), strict=True))
    dims = [broadcast(*(size for name, size in axes if name == letter)) for letter in result]
    return like_input(node, shapes, dims)


def _columns(node: ir.Node, shapes: Shapes, index: int) -> str | None:
    """Weights stay whole: the runtime packs them once, and could not pack a slice."""
    return None if node.inputs[index] in shapes.fixed else "columns"


def _contracted(node: ir.Node, shapes: Shapes, axes: list[int | None], **more: int) -> list[Factor]:
    """The axes that a plain product sums over, unless that would cut a weight's matrix."""
    is_plain = operator_name(node) in ("Einsum", "Gemm", "MatMul", "com.microsoft.FusedMatMul")
    is_packed = node.op_type != "Einsum" and node.inputs[1] in shapes.fixed
    return accumulating(node, shapes, axes, Merge.ADD, **more) if is_plain and not is_packed else []


def _matmul(node: ir.Node, shapes: Shapes) -> list[Factor]:
    right_index = _right_index(node)
    left_rank, right_rank = (len(proven_dims(node, shapes, i)) for i in (0, right_index))
    if min(left_rank, right_rank) < 2 or any(
        attribute(node, name) for name in ("transBatchA", "transBatchB")
    ):
        raise NoRuleError("of a vector or with transposed batches")
    batch = labels(max(left_rank, right_rank) - 2)
    extras = [i for i, value in enumerate(node.inputs) if value and i not in (0, right_index)]
    if any(len(proven_dims(node, shapes, i)) > 1 for i in extras):
        raise NoRuleError("with a scale for each batch")
    of_left = {"MatMulInteger": (2,), "QLinearMatMul": (1, 2), "MatMulIntegerToFloat": (2, 4)}
    for index in set(of_left.get(node.op_type, ())) & set(extras):
        if any(size != 1 for size in proven_dims(node, shapes, index)):
            raise NoRuleError("with a scale for each row")
    columns = None if extras else _columns(node, shapes, right_index)
    terms: list[Term] = [()] * len(node.inputs)
    terms[0] = [*batch, *["rows", None][:: -1 if attribute(node, "transA") else 1]]
    terms[right_index] = [*batch, *[None, columns][:: -1 if attribute(node, "transB") else 1]]
    depths: list[int | None] = [
        left_rank - (2 if attribute(node, "transA") else 1),
        right_rank - (1 if attribute(node, "transB") else 2),
    ]
    factors = parallel(node, shapes, terms, [[*batch, "rows", columns]])
    return factors + _contracted(node, shapes, depths)


def _gemm(node: ir.Node, shapes: Shapes) -> list[Factor]:
    columns = _columns(node, shapes, 1)
    left = ["rows", None][:: -1 if attribute(node, "transA") else 1]
    right = [None, columns][:: -1 if attribute(node, "transB") else 1]
    factors = parallel(node, shapes, [left, right, ["rows", columns]], [["rows", columns]])
    depths: list[int | None] = [left.index(None), int(bool(attribute(node, "transB")))]
    return factors + _contracted(node, shapes, depths, addend=2)


def _einsum(node: ir.Node, shapes: Shapes) -> list[Factor]:
    ranks = [len(proven_dims(node, shapes, index)) for index in range(len(node.inputs))]
    terms, result = _einsum_terms(node, ranks)
    factors = parallel(node, shapes, [list(term) for term in terms], [list(result)])
    for letter in sorted({*"".join(terms)} - {*result}):
        if all(term.count(letter) < 2 for term in terms):
            axes = [term.index(letter) if letter in term else None for term in terms]
            factors += _contracted(node, shapes, axes)
    return factors


def _flops(node: ir.Node, shapes: Shapes) -> float:
    left = shapes.concrete(node.inputs[0]) or (1,)
    depth = left[-2 if attribute(node, "transA") and len(left) > 1 else -1]
    return 2.0 * element_count(shapes, node.outputs[0]) * depth


def _einsum_scratch(call: KernelCall) -> int:
    """Transposed operands, their product, and that again if its axes must be reordered."""
    terms, result = _einsum_terms(call.node, [len(shape or ()) for shape in call.input_shapes])
    is_reordered = list(result) != sorted(result, key="".join(terms).index)
    products = (1 + is_reordered) * math.prod(call.result_shape) * call.itemsize
    return products + sum(map(call.nbytes, range(len(terms))))


def _quantised_gemm(node: ir.Node, shapes: Shapes) -> str:
    left = "Km" if attribute(node, "transA") else "mK"
    right = "NK" if attribute(node, "transB") else "KN"
    bias = () if operand(node, 6) is None else dims_of(node, shapes, 6)
    return f"{left},*,*,{right},*,*,{'m_' if len(bias) == 2 and bias[0] != 1 else '*'},*,*->mN"


def _quantised_gemm_type(node: ir.Node, shapes: Shapes) -> ir.DataType | None:
    return ir.DataType.FLOAT if operand(node, 8) is None else shapes.dtype(node.inputs[8])


def _packed_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    return like_input(node, shapes, (*dims_of(node, shapes)[:-1], dim(attribute(node, "N"))))


TABLE = Table()
_add = partial(
    TABLE.add,
    shape=_matmul_shape,
    factors=_matmul,
    work=WorkKind.PRODUCT,
    flops=_flops,
    matrices=(1,),
)
_add("MatMul" + contrib("FusedMatMul TransposeMatMul"))
_add("Gemm" + contrib("FusedGemm"), shape=_gemm_shape, factors=_gemm)
TABLE.add("Gemm", rank_inputs=())
_add("Einsum", shape=_einsum_shape, factors=_einsum, scratch=_einsum_scratch)
_add(
    contrib("MatMulBnb4 MatMulNBits"), shape=_packed_shape, factors=partial(first_only, whole=[-1])
)
TABLE.add(contrib("MatMulNBits"), Trait.HALF_KERNEL)
_add(contrib("CDist"), **signature("mK,nK->mn"))
TABLE.add("Det", **signature("...MM->..."))
TABLE.add(contrib("Inverse"), **signature("...MM->...MM"))

_add = partial(_add, work=WorkKind.INTEGER_PRODUCT)
_add("MatMulInteger" + contrib("MatMulIntegerToFloat"))
_add("QLinearMatMul", matrices=(3,))
# It quantises by the range of its whole input.
_add(contrib("DynamicQuantizeMatMul"), factors=None)
_add(contrib("MatMulInteger16"), **signature("...mK,KN->...mN", ir.DataType.INT32))
_add(contrib("QGemm"), **signature(_quantised_gemm, _quantised_gemm_type), matrices=(3,))
TABLE.add(contrib("GemmFastGelu"))
