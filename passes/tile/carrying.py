"""Operators whose record names what they carry along the cut: a sum, a scatter, a recurrence.

Each runs once on every row, in order, so tiles that overlap do not count twice.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import copy_node
from onnx_memopt.ops.dims import Dim, maximum, minimum
from onnx_memopt.ops.factors.cuts import Cut, Placement
from onnx_memopt.ops.factors.records import Carry, Merge, State
from onnx_memopt.ops.nodes import operand
from onnx_memopt.passes.tile.region import Stage
from onnx_memopt.passes.tile.running import Accumulator
from onnx_memopt.passes.tile.tiles import Tiles
from onnx_memopt.target.work import Work, copying

_NODES_TO_ACCUMULATE, _NODES_TO_ADVANCE = 10, 40  # their arithmetic
_COPIES_TO_ADVANCE = 3  # a Slice of the input, one of the result, and a Concat

_Inputs = Sequence[ir.Value | None]


def carrying_work(shapes: Shapes, stage: Stage, node: ir.Node, placement: Placement) -> list[Work]:
    """What a trip does beside the node's own kernel, if its tile were the whole."""
    is_advancing = placement.outputs[0] is not None
    nodes = _NODES_TO_ADVANCE if is_advancing else _NODES_TO_ACCUMULATE
    pairs = zip(node.inputs, placement.inputs, strict=True)
    copied = [value for value, cut in pairs if cut and not stage.only_accumulates]
    copied += [node.outputs[0]] * (_COPIES_TO_ADVANCE - 1) * is_advancing
    return [Work("arithmetic", 0, 0)] * nodes + [copying(shapes.nbytes(v) or 0) for v in copied]


def accumulated(
    tiles: Tiles, node: ir.Node, placement: Placement, parts: _Inputs
) -> list[Accumulator]:
    """The states of a node with no cut output. Its cut inputs are what no other tile has."""
    carry, cut = placement.factor.carry, next(filter(None, placement.inputs))
    assert carry is not None
    body, inputs = tiles.body, list(parts)
    begin = body.named(tiles.index * tiles.core * cut.step)
    first_part = next(part for part, each in zip(parts, placement.inputs, strict=True) if each)
    assert first_part is not None
    count = body.length(first_part, cut.axis)
    if carry.merge is Merge.RESUME:
        return _resumed(tiles, node, carry, inputs, begin, count)[1]
    first, current = _state(tiles, node, carry.states[0])
    if carry.merge is Merge.PICK:
        inputs[1], is_here = _in_tile(tiles, node, carry, cut, parts[1], (begin, count))
        merged = body.op("Where", is_here, copy_node(body, node, inputs).outputs[0], current)
    else:
        if carry.addend is not None and operand(node, carry.addend) is not None:
            zero = body.constant(0, (current.dtype or ir.DataType.FLOAT).numpy())
            inputs[carry.addend] = body.op(
                "Where", _is_positive(body, begin), zero, parts[carry.addend]
            )
        merged = body.op("Add", current, copy_node(body, node, inputs).outputs[0])
    return [_accumulator(first, current, merged)]


def advanced(
    tiles: Tiles, stage: Stage, node: ir.Node, inputs: _Inputs
) -> tuple[ir.Value, list[Accumulator]]:
    """The tile of a recurrence, and its states. The last of them is the end of that tile.

    The next tile takes from there the rows that it shares with this one.
    """
    body, named, placement = tiles.body, tiles.body.named, stage.placements[node]
    carry, cut, result, tile = (
        placement.factor.carry,
        placement.outputs[0],
        node.outputs[0],
        inputs[0],
    )
    assert carry is not None and cut is not None and tile is not None
    length = tiles.outer.named(tiles.extent(result, cut) - tiles.dropped * cut.step)
    share = stage.false_rows[node][1] if node in stage.false_rows else 0

    def false_rows(start: Dim) -> Dim:
        """At the end of the tile that begins there."""
        spoiled = cut.step * share.numerator // share.denominator
        return named(spoiled * minimum(tiles.dropped - start, 1))

    earlier, is_later = tiles.start_of(maximum(tiles.index - 1, 0)), minimum(tiles.index, 1)
    shared = named(length - (tiles.start - earlier) * cut.step)
    done = named((shared - false_rows(earlier)) * is_later)
    count = named(length - false_rows(tiles.start) - done)
    # A trip that has no new row runs on any one, since the kernels do not take none.
    taken = named(minimum(maximum(count, 1), length))
    start = named(minimum(done, length - taken))
    fresh = [body.slice(tile, cut.axis, start, start + taken), *inputs[1:]]
    begin = named(tiles.start * cut.step + done)
    rows, states = _resumed(tiles, node, carry, fresh, begin, count)

    # Both halos may stop at an edge, and the last tile is moved back.
    overlap = 2 * sum(stage.halo) + tiles.trips * tiles.core - tiles.units
    tail = tiles.extent(result, cut) - tiles.units * cut.step
    dims = list(tiles.shapes.dims(result) or ())
    kept = dims[cut.axis] = tiles.outer.named(minimum(overlap * cut.step + tail + 1, length))
    blank, before = _state(tiles, node, State(0, tuple(dims)))
    offset = named((kept - shared) * is_later)
    pieces = [
        body.slice(before, cut.axis, offset, offset + done),
        body.slice(rows, cut.axis, 0, count),
        *([body.slice(blank, cut.axis, 0, false_rows(tiles.start))] if share else []),
    ]
    joined = body.op("Concat", *pieces, axis=cut.axis)
    end = body.slice(joined, cut.axis, length - kept, length)
    return joined, [*states, _accumulator(blank, before, end)]


def _state(tiles: Tiles, node: ir.Node, state: State) -> tuple[ir.Value, ir.Value]:
    """A state before the first trip, and within a trip."""
    dtype = tiles.shapes.dtype(node.inputs[0])
    assert dtype is not None
    given = None if state.input is None else operand(node, state.input)
    current = tiles.body.input("so_far", dtype, [size.value for size in state.dims])
    return given or tiles.outer.zeros(state.dims, dtype), current


def _accumulator(first: ir.Value, current: ir.Value, following: ir.Value) -> Accumulator:
    following.type, following.shape = current.type, current.shape
    return Accumulator(first, current, following)


def _is_positive(builder: Builder, size: Dim) -> ir.Value:
    return builder.op("Greater", builder.scalar(size), builder.constant(0))


def _resumed(
    tiles: Tiles, node: ir.Node, carry: Carry, given: _Inputs, begin: Dim, count: Dim
) -> tuple[ir.Value, list[Accumulator]]:
    """The node's first output and its states, after `count` more rows from row `begin` on."""
    body, states = tiles.body, [_state(tiles, node, state) for state in carry.states]
    inputs = dict(enumerate(given))
    inputs.update((s.input or 0, now) for s, (_, now) in zip(carry.states, states, strict=True))
    is_running, lengths = None, None if carry.lengths is None else inputs.get(carry.lengths)
    if carry.lengths is not None:
        # The first trip is the original's beginning, whatever the kernel makes of no steps.
        is_later, left = minimum(tiles.index, 1), body.dim(count)
        if lengths is not None:
            left = body.op("Sub", body.op("Cast", lengths, to=ir.DataType.INT64), body.dim(begin))
            left = body.clamped(left, 0, count)
            steps = body.clamped(left, is_later, maximum(count, 1))
            inputs[carry.lengths] = body.op("Cast", steps, to=ir.DataType.INT32)
        is_running = body.unsqueeze(body.op("Greater", left, body.dim(is_later - 1)), [1])
    copy = copy_node(body, node, [inputs.get(index) for index in range(max(inputs) + 1)])
    copy.resize_outputs(max(len(copy.outputs), *(state.output + 1 for state in carry.states)))
    found = []
    for state, (first, current) in zip(carry.states, states, strict=True):
        following = copy.outputs[state.output]
        following.name = following.name or body.name("state")
        if is_running is not None:
            following = body.op("Where", is_running, following, current)
        found.append(_accumulator(first, current, following))
    rows = copy.outputs[0]
    if lengths is not None and rows.name:
        rows = body.op("Where", is_running, rows, body.constant(0, np.float32))
    return rows, found


def _in_tile(
    tiles: Tiles,
    node: ir.Node,
    carry: Carry,
    cut: Cut,
    captured: ir.Value | None,
    rows: tuple[Dim, Dim],
) -> tuple[ir.Value, ir.Value]:
    """A lookup's indices within the tile, and where they reach it. A later tile overwrites.

    `captured` is how the body reads the indices; `rows` is the tile's first row and their count.
    """
    outer, body, (table, indices), (begin, count) = tiles.outer, tiles.body, node.inputs, rows
    assert table is not None and indices is not None
    column = indices
    if carry.coordinate is not None:
        column = outer.op("Gather", indices, outer.constant(carry.coordinate), axis=-1)
    # This wraps a negative index around, and fails on one that the original fails on.
    places = outer.op("Gather", outer.range(0, tiles.extent(table, cut)), column)
    local = body.clamped(body.op("Sub", places, body.scalar(begin)), 0, maximum(count - 1, 0))
    if carry.coordinate is not None:
        depth = (tiles.shapes.concrete(indices) or ())[-1]
        is_own = body.constant(np.arange(depth) == carry.coordinate, bool)
        local = body.op("Where", is_own, body.unsqueeze(local, [-1]), captured)
    is_here = body.op("Not", body.op("Less", places, body.scalar(begin)))
    inner = range(-carry.inner_rank, 0)
    return local, body.unsqueeze(is_here, inner) if inner else is_here
