"""What one loop holds and takes, for each size of tile, with halos or with carried rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_memopt.limits import CLEAR_TIME_SHARE
from onnx_memopt.ops.cost import node_matrices
from onnx_memopt.ops.factors.cuts import Placement
from onnx_memopt.ops.factors.records import Merge
from onnx_memopt.ops.families import has_trait
from onnx_memopt.ops.record import Trait
from onnx_memopt.passes.tile.bodies import added_seconds
from onnx_memopt.passes.tile.carrying import carrying_work
from onnx_memopt.passes.tile.growth import cut_operands
from onnx_memopt.passes.tile.reductions import reducer_work
from onnx_memopt.passes.tile.region import Stage
from onnx_memopt.passes.tile.segments import (
    Partitions,
    Segment,
    Stream,
    can_stream,
    results_of,
    stream_of,
    with_skip_remade,
)
from onnx_memopt.search.offers import Site
from onnx_memopt.target.groups import fusion_groups
from onnx_memopt.target.prices import PRICES, Floats
from onnx_memopt.target.work import Work, copying, kernel_work, reordering

_NODES_PER_WINDOW = 12  # its arithmetic
_ELEMENTS_THAT_A_ROW_COSTS = 4
_TILE_RATIO = 1.4
_LEAST_WINDOWS_TO_STREAM = 4
_COPIES_OF_A_STATE = 4  # the first, the last, and the two that a Scan takes turns with
_COPIES_TO_MERGE = {Merge.RESUME: 0, Merge.ADD: 1, Merge.PICK: 3}  # Where has two of its own

_Trip = list[tuple[Work, bool]]
"""The work of a trip if its tile were the whole, each with whether its matrices are cut too."""


@dataclass(frozen=True)
class Tiling:
    units: int
    trips: int
    nbytes: int
    seconds: float
    uncached_seconds: float
    """If a small tile were no more in the cache than the whole."""
    stream: Stream | None = None


class Ladders:
    """Prices each size of tile, for the loops of one scope."""

    def __init__(self, site: Site) -> None:
        self._shapes, self._prices = site.shapes, PRICES[site.goal.device]
        self._floor_bytes, self._timeline = site.floor_bytes, site.timeline
        kernels = {n: site.timeline.kernels_of.get(n, ()) for n in site.timeline.order}
        self.works: Mapping[ir.Node, list[Work]] = {
            node: [work for kernel in found for work in kernel.work]
            for node, found in kernels.items()
        }
        self._only_blocked, self._followers = (
            site.timeline.only_blocked,
            site.timeline.blocked_followers,
        )

    def _bytes(self, value: ir.Value) -> int:
        return self._shapes.nbytes(value) or 0

    def ladder(
        self, stage: Stage, inside_bytes: int, moves_filters: bool, streams: bool
    ) -> list[Tiling]:
        """`inside_bytes` is the most of the stage's own that would be alive without tiles."""
        units = stage.units.hint or 0
        value, cut = max(
            [*stage.made.items(), *stage.sliced], key=lambda item: self._bytes(item[0])
        )
        length = (self._shapes.concrete(value) or ())[cut.axis]
        unit_share = (cut.step.hint or 1) * (cut.runs.hint or 1) / length
        least = 1 if stage.least_units == 1 else 2 * stage.least_units
        useful = int(self._floor_bytes / _TILE_RATIO / (unit_share * inside_bytes + 1))
        counts = _trip_counts(units, max(least, useful), _TILE_RATIO)
        trips = np.array(counts, int)
        cores = -(-units // trips)
        shares = 1 - np.maximum(units - cores - sum(stage.halo), 0) * unit_share
        trip = self._work(stage, [*stage.placements, *stage.reducers], moves_filters)
        trip += self._crossing((value for value, _ in stage.sliced), 1, moves_filters)
        is_cropped = any(stage.halo) or cut.runs != 1
        trip += self._crossing(stage.exports, is_cropped, moves_filters)
        in_bodies = sum(
            added_seconds(self._timeline, self._shapes, self._prices, node, shares)
            for node in stage.placements
            if node in self._timeline.body_of
        )
        state_bytes, merged_bytes = self._states(stage)
        added = in_bodies + (self._prices.copy_seconds(merged_bytes) if merged_bytes else 0)
        sizes = zip(
            cores.tolist(),
            trips.tolist(),
            shares,
            *(each + added for each in self._seconds(trip, shares + self._row_share(stage))),
            strict=True,
        )
        tilings = [
            Tiling(
                max(core, least),
                count,
                int(share * inside_bytes) + state_bytes,
                count * once,
                count * most,
            )
            for core, count, share, once, most in sizes
        ]
        windows = sum(each.factor.window is not None for each in stage.placements.values())
        if streams and windows >= _LEAST_WINDOWS_TO_STREAM and can_stream(stage):
            counts = _trip_counts(units, max(1, useful), _TILE_RATIO**2)
            wasteful = [n for n in counts if n * sum(stage.halo) > CLEAR_TIME_SHARE * units]
            tilings += self._streamed(stage, wasteful, unit_share, moves_filters)
        return tilings

    def _states(self, stage: Stage) -> tuple[int, int]:
        """The bytes that accumulators hold at any size of tile, and those that each trip writes."""
        held = written = 0
        for node, placement in stage.reducers.items():
            if (carry := placement.factor.carry) is not None:
                nbytes, merging = self._bytes(node.outputs[0]), _COPIES_TO_MERGE[carry.merge]
                is_given = carry.states[0].input is not None
                held += (_COPIES_OF_A_STATE - is_given + merging) * nbytes
                written += (1 + merging) * nbytes
        return held, written

    def _row_share(self, stage: Stage) -> float:
        """A cut of the last axis makes each row short, and every kernel pays for each row."""
        lengths = (
            shape[-1]
            for value, cut in stage.made.items()
            if cut.axis == len(shape := self._shapes.concrete(value) or ()) - 1
        )
        return _ELEMENTS_THAT_A_ROW_COSTS / min(lengths, default=math.inf)

    def _seconds(self, trip: _Trip, shares: Floats) -> tuple[Floats, Floats]:
        """Of one trip at each share: as priced, and without any help from the cache."""
        once = self._prices.seconds_of_shares(trip, np.r_[0, 1, shares])
        once += self._prices.seconds_per_trip
        return once[2:], np.maximum(once[2:], once[0] + shares * (once[1] - once[0]))

    def _work(self, stage: Stage, nodes: Iterable[ir.Node], moves_filters: bool) -> _Trip:
        trip = [(Work("arithmetic", 0, 0), False)] * _NODES_PER_WINDOW
        for node in nodes:
            works = self.works[node]
            if not moves_filters and any(work.is_blocked for work in works):
                works = list(kernel_work(node, self._shapes))
            placement = stage.placements.get(node) or stage.reducers[node]
            if placement.factor.carry is not None:
                works = [*works, *carrying_work(self._shapes, stage, node, placement)]
            elif combiner := placement.factor.combiner:
                works = reducer_work(self._shapes, node, combiner, works)
            trip += [(w, bool(w.matrix_bytes) and _cuts_matrix(node, placement)) for w in works]
        return trip

    def _crossing(self, values: Iterable[ir.Value], copies: int, moves_filters: bool) -> _Trip:
        """An edge copies, and takes a tensor out of the blocked layout or into it."""
        trip: _Trip = []
        for value in values:
            trip += [(copying(self._bytes(value)), False)] * copies
            if moves_filters and value in self._only_blocked:
                trip.append((reordering(self._bytes(value)), False))
        return trip

    def _streamed(
        self, stage: Stage, trip_counts: Sequence[int], unit_share: float, moves_filters: bool
    ) -> Iterator[Tiling]:
        if not trip_counts:
            return
        groups = fusion_groups(list(stage.placements), self._shapes.fixed)
        partitions = Partitions(stage, {group[0] for group in groups})
        busy = {node: self._prices.seconds(self.works[node]) for node in stage.placements}
        costs = [
            (
                sum(map(busy.__getitem__, segment.nodes)) * sum(segment.halo) / segment.parts,
                self._prices.seconds(w for w, _ in self._taking(segment, moves_filters))
                + self._prices.copy_seconds(self._bytes(segment.nodes[-1].outputs[0]))
                * (not segment.is_exact),
            )
            for _, _, segment in partitions.options
        ]
        for trips in trip_counts:
            size = Tiling(math.ceil((stage.units.hint or 0) / trips), trips, 0, 0, 0)
            segments = partitions.cheapest([halo / size.units + edge for halo, edge in costs])
            if len(segments) > 1:
                for stream in self._with_remakes(stage, stream_of(stage, segments)):
                    yield self._priced(stage, stream, size, unit_share, moves_filters)

    def _with_remakes(self, stage: Stage, stream: Stream) -> Iterator[Stream]:
        """As it is, and with each value made again that holds a large share of the state."""
        yield stream
        held = {v: n * self._row_bytes(stage, v) for (_, v), n in stream.carried.items()}
        least_bytes = CLEAR_TIME_SHARE * sum(held.values())
        skips = (value for value, nbytes in held.items() if nbytes >= least_bytes)
        yield from filter(None, (with_skip_remade(stage, stream, value) for value in skips))

    def _taking(self, segment: Segment, moves_filters: bool) -> _Trip:
        """Out of the blocked layout, a Concat, and in again."""
        pooled = {v for node in self._followers.intersection(segment.nodes) for v in node.inputs}
        trip = self._crossing(segment.taken, 1, moves_filters)
        trip += self._crossing(segment.taken, 0, moves_filters)
        return trip + self._crossing(
            (v for v in segment.taken if v in pooled), moves_filters, False
        )

    def _row_bytes(self, stage: Stage, value: ir.Value) -> float:
        return self._bytes(value) / (self._shapes.concrete(value) or ())[stage.made[value].axis]

    def _priced(
        self, stage: Stage, stream: Stream, size: Tiling, unit_share: float, moves_filters: bool
    ) -> Tiling:
        core_share = 1 - ((stage.units.hint or 0) - size.units) * unit_share
        state_bytes = sum(n * self._row_bytes(stage, v) for (_, v), n in stream.carried.items())
        state_bytes += core_share * sum(map(self._bytes, results_of(stage)))
        last_reader = {v: index for index, s in enumerate(stream.segments) for v in s.taken}
        ends = self._work(stage, stage.reducers, moves_filters)
        ends += self._crossing(results_of(stage), 2, moves_filters)
        ends += self._crossing((value for value, _ in stage.sliced), 1, moves_filters)
        seconds = np.array(self._seconds(ends, np.array([core_share])))
        most_bytes, row_share = 0.0, self._row_share(stage)
        for index, segment in enumerate(stream.segments):
            share = min(core_share + sum(segment.halo) / segment.parts * unit_share, 1)
            trip = self._work(stage, segment.nodes, moves_filters)
            trip += self._taking(segment, moves_filters)
            reads = ((index, v, rows) for v in segment.taken for rows in segment.paddings(v))
            trip += self._crossing((r[1] for r in reads if r not in stream.uncropped), 1, False)
            trip += [(Work("arithmetic", 0, 0), False)] * _NODES_PER_WINDOW * len(segment.taken)
            seconds += self._seconds(trip, np.array([share + row_share]))
            waiting = (v for maker, v in stream.carried if maker < index <= last_reader.get(v, 0))
            operands = (cut_operands(node, stage.placements[node]) for node in segment.nodes)
            own = max(sum(self._bytes(value) for value, _ in each) for each in operands)
            most_bytes = max(most_bytes, share * (own + sum(map(self._bytes, waiting))))
        keeping = (
            (size.trips + stream.lead_units / size.units)
            * 2
            * self._prices.copy_seconds(state_bytes)
        )
        once, most = size.trips * seconds[:, 0] + keeping
        nbytes = int(most_bytes + _COPIES_OF_A_STATE * state_bytes)
        return Tiling(size.units, size.trips, nbytes, once, most, stream)


@functools.lru_cache
def _trip_counts(units: int, tile: int, ratio: float) -> list[int]:
    counts = set()
    while tile < units:
        # Tiles that divide the whole stack to its very size, which the arena reuses best.
        following = max(tile + 1, int(tile * ratio))
        even = next((size for size in range(tile, following) if units % size == 0), tile)
        counts.add(math.ceil(units / (even if even < units else tile)))
        tile = following
    return sorted(counts)


def _cuts_matrix(node: ir.Node, placement: Placement) -> bool:
    if has_trait(node, Trait.RECURRENT):  # which reads its matrix once for each step
        return placement.factor.carry is not None
    matrices = node_matrices(node)
    pairs = zip(node.inputs[1:], placement.inputs[1:], strict=False)
    return any(cut is not None and value in matrices for value, cut in pairs)
