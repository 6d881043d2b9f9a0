"""A Scan that runs a stage segment by segment, with the last rows of each as its state."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.ops.dims import ZERO, Dim, dim, maximum, minimum
from onnx_memopt.ops.factors.cuts import Cut, Placement
from onnx_memopt.passes.tile.loop import Loop
from onnx_memopt.passes.tile.segments import Segment, Stream, results_of
from onnx_memopt.passes.tile.tiles import TileWindow


@dataclass(frozen=True)
class _CarriedRows:
    """The rows of one value that are at hand in a trip: those carried, then those just made."""

    blank: ir.Value
    """The state before the first trip: zeros, as the padding before the first row is."""
    state: ir.Value
    tile: ir.Value
    cut: Cut
    carried: Dim
    begin: Dim
    """Where the carried rows end, in the whole."""
    skipped: Dim
    """The tile's rows before that."""
    fresh: Dim
    """How many rows further the next trip begins."""
    tail: Dim
    """The rows of the whole beyond its units, which every tile has too."""
    dropped: Dim
    """The rows of the whole that the tile lacks."""


class StreamingLoop(Loop):
    """A loop that carries rows. Its first trips only fill the pipeline, and give no result."""

    def run_nodes(self, stream: Stream | None) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
        assert stream is not None
        self._at_hand: dict[ir.Value, _CarriedRows] = {}
        self._blanks: dict[object, ir.Value] = {}
        self._unpadded: Mapping[ir.Node, tuple[int, int]] = {}
        results, kept = self.window, []
        for index, (segment, lead) in enumerate(zip(stream.segments, stream.leads, strict=True)):
            begin, finish = self._enter(segment, lead)
            self._uncropped = {read[1:] for read in stream.uncropped if read[0] == index}
            for node in segment.nodes:
                self.run(node, self.stage.placements[node])
            for (maker, value), count in stream.carried.items():
                if maker == index:
                    self._at_hand[value] = self._keep(value, count, begin, finish)
                    kept.append(self._at_hand[value])
        self.enter(results)
        self._unpadded, self._uncropped = {}, set()
        for value in self.stage.exports:
            self.tile(None, value, self.stage.made[value])
        # The runtime works back from the end of the file, so each state is made before it goes on.
        states = [
            (rows.blank, rows.state, self._read(rows, rows.fresh, rows.carried))
            for rows in reversed(kept)
        ]
        for _, state, following in states:
            following.type, following.shape = state.type, state.shape
        return states

    def _enter(self, segment: Segment, lead: int) -> tuple[Dim, Dim]:
        """Set the segment's window, and give the parts that it is to add in this trip."""
        tiles, named, parts = self.tiles, self.body.named, segment.parts
        count, core = tiles.units * parts, tiles.core * parts
        ahead = self.outer.named(lead * minimum(tiles.beside_core, 1))
        begin, finish = (
            named(minimum(maximum(trips * core + ahead - tiles.idle_trips * core, 0), count))
            for trips in (tiles.trips_before, tiles.trips_before + 1)
        )
        stop = named(minimum(maximum(finish + segment.halo[1], segment.least), count))
        start = named(maximum(minimum(begin, stop - segment.least) - segment.halo[0], 0))
        self._unpadded = segment.unpadded
        self.enter(TileWindow(start, named(count - stop + start), parts))
        return begin, finish

    def _keep(self, value: ir.Value, count: int, begin: Dim, finish: Dim) -> _CarriedRows:
        cut, window, tiles = self.stage.made[value], self.window, self.tiles
        tile = self.edges.widened(self.body, value, self.tile(None, value, cut))
        carried = dim(count)
        if value in results_of(self.stage):  # The last piece is moved back by less than one.
            carried = self.outer.named(
                carried + tiles.core * cut.step * minimum(tiles.beside_core, 1)
            )
        dims = list(self.shapes.dims(value) or ())
        dims[cut.axis] = carried
        assert tile.dtype is not None
        if (key := (tile.dtype, *dims)) not in self._blanks:
            self._blanks[key] = self.outer.zeros(dims, tile.dtype)
        return _CarriedRows(
            self._blanks[key],
            self.body.input("carried", tile.dtype, [size.value for size in dims]),
            tile,
            cut,
            carried,
            window.rows(begin, cut),
            window.rows(begin - window.start, cut),
            window.rows(finish - begin, cut),
            self.outer.named(tiles.extent(value, cut) - tiles.units * cut.step),
            window.rows(window.dropped, cut),
        )

    def run(self, node: ir.Node, placement: Placement) -> None:
        super().run(node, placement)
        if node in self._unpadded and (cut := placement.inputs[0]):
            copy, pads = self.body.nodes[-1], list(node.attributes.get_ints("pads", ()))
            pads[cut.axis - 2] = pads[cut.axis - 2 + len(pads) // 2] = 0
            copy.attributes["pads"] = ir.AttrInt64s("pads", pads)

    def tile(self, reader: ir.Node | None, value: ir.Value, cut: Cut) -> ir.Value:
        if reader is None or reader not in self._unpadded or value is not reader.inputs[0]:
            return super().tile(reader, value, cut)
        tile = self.edges.narrowed(self.body, value, self._window(value, *self._unpadded[reader]))
        lengths = enumerate(self.shapes.dims(value) or ())
        tile.dtype = self.shapes.dtype(value) or ir.DataType.UNDEFINED
        tile.shape = ir.Shape(None if axis == cut.axis else size.value for axis, size in lengths)
        return self.edges.handed(self.body, value, tile, reader)

    def cut_from_whole(self, value: ir.Value, cut: Cut) -> ir.Value:
        return self._window(value) if value in self._at_hand else super().cut_from_whole(value, cut)

    def _window(self, value: ir.Value, before: int = 0, after: int = 0) -> ir.Value:
        """The value's tile, with so many more rows at each end; zeros beyond the whole."""
        rows, window, named = self._at_hand[value], self.window, self.body.named
        start, dropped = (window.rows(count, rows.cut) for count in (window.start, window.dropped))
        zeros = named(maximum(after + start - dropped, 0)) if after else ZERO
        if (value, (before, after)) in self._uncropped:
            end = named(rows.carried - rows.skipped)
            offset = end - (rows.dropped - dropped + before + after - zeros)
            head = self.body.slice(rows.state, rows.cut.axis, offset, end)
            return self._joined(rows, head, rows.tile, zeros)
        length = named(self.tiles.extent(value, rows.cut) - dropped + before + after - zeros)
        # A segment that has nothing to do yet reads any rows, as long as there are enough.
        offset = rows.carried + minimum(
            start - before - rows.begin, rows.fresh + rows.tail - length
        )
        return self._read(rows, named(offset), length, zeros)

    def _read(self, rows: _CarriedRows, offset: Dim, length: Dim, zeros: Dim = ZERO) -> ir.Value:
        body, axis = self.body, rows.cut.axis
        end = body.named(offset + length)
        bounds = (rows.skipped + maximum(bound - rows.carried, 0) for bound in (offset, end))
        head = body.slice(rows.state, axis, offset, end)
        return self._joined(rows, head, body.slice(rows.tile, axis, *bounds), zeros)

    def _joined(self, rows: _CarriedRows, head: ir.Value, rest: ir.Value, zeros: Dim) -> ir.Value:
        padding = [self.body.slice(rows.blank, rows.cut.axis, 0, zeros)] if zeros != 0 else []
        return self.body.op("Concat", head, rest, *padding, axis=rows.cut.axis)
