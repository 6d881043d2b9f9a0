"""The peak memory of a process that loads a model on a stock runtime and runs it, without a run.

The estimate follows the runtime's own steps: it folds and fuses the graph, plans the buffers, and
plays two runs through the arena. For a GPU it is the device's memory, above the bare context.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.dependencies import subgraphs
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.target.control import busy_trip_count, is_flat, written_nodes
from onnx_memopt.target.loading import estimate_loading
from onnx_memopt.target.prices import PRICES, Prices
from onnx_memopt.target.profile import Profile, build_profile
from onnx_memopt.target.program import FURTHEST_PACKING, Program, lower
from onnx_memopt.target.replay import Replay
from onnx_memopt.target.work import unpacked

_ROOM_IN_A_REGION = 1.5
_SLACK_WORTH_RESERVING = 0.04


@dataclass(frozen=True)
class Wrap:
    """The model once `no-pattern` has moved its graph into a branch."""

    peak_bytes: int
    seconds: float
    reserved_bytes: int
    """Taken and freed as a run begins, so that large and small tensors share one region."""


@dataclass(frozen=True)
class Estimate:
    peak_bytes: int
    """The whole process, over loading and several runs."""
    wrapped: Wrap
    load_peak_bytes: int
    weight_bytes: int
    """Resident during a run, in the forms that the kernels use."""
    activation_bytes: int
    """Alive at the fullest step, outputs included."""
    scratch_bytes: int
    """Inside kernels, at that step."""
    slack_bytes: int
    """What the arena holds beyond those after one run: gaps, and dead buffers kept for reuse."""
    pattern_bytes: int
    """What the second run adds, for its memory pattern."""
    runtime_bytes: int
    """The runtime itself, the graph, and what loading leaves behind."""
    output_bytes: int
    seconds: float
    """Of a warm run, on the machine that the prices come from."""
    program: Program = field(repr=False, compare=False)
    profile: Profile = field(repr=False, compare=False)
    unsized: tuple[ir.Value, ...] = field(repr=False, compare=False)
    """Tensors that are left out because only a run can tell their size."""


def estimate_peak(model: ir.Model, goal: Goal, shapes: Shapes | None = None) -> Estimate:
    """With `goal.external_data`, as if the model had been saved that way."""
    if model.functions:  # The runtime inlines them.
        model, shapes = InlinePass()(model.clone()).model, None
    shapes = shapes or infer_shapes(model, goal.sizes)
    program, lowered = lower(model.graph, shapes, goal.device)
    loading = estimate_loading(model, lowered, shapes, goal)
    profile = build_profile(program, shapes)
    step = profile.peak_step
    activations = 0 if step is None else profile.activation_bytes[step]
    scratch = 0 if step is None else profile.steps[step].scratch_bytes

    on_cpu = goal.device == "cpu"

    def held_after_each_run(program: Program, reserved_bytes: int = 0) -> list[int]:
        replay, found = Replay(shapes), []
        for value in () if on_cpu else dict(lowered.weight_reads):  # a GPU's arena holds them too
            replay.arena.allocate(shapes.nbytes(value) or 0)
        for _ in range(2):
            replay.run(program, reserved_bytes)
            arena = replay.arena
            held = arena.resident_bytes() if on_cpu else arena.reserved_bytes - loading.weight_bytes
            found.append(max(held, activations + scratch))
            if arena.reserved_bytes < 2 * reserved_bytes:  # one region is the same for each run
                break
        return found

    prices, after_run = PRICES[goal.device], held_after_each_run(program)
    holders = sum(any(subgraphs(node)) for node in written_nodes(model.graph, shapes))
    running = prices.running_bytes + prices.bytes_per_subgraph * holders
    runtime = loading.other_bytes + running

    wrapped = estimate_loading(model, lowered, shapes, goal, is_wrapped=True)
    running += wrapped.other_bytes + wrapped.weight_bytes + prices.bytes_per_subgraph
    seconds, wraps = _seconds(program, shapes, prices, depth=1), []
    # Just above a power of two, a request makes the arena take a region of twice its size. One
    # that is nearly filled would spill at the least error of the replay.
    region_bytes = 1 << int(_ROOM_IN_A_REGION * (activations + scratch)).bit_length()
    for reserved in (0, region_bytes // 2 + 1, region_bytes + 1):
        held = held_after_each_run(replace(program, has_pattern=False), reserved)[-1]
        wraps.append(Wrap(max(wrapped.peak_bytes, running + held), seconds, reserved))
        if wraps[-1].peak_bytes * (1 - _SLACK_WORTH_RESERVING) < running + activations + scratch:
            break
    return Estimate(
        peak_bytes=max(loading.peak_bytes, runtime + loading.weight_bytes + after_run[1]),
        wrapped=min(wraps, key=lambda wrap: wrap.peak_bytes),
        load_peak_bytes=loading.peak_bytes,
        weight_bytes=loading.weight_bytes,
        activation_bytes=activations,
        scratch_bytes=scratch,
        slack_bytes=after_run[0] - activations - scratch,
        pattern_bytes=after_run[1] - after_run[0],
        runtime_bytes=runtime,
        output_bytes=sum(tensor.nbytes for tensor in program.outputs),
        seconds=_seconds(program, shapes, prices),
        program=program,
        profile=profile,
        unsized=tuple(lowered.unsized),
    )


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
            once += 0 if is_flat(kernel.node) else prices.seconds_per_trip
            total += busy_trip_count(kernel.node, shapes) * once
    return total
