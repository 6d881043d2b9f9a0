"""The peak memory of a process that loads a model on a stock runtime and runs it, without a run.

The estimate follows the runtime's own steps: it folds and fuses the graph, plans the buffers, and
plays two runs through the arena. For a GPU it is the device's memory, above the bare context.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.limits import CLEAR_FACTOR
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.arena import MOST_RESERVED_BYTES
from onnx_memopt.target.control import busy_trip_count, is_flat, trip_count, written_nodes
from onnx_memopt.target.loading import Loaded, Loading, estimate_loading
from onnx_memopt.target.prices import PRICES, Prices
from onnx_memopt.target.profile import Profile, build_profile
from onnx_memopt.target.program import FURTHEST_PACKING, Program, lower
from onnx_memopt.target.replay import Replay
from onnx_memopt.target.work import unpacked


@dataclass(frozen=True)
class Wrap:
    """The branch around a whole graph, in which the runtime records no memory pattern."""

    reserved_bytes: int = 0
    """Taken and freed as a run begins, so that large and small tensors share one region."""
    has_small_path: bool = False
    """Whether small inputs take the other branch, which then holds the original graph."""


def estimate_peak(model: ir.Model, goal: Goal, shapes: Shapes | None = None) -> Estimate:
    """With `goal.external_data`, as if the model had been saved that way."""
    if model.functions:  # The runtime inlines them.
        model, shapes = InlinePass()(model.clone()).model, None
    return Estimate(model, goal, shapes or infer_shapes(model, goal.sizes))


class Estimate:
    """The memory and time of one model, which must not change while its figures are read."""

    def __init__(self, model: ir.Model, goal: Goal, shapes: Shapes) -> None:
        self.model, self.goal, self.shapes = model, goal, shapes
        self._prices = PRICES[goal.device]
        self.program, self.lowered = lower(model.graph, shapes, goal.device)
        self.unsized = tuple(self.lowered.unsized)
        """Tensors that are left out because only a run can tell their size."""
        self.output_bytes = sum(tensor.nbytes for tensor in self.program.outputs)
        self._wrapped_held_bytes: dict[int, int] = {}
        self._wrapped_loadings: dict[tuple[Estimate | None, bool], Loading] = {}

    def stored(self, *, external_data: bool) -> Estimate:
        """The estimate of the same model, saved with its weights beside it or not."""
        other = copy.copy(self)
        other.goal = replace(self.goal, external_data=external_data)
        vars(other).pop("_loading", None)
        return other

    @property
    def peak_bytes(self) -> int:
        """Of the whole process, over loading and several runs."""
        running = self.runtime_bytes + self.weight_bytes + self._held_bytes[-1] + self.others_bytes
        return max(self.load_peak_bytes, running)

    @property
    def others_bytes(self) -> int:
        """What the runs beside the first hold. At worst, all are at their fullest step together."""
        return (self.goal.concurrency - 1) * _crowded(self._held_bytes[-1])

    def callers_within(self, budget_bytes: int) -> int | None:
        """How many runs at once fit; None if any number does."""
        if max(self.load_peak_bytes, self.peak_bytes - self.others_bytes) > budget_bytes:
            return 0
        held = self._held_bytes[-1]
        room = budget_bytes - self.runtime_bytes - self.weight_bytes - held
        return 1 + room // _crowded(held) if held else None

    @cached_property
    def seconds(self) -> float:
        """Of a warm run, on the machine that the prices come from."""
        return _seconds(self.program, self.shapes, self._prices)

    @property
    def load_peak_bytes(self) -> int:
        return self._loading.peak_bytes

    @property
    def weight_bytes(self) -> int:
        """Resident during a run, in the forms that the kernels use."""
        return self._loading.weight_bytes

    @property
    def runtime_bytes(self) -> int:
        """The runtime itself, the graph, and what loading leaves behind."""
        return self._loading.other_bytes + self._running_bytes

    @cached_property
    def profile(self) -> Profile:
        return build_profile(self.program, self.shapes)

    @property
    def activation_bytes(self) -> int:
        """Alive at the fullest step, outputs included."""
        step = self.profile.peak_step
        return 0 if step is None else self.profile.activation_bytes[step]

    @property
    def scratch_bytes(self) -> int:
        """Inside kernels, at that step."""
        step = self.profile.peak_step
        return 0 if step is None else self.profile.steps[step].scratch_bytes

    @property
    def slack_bytes(self) -> int:
        """What the arena holds beyond those after one run: gaps, and dead buffers for reuse."""
        return self._held_bytes[0] - self.activation_bytes - self.scratch_bytes

    @property
    def pattern_bytes(self) -> int:
        """What the second run adds, for its memory pattern."""
        return self._held_bytes[-1] - self._held_bytes[0]

    def wraps(self) -> list[Wrap]:
        """The plain wrap, and those that reserve one of the two regions that could hold a run."""
        region_bytes = 1 << (3 * (self.activation_bytes + self.scratch_bytes) // 2).bit_length()
        # Just above a power of two, a request makes the arena take a region of twice its size.
        smaller, larger = region_bytes // 2 + 1, region_bytes + 1
        # One that is two thirds full can spill, at the least error of the replay.
        is_tight = CLEAR_FACTOR**2 * self.wrapped_held_bytes(Wrap(smaller)) > region_bytes
        is_tight &= larger <= MOST_RESERVED_BYTES
        requests = (0, larger) if is_tight else (0, smaller, larger)
        return [Wrap(nbytes) for nbytes in requests if nbytes <= MOST_RESERVED_BYTES]

    def wrapped_held_bytes(self, wrap: Wrap) -> int:
        """What the arena holds for one caller."""
        if (nbytes := wrap.reserved_bytes) not in self._wrapped_held_bytes:
            self._wrapped_held_bytes[nbytes] = self._replayed(self.program.as_branch(), nbytes)[-1]
        return self._wrapped_held_bytes[nbytes]

    def wrapped_peak_bytes(self, wrap: Wrap, small_path: Estimate | None = None) -> int:
        if (key := (small_path, self.goal.external_data)) not in self._wrapped_loadings:
            graphs = [Loaded(e.model, e.lowered, e.shapes) for e in (self, small_path) if e]
            self._wrapped_loadings[key] = estimate_loading(graphs, self.goal, is_wrapped=True)
        loading, held = self._wrapped_loadings[key], self.wrapped_held_bytes(wrap)
        held += (self.goal.concurrency - 1) * _crowded(held)
        running = self._running_bytes + self._prices.bytes_per_subgraph + held
        return max(loading.peak_bytes, loading.other_bytes + loading.weight_bytes + running)

    @cached_property
    def wrapped_seconds(self) -> float:
        return _seconds(self.program, self.shapes, self._prices, depth=1)

    @cached_property
    def _loading(self) -> Loading:
        return estimate_loading([Loaded(self.model, self.lowered, self.shapes)], self.goal)

    @cached_property
    def _running_bytes(self) -> int:
        if not (each := self._prices.bytes_per_subgraph):
            return self._prices.running_bytes
        nodes = written_nodes(self.model.graph, self.shapes)
        return self._prices.running_bytes + each * sum(any(subgraphs(node)) for node in nodes)

    @cached_property
    def _held_bytes(self) -> list[int]:
        return self._replayed(self.program)

    def _replayed(self, program: Program, reserved_bytes: int = 0) -> list[int]:
        """What the arena holds after each run."""
        replay, found, on_cpu = Replay(self.shapes), [], self.goal.device == "cpu"
        for value in () if on_cpu else dict(self.lowered.weight_reads):  # a GPU's holds them too
            replay.arena.allocate(self.shapes.nbytes(value) or 0)
        for _ in range(2):
            replay.run(program, reserved_bytes)
            arena = replay.arena
            held = arena.resident_bytes() if on_cpu else arena.reserved_bytes - self.weight_bytes
            found.append(max(held, self.activation_bytes + self.scratch_bytes))
            if arena.reserved_bytes < 2 * reserved_bytes:  # one region is the same for each run
                break
        return found


def _crowded(held_bytes: int) -> int:
    """What one more caller adds, as the runs fragment one arena: 1.04 to 1.22 on four models."""
    return held_bytes * 5 // 4


def _seconds(program: Program, shapes: Shapes, prices: Prices, depth: int = 0) -> float:
    """A `depth` wraps the program in so many branches, away from its packed matrices."""
    total = 0.0
    for kernel in program.kernels:
        if kernel.body is None:
            total += prices.seconds(
                map(unpacked, kernel.work) if depth > FURTHEST_PACKING else kernel.work
            )
        else:
            once = _seconds(kernel.usual_body or kernel.body, shapes, prices, depth and depth + 1)
            busy = busy_trip_count(kernel.node, shapes)
            if is_flat(kernel.node):
                calls = sum(1 for _ in written_nodes(kernel.body.graph, shapes))
                total += (trip_count(kernel.node, shapes) - busy) * calls * prices.seconds_per_node
            else:
                once += prices.seconds_per_trip
            total += busy * once
    return total
