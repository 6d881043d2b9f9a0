"""`stored-filters`: the largest filters are read as they are stored, and so held once."""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes
from onnx_memopt.ops.cost import node_flops
from onnx_memopt.passes.base import SearchPass
from onnx_memopt.passes.weights.gating import can_map, gate_all, gate_trigger, is_filter
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.offers import Option, prefix_lengths
from onnx_memopt.target.loading import copied_weights
from onnx_memopt.units import format_bytes


class StoredFiltersPass(SearchPass):
    """The runtime copies filters into its fast layout on loading, which can be the whole peak.

    Behind a gate it cannot, and those of the smallest maps lose next to no time by that.
    """

    name = "stored-filters"

    def options(self, analysed: AnalysedModel) -> list[Option]:
        """More and more of the filters, those with the least work for their size first."""
        model, shapes, goal = analysed.model, analysed.shapes, analysed.goal
        trigger = gate_trigger(model, shapes)
        if goal.device != "cpu" or model.functions or trigger is None:
            return []
        copied = copied_weights(model, analysed.estimate.lowered, shapes, goal)
        filters = [value for value in copied if can_map(value, shapes) and is_filter(value, shapes)]
        filters.sort(key=lambda value: _operations_per_byte(value, shapes))
        sizes = [shapes.nbytes(value) or 0 for value in filters]

        def gated(count: int) -> list[str]:
            gate_all(model, filters[:count], trigger)
            nbytes = format_bytes(sum(sizes[:count]))
            return [f"filters that are not copied on loading: {count} ({nbytes})"]

        return [partial(gated, count) for count in prefix_lengths(sizes, analysed.estimate)]


def _operations_per_byte(value: ir.Value, shapes: Shapes) -> float:
    return sum(node_flops(node, shapes) for node in value.consumers()) / (shapes.nbytes(value) or 1)
