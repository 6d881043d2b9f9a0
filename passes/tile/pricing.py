"""What a region would save and cost, and how large its tiles should be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.dependencies import reads
from onnx_memopt.ops.cost import node_flops, node_traffic_bytes
from onnx_memopt.ops.geometry import filters_of
from onnx_memopt.passes.tile.region import Region, Stage
from onnx_memopt.target.prices import PRICES
from onnx_memopt.target.timeline import Timeline

_NODES_PER_TRIP = 12  # the loop's own arithmetic
_LADDER = 1.4
_NEGLIGIBLE_SHARE = 0.01  # of a loop's time, given up for a smaller tile
_LEAST_TILE_SHARE = 0.2  # of what a loop holds anyway: smaller tiles would gain little
_COPIES_PER_JOIN = 3
_UNPACKED_SLOWDOWN = 0.1
_READ_IN_PART = ("Gather", "GatherND", "GatherElements")


@dataclass(frozen=True)
class Price:
    tile_units: list[int]
    """For each stage."""
    trips: int
    held_bytes: int
    """Alive while the loops run, apart from their tiles."""
    join_bytes: int
    tile_bytes: int
    tile_share: float
    """A tile's part of the whole."""
    added_seconds: float

    @property
    def peak_bytes(self) -> int:
        return max(self.held_bytes + self.tile_bytes, self.join_bytes)


@dataclass(frozen=True)
class _Tiling:
    units: int
    trips: int
    share: float
    seconds: float


class Pricer:
    """Prices the regions of one scope."""

    def __init__(self, timeline: Timeline, shapes: Shapes, goal: Goal, *, is_body: bool) -> None:
        self._is_body, self._tile_growth = is_body, goal.tile_growth
        self.timeline, self.shapes, self.prices = timeline, shapes, PRICES[goal.device]
        self._work: dict[ir.Node, tuple[float, int]] = {}

    def _bytes(self, value: ir.Value | None) -> int:
        return self.shapes.nbytes(value) or 0

    def _work_of(self, node: ir.Node) -> tuple[float, int]:
        """The seconds of arithmetic, and the bytes moved."""
        if node not in self._work:
            seconds = node_flops(node, self.shapes) / self.prices.flops_per_second
            self._work[node] = seconds, node_traffic_bytes(node, self.shapes)
        return self._work[node]

    def convolutions(self, region: Region) -> tuple[float, int]:
        """The seconds that they lose with their filters outside, and the filters' bytes."""
        nodes = [
            node
            for stage in region.stages
            for node in stage.placements
            if node.op_type == "Conv"
            and filters_of(node) in self.shapes.fixed
            and len(self.shapes.concrete(filters_of(node)) or ()) == 4
        ]
        seconds = sum(self._work_of(node)[0] for node in nodes) * self.prices.plain_layout_slowdown
        return seconds, sum(self._bytes(filters_of(node)) for node in nodes)

    def shared_byte_steps(self, region: Region) -> int:
        """The region's share of the masks that it makes for itself, and that others read too."""
        total = 0
        for value in (value for node in region.generated for value in node.outputs):
            buffer, readers = self.timeline.buffer_of.get(value), len(value.consumers())
            if buffer is not None and readers > 1:
                total += buffer.nbytes * (buffer.last_step - buffer.first_step) // readers
        return total

    def price(self, region: Region, level_bytes: int) -> Iterator[Price]:
        """With the fastest tiles that fit, then with larger ones if those are much faster."""
        around, passing, inside = self._memory(region)
        exports = [self._bytes(value) for stage in region.stages for value in stage.exports]
        loops = len(region.stages) * self.prices.bytes_per_loop
        held = around + sum(exports) + loops
        join = passing + sum(exports) + max(exports, default=0) + loops
        room = max(max(level_bytes, join) - held, _LEAST_TILE_SHARE * held)
        ladders = [list(self._tilings(stage)) for stage in region.stages]
        if not all(ladders):
            return
        original = sum(
            self.prices.seconds_per_node + seconds + nbytes / self.prices.bytes_per_second
            for node in region.placements
            if node not in region.generated
            for seconds, nbytes in [self._work_of(node)]
        )
        copies = sum(self._copy_seconds(stage) for stage in region.stages)
        original -= self._unpacked_seconds(region)
        last_seconds = math.inf
        for growth in (1, 2, 4, 8):
            largest_share = growth * room / max(inside, 1)
            picks = [_fastest(ladder, largest_share, self._tile_growth) for ladder in ladders]
            seconds = sum(pick.seconds for pick in picks)
            if seconds > last_seconds - 2 * _NEGLIGIBLE_SHARE * original:
                continue
            last_seconds, share = seconds, max(pick.share for pick in picks)
            # What the cache may win back is not counted on: it only pays for what tiles add.
            added = max(seconds + copies - original, copies / 4)
            units, trips = [pick.units for pick in picks], max(pick.trips for pick in picks)
            yield Price(units, trips, held, join, int(share * inside), share, added)

    def _unpacked_seconds(self, region: Region) -> float:
        """The runtime packs a matrix ahead of time only for nodes at most one body below it.

        Packing on each call costs little at the target size but much on small inputs.
        """
        return (
            self._is_body
            * _UNPACKED_SLOWDOWN
            * sum(
                self._work_of(node)[0]
                for node in region.placements
                if node.op_type in ("MatMul", "Gemm") and node.inputs[1] in self.shapes.fixed
            )
        )

    def _memory(self, region: Region) -> tuple[int, int, int]:
        """The bytes alive around the loops, those that outlive them, and the region's own."""
        timeline, span = self.timeline, region.span
        own = {
            buffer
            for node in region.placements
            for value in node.outputs
            if (buffer := timeline.buffer_of.get(value)) is not None
        }
        inputs = {
            buffer
            for node in region.placements
            for value in reads(node)
            if value.producer() not in region.placements
            and (buffer := timeline.buffer_of.get(value)) is not None
        }
        own_change, kept_change = [0] * (len(span) + 1), [0] * (len(span) + 1)
        for buffer in own:
            if buffer.last_step >= span.start:
                own_change[max(buffer.first_step - span.start, 0)] += buffer.nbytes
                own_change[min(buffer.last_step + 1 - span.start, len(span))] -= buffer.nbytes
        for buffer in inputs:
            # A loop holds its inputs to its end, and can overwrite none of them.
            freed = buffer.first_step if buffer in own else buffer.last_step + 1
            kept_change[min(max(freed - span.start, 0), len(span))] += buffer.nbytes
        around = inside = passing = 0
        steps = zip(
            span, itertools.accumulate(own_change), itertools.accumulate(kept_change), strict=False
        )
        for step, own_bytes, kept_bytes in steps:
            if timeline.order[step] in region.placements:
                own_bytes += timeline.scratch_bytes[step]
            passing = timeline.live_bytes[step] - own_bytes
            around, inside = max(around, passing + kept_bytes), max(inside, own_bytes)
        passing -= sum(b.nbytes for b in inputs - own if b.last_step == span[-1])
        slices = max(sum(self._bytes(value) for value, _ in s.sliced) for s in region.stages)
        return around, passing, inside + slices

    def _copy_seconds(self, stage: Stage) -> float:
        copied = sum(self._bytes(value) for value, _ in stage.sliced)
        copied += _COPIES_PER_JOIN * sum(map(self._bytes, stage.exports))
        return 2 * copied / self.prices.bytes_per_second

    def _tilings(self, stage: Stage) -> Iterator[_Tiling]:
        """From the smallest tile up to half of the whole."""
        prices, units = self.prices, stage.units.hint or 0
        nodes = [*stage.placements.items(), *stage.reducers.items()]
        arithmetic = moved = reread = 0.0
        for node, placement in nodes:
            seconds, nbytes = self._work_of(node)
            whole = zip(node.inputs, placement.inputs, strict=True)
            again = sum(self._bytes(value) for value, cut in whole if cut is None)
            again = 0 if node.op_type in _READ_IN_PART else min(again, nbytes)
            arithmetic, moved, reread = arithmetic + seconds, moved + nbytes - again, reread + again
        value, cut = max(
            [*stage.made.items(), *stage.sliced], key=lambda item: self._bytes(item[0])
        )
        length = (self.shapes.concrete(value) or ())[cut.axis] / (cut.runs.hint or 1)
        per_trip = prices.seconds_per_trip + reread / prices.bytes_per_second
        per_trip += (len(nodes) + _NODES_PER_TRIP) * prices.seconds_per_node

        tile = 1 if stage.least_units == 1 else 2 * stage.least_units
        while tile < units:
            trips = math.ceil(units / tile)
            window = min(units, math.ceil(units / trips) + sum(stage.halo))
            share = 1 - (units - window) * (cut.step.hint or 1) / length
            is_cached = share * self._bytes(value) <= prices.cache_bytes
            speed = prices.cached_bytes_per_second if is_cached else prices.bytes_per_second
            seconds = trips * (share * (arithmetic + moved / speed) + per_trip)
            yield _Tiling(
                max(math.ceil(units / trips), min(tile, 2 * stage.least_units)),
                trips,
                share,
                seconds,
            )
            tile = max(tile + 1, int(tile * _LADDER))


def _fastest(ladder: list[_Tiling], largest_share: float, tile_growth: int) -> _Tiling:
    # Below some size a halo is most of a tile, and a smaller one only repeats more work.
    largest_share = max(largest_share, 1.3 * ladder[0].share)
    fitting = [tiling for tiling in ladder if tiling.share <= largest_share]
    limit = (1 + _NEGLIGIBLE_SHARE) * min(tiling.seconds for tiling in fitting)
    best = next(tiling for tiling in fitting if tiling.seconds <= limit)
    if tile_growth == 1:
        return best
    least_share = min(tile_growth * best.share, max(largest_share, tile_growth * ladder[0].share))
    return [tiling for tiling in ladder if tiling.share <= max(1.01 * least_share, best.share)][-1]
