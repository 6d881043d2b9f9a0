"""A Scan that runs a stage segment by segment, with the last rows of each as its state."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_memopt.ops.dims import Dim, dim, maximum, minimum
from onnx_memopt.ops.factors.cuts import Cut
from onnx_memopt.passes.tile.loop import Loop
from onnx_memopt.passes.tile.segments import Segment, Stream, results_of
from onnx_memopt.passes.tile.tiles import Window


@dataclass(frozen=True)
class _Rows:
    """The rows of one value that are at hand in a trip: those carried, then those just made."""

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


class StreamingLoop(Loop):
    """The first trips only bring the early segments ahead, and their results are dropped."""

    def run_nodes(self, stream: Stream | None) -> list[tuple[ir.Value, ir.Value, ir.Value]]:
        assert stream is not None
        self._at_hand: dict[ir.Value, _Rows] = {}
        results, kept = self.window, []
        for index, (segment, lead) in enumerate(zip(stream.segments, stream.leads, strict=True)):
            begin, finish = self._enter(segment, lead)
            for node in segment.nodes:
                self.run(node, self.stage.placements[node])
            for (maker, value), count in stream.carried.items():
                if maker == index:
                    self._at_hand[value] = rows = self._keep(value, count, begin, finish)
                    kept.append((self._blank(value, rows), rows))
        self.enter(results)
        for value in self.stage.exports:
            self.tile(None, value, self.stage.made[value])
        # The runtime works back from the end of the file, so each state is made before it goes on.
        states = [
            (blank, rows.state, self._read(rows, rows.fresh, rows.carried))
            for blank, rows in reversed(kept)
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
        start = named(maximum(minimum(begin, count - segment.least) - segment.halo[0], 0))
        stop = named(minimum(maximum(finish + segment.halo[1], start + segment.least), count))
        self.enter(Window(start, named(count - stop + start), parts))
        return begin, finish

    def _keep(self, value: ir.Value, count: int, begin: Dim, finish: Dim) -> _Rows:
        cut, window, tiles = self.stage.made[value], self.window, self.tiles
        tile = self.edges.widened(self.body, value, self.tile(None, value, cut))
        carried = dim(count)
        if value in results_of(self.stage):  # The last piece is moved back by less than one.
            carried = self.outer.named(
                carried + tiles.core * cut.step * minimum(tiles.beside_core, 1)
            )
        shape = [size.value for size in self.shapes.dims(value) or ()]
        shape[cut.axis] = None
        assert tile.dtype is not None
        return _Rows(
            self.body.input("carried", tile.dtype, shape),
            tile,
            cut,
            carried,
            window.rows(begin, cut),
            window.rows(begin - window.start, cut),
            window.rows(finish - begin, cut),
            self.outer.named(tiles.extent(value, cut) - tiles.units * cut.step),
        )

    def _blank(self, value: ir.Value, rows: _Rows) -> ir.Value:
        dims = list(self.shapes.dims(value) or ())
        dims[rows.cut.axis] = rows.carried
        assert rows.state.dtype is not None
        zero = ir.tensor(np.zeros(1, rows.state.dtype.numpy()))
        return self.outer.op("ConstantOfShape", self.outer.vector(dims), value=zero)

    def cut_from_whole(self, value: ir.Value, cut: Cut) -> ir.Value:
        if (rows := self._at_hand.get(value)) is None:
            return super().cut_from_whole(value, cut)
        length = self.tiles.extent(value, cut) - self.window.rows(self.window.dropped, cut)
        offset = self.window.rows(self.window.start, cut) - rows.begin + rows.carried
        # A segment that has nothing to do yet reads any rows, as long as there are enough.
        offset = minimum(offset, rows.carried + rows.fresh + rows.tail - length)
        return self._read(rows, self.body.named(offset), length)

    def _read(self, rows: _Rows, offset: Dim, length: Dim) -> ir.Value:
        body, axis = self.body, rows.cut.axis
        end = body.named(offset + length)
        bounds = (rows.skipped + maximum(bound - rows.carried, 0) for bound in (offset, end))
        parts = body.slice(rows.state, axis, offset, end), body.slice(rows.tile, axis, *bounds)
        return body.op("Concat", *parts, axis=axis)
