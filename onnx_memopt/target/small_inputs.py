"""Which inputs are small: those for which the original needs little memory as it is."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.goal import Sizes
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.ops.dims import ONE, ZERO, Dim, Symbol, dim, product, substituted, symbol
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.timeline import Timeline

SHARE_OF_PEAK = 0.25
"""What smaller inputs may add to the peak of the target size."""

_Growth = tuple[int, ...]
"""The power by which a size grows with each group of input axes."""


@dataclass(frozen=True)
class SmallInputs:
    live_bytes: Dim
    """The most that the original holds at once, in the lengths of the inputs."""
    most_bytes: int
    most_unreserved_bytes: int
    """Larger inputs share the region that the target size reserves."""

    def includes(self, sizes: Sizes) -> bool:
        return bytes_at(self.live_bytes, sizes) <= self.most_bytes

    def live_bytes_in(self, graph: ir.Graph) -> Dim:
        """The same formula, for a graph whose inputs have the same names."""
        inputs = {value.name: value for value in graph.inputs}
        return _with_lengths(
            self.live_bytes, lambda name, each: symbol(each.hint, inputs[name], each.axis)
        )


def bytes_at(live_bytes: Dim, sizes: Sizes) -> int:
    found = _with_lengths(live_bytes, lambda name, each: dim(sizes.shapes[name][each.axis or 0]))
    return found.hint or 0


def live_bytes_formula(timeline: Timeline, shapes: Shapes) -> Dim:
    """The peak of a graph in the lengths of its inputs, short enough to compute on each call.

    Tensors that grow alike count as a multiple of the largest among them. One whose size the data
    decide is taken to grow as the largest input does.
    """
    inputs = [v for v in timeline.graph.inputs if shapes.dims(v) and shapes.nbytes(v)]
    largest = max(inputs, key=lambda value: shapes.nbytes(value) or 0, default=None)
    axes = {each for v in timeline.graph.inputs for n in shapes.dims(v) or () for each in n.symbols}
    groups = sorted({(each.axis or 0, each.hint or 0) for each in axes})

    def elements(value: ir.Value | None) -> Dim:
        count = product(shapes.dims(value) or ())
        is_known = shapes.dims(value) is not None and count.hint and count.symbols <= axes
        return count if is_known else ONE if value is largest else elements(largest)

    @functools.cache
    def growth(count: Dim) -> _Growth:
        def doubled(group: tuple[int, int], each: Symbol) -> Dim:
            return dim((each.hint or 0) * (1 + ((each.axis, each.hint) == group)))

        counts = (substituted(count, functools.partial(doubled, group)) for group in groups)
        return tuple(round(math.log2(max(n.hint or 0, 1) / (count.hint or 1))) for n in counts)

    changes: dict[_Growth, list[int]] = defaultdict(lambda: [0] * (len(timeline.order) + 1))
    leaders: dict[_Growth, Dim] = {}
    for value, nbytes, first_step, last_step in _allocations(timeline):
        kind = growth(count := elements(value))
        leaders[kind] = max(leaders.get(kind, count), count, key=lambda each: each.hint or 0)
        changes[kind][first_step] += nbytes
        changes[kind][last_step + 1] -= nbytes
    peaks = {kind: max(itertools.accumulate(steps)) for kind, steps in changes.items()}
    terms = (
        leaders[kind] * max(round(nbytes / (leaders[kind].hint or 1)), 1)
        for kind, nbytes in peaks.items()
        if nbytes >= RESOLUTION * timeline.peak_bytes
    )
    formula = sum(terms, ZERO)
    return dim(timeline.peak_bytes) if formula.is_loose else formula


def _allocations(timeline: Timeline) -> Iterator[tuple[ir.Value | None, int, int, int]]:
    """Each with the value that it grows like, its bytes, and its first and last step."""
    for each in timeline.buffers:
        yield next(iter(each.values), None), each.nbytes, each.first_step, each.last_step
    for step, (node, nbytes) in enumerate(zip(timeline.order, timeline.scratch_bytes, strict=True)):
        if nbytes:
            yield next(iter(node.outputs), None), nbytes, step, step


def _with_lengths(size: Dim, length: Callable[[str, Symbol], Dim]) -> Dim:
    """`length` gets each symbol with the name of its input."""
    return substituted(size, lambda each: length((each.anchor and each.anchor.name) or "", each))
