"""The `schedule` pass: run the nodes in the order that keeps the fewest bytes alive."""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.goal import Goal
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.passes.base import SearchPass
from onnx_memopt.passes.schedule.anchors import (
    anchor_value,
    are_anchors_sound,
    impose,
    plan_anchors,
)
from onnx_memopt.passes.schedule.scope import read_scope
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.offers import Option
from onnx_memopt.solvers.dataflow import peak_bytes, unavoidable_bytes
from onnx_memopt.target.control import is_flat
from onnx_memopt.target.timeline import Timeline, build_timeline
from onnx_memopt.units import format_bytes

__all__ = ["SchedulePass"]


@dataclass(frozen=True)
class AnchoredOrder:
    """An order for one graph, and the values to anchor so that the runtime keeps to it."""

    order: list[ir.Node]
    anchored: list[ir.Value]
    peak_bytes: int


def plan_schedule(
    timeline: Timeline, shapes: Shapes, device: str, least_gain_bytes: float
) -> AnchoredOrder | None:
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
    return AnchoredOrder(
        [node for block in order for node in scope.groups[block]],
        [value for value in anchored if value is not None],
        peak,
    )


class SchedulePass(SearchPass):
    """Reorder each graph for the least peak, in a way that a stock runtime follows."""

    name = "schedule"

    def declines(self, model: ir.Model, goal: Goal) -> str | None:
        return None if "" in model.opset_imports else "the model uses no standard operators"

    def options(self, analysed: AnalysedModel) -> list[Option]:
        before = analysed.timeline

        def reorder() -> list[str]:
            after, anchor_counts = _reorder(analysed, before, RESOLUTION * before.peak_bytes)
            change = f"{format_bytes(before.peak_bytes)} -> {format_bytes(after.peak_bytes)}"
            summary = f"reordered with {sum(anchor_counts)} anchors: planned activations {change}"
            return [summary] if anchor_counts else []

        return [reorder]


def _reorder(
    analysed: AnalysedModel, timeline: Timeline, least_gain_bytes: float
) -> tuple[Timeline, list[int]]:
    """Reorder the bodies, then the graph. Returns its timeline, and the anchors of each change."""
    graph, shapes, device = timeline.graph, analysed.shapes, analysed.goal.device
    counts = [
        count
        for node, body in timeline.body_of.items()
        if not is_flat(node)  # Writing its tiles out drops what nothing reads.
        for count in _reorder(analysed, body, least_gain_bytes)[1]
    ]
    if counts:
        timeline = build_timeline(graph, shapes, device)

    if not are_anchors_sound(graph):
        least_gain_bytes = -math.inf
    if timeline.peak_bytes <= least_gain_bytes:
        return timeline, counts
    schedule = plan_schedule(timeline, shapes, device, least_gain_bytes)
    if schedule is None:
        return timeline, counts
    impose(analysed.model, graph, schedule.order, schedule.anchored)
    return build_timeline(graph, shapes, device), [*counts, len(schedule.anchored)]
