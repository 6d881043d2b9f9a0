"""What a region would hold and cost, for each size of tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnx_memopt.graph.dependencies import reads
from onnx_memopt.ops.cost import node_matrices
from onnx_memopt.ops.factors.cuts import Cut, Placement
from onnx_memopt.passes.local_weights import COPIES_OF_EMBEDDED_FILTERS
from onnx_memopt.passes.offers import Site
from onnx_memopt.passes.tile.region import Region, Stage
from onnx_memopt.passes.tile.shared import Family
from onnx_memopt.solvers.planner import undominated
from onnx_memopt.target.prices import PRICES
from onnx_memopt.target.work import Work, copying, kernel_work, reordering

_NODES_PER_TRIP = 12  # the loop's own arithmetic
_LADDER = 1.4


@dataclass(frozen=True)
class Price:
    tile_units: tuple[int, ...]
    """For each stage."""
    trips: int
    moves_filters: bool
    peak_bytes: int
    added_seconds: float
    doubtful_seconds: float


@dataclass(frozen=True)
class _Tiling:
    units: int
    trips: int
    nbytes: int
    seconds: float
    uncached_seconds: float
    """If a small tile were no more in the cache than the whole."""


class Pricer:
    """Prices the regions of one scope."""

    def __init__(self, site: Site, families: Sequence[Family]) -> None:
        self._goal, self._timeline, self._shapes = site.goal, site.timeline, site.shapes
        self._prices, self._floor_bytes = PRICES[site.goal.device], site.floor_bytes
        self._shared = {buffer for family in families for buffer in family.buffers}
        self.shared_bytes = [
            sum(family.shared.step_bytes[step] for family in families)
            for step in range(len(site.timeline.order))
        ]
        kernels = {n: site.timeline.kernels_of.get(n, ()) for n in site.timeline.order}
        self._works = {node: [w for k in found for w in k.work] for node, found in kernels.items()}
        self._seconds = {node: self._prices.seconds(works) for node, works in self._works.items()}
        tensors = [t for found in kernels.values() for kernel in found for t in kernel.outputs]
        self._blocked = {tensor.value for tensor in tensors if tensor.is_blocked}
        self._plain = {tensor.value for tensor in tensors if not tensor.is_blocked}
        self._born_at = {
            step: list(buffers)
            for step, buffers in itertools.groupby(
                sorted(site.timeline.buffers, key=lambda b: b.first_step), lambda b: b.first_step
            )
        }

    def prices(self, region: Region) -> list[Price]:
        """From the largest tiles to the smallest."""
        held, inside = self._memory(region)
        held += len(region.stages) * self._prices.bytes_per_subgraph
        saved = sum(self._seconds[n] for n in region.placements if n not in region.generated)
        joins = self._prices.seconds(work for stage in region.stages for work in self._joins(stage))
        found = []
        for moves_filters, more_bytes in self._homes_of_filters(region):
            ladders = [self._ladder(stage, inside, moves_filters) for stage in region.stages]
            for most_bytes in {tiling.nbytes for ladder in ladders for tiling in ladder}:
                picks = [
                    next((t for t in each if t.nbytes <= most_bytes), None) for each in ladders
                ]
                if len(tilings := list(filter(None, picks))) == len(ladders):
                    found.append(
                        Price(
                            tuple(tiling.units for tiling in tilings),
                            max(tiling.trips for tiling in tilings),
                            moves_filters,
                            held + more_bytes + most_bytes,
                            sum(tiling.seconds for tiling in tilings) + joins - saved,
                            sum(tiling.uncached_seconds - tiling.seconds for tiling in tilings),
                        )
                    )
        return undominated(found, lambda p: (p.added_seconds + p.doubtful_seconds, p.peak_bytes))

    def _bytes(self, value: ir.Value | None) -> int:
        return self._shapes.nbytes(value) or 0

    def _homes_of_filters(self, region: Region) -> list[tuple[bool, int]]:
        """Inside the loops they get the fast layout, but embedded ones are then held again."""
        nbytes = sum(
            work.matrix_bytes
            for stage in region.stages
            for node in stage.placements
            for work in self._works[node]
            if work.kind.startswith("blocked")
        )
        copies = 0 if self._goal.external_data else int(COPIES_OF_EMBEDDED_FILTERS * nbytes)
        return [(nbytes > 0, copies), *[(False, 0)] * (copies > self._floor_bytes)]

    def _memory(self, region: Region) -> tuple[int, int]:
        """The most that is alive beside the tiles, and the most of the region's own, whole.

        The two add up even at the joins: the arena cannot put a large tensor where tiles were.
        """
        timeline, span = self._timeline, region.span
        own = {
            buffer
            for step in span
            if timeline.order[step] in region.placements
            for buffer in self._born_at.get(step, ())
        }
        inputs = {
            buffer
            for node in region.placements
            for value in reads(node)
            if value.producer() not in region.placements
            and (buffer := timeline.buffer_of.get(value)) is not None
        }
        own, inputs = own - self._shared, inputs - own - self._shared
        own_change, kept_change = [0] * (len(span) + 1), [0] * (len(span) + 1)
        for buffer in own:
            own_change[buffer.first_step - span.start] += buffer.nbytes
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
        exports = [self._bytes(value) for stage in region.stages for value in stage.exports]
        held = sum(exports) + max(around, passing + max(exports, default=0))
        inside += sum(sorted(self._bytes(node.outputs[0]) for node in region.generated)[-2:])
        inside += max(sum(self._bytes(value) for value, _ in s.sliced) for s in region.stages)
        return held, inside

    def _joins(self, stage: Stage) -> Iterator[Work]:
        for value in stage.exports:
            cut, shape = stage.made[value], self._shapes.concrete(value) or ()
            is_interleaved = math.prod(shape[: cut.axis]) * (cut.runs.hint or 1) > 1
            copies = 1 + is_interleaved + value.is_graph_output()
            yield from [copying(self._bytes(value))] * copies

    def _trip(self, stage: Stage, moves_filters: bool) -> Iterator[tuple[Work, bool]]:
        """The work of one trip if a tile were the whole, and whether its matrices are cut too."""
        for node, placement in (*stage.placements.items(), *stage.reducers.items()):
            works = self._works[node]
            if not moves_filters and any(work.kind.startswith("blocked") for work in works):
                works = list(kernel_work(node, self._shapes))
            cuts_matrix = any(work.matrix_bytes for work in works) and _cuts_matrix(node, placement)
            yield from ((work, cuts_matrix) for work in works)
        crossing: list[tuple[ir.Value, Cut | None]] = [*stage.sliced]
        crossing += [(value, stage.made[value]) for value in stage.exports]
        for index, (value, cut) in enumerate(crossing):
            if index < len(stage.sliced) or any(stage.halo) or (cut and cut.runs != 1):
                yield copying(self._bytes(value)), False
            if moves_filters and value in self._blocked and value not in self._plain:
                yield reordering(self._bytes(value)), False
        yield from [(Work("arithmetic", 0, 0), False)] * _NODES_PER_TRIP

    def _ladder(self, stage: Stage, inside_bytes: int, moves_filters: bool) -> list[_Tiling]:
        """Tiles from the least up to half of the whole, the largest first."""
        units = stage.units.hint or 0
        value, cut = max(
            [*stage.made.items(), *stage.sliced], key=lambda item: self._bytes(item[0])
        )
        length = (self._shapes.concrete(value) or ())[cut.axis] / (cut.runs.hint or 1)
        least = 1 if stage.least_units == 1 else 2 * stage.least_units
        counts, tile = set(), least
        while tile < units:
            counts.add(math.ceil(units / tile))
            tile = max(tile + 1, int(tile * _LADDER))
        trips = np.array(sorted(counts), int)
        cores = -(-units // trips)
        dropped = np.maximum(units - cores - sum(stage.halo), 0)
        shares = 1 - dropped * (cut.step.hint or 1) / length
        trip = list(self._trip(stage, moves_filters))
        once = self._prices.seconds_of_shares(trip, np.r_[0, 1, shares])
        once += self._prices.seconds_per_trip
        uncached = trips * (once[0] + shares * (once[1] - once[0]))
        rungs = zip(cores.tolist(), trips.tolist(), shares, trips * once[2:], uncached, strict=True)
        return [
            _Tiling(max(core, least), count, int(share * inside_bytes), seconds, max(seconds, more))
            for core, count, share, seconds, more in rungs
        ]


def _cuts_matrix(node: ir.Node, placement: Placement) -> bool:
    matrices = node_matrices(node)
    pairs = zip(node.inputs[1:], placement.inputs[1:], strict=True)
    return any(cut is not None and value in matrices for value, cut in pairs)
