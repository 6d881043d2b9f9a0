"""The arithmetic of a loop's tiles, and cutting and joining tensors by it.

Everything is counted in units and computed in the graph. With one trip nothing is dropped from
any tensor, so the body is then the original, whatever the shapes: that is where a failed guard,
an empty input and a small input all end up.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.ops.dims import ZERO, Dim, ceil_div, maximum, minimum, product
from onnx_memopt.ops.factors.cuts import Cut
from onnx_memopt.passes.tile.region import Stage

_SIZES_THAT_BOUND_A_TILE = 4
_LEAST_SHARE_OF_PLANNED_TILE = 4  # thinner tiles would trade much time for little memory


def _tile_units(outer: Builder, shapes: Shapes, stage: Stage, planned_units: int) -> Dim:
    """As many units as have the bytes of the planned tile, at the real shapes."""
    unit_bits: dict[int, Dim] = {}
    values = sorted(
        [*stage.made.items(), *stage.sliced], key=lambda item: -(shapes.nbytes(item[0]) or 0)
    )
    for value, cut in values:
        dims, dtype = shapes.dims(value) or (), shapes.dtype(value)
        others = product(
            map(outer.named, (*dims[: cut.axis], *dims[cut.axis + 1 :], cut.runs, cut.step))
        )
        bits = others * (dtype.bitwidth if dtype is not None and shapes.nbytes(value) else 8)
        unit_bits.setdefault(bits.hint or 1, bits)
        if len(unit_bits) == _SIZES_THAT_BOUND_A_TILE:
            break
    least = max(
        planned_units // _LEAST_SHARE_OF_PLANNED_TILE,
        min(planned_units, 2 * sum(stage.halo)),
        # Balancing can halve a tile.
        2 * stage.least_units if stage.least_units > 1 else 1,
    )
    planned_bits = ZERO + planned_units * max(unit_bits)
    return maximum(planned_bits // maximum(*unit_bits.values()), least)


class Tiles:
    """Equal tiles. The last is moved back to end where the whole does."""

    def __init__(self, outer: Builder, shapes: Shapes, stage: Stage, planned_units: int) -> None:
        self.outer, self.body, self.shapes = outer, outer.nested(), shapes
        named = outer.named
        units = named(stage.units)
        gaps = [named(maximum(a - b, b - a)) for a, b in stage.guards]
        largest = named(_tile_units(outer, shapes, stage, planned_units))
        if gaps:
            largest = named(largest + units * minimum(named(maximum(*gaps)), 1))
        self.trips = named(maximum(ceil_div(units, largest), 1))
        self.core = named(ceil_div(units, self.trips))
        """The units of a tile's result."""
        self.beside_core = named(units - self.core)
        self.dropped = named(maximum(self.beside_core - sum(stage.halo), 0))
        """The units that a tile does not compute."""
        self.has_halo = any(stage.halo)

        self.index_input = self.body.input("tile", ir.DataType.INT64, [1])
        self.index = self.body.named(self.index_input)
        self.core_start = self.body.named(minimum(self.index * self.core, self.beside_core))
        self.start = self.core_start
        if self.has_halo:
            start = minimum(maximum(self.core_start - stage.halo[0], 0), self.dropped)
            self.start = self.body.named(start)

    def indices(self) -> ir.Value:
        return self.outer.unsqueeze(self.outer.range(0, self.trips), [1])

    def runs(self, cut: Cut) -> Dim:
        """With one trip the guards may have failed, and the axis is taken as one run."""
        return (
            cut.runs
            if cut.runs == 1
            else self.outer.named(1 + (cut.runs - 1) * minimum(self.beside_core, 1))
        )

    def extent(self, value: ir.Value, cut: Cut) -> Dim:
        return self.outer.named(self._dims(value)[cut.axis] // self.runs(cut))

    def _dims(self, value: ir.Value) -> tuple[Dim, ...]:
        return self.shapes.dims(value) or ()

    def _take(
        self, tensor: ir.Value, value: ir.Value, cut: Cut, start: Dim, length: Dim, extent: Dim
    ) -> ir.Value:
        """A part of every run. Several runs come back on an axis of their own, before the cut's."""
        axis = cut.axis
        if cut.runs != 1:
            dims = self._dims(value)
            split = (*dims[:axis], self.runs(cut), extent, *dims[axis + 1 :])
            tensor = self.body.reshape(self.body.unsqueeze(tensor, [axis]), split)
            axis += 1
        return self.body.slice(tensor, axis, start, start + length)

    def _merged(
        self, builder: Builder, tensor: ir.Value, value: ir.Value, axis: int, length: Dim
    ) -> ir.Value:
        """Make `axis` and the next into one. Keeping the rank at first makes zeros copy right."""
        dims = self._dims(value)
        merged = builder.reshape(tensor, (*dims[:axis], 1, length, *dims[axis + 1 :]))
        return builder.squeeze(merged, [axis])

    def tile_of(self, whole: ir.Value, value: ir.Value, cut: Cut) -> ir.Value:
        """This trip's tile of `whole`, which has the shape of `value`."""
        extent = self.extent(value, cut)
        length = self.outer.named(extent - self.dropped * cut.step)
        tile = self._take(whole, value, cut, self.start * cut.step, length, extent)
        if cut.runs == 1:
            return tile
        return self._merged(self.body, tile, value, cut.axis, self.runs(cut) * length)

    def piece_of(self, tile: ir.Value, value: ir.Value, cut: Cut) -> ir.Value:
        """The part of a tile that goes into the result."""
        if not self.has_halo and cut.runs == 1:
            return tile
        extent = self.extent(value, cut)
        start = (self.core_start - self.start) * cut.step
        length = extent - self.beside_core * cut.step
        return self._take(tile, value, cut, start, length, extent - self.dropped * cut.step)

    def fresh_part_of(self, tile: ir.Value, value: ir.Value, cut: Cut) -> ir.Value:
        """The part of a tile that no other has, for a reduction."""
        extent = self.extent(value, cut)
        is_last = maximum(self.index + 2 - self.trips, 0)
        start = self.body.named((self.index * self.core - self.start) * cut.step)
        length = self.core * cut.step + is_last * extent
        part = self._take(tile, value, cut, start, length, extent - self.dropped * cut.step)
        if cut.runs == 1:
            return part
        merged_length = self.runs(cut) * self.body.length(part, cut.axis + 1)
        return self._merged(self.body, part, value, cut.axis, merged_length)

    def join(self, stacked: ir.Value, value: ir.Value, cut: Cut) -> ir.Value:
        """The whole of `value` from its stacked pieces, without their overlaps."""
        outer, dims, extent = self.outer, list(self._dims(value)), self.extent(value, cut)
        axis = cut.axis
        if cut.runs != 1:
            dims[axis : axis + 1] = [self.runs(cut), extent]
            axis += 1
        piece = outer.named(extent - self.beside_core * cut.step)
        total = outer.named(self.trips * piece)
        if any(size != 1 for size in dims[:axis]):
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(dims) + 1)]
            stacked = outer.op("Transpose", stacked, perm=order)
        whole = outer.squeeze(
            outer.reshape(stacked, (*dims[:axis], 1, total, *dims[axis + 1 :])), [axis]
        )
        if total != dims[axis]:
            rows = self._rows(self.core * cut.step, piece, total, extent)
            whole = outer.op("Gather", whole, outer.reshape(rows, [dims[axis]]), axis=axis)
        if cut.runs == 1:
            return whole
        return self._merged(outer, whole, value, cut.axis, self._dims(value)[cut.axis])

    def _rows(self, stride: Dim, piece: Dim, total: Dim, extent: Dim) -> ir.Value:
        """For each position of the whole, where it lies among the pieces."""
        outer = self.outer
        head = outer.named((self.trips - 1) * stride)
        rows = outer.range(0, head)
        if piece != stride:
            tile = outer.op("Div", rows, outer.dim(maximum(stride, 1)))
            rows = outer.op("Add", rows, outer.op("Mul", tile, outer.dim(piece - stride)))
        return outer.op("Concat", rows, outer.range(total - extent + head, total), axis=0)
