"""The `half-weights` pass: store float32 weights in 16 bits where no bit is lost by that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import onnx_ir as ir

from onnx_memopt.emit.gates import FIRST_OPSET
from onnx_memopt.passes.base import SearchPass
from onnx_memopt.passes.half_weights.exact import HalfTensor, halved, large_float_weights
from onnx_memopt.passes.half_weights.pricing import Placement
from onnx_memopt.passes.half_weights.readers import Readers
from onnx_memopt.passes.half_weights.widening import HalfWeight, store_halves
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.offers import Option, prefix_lengths
from onnx_memopt.units import format_bytes

__all__ = ["HalfWeightsPass"]


class HalfWeightsPass(SearchPass):
    """Hold exact weights in float16 or bfloat16, and widen each as it is read. No value changes."""

    name = "half-weights"

    def options(self, analysed: AnalysedModel) -> list[Option]:
        """More and more of the weights, the cheapest first. Then all, widened in every trip."""
        if analysed.model.functions or analysed.shapes.opset < FIRST_OPSET:
            return []
        readers = Readers(analysed.estimate)
        if not (weights := list(self._exact_weights(analysed, readers))):
            return []
        placement = Placement(analysed, readers, weights)
        level_bytes = placement.best_level_bytes()
        weights.sort(key=lambda each: placement.time_share(each, level_bytes) / each.tensor.nbytes)
        counts = list(prefix_lengths([each.tensor.nbytes for each in weights], analysed.estimate))
        steps = [(count, level_bytes) for count in counts]
        steps += [(len(weights), 0)] * bool(counts and level_bytes)
        return [partial(_halve, analysed, placement, weights[:n], level) for n, level in steps]

    def _exact_weights(self, analysed: AnalysedModel, readers: Readers) -> Iterator[HalfWeight]:
        opset = analysed.shapes.opset
        for weight in large_float_weights(analysed.model):
            if (key := (id(weight.tensor), opset)) not in self._tested:
                self._tested[key] = weight.tensor, halved(weight.tensor, opset)
            if (half := self._tested[key][1]) and (found := readers.of(weight.value)):
                yield HalfWeight(weight.value, half, found)

    @cached_property
    def _tested(self) -> dict[tuple[int, int], tuple[ir.TensorProtocol, HalfTensor | None]]:
        """Every recipe shares the tensors, so each is read once."""
        return {}


def _halve(
    analysed: AnalysedModel, placement: Placement, weights: Sequence[HalfWeight], level_bytes: int
) -> list[str]:
    widenings = [each for weight in weights for each in placement.widenings(weight, level_bytes)]
    store_halves(analysed.model, analysed.shapes, widenings)
    nbytes = sum(weight.tensor.nbytes for weight in weights)
    sizes = f"{format_bytes(2 * nbytes)} -> {format_bytes(nbytes)}"
    return [f"weights stored in 16 bits, with the same values: {len(weights)} ({sizes})"]
