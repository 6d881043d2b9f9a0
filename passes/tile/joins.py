"""Making a whole tensor of the pieces that a loop has stacked, and reading it without that."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.editing import remove_unused
from onnx_memopt.ops.dims import ONE, Dim, maximum
from onnx_memopt.ops.factors.cuts import Cut
from onnx_memopt.ops.nodes import FIRST_OPSET_OF_ALLOWZERO
from onnx_memopt.passes.tile.tiles import Tiles
from onnx_memopt.target.work import LEAST_ROW_ELEMENTS

_JOINED_AXES = "onnx_memopt.joined_axes"


def joins_in_one_copy(shapes: Shapes, value: ir.Value, cut: Cut) -> bool:
    """Whether whole rows can be picked from the stack. Otherwise it is transposed first."""
    inner = (shapes.concrete(value) or ())[cut.axis + 1 :]
    can_flatten = len(inner) == 1 or shapes.opset >= FIRST_OPSET_OF_ALLOWZERO
    return can_flatten and math.prod(inner) >= LEAST_ROW_ELEMENTS


def join(tiles: Tiles, stacked: ir.Value, value: ir.Value, cut: Cut) -> ir.Value:
    """The whole of `value`, without the overlaps of its pieces."""
    outer, dims = tiles.outer, list(tiles.shapes.dims(value) or ())
    axis, extent = cut.axis, tiles.extent(value, cut)
    if cut.runs != 1:
        dims[axis : axis + 1] = [tiles.runs(cut), extent]
        axis += 1
    piece = outer.named(extent - tiles.beside_core * cut.step)
    total = outer.named(tiles.all_trips * piece)
    is_interleaved = any(size != 1 for size in dims[:axis])
    if (is_interleaved or total != dims[axis]) and joins_in_one_copy(tiles.shapes, value, cut):
        return _picked(tiles, stacked, value, cut, dims[:axis], piece)
    if is_interleaved:
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(dims) + 1)]
        stacked = outer.op("Transpose", stacked, perm=order)
    whole = outer.op(
        "Reshape", stacked, _hidden(outer, (*dims[:axis], ONE, total, *dims[axis + 1 :]))
    )
    whole = outer.squeeze(whole, [axis])
    if total != dims[axis]:
        whole = outer.op("Gather", whole, _places(tiles, cut, extent, piece, piece), axis=axis)
    if cut.runs == 1:
        return whole
    return tiles.merged(outer, whole, value, cut.axis, (tiles.shapes.dims(value) or ())[cut.axis])


def _hidden(outer: Builder, sizes: Sequence[Dim]) -> ir.Value:
    """A shape that is no constant. For constant ones the runtime keeps dead buffers."""
    vector = outer.vector(sizes)
    return vector if any(size.value is None for size in sizes) else outer.unfoldable(vector)


def _places(tiles: Tiles, cut: Cut, extent: Dim, piece: Dim, pitch: Dim) -> ir.Value:
    """For each position of the whole, where it lies among pieces that are `pitch` apart."""
    outer, stride = tiles.outer, tiles.core * cut.step
    head = outer.named((tiles.trips - 1) * stride)
    places = outer.range(0, head)
    if pitch != stride and head != 0:  # Runtime 1.19 drops an Add or Mul of an empty constant.
        trip = outer.op("Div", places, outer.dim(maximum(stride, 1)))
        places = outer.op("Add", places, outer.op("Mul", trip, outer.dim(pitch - stride)))
    end = (tiles.trips - 1) * pitch + piece
    places = outer.op("Concat", places, outer.range(end - extent + head, end), axis=0)
    if tiles.idle_trips != 0:
        places = outer.op("Add", places, outer.dim(tiles.idle_trips * pitch))
    return outer.op("Reshape", places, _hidden(outer, [extent]))


def _picked(
    tiles: Tiles, stacked: ir.Value, value: ir.Value, cut: Cut, leading: list[Dim], piece: Dim
) -> ir.Value:
    outer, dims = tiles.outer, tiles.shapes.dims(value) or ()
    pitch, offsets = piece, []
    for after, size in enumerate(reversed(leading), 1):
        offset = outer.op("Mul", outer.range(0, size), outer.dim(pitch))
        offsets.append(outer.unsqueeze(offset, range(1, after + 1)))
        pitch = outer.named(pitch * size)
    places = _places(tiles, cut, tiles.extent(value, cut), piece, pitch)
    for offset in offsets:
        places = outer.op("Add", places, offset)
    if cut.runs != 1:
        places = outer.reshape(places, (*dims[: cut.axis], ONE, dims[cut.axis]))
        places = outer.squeeze(places, [cut.axis])
    if len(inner := dims[cut.axis + 1 :]) == 1:
        rows = outer.op("Flatten", stacked, axis=len(leading) + 2)
    else:
        count = tiles.all_trips * pitch
        rows = outer.op("Reshape", stacked, outer.vector((count, *inner)), allowzero=1)
    whole = outer.op("Gather", rows, places)
    whole.meta[_JOINED_AXES] = cut.axis + 1
    return whole


def read_from_stacks(model: ir.Model, values: Iterable[ir.Value | None]) -> None:
    """Let loops pick their tiles from the stacks of earlier ones, so that no join is needed.

    A Slice of picked rows is the rows of sliced indices.
    """
    for whole in dict.fromkeys(filter(None, values)):
        if _JOINED_AXES not in whole.meta or (picking := whole.producer()) is None:
            continue
        uses = [use for use in whole.uses() if use.idx == 0 and use.node.graph is not whole.graph]
        slices = [use.node for use in uses if _slices_joined_axis(use.node, whole)]
        if whole.is_graph_output() or len(slices) < len(whole.uses()):
            continue
        for node in slices:
            builder, tile = Builder(model), node.outputs[0]
            places = builder.op("Slice", picking.inputs[1], *node.inputs[1:])
            picked = builder.op("Gather", picking.inputs[0], places)
            picked.type, picked.shape = tile.type, tile.shape
            assert node.graph is not None
            node.graph.insert_after(node, builder.nodes)
            tile.replace_all_uses_with(picked, replace_graph_outputs=True)
        remove_unused(slices)


def _slices_joined_axis(node: ir.Node, whole: ir.Value) -> bool:
    axes = node.inputs[3] if node.op_type == "Slice" and len(node.inputs) == 4 else None
    tensor = axes and ir.convenience.get_const_tensor(axes)
    return bool(tensor and all(0 <= a < whole.meta[_JOINED_AXES] for a in tensor.numpy().flat))
