"""The `weights` pass: have the runtime hold each weight once, in its stored size."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.passes.weights.duplicates import replaceable_weights
from onnx_memopt.passes.weights.folding import folded_copies
from onnx_memopt.passes.weights.layout import store_largest_first
from onnx_memopt.passes.weights.merging import merge_equal
from onnx_memopt.passes.weights.savings import Saving, spare_seconds
from onnx_memopt.passes.weights.tying import tied_weights
from onnx_memopt.target.prices import graph_seconds
from onnx_memopt.units import format_bytes

__all__ = ["WeightsPass"]


class WeightsPass(MemoryPass):
    """Merge equal weights, and keep the runtime from making copies of them. No value changes."""

    name = "weights"

    def run(self, model: ir.Model, goal: Goal) -> bool:
        weights = replaceable_weights(model)
        if merged := merge_equal(model, weights):
            self._note("duplicates merged", [weight.tensor.nbytes for weight in merged])
            weights = replaceable_weights(model)

        shapes = infer_shapes(model, goal.sizes)
        seconds = graph_seconds(model.graph, shapes, goal.device)
        savings = [
            *tied_weights(model, weights, shapes, goal),
            *folded_copies(model, shapes, goal.device),
        ]
        is_rewritten = self._apply(savings, spare_seconds(goal, seconds))
        if is_rewritten:
            model.graph.sort()
        if not goal.external_data and store_largest_first(model.graph, shapes, goal.device):
            self.notes.append("stored largest first, which leaves fewer holes when they are packed")
            is_rewritten = True
        return bool(merged) or is_rewritten

    def _apply(self, savings: Iterable[Saving], seconds_left: float) -> bool:
        """Apply the savings that fit in the time, the best bargains first."""
        taken: dict[str, list[int]] = {}
        forgone_bytes = 0
        for saving in sorted(savings, key=lambda each: each.added_seconds / each.saved_bytes):
            if saving.added_seconds > seconds_left:
                forgone_bytes += saving.saved_bytes
                continue
            saving.apply()
            seconds_left -= saving.added_seconds
            taken.setdefault(saving.kind, []).append(saving.saved_bytes)
        for kind, sizes in taken.items():
            self._note(kind, sizes)
        if forgone_bytes:
            self.notes.append(f"a higher --max-slowdown would free {format_bytes(forgone_bytes)}")
        return bool(taken)

    def _note(self, kind: str, saved_bytes: list[int]) -> None:
        self.notes.append(f"{kind}: {len(saved_bytes)} ({format_bytes(sum(saved_bytes))})")
