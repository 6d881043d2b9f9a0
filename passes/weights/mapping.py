"""`map-weights`: kernels read the weights where they lie, in the mapped file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from onnx_memopt.analysis.shapes import Shapes, infer_shapes
from onnx_memopt.emit.gates import can_gate, gate
from onnx_memopt.goal import Goal
from onnx_memopt.graph.builder import Builder
from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.graph.editing import adopt, declare_shape, weight_of, working_copy
from onnx_memopt.graph.undo import undone_afterwards
from onnx_memopt.ops.cost import WorkKind, work_kind
from onnx_memopt.ops.nodes import is_dequantiser
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.passes.weights.savings import LEAST_SAVING_BYTES, spare_seconds
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.target.loading import copied_weights
from onnx_memopt.target.packing import repacking_seconds
from onnx_memopt.units import format_bytes


class MapWeightsPass(MemoryPass):
    """Puts a gate before each weight that the runtime would pack, reorder or fold on loading.

    It saves memory only if the model is then saved with external data.
    """

    name = "map-weights"

    def run(self, model: ir.Model, goal: Goal) -> bool:
        goal = dataclasses.replace(goal, external_data=True, map_weights=True)
        copy = working_copy(model, inlined=True) if model.functions else model
        shapes = infer_shapes(copy, goal.sizes)
        if (trigger := gate_trigger(copy, shapes)) is None:
            self.notes = ["needs an input that is a tensor of numbers"]
            return False
        copied = copied_weights(copy, shapes, goal)
        copied = [v for v in copied if (shapes.nbytes(v) or 0) >= LEAST_SAVING_BYTES]
        weights = [value for value in copied if can_map(value, shapes)]
        if kept := _bytes(set(copied) - set(weights), shapes):
            self.notes.append(f"{format_bytes(kept)} that are quantised or not float32 are copied")

        def seconds_with(gated: list[ir.Value]) -> float:
            with undone_afterwards(copy):
                gate_all(copy, gated, trigger)
                return estimate_peak(copy, goal).seconds

        before = estimate_peak(copy, goal, shapes).seconds
        filters = {value for value in weights if is_filter(value, shapes)}
        others = [value for value in weights if value not in filters]
        added = seconds_with(weights) - seconds_with(others) if filters else 0
        if added > spare_seconds(goal, before):
            weights = others
            self.notes.append(
                f"{format_bytes(_bytes(filters, shapes))} of filters are copied: left in the file, "
                f"they would add {added / before:.0%} to the time (estimated)"
            )
        if not weights:
            self.notes = self.notes or ["the runtime copies no weight"]
            return False
        gate_all(copy, weights, trigger)
        if copy is not model:
            adopt(model, copy)
        nbytes = _bytes(weights, shapes)
        self.notes[:0] = [
            f"weights left in the file: {len(weights)} ({format_bytes(nbytes)})",
            f"a run packs them again, in about {1000 * repacking_seconds(nbytes):.1f} ms however "
            "small its input (estimated); --also-at measures a size",
        ]
        return True


def gate_trigger(model: ir.Model, shapes: Shapes) -> ir.Value | None:
    fed = (v for v in model.graph.inputs if not v.is_initializer() and can_gate(v, shapes))
    return next(fed, None)


def _bytes(weights: Iterable[ir.Value], shapes: Shapes) -> int:
    return sum(shapes.nbytes(value) or 0 for value in weights)


def _readers(weight: ir.Value, shapes: Shapes) -> Iterator[ir.Node]:
    """Of the weight, and of the constants that are computed from it."""
    values = [weight]
    for value in values:
        for node in filter(reads_bytes, value.consumers()):
            yield node
            values += [v for v in node.outputs if v in shapes.fixed and v not in values]


def can_map(weight: ir.Value, shapes: Shapes) -> bool:
    """Kernels for other types are chosen, and round, by whether their weights are constants."""
    return (
        weight_of(weight) is not None
        and shapes.dtype(weight) == ir.DataType.FLOAT
        and not any(map(is_dequantiser, _readers(weight, shapes)))
    )


def is_filter(weight: ir.Value, shapes: Shapes) -> bool:
    return any(work_kind(node) is WorkKind.CONVOLUTION for node in _readers(weight, shapes))


def gate_all(model: ir.Model, weights: Iterable[ir.Value], trigger: ir.Value) -> None:
    builders: dict[ir.Graph, Builder] = {}
    for weight in weights:
        tensor, graph = weight_of(weight), weight.graph
        assert tensor is not None and isinstance(graph, ir.Graph)
        uses = [use for use in weight.uses() if reads_bytes(use.node)]
        view = gate(builders.setdefault(graph, Builder(model)), weight, len(tensor.shape), trigger)
        declare_shape(view, tensor.dtype, tensor.shape.numpy())  # Fusions need it.
        for use in uses:
            use.node.replace_input_with(use.idx, view)
    for graph, builder in builders.items():
        graph.extend(builder.nodes)
    model.graph.sort()
