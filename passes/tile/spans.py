"""Chooses the first and last step of a tiled region. A good boundary has few live bytes."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.limits import CLEAR_FACTOR, LAYER_NODES
from onnx_memopt.passes.tile.growth import Growth
from onnx_memopt.target.groups import fusion_groups
from onnx_memopt.target.timeline import Buffer, Timeline


class _Edge(NamedTuple):
    """A boundary between cut nodes: where the earlier ones stop, and the later ones start."""

    stop: int
    start: int


class Boundaries:
    """Live bytes at each step of one graph, with its local maxima and minima."""

    def __init__(self, timeline: Timeline, shapes: Shapes, shared: Iterable[Buffer]) -> None:
        self._step_of = step_of = timeline.step_of
        self._live = timeline.live_bytes
        self._carried = list(timeline.carried_bytes)
        for buffer in shared:
            for step in range(buffer.first_step + 1, buffer.last_step + 1):
                self._carried[step] -= buffer.nbytes
        computed = [n for n in timeline.order if n.outputs and n.outputs[0] not in shapes.fixed]
        self._group_end = {
            step_of[node]: step_of[group[-1]]
            for group in fusion_groups(computed, shapes.fixed)
            for node in group
        }

    def spans(self, growth: Growth, floor_bytes: int) -> Iterator[range]:
        """For each maximum, the ranges from a minimum before it to one after, short ones first.

        A range stops short of any higher maximum, which has ranges of its own.
        """
        edges = self._edges(growth)
        heights = [max(self._live[a.start : b.stop]) for a, b in itertools.pairwise(edges)]
        # Only halos and statistics make a long region dearer than several short ones.
        halves = not all(each.factor.is_parallel for each in growth.placements.values())

        def rank(index: int) -> tuple[int, int]:
            """Equal maxima are taken as in a bisection."""
            return int(math.log(heights[index] + 1, CLEAR_FACTOR)), (index + 1) & -(index + 1)

        higher = [-1, len(heights)]
        for maximum in sorted(range(len(heights)), key=rank, reverse=True):
            place = bisect.bisect(higher, maximum)
            before, after = higher[place - 1], higher[place]
            higher.insert(place, maximum)
            if heights[maximum] <= floor_bytes:
                continue
            starts = (edges[index].start for index in range(maximum, before, -1))
            stops = (edges[index + 1].stop for index in range(maximum, after))
            goes_far = halves or len(higher) == 3
            minima = [
                self._minima(side, heights[maximum], goes_far, floor_bytes)
                for side in (starts, stops)
            ]
            middle = edges[maximum].start
            shortest_side = min(max((abs(s - middle) for s in side), default=0) for side in minima)
            for start, stop in itertools.product(*minima):
                # Without halos, a loop that could span many layers need not end at a middle one.
                near, far = sorted([middle - start, stop - middle])
                is_lopsided = near < LAYER_NODES < shortest_side and far >= shortest_side
                if is_lopsided and not halves:
                    continue
                if start < growth.stretch.stop and growth.stretch.start < stop:
                    yield range(start, stop)

    def _edges(self, growth: Growth) -> list[_Edge]:
        """The possible boundaries. None parts a relative shift, or nodes that the runtime fuses."""
        ends = {
            self._step_of[node]: self._step_of[placement.factor.shift[-1]]
            for node, placement in growth.placements.items()
            if placement.factor.shift
        }
        steps = sorted(map(self._step_of.__getitem__, growth.placements))
        edges, fused_until = [_Edge(steps[0], steps[0])], -1
        for previous, step in itertools.pairwise(steps):
            fused_until = max(
                fused_until, self._group_end.get(previous, -1), ends.get(previous, -1)
            )
            if fused_until < step:
                edges.append(_Edge(previous + 1, step))
        return [*edges, _Edge(steps[-1] + 1, steps[-1] + 1)]

    def _minima(
        self, outwards: Iterable[int], height: int, with_farthest: bool, floor_bytes: int
    ) -> list[int]:
        """Each step that is clearly lower than all before it; and the last that is as low."""
        lows: list[int] = []
        farthest: list[int] = []
        lowest = float(height)
        for step in outwards:
            if self._carried[step] * CLEAR_FACTOR < lowest:
                lows.append(step)
                lowest, farthest = self._carried[step], []
            elif lows and self._carried[step] <= max(lowest * CLEAR_FACTOR, floor_bytes):
                farthest = [step]
        return lows + farthest * with_farthest
