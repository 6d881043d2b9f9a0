"""The `weights` pass: have the runtime hold each weight once, in its stored size."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import DEFAULT_TIME_EXPONENT, Goal
from onnx_memopt.passes.base import SearchPass
from onnx_memopt.passes.weights.duplicates import merge_equal, replaceable_weights
from onnx_memopt.passes.weights.folding import needless_copies, unfoldings
from onnx_memopt.passes.weights.layout import store_largest_first
from onnx_memopt.passes.weights.savings import Saving
from onnx_memopt.passes.weights.tying import tied_weights
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.offers import Option, Site, prefix_lengths
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.units import format_bytes

__all__ = ["WeightsPass"]


class WeightsPass(SearchPass):
    """Merge equal weights, and keep the runtime from making copies of them. No value changes."""

    name = "weights"

    def canonicalise(self, model: ir.Model, goal: Goal) -> bool:
        if merged := merge_equal(model, replaceable_weights(model)):
            self.notes.append(_summary("duplicates merged", [w.tensor.nbytes for w in merged]))
        shapes = infer_shapes(model, goal.sizes)
        if free := list(needless_copies(model, shapes)):
            self.notes += _applied(free)
            model.graph.sort()
        if not goal.external_data and store_largest_first(model.graph, shapes, goal.device):
            self.notes.append("stored largest first, which leaves fewer holes when they are packed")
        return bool(self.notes)

    def restate(self, site: Site, estimate: Estimate) -> list[str]:
        """Unfold what pays in the default trade. A loop can then make its own part of a mask."""
        if site.timeline.graph is not site.model.graph:
            return []
        seconds_per_byte = estimate.seconds / (estimate.weight_bytes + estimate.runtime_bytes)
        return _applied(
            each
            for each in unfoldings(estimate)
            if DEFAULT_TIME_EXPONENT * each.added_seconds <= seconds_per_byte * each.saved_bytes
        )

    def options(self, analysed: AnalysedModel) -> list[Option]:
        """More and more of the savings that cost time, the best bargains first."""
        savings = [*tied_weights(analysed), *unfoldings(analysed.estimate)]
        savings.sort(key=lambda each: each.added_seconds / each.saved_bytes)
        lengths = prefix_lengths([each.saved_bytes for each in savings], analysed.estimate)
        return [partial(_applied, savings[:count]) for count in lengths]


def _applied(savings: Iterable[Saving]) -> list[str]:
    taken: dict[str, list[int]] = {}
    for saving in list(savings):
        saving.apply()
        taken.setdefault(saving.kind, []).append(saving.saved_bytes)
    return [_summary(kind, sizes) for kind, sizes in taken.items()]


def _summary(kind: str, saved_bytes: list[int]) -> str:
    return f"{kind}: {len(saved_bytes)} ({format_bytes(sum(saved_bytes))})"
