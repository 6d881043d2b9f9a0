"""The `schedule` pass: run the nodes in the order that keeps the fewest bytes alive."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import adopt, drop_unproven_sizes, working_copy
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.passes.schedule.anchors import (
    anchor_value,
    are_anchors_sound,
    impose,
    plan_anchors,
)
from onnx_memopt.passes.schedule.scope import read_scope
from onnx_memopt.solvers.dataflow import peak_bytes, unavoidable_bytes
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.target.timeline import Timeline, build_timeline
from onnx_memopt.units import KIB, format_bytes

__all__ = ["SchedulePass"]

_LEAST_GAIN_SHARE = 0.03
_LEAST_GAIN_BYTES = 4 * KIB


@dataclass(frozen=True)
class Schedule:
    """An order for one graph, and the values to anchor so that the runtime keeps to it."""

    order: list[ir.Node]
    anchored: list[ir.Value]
    peak_bytes: int


def plan_schedule(
    timeline: Timeline, shapes: Shapes, device: str, least_gain_bytes: float
) -> Schedule | None:
    """The best order that was found, if it gains that much and can be forced."""
    scope = read_scope(timeline, shapes, device)
    most_bytes = scope.present_bytes - least_gain_bytes
    if unavoidable_bytes(scope.flow) > most_bytes:
        return None
    order = scope.best_order()
    peak = peak_bytes(scope.flow, order)
    if peak > most_bytes:
        return None
    last_nodes = [group[-1] for group in scope.groups]
    anchoring = plan_anchors(scope.flow, order, peak, last_nodes, shapes, device)
    if anchoring is None:
        return None
    anchored = [anchor_value(last_nodes[block], shapes) for block in anchoring.few_anchors()]
    return Schedule(
        [node for block in order for node in scope.groups[block]],
        [value for value in anchored if value is not None],
        peak,
    )


def _least_peak_bytes(model: ir.Model, goal: Goal) -> int:
    estimate = estimate_peak(model, goal)
    return (
        estimate.peak_bytes if goal.flat else min(estimate.peak_bytes, estimate.wrapped.peak_bytes)
    )


class SchedulePass(MemoryPass):
    """Reorder each graph for the least peak, in a way that a stock runtime follows."""

    name = "schedule"

    def run(self, model: ir.Model, goal: Goal) -> bool:
        if "" not in model.opset_imports:
            self.notes.append("the model uses no standard operators")
            return False
        copy = working_copy(model)
        shapes = infer_shapes(copy, goal.sizes)
        before = build_timeline(copy.graph, shapes, goal.device)
        least_gain = max(_LEAST_GAIN_BYTES, _LEAST_GAIN_SHARE * before.peak_bytes)
        after, anchor_counts = self._reorder(copy, before, shapes, goal.device, least_gain)
        drop_unproven_sizes(copy.graph, shapes)
        # An order knows nothing of the gaps that it leaves in the arena.
        if not anchor_counts or _least_peak_bytes(copy, goal) > _least_peak_bytes(model, goal):
            return False
        adopt(model, copy)
        self.notes.append(
            f"reordered with {sum(anchor_counts)} anchors: planned activations "
            f"{format_bytes(before.peak_bytes)} -> {format_bytes(after.peak_bytes)}"
        )
        return True

    def _reorder(
        self, model: ir.Model, timeline: Timeline, shapes: Shapes, device: str, least_gain: float
    ) -> tuple[Timeline, list[int]]:
        """Bodies first. Returns the new timeline, and the anchors in each graph that changed."""
        graph = timeline.graph
        counts = [
            count
            for body in timeline.body_of.values()
            for count in self._reorder(model, body, shapes, device, least_gain)[1]
        ]
        if counts:
            timeline = build_timeline(graph, shapes, device)

        if not are_anchors_sound(graph):
            least_gain = -math.inf
        if timeline.peak_bytes <= least_gain:
            return timeline, counts
        schedule = plan_schedule(timeline, shapes, device, least_gain)
        if schedule is None:
            return timeline, counts
        impose(model, graph, schedule.order, schedule.anchored)
        return build_timeline(graph, shapes, device), [*counts, len(schedule.anchored)]
