"""The `half-weights` pass: store float32 weights in 16 bits where no bit is lost by that."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import onnx_ir as ir

from onnx_memopt.emit.gates import FIRST_OPSET
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.passes.base import SearchPass
from onnx_memopt.passes.half_weights.exact import HalfTensor, halved, large_float_weights
from onnx_memopt.passes.half_weights.pricing import Placement
from onnx_memopt.passes.half_weights.readers import Readers
from onnx_memopt.passes.half_weights.widening import HalfWeight, store_halves
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.offers import Option, prefix_lengths
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.units import format_bytes

__all__ = ["HalfWeightsPass"]


class HalfWeightsPass(SearchPass):
    """Hold exact weights in float16 or bfloat16, and widen each as it is read. No value changes."""

    name = "half-weights"
    yields_to_small_calls = True

    def options(self, analysed: AnalysedModel) -> list[Option]:
        """More and more of the weights, the cheapest first. Then all, widened in every trip."""
        if analysed.model.functions or analysed.shapes.opset < FIRST_OPSET:
            return []
        readers = Readers(analysed.estimate)
        if not (weights := list(self._exact_weights(analysed, readers))):
            return []
        placement = Placement(analysed, readers, weights)
        level_bytes = placement.best_level_bytes()
        prices = {w: placement.time_share(w, level_bytes) / w.tensor.nbytes for w in weights}
        weights.sort(key=prices.__getitem__)
        saved_bytes = [each.tensor.nbytes for each in weights]
        counts = _step_ends(saved_bytes, sorted(prices.values()), analysed.estimate)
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


def _step_ends(
    saved_bytes: Sequence[int], prices: Sequence[float], estimate: Estimate
) -> list[int]:
    """How many weights each option takes. A step runs on to a near jump in the price of a byte.

    The few weights before that jump are as cheap as those taken, and would wait for the dear ones.
    """
    near_bytes = RESOLUTION * (estimate.weight_bytes + estimate.activation_bytes)
    totals = [0, *itertools.accumulate(saved_bytes)]
    jumps = [0, *(after - before for before, after in itertools.pairwise(prices)), math.inf]
    ends = (
        max(range(count, bisect.bisect(totals, totals[count] + near_bytes)), key=jumps.__getitem__)
        for count in prefix_lengths(saved_bytes, estimate)
    )
    return sorted(set(ends))


def _halve(
    analysed: AnalysedModel, placement: Placement, weights: Sequence[HalfWeight], level_bytes: int
) -> list[str]:
    widenings = [each for weight in weights for each in placement.widenings(weight, level_bytes)]
    store_halves(analysed.model, analysed.shapes, widenings)
    nbytes = sum(weight.tensor.nbytes for weight in weights)
    sizes = f"{format_bytes(2 * nbytes)} -> {format_bytes(nbytes)}"
    return [f"weights stored in 16 bits, with the same values: {len(weights)} ({sizes})"]
