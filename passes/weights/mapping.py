"""`map-weights`: kernels read the weights where they lie, in the mapped file."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import adopt, working_copy
from onnx_memopt.passes.weights.filters import StoredFiltersPass
from onnx_memopt.passes.weights.gating import can_map, gate_all, gate_trigger, is_filter
from onnx_memopt.passes.weights.savings import LEAST_SAVING_BYTES
from onnx_memopt.target.loading import copied_weights
from onnx_memopt.target.packing import repacking_seconds
from onnx_memopt.target.program import lower
from onnx_memopt.units import format_bytes


class MapWeightsPass(StoredFiltersPass):
    """Puts a gate before each weight that the runtime would pack, reorder or fold on loading.

    It saves memory only if the model is then saved with external data.
    """

    name = "map-weights"

    def run(self, model: ir.Model, goal: Goal) -> bool:
        return super().run(model, dataclasses.replace(goal, external_data=True, map_weights=True))

    def canonicalise(self, model: ir.Model, goal: Goal) -> bool:
        """Gate all but the filters, which can cost far more time, and so are the search's."""
        copy = working_copy(model, inlined=True) if model.functions else model
        shapes = infer_shapes(copy, goal.sizes)
        if (trigger := gate_trigger(copy, shapes)) is None:
            self.notes = ["needs an input that is a tensor of numbers"]
            return False
        copied = copied_weights(copy, lower(copy.graph, shapes, goal.device)[1], shapes, goal)
        sizes = {v: n for v in copied if (n := shapes.nbytes(v) or 0) >= LEAST_SAVING_BYTES}
        if kept := sum(nbytes for value, nbytes in sizes.items() if not can_map(value, shapes)):
            self.notes.append(f"{format_bytes(kept)} that are quantised or not float32 are copied")
        weights = [v for v in sizes if can_map(v, shapes) and not is_filter(v, shapes)]
        if not weights:
            self.notes += ["the runtime copies no weight"] * (not sizes)
            return False
        gate_all(copy, weights, trigger)
        if copy is not model:
            adopt(model, copy)
        nbytes = sum(sizes[value] for value in weights)
        self.notes[:0] = [
            f"weights left in the file: {len(weights)} ({format_bytes(nbytes)})",
            f"a run packs them again, in about {1000 * repacking_seconds(nbytes):.1f} ms however "
            "small its input (estimated); --also-at measures a size",
        ]
        return True
