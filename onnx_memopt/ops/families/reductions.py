"""Operators that sum up, search or scan along axes."""

from __future__ import annotations

import functools
import math
from typing import Any

import onnx_ir as ir

from onnx_memopt.ops.arithmetic import ARITHMETIC
from onnx_memopt.ops.contents import array, as_size, contents_of, hinted
from onnx_memopt.ops.dims import ONE, dim, unknown
from onnx_memopt.ops.factors.records import (
    EXACT_TYPES,
    WIDE_FLOATS,
    Combiner,
    Factor,
    first_only,
    labels,
    one_axis,
    over_axes,
    parallel,
    proven_dims,
)
from onnx_memopt.ops.facts import Contents, Fact, Shapes
from onnx_memopt.ops.nodes import NotKnownError, attribute, integers, operand
from onnx_memopt.ops.record import Table, WorkKind
from onnx_memopt.ops.shaping import dims_of, like_input, same_shape

# Partial products do not combine: one may overflow where the kernel has already met a zero.
_COMBINERS = {
    "ArgMax": Combiner.BEST,
    "ArgMin": Combiner.BEST,
    "GlobalAveragePool": Combiner.MEAN,
    "GlobalMaxPool": Combiner.POOLED_MAX,
    "ReduceL1": Combiner.SUM,
    "ReduceL2": Combiner.NORM,
    "ReduceLogSumExp": Combiner.LOG_SUM_EXP,
    "ReduceMax": Combiner.MAX,
    "ReduceMean": Combiner.MEAN,
    "ReduceMin": Combiner.MIN,
    "ReduceSum": Combiner.SUM,
    "ReduceSumSquare": Combiner.SUM,
}


def reduced_axes(node: ir.Node, shapes: Shapes, rank: int) -> list[int]:
    """The axes that a reduction or a global pooling removes."""
    if node.op_type.startswith("Global"):
        return list(range(2, rank))
    if node.op_type.startswith("Arg"):
        return [attribute(node, "axis", 0) % rank]
    if axes := integers(node, shapes, "axes", 1):
        return sorted({axis % rank for axis in axes})
    return [] if attribute(node, "noop_with_empty_axes") else list(range(rank))


def _shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = dims_of(node, shapes)
    axes = reduced_axes(node, shapes, len(dims))
    if attribute(node, "keepdims", 1):
        dims = tuple(ONE if axis in axes else size for axis, size in enumerate(dims))
    else:
        dims = tuple(size for axis, size in enumerate(dims) if axis not in axes)
    is_index = node.op_type.startswith("Arg")
    return [Fact(ir.DataType.INT64 if is_index else shapes.dtype(node.inputs[0]), dims)]


def _top_k(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = list(dims_of(node, shapes))
    stated = attribute(node, "k")
    count = (shapes.elements(operand(node, 1)) or (unknown(),))[0]
    dims[attribute(node, "axis", -1)] = count if stated is None else dim(stated)
    return [*like_input(node, shapes, dims), Fact(ir.DataType.INT64, tuple(dims))]


def _contents(node: ir.Node, shapes: Shapes, shape: list[int]) -> Contents:
    source = contents_of(node, shapes)
    if math.prod(shape) != 1 or len(reduced_axes(node, shapes, source.ndim)) != source.ndim:
        raise NotKnownError("a partial reduction")
    sizes = [as_size(item) for item in source.flat]
    kind = node.op_type.removeprefix("Reduce")
    # Floats round at each step, in an order of the kernel's own.
    is_rounded = shapes.dtype(node.inputs[0]) == ir.DataType.FLOAT and len(sizes) > 2
    if is_rounded or any(size.is_loose for size in sizes):
        fold: Any = {"Max": max, "Min": min, "Sum": sum, "Prod": math.prod}[kind]
        return array([hinted(lambda *numbers: fold(numbers), *sizes)], shape)
    combine = ARITHMETIC[{"Sum": "Add", "Prod": "Mul"}.get(kind, kind)]
    return array([functools.reduce(functools.partial(combine, shapes), sizes)], shape)


def _factors(node: ir.Node, shapes: Shapes) -> list[Factor]:
    rank = len(proven_dims(node, shapes))
    axes = reduced_axes(node, shapes, rank)
    term = labels(rank, axes)
    kept = term if attribute(node, "keepdims", 1) else [a for a in term if a is not None]
    factors = parallel(node, shapes, [term], [kept])
    combiner = _COMBINERS.get(node.op_type)
    types = EXACT_TYPES if combiner is Combiner.BEST else WIDE_FLOATS
    if combiner is None or shapes.dtype(node.inputs[0]) not in types:
        return factors
    return factors + over_axes(node, shapes, axes, combiner, is_kept=False)


def _cumulative(node: ir.Node, shapes: Shapes) -> list[Factor]:
    dims = proven_dims(node, shapes)
    axis = (integers(node, shapes, "axis", 1) or [0])[0] % len(dims)
    factors = first_only(node, shapes, [axis])
    is_forward = not attribute(node, "reverse") and (dims[axis].hint or 0) > 1
    if is_forward and shapes.dtype(node.inputs[0]) in EXACT_TYPES:
        factors.append(Factor(one_axis(node, axis), (axis,), is_cumulative=True))
    return factors


def _top_k_factors(node: ir.Node, shapes: Shapes) -> list[Factor]:
    axis = attribute(node, "axis", -1) % len(proven_dims(node, shapes))
    factors = first_only(node, shapes, [axis])
    # The order of unsorted results depends on the length.
    if attribute(node, "sorted", 1) and shapes.dtype(node.inputs[0]) in EXACT_TYPES:
        factors += over_axes(node, shapes, [axis], Combiner.BEST, is_kept=False)
    return factors


TABLE = Table()
TABLE.add(
    " ".join(_COMBINERS) + " GlobalLpPool ReduceLogSum ReduceProd",
    shape=_shape,
    factors=_factors,
    work=WorkKind.REDUCTION,
)
TABLE.add("ReduceMax ReduceMin ReduceProd ReduceSum", contents=_contents)
TABLE.add("CumSum", shape=same_shape, factors=_cumulative)
TABLE.add(
    "CumProd",
    shape=same_shape,
    factors=lambda node, shapes: first_only(node, shapes, integers(node, shapes, "axis", 1) or [0]),
)
TABLE.add("TopK", shape=_top_k, factors=_top_k_factors)
