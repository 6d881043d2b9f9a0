"""Where each weight is widened, and what that costs at the sizes that matter."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_memopt.emit.flat import MOST_TILES
from onnx_memopt.goal import DEFAULT_TIME_EXPONENT
from onnx_memopt.limits import LEAST_GAIN_BYTES, RESOLUTION
from onnx_memopt.ops.cost import WorkKind, node_matrices
from onnx_memopt.ops.kinds import is_shape
from onnx_memopt.passes.half_weights.readers import Reader, Readers
from onnx_memopt.passes.half_weights.widening import HalfWeight, Widening, slices_save
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.target.control import busy_trip_count
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.target.prices import PRICES
from onnx_memopt.target.work import Work, copying, kernel_work


class Placement:
    """A loop has its weights widened once, before it, if together they fit a *level* of bytes.

    Otherwise each trip widens them, one at a time. Loops take turns, so they share that room.
    """

    def __init__(
        self, analysed: AnalysedModel, readers: Readers, weights: Sequence[HalfWeight]
    ) -> None:
        self._analysed, self._readers, self._weights = analysed, readers, weights
        self._prices = PRICES[analysed.goal.device]
        estimate = analysed.estimate
        self._peak_bytes = (
            estimate.weight_bytes + estimate.runtime_bytes + estimate.activation_bytes
        )
        self._loop_bytes: dict[ir.Node, int] = defaultdict(int)
        for weight in weights:
            for loop in {loop for r in weight.readers if _needs_copy(r) for loop in r.loops}:
                self._loop_bytes[loop] += weight.widened_bytes
        priced = filter(None, [*analysed.estimates, analysed.small])
        self._calls = {each: _calls(each) for each in priced}

    def best_level_bytes(self) -> int:
        """The level that the default trade prefers."""
        saved_bytes = sum(weight.tensor.nbytes for weight in self._weights)

        def trade(level_bytes: int) -> float:
            share = sum(self.time_share(weight, level_bytes) for weight in self._weights)
            peak_bytes = max(self._peak_bytes - saved_bytes, saved_bytes) + level_bytes
            return float(peak_bytes * (1 + share) ** DEFAULT_TIME_EXPONENT)

        return min(sorted({0, *self._loop_bytes.values()}), key=trade)

    def widenings(self, weight: HalfWeight, level_bytes: int) -> Iterator[Widening]:
        for place, readers in self._places(weight, level_bytes):
            count = self._slice_count(weight, place, readers[0], level_bytes)
            yield Widening(weight, readers, place, self._readers.triggers(place), count)

    def time_share(self, weight: HalfWeight, level_bytes: int) -> float:
        """What a run loses to the casts and to slower kernels, summed over the sizes."""
        size, nbytes, share = weight.tensor.size, weight.tensor.nbytes, 0.0
        for place, readers in self._places(weight, level_bytes):
            count = self._slice_count(weight, place, readers[0], level_bytes)
            cast = Work(WorkKind.ARITHMETIC.value, size / count, 3 * nbytes / count)
            cast_seconds = count * self._prices.seconds(
                [cast, *[copying(nbytes / count)] * (count > 1)]
            )
            for estimate, calls in self._calls.items() if _needs_copy(readers[0]) else ():
                seconds = calls[place].count * cast_seconds
                seconds += sum(self._lost_seconds(r.node, calls[r.node], estimate) for r in readers)
                share += seconds / (estimate.seconds or 1)
        return share

    def _slice_count(
        self, weight: HalfWeight, place: ir.Node, reader: Reader, level_bytes: int
    ) -> int:
        """Only a copy that could move the peak is cut, and then into slices that stay cached."""
        most_bytes = max(int(RESOLUTION * self._peak_bytes), LEAST_GAIN_BYTES, level_bytes)
        if place is not reader.node or not slices_save(
            weight, reader, self._analysed.shapes, most_bytes
        ):
            return 1
        cached_bytes = max(self._prices.cache_bytes / 2, weight.widened_bytes / MOST_TILES)
        return math.ceil(weight.widened_bytes / min(cached_bytes, most_bytes))

    def _places(
        self, weight: HalfWeight, level_bytes: int
    ) -> Iterator[tuple[ir.Node, list[Reader]]]:
        by_loop: dict[ir.Node, list[Reader]] = defaultdict(list)
        for reader in weight.readers:
            loops = reader.loops if _needs_copy(reader) else ()
            if loop := next((n for n in loops if self._loop_bytes[n] <= level_bytes), None):
                by_loop[loop].append(reader)
            else:
                yield reader.node, [reader]
        yield from by_loop.items()

    def _lost_seconds(self, node: ir.Node, calls: _Calls, estimate: Estimate) -> float:
        """Once the node's matrices are neither packed nor in the blocked layout."""
        if not (calls.work and node_matrices(node)):
            return 0.0
        plain = self._prices.seconds(kernel_work(node, estimate.shapes))
        return calls.count * max(plain - self._prices.seconds(calls.work), 0)


def _needs_copy(reader: Reader) -> bool:
    return not (reader.is_lookup or is_shape(reader.node))


@dataclass
class _Calls:
    """How often a node runs, and the work of its kernels each time."""

    count: int = 0
    work: list[Work] = field(default_factory=list)


def _calls(estimate: Estimate) -> dict[ir.Node, _Calls]:
    found: dict[ir.Node, _Calls] = defaultdict(_Calls)
    programs = [(estimate.program, 1)]
    for program, count in programs:
        for kernel in program.kernels:
            found[kernel.node].work += kernel.work
            for node in (kernel.node, *kernel.fused):
                found[node].count = count
            if body := kernel.usual_body or kernel.body:
                programs.append((body, count * busy_trip_count(kernel.node, estimate.shapes)))
    return found
