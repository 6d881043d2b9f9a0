"""Softmaxes and normalisations."""

from __future__ import annotations

import math
from functools import partial

import onnx_ir as ir

from onnx_memopt.ops.dims import ONE
from onnx_memopt.ops.factors.records import (
    WIDE_FLOATS,
    Combiner,
    Factor,
    aligned,
    first_only,
    output_rank,
    over_axes,
    proven_dims,
)
from onnx_memopt.ops.facts import Fact, Shapes
from onnx_memopt.ops.nodes import FIRST_OPSET_OF_ONE_AXIS, NoRuleError, attribute, softmax_axes
from onnx_memopt.ops.record import KernelCall, Table, Trait, WorkKind, contrib, in_place
from onnx_memopt.ops.shaping import dims_of, same_shape


def _layer_norm_shape(node: ir.Node, shapes: Shapes) -> list[Fact]:
    dims = dims_of(node, shapes)
    axis = attribute(node, "axis", -1) % len(dims)
    stash = ir.DataType(attribute(node, "stash_type", ir.DataType.FLOAT))
    statistic = Fact(stash, (*dims[:axis], *[ONE] * (len(dims) - axis)))
    (result,) = same_shape(node, shapes)
    if node.op_type in ("RMSNormalization", "SimplifiedLayerNormalization"):
        result = Fact(shapes.dtype(node.inputs[1]), dims)
    return [result, statistic, statistic, result]


def _softmax(node: ir.Node, shapes: Shapes) -> list[Factor]:
    axes = softmax_axes(node, shapes.opset, output_rank(node, shapes))
    factors = aligned(node, shapes, axes)
    if (
        len(axes) > 1
        or node.op_type == "Hardmax"
        or shapes.dtype(node.inputs[0]) not in WIDE_FLOATS
        # That kernel drops the NaN that an infinite score puts into its sum.
        or (node.op_type == "LogSoftmax" and shapes.dtype(node.inputs[0]) == ir.DataType.DOUBLE)
    ):
        return factors
    return factors + over_axes(node, shapes, axes, Combiner.SOFTMAX, is_kept=True)


def _trailing(node: ir.Node, shapes: Shapes, axis: int) -> list[Factor]:
    rank = output_rank(node, shapes)
    return aligned(node, shapes, range(axis % rank, rank))


def _batch_norm(node: ir.Node, shapes: Shapes) -> list[Factor]:
    if attribute(node, "training_mode") or len(node.outputs) > 1:
        raise NoRuleError("in training mode")
    return first_only(node, shapes, [1])


def _instance_norm(node: ir.Node, shapes: Shapes) -> list[Factor]:
    dims = proven_dims(node, shapes)
    factors = first_only(node, shapes, range(1, len(dims)))
    if shapes.dtype(node.inputs[0]) not in WIDE_FLOATS or (
        node.op_type == "GroupNormalization" and dims[1].value is None
    ):
        return factors
    return factors + over_axes(node, shapes, range(2, len(dims)), Combiner.MOMENTS, is_kept=True)


def _moved_axis(call: KernelCall) -> int:
    """Any other axis is moved to the end and back. Before opset 13 the input is flattened."""
    shape = call.shape()
    axis = call.node.attributes.get_int("axis", -1)
    if call.opset < FIRST_OPSET_OF_ONE_AXIS or axis in (-1, len(shape) - 1):
        return 0
    return 2 * call.nbytes()


def _squares(call: KernelCall) -> int:
    """A scale for each element, and the squares of one image with its channels padded."""
    _, channels, *pixels = call.shape()
    planes = channels + call.node.attributes.get_int("size", 1) - 1
    return call.nbytes() + planes * math.prod(pixels) * call.itemsize


TABLE = Table()
TABLE.add(
    "Hardmax LogSoftmax Softmax",
    shape=same_shape,
    factors=_softmax,
    work=WorkKind.SOFTMAX,
    scratch=_moved_axis,
)
TABLE.add("LogSoftmax Softmax", Trait.OVERWRITES, pairs=in_place(0))

LAYER_NORMS = frozenset({"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"})
TABLE.add(
    " ".join(sorted(LAYER_NORMS))
    + contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization"),
    Trait.HALF_KERNEL,
    shape=_layer_norm_shape,
    factors=lambda node, shapes: _trailing(node, shapes, attribute(node, "axis", -1)),
    work=WorkKind.NORMALISATION,
)
TABLE.add("LayerNormalization", pairs=in_place(0))
TABLE.add("RMSNormalization SimplifiedLayerNormalization", pairs=in_place(0, only="cpu"))
TABLE.add(contrib("SkipLayerNormalization"), pairs=in_place(0))

_add = partial(TABLE.add, shape=same_shape, factors=_instance_norm, work=WorkKind.NORMALISATION)
_add("GroupNormalization")
_add("InstanceNormalization", pairs=in_place(0, only="cpu"))
TABLE.add("BatchNormalization LRN LpNormalization MeanVarianceNormalization", shape=same_shape)
TABLE.add("BatchNormalization", factors=_batch_norm, pairs=in_place(0, only="cpu"))
TABLE.add("LRN", scratch=_squares, factors=partial(first_only, whole=[1]))
TABLE.add(
    "LpNormalization",
    factors=lambda node, shapes: first_only(node, shapes, [attribute(node, "axis", -1)]),
)
TABLE.add(
    "MeanVarianceNormalization",
    factors=lambda node, shapes: first_only(node, shapes, attribute(node, "axes", [0, 2, 3])),
)
TABLE.add(contrib("BiasSoftmax GroupNorm SkipGroupNorm"))
