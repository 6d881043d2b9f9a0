"""Operators that need all of an axis: a partial result for each tile, and their combination.

Sums carry a NaN by themselves. The runtime's kernels for extremes skip one, unless it is at one
end of what they read, so the tile at that end alone may hand one on.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import copy_node
from onnx_memopt.ops.dims import Dim, maximum, minimum, product
from onnx_memopt.ops.factors import Combiner
from onnx_memopt.ops.families.reductions import reduced_axes
from onnx_memopt.ops.kinds import is_group_norm, is_log_softmax
from onnx_memopt.ops.nodes import attribute
from onnx_memopt.ops.record import WorkKind
from onnx_memopt.ops.shaping import element_count
from onnx_memopt.target.work import Work, copying

_FIRST_OPSET_OF_GROUP_SCALES_BY_CHANNEL = 21
_EXTREMES = (Combiner.MAX, Combiner.MIN, Combiner.POOLED_MAX)
_BOOL = int(ir.DataType.BOOL)
_VECTOR_LANES = 16  # the most floats that a kernel compares at once
_THREADED_ELEMENTS = 2**17  # the runtime shares the search for a range of so many among threads


def reducer_work(shapes: Shapes, node: ir.Node, combiner: Combiner, own: list[Work]) -> list[Work]:
    """What one loop does in the place of the node, whose kernel does `own`."""
    nbytes, count = shapes.nbytes(node.inputs[0]) or 0, element_count(shapes, node.inputs[0])

    def passes(*kinds: WorkKind) -> list[Work]:
        return [Work(kind.value, count, 2 * nbytes) for kind in kinds]

    if combiner is Combiner.SOFTMAX:
        return passes(WorkKind.ARITHMETIC, WorkKind.TRANSCENDENTAL, WorkKind.ARITHMETIC)
    if combiner is Combiner.BEST:
        return [*own, copying(nbytes), copying(nbytes)]
    if combiner is Combiner.LOG_SUM_EXP:
        return own + passes(WorkKind.ARITHMETIC, WorkKind.ARITHMETIC)
    if combiner in _EXTREMES:
        return own + passes(WorkKind.ARITHMETIC, WorkKind.ARITHMETIC, WorkKind.SELECTION)
    return own


def partial_results(
    body: Builder,
    shapes: Shapes,
    node: ir.Node,
    combiner: Combiner,
    inputs: Sequence[ir.Value | None],
    axis: int,
    neighbours: tuple[Dim, Dim],
) -> list[ir.Value]:
    """A tile's partial results. `inputs` start with the part that no other tile has.

    `neighbours` counts the tiles before and after it.
    """
    part, dtype = inputs[0], shapes.dtype(node.inputs[0])
    assert part is not None and dtype is not None
    rank = len(shapes.dims(node.inputs[0]) or ())
    if combiner is Combiner.RANGE:
        # The range includes zero. In the kernel's first two vectors, it lets no NaN stick.
        zeros = body.constant(np.zeros(2 * _VECTOR_LANES), np.float32)
        flat = body.op("Concat", zeros, body.reshape(part, [-1]), axis=0)
        results = [body.op(op, flat, keepdims=0) for op in ("ReduceMin", "ReduceMax")]
        results.append(body.op("Gather", flat, body.constant(-1)))
    elif combiner is Combiner.LOG_SUM_EXP:
        axes = reduced_axes(node, shapes, rank)
        total = _log_sum_exp(body, part, axes, dtype)
        results = [total if attribute(node, "keepdims", 1) else body.squeeze(total, axes)]
    elif combiner in _EXTREMES:
        is_inner = body.op("Cast", body.dim(neighbours[combiner is Combiner.POOLED_MAX]), to=_BOOL)
        neutral = body.constant(np.inf if combiner is Combiner.MIN else -np.inf, dtype.numpy())
        part = body.op("Where", body.op("And", body.op("IsNaN", part), is_inner), neutral, part)
        results = list(copy_node(body, node, [part, *inputs[1:]]).outputs)
    elif combiner is Combiner.MOMENTS:
        mean = body.reduce("ReduceMean", part, range(2, rank), keepdims=True)
        results = [
            mean,
            body.reduce(
                "ReduceMean", _squared_gap(body, part, mean), range(2, rank), keepdims=True
            ),
        ]
    else:
        results = list(copy_node(body, node, inputs).outputs)
    if combiner in (Combiner.MEAN, Combiner.MOMENTS):
        count = body.dim(maximum(body.length(part, axis), 1))
        results.append(body.op("Cast", count, to=int(dtype)))
    # Scan needs the ranks, which the runtime cannot always infer.
    result_rank = 0 if combiner is Combiner.RANGE else len(shapes.dims(node.outputs[0]) or ())
    for value in results:
        value.dtype, value.shape = dtype, ir.Shape([None] * result_rank)
    if combiner in (Combiner.MEAN, Combiner.MOMENTS):
        results[-1].shape = ir.Shape([1])
    return results


def combined(
    outer: Builder, shapes: Shapes, node: ir.Node, combiner: Combiner, stacked: Sequence[ir.Value]
) -> list[ir.Value]:
    """The node's result, or the statistics that `normalised` takes."""
    if combiner is Combiner.RANGE:
        # The operator itself, on the extremes, gives the very same scale and zero point.
        # The range includes zero, which also stands in for a tile that gave a NaN.
        zero = outer.constant(0, np.float32)
        extremes = [
            outer.op("Where", outer.op(beyond, found, zero), found, zero)
            for beyond, found in zip(("Less", "Greater"), stacked, strict=False)
        ]
        last = outer.op("Gather", stacked[2], outer.constant(-1))
        last = outer.op("Expand", last, outer.constant([_VECTOR_LANES]))
        # A NaN at the end counts only if one thread reads all, which depends on the length.
        count = minimum(product(shapes.dims(node.inputs[0]) or ()), _THREADED_ELEMENTS)
        padding = outer.op("ConstantOfShape", outer.dim(count))
        probe = outer.op("Concat", *extremes, padding, last, axis=0)
        return list(outer.ops("DynamicQuantizeLinear", [probe], 3)[1:])
    if combiner in _EXTREMES:
        end = outer.op("Gather", stacked[0], outer.constant(-(combiner is Combiner.POOLED_MAX)))
        best = outer.reduce(
            "ReduceMin" if combiner is Combiner.MIN else "ReduceMax", stacked[0], [0]
        )
        return [outer.op("Where", outer.op("IsNaN", end), end, best)]
    if combiner is Combiner.LOG_SUM_EXP and (dtype := shapes.dtype(node.inputs[0])):
        return [outer.squeeze(_log_sum_exp(outer, stacked[0], [0], dtype), [0])]
    if combiner not in (Combiner.MEAN, Combiner.MOMENTS):
        return [outer.reduce(combiner.value, stacked[0], [0])]
    counts, rank = outer.squeeze(stacked[-1], [1]), len(shapes.dims(node.outputs[0]) or ())
    total = outer.reduce("ReduceSum", counts, [0])
    counts = outer.unsqueeze(counts, range(1, rank + 1)) if rank else counts

    def average(values: ir.Value) -> ir.Value:
        """Divided last, so that it overflows where the kernel's sum does."""
        sums = outer.reduce("ReduceSum", outer.op("Mul", values, counts), [0])
        return outer.op("Div", sums, total)

    mean = average(stacked[0])
    if combiner is Combiner.MEAN:
        return [mean]
    # The variance within tiles plus that between them: no large squares are subtracted.
    variance = average(outer.op("Add", stacked[1], _squared_gap(outer, stacked[0], mean)))
    return _normaliser(outer, shapes, node, mean, variance)


def normalised(
    body: Builder,
    node: ir.Node,
    combiner: Combiner,
    tile: ir.Value | None,
    statistics: Sequence[ir.Value],
) -> ir.Value:
    """The tile of the node's first output."""
    if combiner is Combiner.RANGE:
        return body.op("QuantizeLinear", tile, *statistics)
    assert tile is not None

    def step(op_type: str, *inputs: ir.Value) -> ir.Value:
        # The runtime reuses a dead buffer only for a shape that it knows to be the same.
        result = body.op(op_type, *inputs)
        result.type, result.shape = tile.type, tile.shape and tile.shape.copy()
        return result

    if combiner is not Combiner.SOFTMAX:
        gain, shift = statistics
        return body.op("Add", step("Mul", tile, gain), shift)
    gaps = step("Sub", tile, statistics[0])
    if is_log_softmax(node):
        return body.op("Sub", gaps, statistics[1])
    return body.op("Mul", step("Exp", gaps), statistics[1])


def _log_sum_exp(
    builder: Builder, values: ir.Value, axes: Sequence[int], dtype: ir.DataType
) -> ir.Value:
    """ReduceLogSumExp with the axes kept. The kernel misses a maximum below zero after a -inf."""
    top = builder.reduce("ReduceMax", values, axes, keepdims=True)
    for op_type, limit in (("Max", dtype.min), ("Min", dtype.max)):
        top = builder.op(op_type, top, builder.constant(limit, dtype.numpy()))
    gaps = builder.op("Sub", values, top)
    return builder.op("Add", builder.reduce("ReduceLogSumExp", gaps, axes, keepdims=True), top)


def _squared_gap(builder: Builder, values: ir.Value, mean: ir.Value) -> ir.Value:
    gap = builder.op("Sub", values, mean)
    return builder.op("Mul", gap, gap)


def _normaliser(
    outer: Builder, shapes: Shapes, node: ir.Node, mean: ir.Value, variance: ir.Value
) -> list[ir.Value]:
    """Gain and shift of each channel, from its moments. The runtime's kernel applies the same."""
    dims, dtype = shapes.dims(node.inputs[0]) or (), shapes.dtype(node.inputs[0])
    scale, bias = node.inputs[1:]
    assert scale is not None and bias is not None and dtype is not None
    if is_group_norm(node):
        groups, channels = attribute(node, "num_groups"), dims[1].value or 0
        group_of = outer.constant(np.arange(channels) // (channels // groups))

        def over_group(values: ir.Value) -> ir.Value:
            grouped = outer.reshape(values, (0, groups, channels // groups, *[1] * (len(dims) - 2)))
            return outer.op("Gather", outer.reduce("ReduceMean", grouped, [2]), group_of, axis=1)

        by_channel, mean = mean, over_group(mean)
        variance = over_group(outer.op("Add", variance, _squared_gap(outer, by_channel, mean)))
        if shapes.opset < _FIRST_OPSET_OF_GROUP_SCALES_BY_CHANNEL:
            scale, bias = (outer.op("Gather", value, group_of) for value in (scale, bias))
    epsilon = outer.constant(attribute(node, "epsilon", 1e-5), dtype.numpy())
    deviation = outer.op("Sqrt", outer.op("Add", variance, epsilon))
    scale, bias = (outer.unsqueeze(value, range(1, len(dims) - 1)) for value in (scale, bias))
    gain = outer.op("Div", scale, deviation)
    return [gain, outer.op("Sub", bias, outer.op("Mul", mean, gain))]
