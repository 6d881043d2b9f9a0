"""Operators that go along the cut axis, with what they have found so far as the loop's state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import copy_node
from onnx_memopt.ops.dims import ONE, Dim, maximum, minimum
from onnx_memopt.ops.factors import Combiner
from onnx_memopt.ops.factors.cuts import Cut
from onnx_memopt.ops.kinds import is_log_softmax, is_top_k
from onnx_memopt.ops.nodes import attribute
from onnx_memopt.passes.tile.region import Stage
from onnx_memopt.passes.tile.tiles import Tiles

COMBINERS = (Combiner.SOFTMAX, Combiner.BEST)


class Accumulator(NamedTuple):
    first: ir.Value
    current: ir.Value
    following: ir.Value


def states(
    tiles: Tiles, node: ir.Node, combiner: Combiner, part: ir.Value, cut: Cut
) -> list[Accumulator]:
    """The accumulators of a reducer. `part` is the part of the tile that no other tile has."""
    return (_softmax if combiner is Combiner.SOFTMAX else _best)(tiles, node, part, cut)


def results(
    outer: Builder, node: ir.Node, combiner: Combiner, last: Sequence[ir.Value], axis: int
) -> list[ir.Value]:
    """The node's results, or the statistics that `reductions.normalised` takes."""
    if combiner is Combiner.SOFTMAX:
        return [last[0], outer.op("Log" if is_log_softmax(node) else "Reciprocal", last[1])]
    if is_top_k(node):
        return list(last)
    return [last[1] if attribute(node, "keepdims", 1) else outer.squeeze(last[1], [axis])]


def _zeros(
    tiles: Tiles, node: ir.Node, axis: int, length: Dim, dtype: ir.DataType | None = None
) -> tuple[ir.Value, ir.Value]:
    """A state like the node's input, but for its length along the axis; outside and inside."""
    dims = list(tiles.shapes.dims(node.inputs[0]) or ())
    dims[axis], dtype = length, dtype or tiles.shapes.dtype(node.inputs[0])
    assert dtype is not None
    first = tiles.outer.zeros(dims, dtype)
    return first, tiles.body.input("so_far", dtype, [size.value for size in dims])


def _state(zeros: tuple[ir.Value, ir.Value], following: ir.Value) -> Accumulator:
    following.type, following.shape = zeros[1].type, zeros[1].shape
    return Accumulator(*zeros, following)


def _after(body: Builder, state: ir.Value, count: Dim, part: ir.Value, axis: int) -> ir.Value:
    """The part after so many elements of the state, of which the first tile takes none."""
    return body.op("Concat", body.slice(state, axis, 0, count), part, axis=axis)


def _softmax(tiles: Tiles, node: ir.Node, part: ir.Value, cut: Cut) -> list[Accumulator]:
    """The greatest value, and the sum of the exponentials of all, less that value."""
    body, axis, count = tiles.body, cut.axis, minimum(tiles.index, 1)
    top, total = (_zeros(tiles, node, axis, ONE) for _ in range(2))
    assert top[1].dtype is not None
    # A tile that is all masked with -inf must add nothing, and no NaN.
    lowest = body.constant(top[1].dtype.min, top[1].dtype.numpy())
    own_top = body.op("Max", body.reduce("ReduceMax", part, [axis], keepdims=True), lowest)
    shares = body.op("Exp", body.op("Sub", part, own_top))
    if axis and all(size == 1 for size in (tiles.shapes.dims(node.inputs[0]) or ())[:axis]):
        # The CPU adds up rows four times as fast with no axis before them.
        rows = body.squeeze(shares, range(axis))
        own_total = body.unsqueeze(body.reduce("ReduceSum", rows, [0]), range(axis + 1))
    else:
        own_total = body.reduce("ReduceSum", shares, [axis], keepdims=True)

    tops = _after(body, top[1], count, own_top, axis)
    new_top = body.reduce("ReduceMax", tops, [axis], keepdims=True)
    scales = body.op("Exp", body.op("Sub", tops, new_top))
    totals = body.op("Mul", _after(body, total[1], count, own_total, axis), scales)
    new_total = body.reduce("ReduceSum", totals, [axis], keepdims=True)
    return [_state(top, new_top), _state(total, new_total)]


def _best(tiles: Tiles, node: ir.Node, part: ir.Value, cut: Cut) -> list[Accumulator]:
    """The accumulators of TopK, ArgMax or ArgMin. The operator itself breaks the ties."""
    body, axis, keeps_many = tiles.body, cut.axis, is_top_k(node)
    count = (tiles.shapes.dims(node.outputs[0]) or ())[axis] if keeps_many else ONE
    values, places = (_zeros(tiles, node, axis, count, t) for t in (None, ir.DataType.INT64))
    seen = body.named(tiles.index * tiles.core * cut.step)
    held = body.named(minimum(count, seen))
    candidates = _after(body, values[1], held, part, axis)
    if keeps_many:
        wanted = body.dim(minimum(count, body.length(candidates, axis)))
        best, picks = body.ops("TopK", [candidates, wanted], 2, **node.attributes)
        slots = body.op("Mod", picks, body.scalar(maximum(count, 1)))
        earlier = body.op("GatherElements", places[1], slots, axis=axis)
    else:
        arg = copy_node(body, node, [candidates])
        arg.attributes["keepdims"], picks = ir.AttrInt64("keepdims", 1), arg.outputs[0]
        best, earlier = body.op("GatherElements", candidates, picks, axis=axis), places[1]
    is_earlier = body.op("Less", picks, body.scalar(held))
    found = body.op("Where", is_earlier, earlier, body.op("Add", picks, body.scalar(seen - held)))
    if keeps_many:  # The first tiles may be too short to fill the state.
        best, found = (
            body.slice(body.op("Concat", new, old, axis=axis), axis, 0, count)
            for new, old in ((best, values[1]), (found, places[1]))
        )
    return [_state(values, best), _state(places, found)]


def running_sum(
    tiles: Tiles, stage: Stage, node: ir.Node, tile: ir.Value
) -> tuple[ir.Value, Accumulator]:
    """The tile of a CumSum. It goes on from the sum so far, so it rounds as the whole would."""
    body, cut = tiles.body, stage.made[node.outputs[0]]
    axis, total = cut.axis, _zeros(tiles, node, cut.axis, ONE)
    # What a false edge has spoiled stays out of the sums.
    share = stage.false_rows[node][0] if node in stage.false_rows else 0
    spoiled = cut.step * share.numerator // share.denominator
    following = tiles.start_of(tiles.index + 1)
    skipped, next_skipped = (spoiled * minimum(start, 1) for start in (tiles.start, following))

    length = body.length(tile, axis)
    terms = body.slice(tile, axis, skipped, length) if share else tile
    sums = body.op("CumSum", body.op("Concat", total[1], terms, axis=axis), body.constant(axis))
    is_inclusive = not attribute(node, "exclusive")
    result = body.slice(sums, axis, int(is_inclusive), length - skipped + is_inclusive)
    if share:
        result = body.op("Concat", body.slice(tile, axis, 0, skipped), result, axis=axis)
    place = minimum((following - tiles.start) * cut.step + next_skipped, length) - skipped
    return result, _state(total, body.op("Gather", sums, body.dim(place), axis=axis))
