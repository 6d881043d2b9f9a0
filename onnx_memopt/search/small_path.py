"""The small path: the original graph beside the loops, for inputs that need no tiles."""

from __future__ import annotations

from functools import cached_property

import onnx_ir as ir

from onnx_memopt.analysis.sizes import step_dims
from onnx_memopt.emit.wrap import can_wrap, result_places
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.builder import FIRST_IR_OF_CONSTANT_INITIALIZERS
from onnx_memopt.graph.dependencies import reads_bytes
from onnx_memopt.graph.editing import stored_weights
from onnx_memopt.limits import LEAST_GAIN_BYTES, RESOLUTION
from onnx_memopt.ops.dims import Dim
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.target.estimate import Estimate, Wrap
from onnx_memopt.target.loading import local_weights
from onnx_memopt.target.small_inputs import (
    SHARE_OF_PEAK,
    SmallInputs,
    bytes_at,
    live_bytes_formula,
)
from onnx_memopt.units import PAGE_BYTES


class SmallPath:
    """What one model is worth as the small path of its own rewrites."""

    def __init__(self, original: AnalysedModel, *, is_wanted: bool) -> None:
        self.original, self._goal, self._is_wanted = original, original.goal, is_wanted
        self._priced_sizes = [*self._goal.also_at, *filter(None, [self._goal.small])]

    def small_inputs(self, rewritten: Estimate, wrap: Wrap) -> SmallInputs:
        """Those for which the original needs hardly more than the rewrite at the target size."""
        formula, original = self._live_bytes, self.original.estimate
        live_bytes = rewritten.activation_bytes + rewritten.scratch_bytes
        unreserved = min(live_bytes, int(SHARE_OF_PEAK * (_floor_bytes(rewritten) + live_bytes)))
        limits = [unreserved, *(bytes_at(formula, sizes) for sizes in self.covered)]
        if wrap.has_small_path and wrap.reserved_bytes:
            was = max(original.wrapped_held_bytes(original.wraps()[-1]), 1)
            held = rewritten.wrapped_held_bytes(wrap)
            if self._goal.budget_bytes is None:  # Half is left for the error of the formula.
                spare = SHARE_OF_PEAK / 2 * (_floor_bytes(rewritten) + held)
                held += int(spare) // self._goal.concurrency
            limits.append((formula.hint or 0) * held // was)
        below_target = (formula.hint or 0) - 1
        return SmallInputs(formula, min(max(limits), below_target), min(unreserved, below_target))

    @cached_property
    def covered(self) -> list[Sizes]:
        """The priced sizes that are small beside any rewrite."""
        sizes, estimate = self._priced_sizes, self.original.estimate
        if not (sizes and self._is_possible):
            return []
        most_bytes = SHARE_OF_PEAK * (_floor_bytes(estimate) + estimate.output_bytes)
        most_bytes = min(most_bytes, (self._live_bytes.hint or 0) - 1)
        return [each for each in sizes if bytes_at(self._live_bytes, each) <= most_bytes]

    def suits(self, rewritten: AnalysedModel) -> bool:
        """Whether a priced size would take it, with next to no weight held twice for that."""
        sizes, graph = self._priced_sizes, rewritten.model.graph
        if not (sizes and self._is_possible) or rewritten is self.original:
            return False
        estimate, held = rewritten.estimate, {id(tensor) for _, tensor in stored_weights(graph)}
        twice = {id(t): t.nbytes for v, t in self._weights if id(t) not in held or v in self._local}
        peak_bytes = _floor_bytes(estimate) + estimate.activation_bytes
        return (
            result_places(graph) == result_places(self.original.model.graph)
            and sum(twice.values()) <= LEAST_GAIN_BYTES + RESOLUTION * peak_bytes
            and any(map(self.small_inputs(estimate, Wrap()).includes, sizes))
        )

    @cached_property
    def _is_possible(self) -> bool:
        """A GPU pays for each branch, and a decoder's step has ways around its loops instead."""
        goal, model = self._goal, self.original.model
        return (
            self._is_wanted
            and goal.device == "cpu"
            and not step_dims(model, goal.sizes)
            and model.ir_version >= FIRST_IR_OF_CONSTANT_INITIALIZERS
            and can_wrap(model, self.original.shapes)
            and self._live_bytes.value is None
        )

    @cached_property
    def _live_bytes(self) -> Dim:
        return live_bytes_formula(self.original.timeline, self.original.shapes)

    @cached_property
    def _weights(self) -> list[tuple[ir.Value, ir.TensorProtocol]]:
        found = stored_weights(self.original.model.graph)
        return [(value, tensor) for value, tensor in found if tensor.nbytes > PAGE_BYTES]

    @cached_property
    def _local(self) -> set[ir.Value | None]:
        """The weights of which each branch would have a copy."""
        original, graph = self.original, self.original.model.graph
        nested = {value for value, _ in self._weights if value.graph is not graph}
        lowered = original.estimate.lowered
        folded = {value for node in lowered.folded if reads_bytes(node) for value in node.inputs}
        return nested | folded | local_weights(lowered, original.shapes)


def _floor_bytes(estimate: Estimate) -> int:
    return estimate.weight_bytes + estimate.runtime_bytes
