"""`stored-filters`: the largest filters are read as they are stored, and so held once."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.undo import undone_afterwards
from onnx_memopt.ops.cost import node_flops
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.passes.weights.mapping import can_map, gate_all, gate_trigger, is_filter
from onnx_memopt.passes.weights.savings import spare_seconds
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.target.loading import copied_weights
from onnx_memopt.units import MIB, format_bytes

_LEAST_GAIN_BYTES = 4 * MIB
_STEPS = 4


class StoredFiltersPass(MemoryPass):
    """The runtime copies filters into its fast layout on loading, which can be the whole peak.

    Behind a gate it cannot, and those of the smallest maps lose next to no time by that.
    """

    name = "stored-filters"

    def run(self, model: ir.Model, goal: Goal) -> bool:
        has_filters = any(node.op_type == "Conv" for node in model.graph.all_nodes())
        if goal.device != "cpu" or model.functions or not has_filters:
            return False
        shapes = infer_shapes(model, goal.sizes)
        copied = copied_weights(model, shapes, goal)
        filters = [value for value in copied if can_map(value, shapes) and is_filter(value, shapes)]
        filters.sort(key=lambda value: _operations_per_byte(value, shapes))
        totals = list(itertools.accumulate(shapes.nbytes(value) or 0 for value in filters))
        trigger = gate_trigger(model, shapes)
        if trigger is None or max(totals, default=0) < _STEPS * _LEAST_GAIN_BYTES:
            return False
        before = best = estimate_peak(model, goal, shapes)
        most_seconds, count = before.seconds + spare_seconds(goal, before.seconds), 0
        for step in range(1, _STEPS):
            more = sum(total <= totals[-1] * step / _STEPS for total in totals)
            if best.peak_bytes <= (goal.budget_bytes or 0):
                break
            with undone_afterwards(model):
                gate_all(model, filters[:more], trigger)
                found = estimate_peak(model, goal)
            is_lower = found.peak_bytes + _LEAST_GAIN_BYTES <= best.peak_bytes
            is_worth_it = found.peak_bytes * found.seconds < best.peak_bytes * best.seconds
            if is_lower and is_worth_it and found.seconds <= most_seconds:
                best, count = found, more
        if count:
            gate_all(model, filters[:count], trigger)
            gain = format_bytes(before.peak_bytes - best.peak_bytes)
            self.notes = [f"filters that are not copied on loading: {count} (planned: {gain} less)"]
        return count > 0


def _operations_per_byte(value: ir.Value, shapes: Shapes) -> float:
    return sum(node_flops(node, shapes) for node in value.consumers()) / (shapes.nbytes(value) or 1)
