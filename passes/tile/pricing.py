"""What a region would hold and cost, for each size of tile."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.emit.flat import MOST_TILES, can_write_out
from onnx_memopt.goal import DEFAULT_TIME_EXPONENT
from onnx_memopt.graph.dependencies import inner_nodes, reads, reads_bytes
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.passes.tile.growth import Growth
from onnx_memopt.passes.tile.joins import joins_in_one_copy
from onnx_memopt.passes.tile.ladders import Ladders, Tiling
from onnx_memopt.passes.tile.region import Region, Stage
from onnx_memopt.passes.tile.shared import Family
from onnx_memopt.search.offers import Site
from onnx_memopt.solvers.planner import undominated
from onnx_memopt.target.control import written_nodes
from onnx_memopt.target.loading import NODE_BYTES, STRANDED_SHARE
from onnx_memopt.target.prices import PRICES
from onnx_memopt.target.timeline import Buffer
from onnx_memopt.target.work import Work, copying, shuffling

_WORTH_OF_ROOM = 1 / (2 * DEFAULT_TIME_EXPONENT)
"""Bytes below the peak count half as much against time as those at it."""


@dataclass(frozen=True)
class Price:
    tilings: Sequence[Tiling]
    """For each stage."""
    moves_filters: bool
    peak_bytes: int
    added_seconds: float
    doubtful_seconds: float
    is_flat: bool = False


def _picks(ladders: Sequence[Sequence[Tiling]]) -> Iterator[tuple[int, list[Tiling]]]:
    """For each number of bytes that a tile may take: the fastest tiling of every stage."""
    for most_bytes in {tiling.nbytes for ladder in ladders for tiling in ladder}:
        fitting = [[t for t in each if t.nbytes <= most_bytes] for each in ladders]
        if all(fitting):
            yield most_bytes, [min(each, key=lambda t: t.uncached_seconds) for each in fitting]


class Pricer:
    """Prices the regions of one scope."""

    def __init__(self, site: Site, families: Sequence[Family]) -> None:
        self._goal, self._timeline, self._shapes = site.goal, site.timeline, site.shapes
        self._prices, self._floor_bytes = PRICES[site.goal.device], site.floor_bytes
        self._model, self._families = site.model, families
        self._shared = {buffer for family in families for buffer in family.buffers}
        self.shared_bytes = [
            sum(family.shared.step_bytes[step] for family in families)
            for step in range(len(site.timeline.order))
        ]
        self._ladders = Ladders(site)
        self._seconds = {n: self._prices.seconds(works) for n, works in self._ladders.works.items()}
        self._born_at: dict[int, list[Buffer]] = {}
        for buffer in site.timeline.buffers:
            self._born_at.setdefault(buffer.first_step, []).append(buffer)
        self._second_layouts = {
            buffer.values[0]: buffer
            for buffer in site.timeline.buffers
            if len(buffer.values) == 1 and site.timeline.buffer_of[buffer.values[0]] is not buffer
        }

    def prices(self, region: Region, growth: Growth, streams: bool) -> list[Price]:
        """Those that no other beats in both bytes and time, the leanest last."""
        held, joining, inside = self._memory(region, growth)
        handles = len(region.stages) * self._prices.bytes_per_subgraph
        # The planner credits the making of a shared tensor once, when all its readers let it go.
        credited = region.generated.union(
            *(
                family.makers
                for family in self._families
                if not region.placements.keys().isdisjoint(family.readers)
                if family.is_replaced_by(region)
            )
        )
        saved = sum(self._seconds[n] for n in region.placements if n not in credited)
        saved -= self._prices.seconds(
            w for s in region.stages for w in self._joins(region, s, growth)
        )
        found: list[Price] = []
        if self._may_be_flat(region):
            found += self._flat_prices(region, held, joining, inside, saved)
        for moves_filters, more_bytes in () if self._goal.flat else self._homes_of_filters(region):
            ladders = [
                self._ladders.ladder(s, inside, moves_filters, streams) for s in region.stages
            ]
            for most_bytes, picks in _picks(ladders):
                seconds = sum(pick.seconds for pick in picks)
                doubtful = sum(pick.uncached_seconds for pick in picks) - seconds
                # The arena can seldom put a large tensor just where tiles were.
                nbytes = max(held + most_bytes, joining + most_bytes // 2) + more_bytes + handles
                found.append(Price(picks, moves_filters, nbytes, seconds - saved, doubtful))
        best = undominated(found, lambda p: (p.added_seconds + p.doubtful_seconds, p.peak_bytes))
        return self._without_needless_room(best, saved)

    def _without_needless_room(self, prices: list[Price], saved: float) -> list[Price]:
        """Less those whose larger tiles gain next to no time.

        Large tiles cost memory even below the peak: their results come to lie above them in the
        arena, and the gap that they leave is too small for a whole tensor.
        """
        least_bytes = self._floor_bytes / RESOLUTION

        def cost(price: Price) -> float:
            seconds = max(saved + price.added_seconds + price.doubtful_seconds, 0)
            return seconds * math.pow(least_bytes + price.peak_bytes, _WORTH_OF_ROOM)

        return prices[prices.index(min(prices, key=cost)) :] if prices else []

    def _may_be_flat(self, region: Region) -> bool:
        """Where loops cost next to nothing, they are no worse at any size."""
        is_wanted = self._goal.flat or self._prices.bytes_per_subgraph > 0
        return is_wanted and all(can_write_out(node, self._shapes) for node in region.placements)

    @functools.cached_property
    def _copies_written(self) -> Counter[ir.Node]:
        return Counter(written_nodes(self._model.graph, self._shapes))

    def _flat_prices(
        self, region: Region, held: int, joining: int, inside: int, saved: float
    ) -> Iterator[Price]:
        """No trip costs anything of itself, but the pieces of each result are copied to a stack."""
        exports = [self._bytes(value) for stage in region.stages for value in stage.exports]
        nodes = (each for node in region.placements for each in (node, *inner_nodes(node)))
        most_tiles = MOST_TILES // max(1, *(self._copies_written[node] for node in nodes))
        ladders = [
            [t for t in self._ladders.ladder(s, inside, True, False) if t.trips <= most_tiles]
            for s in region.stages
        ]
        stacking = max(joining, held + max(exports, default=0))
        for most_bytes, picks in _picks(ladders):
            seconds = sum(t.seconds - t.trips * self._prices.seconds_per_trip for t in picks)
            seconds += sum(map(self._prices.copy_seconds, exports)) - saved
            doubtful = sum(t.uncached_seconds - t.seconds for t in picks)
            nbytes = max(held + most_bytes, stacking + most_bytes // 2)
            if self._goal.device == "cpu":
                pairs = zip(picks, region.stages, strict=True)
                nbytes += NODE_BYTES * sum(t.trips * len(stage.placements) for t, stage in pairs)
            yield Price(picks, True, nbytes, seconds, doubtful, is_flat=True)

    def _bytes(self, value: ir.Value | None) -> int:
        return self._shapes.nbytes(value) or 0

    def _homes_of_filters(self, region: Region) -> list[tuple[bool, int]]:
        """Inside the loops they get the fast layout, but embedded ones are then held again."""
        nbytes = sum(
            work.matrix_bytes
            for stage in region.stages
            for node in stage.placements
            for work in self._ladders.works[node]
            if work.is_blocked
        )
        copies = 0 if self._goal.external_data else int(STRANDED_SHARE * nbytes)
        return [(nbytes > 0, copies), *[(False, 0)] * (copies > self._floor_bytes)]

    def _memory(self, region: Region, growth: Growth) -> tuple[int, int, int]:
        """The most that is alive beside the tiles, at the joins, and of the region's own, whole."""
        timeline, span = self._timeline, region.span
        own = {
            buffer
            for step in span
            for buffer in self._born_at.get(step, ())
            # A change of layout stands at its first reader, which may read only the shape.
            if timeline.order[step] in region.placements or not reads_bytes(timeline.order[step])
        }
        read = (v for node in region.placements for v in reads(node))
        outside = {value for value in read if value.producer() not in region.placements}
        inputs = {buffer for value in outside if (buffer := timeline.buffer_of.get(value))}
        # An input's copy in another layout is made for each tile instead.
        own.update(
            copy
            for value in outside
            if (copy := self._second_layouts.get(value))
            if timeline.order[copy.last_step] in region.placements and copy.last_step in span
        )
        own, inputs = own - self._shared, inputs - own - self._shared
        own_change, kept_change = [0] * (len(span) + 1), [0] * (len(span) + 1)
        for buffer in own:
            own_change[max(buffer.first_step - span.start, 0)] += buffer.nbytes
            own_change[min(buffer.last_step + 1 - span.start, len(span))] -= buffer.nbytes
        for buffer in inputs:  # A loop holds its inputs to its end.
            kept_change[min(max(buffer.last_step + 1 - span.start, 0), len(span))] += buffer.nbytes
        around = inside = passing = 0
        steps = zip(
            span, itertools.accumulate(own_change), itertools.accumulate(kept_change), strict=False
        )
        for step, own_bytes, kept_bytes in steps:
            if timeline.order[step] in region.placements:
                own_bytes += timeline.scratch_bytes[step]
            passing = timeline.live_bytes[step] - self.shared_bytes[step] - own_bytes
            around, inside = max(around, passing + kept_bytes), max(inside, own_bytes)
        passing -= sum(buffer.nbytes for buffer in inputs if buffer.last_step == span[-1])
        exports = [(stage, value) for stage in region.stages for value in stage.exports]
        joined = [self._bytes(v) for stage, v in exports if self._copies(region, stage, v, growth)]
        results = sum(self._bytes(value) for _, value in exports)
        inside += sum(sorted(self._bytes(node.outputs[0]) for node in region.generated)[-2:])
        inside += max(sum(self._bytes(value) for value, _ in s.sliced) for s in region.stages)
        absent = self._absent_bytes(region, inputs)
        held = around + results - min(absent[:-1])
        return held, passing + results - absent[-1] + max(joined, default=0), inside

    def _absent_bytes(self, region: Region, inputs: Collection[Buffer]) -> list[int]:
        """For each loop, and then the joins: results and inputs that are not yet made, or dead."""
        stages, buffer_of = region.stages, self._timeline.buffer_of
        last_stage: dict[ir.Value | Buffer | None, int] = {}
        for number, stage in enumerate(stages):
            for node in (*stage.placements, *stage.reducers):
                for value in reads(node):
                    last_stage[value] = last_stage[buffer_of.get(value)] = number

        def is_private(values: Iterable[ir.Value]) -> bool:
            return not any(
                value.is_graph_output()
                or any(reads_bytes(n) and n not in region.placements for n in value.consumers())
                for value in values
            )

        absent = [0] * (len(stages) + 1)
        for number, stage in enumerate(stages):
            for value in stage.exports:
                last = last_stage.get(value, number) if is_private([value]) else len(stages)
                for other in (*range(number), *range(last + 1, len(absent))):
                    absent[other] += self._bytes(value)
        for buffer in inputs:
            if buffer.last_step in region.span and is_private(buffer.values):
                for other in range(last_stage.get(buffer, len(stages)) + 1, len(stages)):
                    absent[other] += buffer.nbytes
        return absent

    def _copies(self, region: Region, stage: Stage, value: ir.Value, growth: Growth) -> int:
        """How often a result is copied to join it. Not at all, if a later loop can take it."""
        cut, shape = stage.made[value], self._shapes.concrete(value) or ()
        if not joins_in_one_copy(self._shapes, value, cut):
            return 1 + (math.prod(shape[: cut.axis]) * (cut.runs.hint or 1) > 1)
        # A reader that is left outside any loop must hold no less than the join would.
        return value.is_graph_output() or not all(
            cut.runs == 1
            and (placement := growth.placements.get(node))
            and placement.inputs[index]
            and (node in region.placements or self._reading_bytes(node) >= 2 * self._bytes(value))
            for node, index in value.uses()
            if reads_bytes(node)
        )

    def _reading_bytes(self, node: ir.Node) -> int:
        """What is alive at the first step from the node on that takes new memory."""
        live, carried = self._timeline.live_bytes, self._timeline.carried_bytes
        steps = range(self._timeline.step_of[node], len(live))
        return next((live[step] for step in steps if live[step] > carried[step]), 0)

    def _joins(self, region: Region, stage: Stage, growth: Growth) -> Iterator[Work]:
        for value in stage.exports:
            yield from [copying(self._bytes(value))] * max(
                self._copies(region, stage, value, growth), 1
            )
            if math.prod((self._shapes.concrete(value) or ())[stage.made[value].axis + 1 :]) == 1:
                yield shuffling(self._bytes(value))
