"""Resize in a form that can be cut at any ratio.

The runtime's coordinates depend on the whole length, and drift along it. So the same operator runs
whole on small probes, which tell the rows that each output row reads, and their weights. A tile
gathers those rows from the whole source, and resizes only the other axes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.emit.edges import Edges
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import replace_node
from onnx_memopt.ops.dims import ONE, Dim, maximum
from onnx_memopt.ops.factors.cuts import factors_of
from onnx_memopt.ops.families.resampling import resize_request
from onnx_memopt.ops.nodes import NotKnownError, attribute, is_dequantiser, operand, operator_name

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_REALS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_NEGLIGIBLE_WEIGHT = 1e-20  # unlike zero, it leaves an infinity what it is
_ALWAYS_LONGER = 1.5  # a smaller scale leaves an axis of two elements as long as it is
_MOST_SHARE_OF_PEAK_HELD = 1 / 16
_FIRST_OPSET_OF_OPTIONAL_SCALES = 13


def worth_gathering(nodes: Iterable[ir.Node], shapes: Shapes, peak_bytes: int) -> list[ir.Node]:
    """The Resizes to restate: those with no window, and those whose ratio may change.

    The latter lose their saving at other sizes, but let one loop span a pyramid. They are restated
    if their sources are cheap to hold whole: all or none, as one failed guard is enough.
    """
    missing, guarded = [], []
    for node in nodes:
        source, result = node.inputs[0] if node.inputs else None, node.outputs[0]
        if can_gather(node, shapes) and (shapes.nbytes(source) or 0) < (shapes.nbytes(result) or 0):
            axis = _first_axis(node, shapes)
            factor = next((f for f in factors_of(node, shapes) if f.outputs[0] == axis), None)
            if factor is None:
                missing.append(node)
            elif factor.length_entry and factor.guards[-1][0] != factor.guards[-1][1]:
                guarded.append(node)
    held_bytes = sum(shapes.nbytes(node.inputs[0]) or 0 for node in guarded)
    return missing + guarded * (held_bytes <= _MOST_SHARE_OF_PEAK_HELD * peak_bytes)


def can_gather(node: ir.Node, shapes: Shapes) -> bool:
    source, result = operand(node, 0), node.outputs[0]
    if operator_name(node) != "Resize" or attribute(node, "antialias") or source is None:
        return False
    before, after = shapes.dims(source) or (), shapes.dims(result) or ()
    axis, maker = _first_axis(node, shapes), source.producer()
    if not (before and axis):
        return False
    try:
        scales, _ = resize_request(node, shapes, len(before))
    except NotKnownError:
        return False
    changes = [a.hint != b.hint for a, b in zip(before, after, strict=False)]
    return (
        any(changes[2:])
        and all(length.hint for length in (*before, *after))
        and not any(changes[:2])
        and (any(changes[axis + 1 :]) or axis == len(after) - 1)  # or else those can be cut
        and before[1:axis] == after[1:axis]
        and all(scales.get(other, 1) == 1 for other in range(axis))
        and not any(d.is_loose or any(s.anchor is result for s in d.symbols) for d in after)
        and not (maker and is_dequantiser(maker))  # the runtime resizes the integers
        and result not in shapes.fixed
        and (attribute(node, "mode", "nearest") == "nearest" or shapes.dtype(source) in _REALS)
    )


def _first_axis(node: ir.Node, shapes: Shapes) -> int:
    """The first spatial axis that is not always of length one, or else zero."""
    dims = shapes.dims(node.outputs[0]) or ()
    return next((axis for axis in range(2, len(dims)) if dims[axis] != 1), 0)


def gather_rows(model: ir.Model, shapes: Shapes, node: ir.Node, device: str = "cpu") -> None:
    outer, source, old = Builder(model), node.inputs[0], node.outputs[0]
    assert source is not None
    resizer, edges = _Resizer(outer, shapes, node), Edges(outer, shapes, device)
    is_half = shapes.dtype(source) == ir.DataType.FLOAT16
    if is_half:
        source = outer.op("Cast", edges.widened(outer, source, source), to=int(ir.DataType.FLOAT))
    result = resizer.result(source, _first_axis(node, shapes))
    if is_half:
        result = outer.op("Cast", result, to=int(ir.DataType.FLOAT16))
        result = edges.handed(outer, old, result, *old.consumers())
    replace_node(node, outer, result, shapes=shapes)


class _Resizer:
    def __init__(self, builder: Builder, shapes: Shapes, node: ir.Node) -> None:
        self._builder, self._op = builder, builder.op
        self._before = shapes.dims(node.inputs[0]) or ()
        self._after = shapes.dims(node.outputs[0]) or ()
        self._scales, _ = resize_request(node, shapes, len(self._before))
        self._attributes = {key: each for key, each in node.attributes.items() if key != "axes"}
        self._taps = _TAPS[attribute(node, "mode", "nearest")]
        gaps = [a - b for a, b in zip(self._before, self._after, strict=True)]
        # The kernel copies if no length changes, whatever the scales say.
        gap = builder.dim(maximum(*gaps, *(0 - each for each in gaps)))
        self._is_copy = builder.op("Equal", gap, builder.dim(0))

    def result(self, source: ir.Value, axis: int) -> ir.Value:
        builder, after, rank = self._builder, self._after, len(self._after)
        others = [1 if each == axis else self._scales.get(each, 1) for each in range(rank)]
        may_copy = any(1 < each < _ALWAYS_LONGER for each in others)
        if self._taps > 2 or axis == rank - 1 or may_copy:  # cubic is slower than any Gather
            first = 0 if (rank, self._taps) == (3, 2) else 2  # to that kernel, a volume
            return functools.reduce(self._mixed, range(first, rank), source)
        if self._taps == 1:
            return self._resize(self._mixed(source, axis), after, others)
        # The kernel reads the next row even where its weight is zero. So rows become channels.
        lead = [after[0], *[ONE] * (axis - 1), after[1] * after[axis]]
        rows = builder.reshape(
            self._mixed(source, axis), [self._before[0], *lead[1:], *self._before[axis + 1 :]]
        )
        rows = builder.unsqueeze(builder.squeeze(rows, range(1, axis)), range(2, axis + 1))
        rows = self._resize(rows, [lead[0], lead[-1], *lead[1:-1], *after[axis + 1 :]], others)
        rows = builder.unsqueeze(builder.squeeze(rows, range(2, axis + 1)), range(1, axis))
        return builder.reshape(rows, after)

    def _resize(
        self, value: ir.Value, sizes: Iterable[Dim | int], scales: Iterable[float], **more: Any
    ) -> ir.Value:
        """A Resize by sizes or by scales, as the original is."""
        is_optional = self._builder.opset >= _FIRST_OPSET_OF_OPTIONAL_SCALES
        none = None if is_optional else self._builder.constant([], np.float32)
        by_scales = [self._builder.constant(list(scales), np.float32)]
        request = by_scales if self._scales else [none, self._builder.vector(sizes)]
        return self._op("Resize", value, none, *request, **self._attributes | more)

    def _probe(self, signals: ir.Value, count: int, axis: int, **more: Any) -> ir.Value:
        """`count` signals, resized along the axis. Their width doubles, so it is never a copy."""
        builder, scales = self._builder, [1, 1, self._scales.get(axis, 1), 2]
        columns = builder.unsqueeze(signals, [0, 3])
        columns = self._resize(columns, [1, count, self._after[axis], 2], scales, **more)
        return builder.squeeze(builder.slice(columns, 3, 0, 1), [0, 3])

    def _nearest_rows(self, axis: int, **more: Any) -> ir.Value:
        ramp = self._builder.unsqueeze(self._builder.range(0, self._before[axis]), [0])
        rows = self._probe(self._op("Cast", ramp, to=int(ir.DataType.INT32)), 1, axis, **more)
        return self._op("Cast", self._builder.squeeze(rows, [0]), to=int(ir.DataType.INT64))

    def _mixed(self, source: ir.Value, axis: int) -> ir.Value:
        """The source resized along one axis, as a weighted sum of gathered rows."""
        # Of neighbouring rows, one has each remainder. A comb for each picks out its weight.
        builder, op, taps, length = self._builder, self._op, self._taps, self._before[axis]
        positions = builder.range(0, self._after[axis])

        def listed(entries: ir.Value, in_a_copy: ir.Value) -> ir.Value:
            """Read by position, so that a cut ends here and leaves the probes whole."""
            return op("Gather", op("Where", self._is_copy, in_a_copy, entries), positions)

        if taps == 1:
            return op("Gather", source, listed(self._nearest_rows(axis), positions), axis=axis)
        period, remainders = builder.constant(taps), builder.constant(np.arange(taps)[:, None])
        combs = op("Equal", op("Mod", builder.range(0, length), period), remainders)
        zero, one, nan, least, even = (
            builder.constant(n, np.float32) for n in (0, 1, np.nan, _NEGLIGIBLE_WEIGHT, 1 / taps)
        )
        weights = self._probe(op("Where", combs, one, zero), taps, axis)
        is_read = op("IsNaN", self._probe(op("Where", combs, nan, zero), taps, axis))
        floor = self._nearest_rows(axis, mode="nearest", nearest_mode="floor", exclude_outside=0)
        first = op("Sub", floor, builder.constant(taps // 2 - 1))
        rows = op("Add", first, op("Mod", op("Sub", remainders, first), period))
        # A spare tap reads a row again. At an end it is the cubic kernel's, of the other sign.
        # Before the first row, the second has a negative weight and no tap passes the last.
        is_early = op("Less", op("Gather", weights, builder.constant(1)), zero)
        is_early = op("And", is_early, op("Equal", floor, builder.constant(0)))
        is_inside = op("Or", op("Less", rows, builder.dim(length)), is_early)
        spare = op("Where", is_inside, floor, builder.dim(length - 1))
        rows = op("Where", is_read, rows, spare)
        weights = op("Where", is_read, weights, least if taps == 2 else zero)
        terms = []
        for tap in range(taps):
            row, weight = (
                listed(op("Gather", table, builder.constant(tap)), in_a_copy)
                for table, in_a_copy in ((rows, positions), (weights, even))
            )
            if trailing := range(1, len(self._after) - axis):
                weight = builder.unsqueeze(weight, trailing)
            terms.append(op("Mul", op("Gather", source, row, axis=axis), weight))
        return builder.fold("Add", terms)
