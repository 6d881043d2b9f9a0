"""The arithmetic of a loop's tiles, and cutting and joining tensors by it.

Everything is counted in units and computed in the graph. With one trip nothing is dropped from
any tensor, so the body is then the original, whatever the shapes: that is where a failed guard,
an empty input and a small input all end up.
"""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.roles import NodeRole, set_role
from onnx_memopt.limits import CLEAR_TIME_SHARE
from onnx_memopt.ops.dims import ZERO, Dim, ceil_div, maximum, minimum, product
from onnx_memopt.ops.factors.cuts import Cut
from onnx_memopt.passes.tile.region import Stage

_SIZES_THAT_BOUND_A_TILE = 4
_LEAST_SHARE_OF_PLANNED_TILE = 4  # thinner tiles would trade much time for little memory


def _least_units(stage: Stage) -> int:
    """The fewest units to ask for: twice what a tile needs, since balancing can halve it."""
    return 2 * stage.least_units if stage.least_units > 1 else 1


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
        _least_units(stage),
    )
    planned_bits = ZERO + planned_units * max(unit_bits)
    return maximum(planned_bits // maximum(*unit_bits.values()), least)


def _trips_of_least_overlap(
    outer: Builder, units: Dim, trips: Dim, largest: Dim, stage: Stage
) -> Dim:
    """The trips for tiles of up to two units less, if those repeat fewer: five are 5x1, not 3x2.

    A trip counts as a twentieth of the largest tile, which is about what the planner lets it cost.
    """
    named, core, count = outer.named, outer.named(ceil_div(units, trips)), 3

    def smaller(less: Dim | int) -> Dim:
        return named(maximum(core - less, _least_units(stage)))

    costs = (
        named(named(ceil_div(units, smaller(less))) * named(20 * smaller(less) + largest))
        for less in range(count)
    )
    best = named(minimum(*(named(count * cost + less) for less, cost in enumerate(costs))))
    return named(maximum(ceil_div(units, smaller(named(best % count))), 1))


@dataclass(frozen=True)
class TileWindow:
    """What a trip computes of some nodes, counted in `parts` of a unit."""

    start: Dim
    dropped: Dim
    """How much of the whole lies outside it, at both ends together."""
    parts: int = 1

    def rows(self, count: Dim, cut: Cut) -> Dim:
        return count * (cut.step // self.parts)


class Tiles:
    """Equal tiles. The last is moved back to end where the whole does."""

    def __init__(
        self,
        outer: Builder,
        shapes: Shapes,
        stage: Stage,
        planned_units: int,
        lead_units: int = 0,
        *,
        is_flat: bool = False,
        runs_empty: bool = False,
    ) -> None:
        """`lead_units` is how far some nodes run ahead, which takes trips before the first.

        A flat loop makes the planned number of trips at any size. Spare ones repeat the last tile,
        or with `runs_empty` compute no row of it.
        """
        self.outer, self.body, self.shapes = outer, outer.nested(), shapes
        named = outer.named
        units = self.units = named(stage.units)
        gaps = [named(maximum(a - b, b - a)) for a, b in stage.guards]
        self.flat_trips = -(-(stage.units.hint or 1) // planned_units) if is_flat else 0
        largest = named(
            maximum(ceil_div(units, self.flat_trips), _least_units(stage))
            if is_flat
            else ZERO + planned_units
            if stage.has_fixed_tiles
            else _tile_units(outer, shapes, stage, planned_units)
        )
        has_failed = minimum(named(maximum(*gaps)), 1) if gaps else ZERO
        largest = named(largest + units * has_failed)
        self.trips = named(maximum(ceil_div(units, largest), 1))
        is_coarse = planned_units * CLEAR_TIME_SHARE < 1 and not (any(stage.halo) or lead_units)
        if is_coarse and not is_flat and units.value is None:
            self.trips = _trips_of_least_overlap(outer, units, self.trips, largest, stage)
        self.core = named(ceil_div(units, self.trips))
        """The units of a tile's result."""
        self.beside_core = named(units - self.core)
        self.dropped = named(maximum(self.beside_core - sum(stage.halo), 0))
        """The units that a tile does not compute."""
        self.has_halo = any(stage.halo)

        self.idle_trips = ZERO
        self.index_input = self.body.input("tile", ir.DataType.INT64, [1])
        self.index = self.trips_before = self.body.named(self.index_input)
        if is_flat:
            self.index = self.body.named(minimum(self.index, named(self.trips - 1)))
        if lead_units:
            lead = lead_units * minimum(self.beside_core, 1)
            self.idle_trips = named(ceil_div(lead, maximum(self.core, 1)))
            # The index is negative in those trips, which no size may be.
            shifted = self.body.op("Add", self.index_input, outer.dim(self.idle_trips))
            self.trips_before = self.body.named(shifted)
            self.index = self.body.named(maximum(self.trips_before - self.idle_trips, 0))
        self._halo_before = stage.halo[0]
        self.core_start = self.body.named(minimum(self.index * self.core, self.beside_core))
        self.start = self.start_of(self.index) if self.has_halo else self.core_start
        self.skipped = self._skipped_units(has_failed) if is_flat and runs_empty else ZERO
        """The units of its tile that this trip does not compute."""
        dropped = (
            self.dropped if self.skipped == 0 else self.body.named(self.dropped + self.skipped)
        )
        self.is_abutting = stage.only_accumulates and not is_flat
        """Whether the last tile is shorter instead, and no row is in two."""
        if self.is_abutting and self.trips * self.core != units:
            self.start = self.body.named(self.index * self.core)
            dropped = self.body.named(maximum(self.beside_core, self.start))
        self.window = TileWindow(self.start, dropped)

    def _skipped_units(self, has_failed: Dim) -> Dim:
        body, busy_trips = self.body, self.outer.named(self.trips + self.flat_trips * has_failed)
        if busy_trips.value is not None:
            return ZERO
        counted = body.op("Identity", body.dim(busy_trips))
        set_role(counted.producer(), NodeRole.BUSY_TRIPS)
        return body.named(self.core * minimum(self.trips_before // body.named(counted), 1))

    def start_of(self, index: Dim) -> Dim:
        """Where that tile begins, with its halo."""
        core_start = minimum(index * self.core, self.beside_core)
        return self.body.named(minimum(maximum(core_start - self._halo_before, 0), self.dropped))

    @property
    def all_trips(self) -> Dim:
        """The count of trips, with the idle and the spare ones."""
        return ZERO + self.flat_trips if self.flat_trips else self.idle_trips + self.trips

    def unless_spare(self, current: ir.Value, following: ir.Value) -> ir.Value:
        """A state after this trip. A spare trip leaves it as it was."""
        if not self.flat_trips:
            return following
        body = self.body
        both = body.op("Concat", *(body.unsqueeze(v, [0]) for v in (following, current)), axis=0)
        is_spare = minimum(body.named(self.trips_before - self.index), 1)
        kept = body.op("Gather", both, body.scalar(is_spare))
        kept.type, kept.shape = current.type, current.shape
        return kept

    def indices(self) -> ir.Value:
        """The index of each trip. Their count is hidden, or the runtime would keep dead stacks."""
        if self.flat_trips:
            return self.outer.constant([[trip] for trip in range(self.flat_trips)])
        outer, stop = self.outer, self.outer.dim(self.trips)
        stop = stop if self.trips.value is None else outer.unfoldable(stop)
        return outer.unsqueeze(outer.range(-self.idle_trips, stop), [1])

    def runs(self, cut: Cut) -> Dim:
        """The cut's runs; 1 if there is only one trip, since the guards may then have failed."""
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

    def merged(
        self, builder: Builder, tensor: ir.Value, value: ir.Value, axis: int, length: Dim
    ) -> ir.Value:
        """Make `axis` and the next into one. Keeping the rank at first makes zeros copy right."""
        dims = self._dims(value)
        merged = builder.reshape(tensor, (*dims[:axis], 1, length, *dims[axis + 1 :]))
        return builder.squeeze(merged, [axis])

    def tile_of(self, whole: ir.Value, value: ir.Value, cut: Cut, window: TileWindow) -> ir.Value:
        """This trip's tile of `whole`, which has the shape of `value`."""
        extent = self.extent(value, cut)
        builder = self.outer if window.dropped is self.dropped else self.body
        length = builder.named(extent - window.rows(window.dropped, cut))
        tile = self._take(whole, value, cut, window.rows(window.start, cut), length, extent)
        if cut.runs == 1:
            return tile
        return self.merged(self.body, tile, value, cut.axis, self.runs(cut) * length)

    def piece_of(self, tile: ir.Value, value: ir.Value, cut: Cut) -> ir.Value:
        """The part of a tile that goes into the result."""
        if self.skipped != 0:  # All pieces of a stack have one shape.
            rank, body = len(self._dims(value)), self.body
            pads = [*[ZERO] * rank, self.skipped * cut.step, *[ZERO] * (rank - 1)]
            return body.op("Pad", tile, body.vector(pads))
        if not self.has_halo and cut.runs == 1:
            return tile
        extent = self.extent(value, cut)
        start = (self.core_start - self.start) * cut.step
        length = extent - self.beside_core * cut.step
        return self._take(tile, value, cut, start, length, extent - self.dropped * cut.step)

    def fresh_part_of(self, tile: ir.Value, value: ir.Value, cut: Cut) -> ir.Value:
        """The part of a tile that no other has, for a reduction."""
        if self.is_abutting:
            return tile
        extent = self.extent(value, cut)
        is_last = maximum(self.index + 2 - self.trips, 0)
        start = self.body.named((self.index * self.core - self.start) * cut.step)
        length = self.core * cut.step + is_last * extent
        part = self._take(tile, value, cut, start, length, extent - self.dropped * cut.step)
        if cut.runs == 1:
            return part
        merged_length = self.runs(cut) * self.body.length(part, cut.axis + 1)
        return self.merged(self.body, part, value, cut.axis, merged_length)
