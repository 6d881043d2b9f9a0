"""A list of runs, repeats included, as a dataflow of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnx_memopt.solvers.dataflow import Dataflow, FlowStep
from onnx_memopt.solvers.eviction import Run


@dataclass(frozen=True)
class UnrolledRuns:
    """Block `i` of `flow` is `runs[i]`; each run writes tensors of its own."""

    flow: Dataflow
    runs: Sequence[Run]
    triggers: dict[int, int]
    """For each step that starts a repeat from older tensors, a tensor that it must wait for."""
    added_seconds: float


def replay(flow: Dataflow, runs: Sequence[Run], can_trigger: Collection[int] = ()) -> UnrolledRuns:
    """Spell the runs out. Repeats wait for the furthest tensor so far in `can_trigger`."""
    steps: list[FlowStep] = []
    blocks: list[range] = []
    buffer_of: list[int] = []
    tensor_bytes: list[int] = []
    depth: list[int] = []
    current: dict[int, int] = {}
    triggers: dict[int, int] = {}
    waited: set[int] = set()  # tensors of the present repeats that follow a trigger
    furthest: int | None = None
    added_seconds = 0.0

    for run in runs:
        if run.renews is None:
            waited.clear()
        made: dict[int, int] = {}
        originals = [flow.steps[index] for index in flow.blocks[run.block]]
        for step in originals:
            reads = [made[t] if t in made else current[t] for t in step.reads]
            is_view = any(flow.buffer_of[tensor] != tensor for tensor in step.writes)
            is_late = not waited.isdisjoint(reads)
            if run.renews is not None and furthest is not None and not (is_late or is_view):
                reads.append(triggers.setdefault(len(steps), furthest))
                is_late = True
            reached = 1 + max((depth[tensor] for tensor in reads), default=0)
            for tensor in step.writes:
                made[tensor] = len(buffer_of)
                owns = flow.buffer_of[tensor] == tensor
                buffer_of.append(made[tensor] if owns else buffer_of[reads[0]])
                tensor_bytes.append(flow.tensor_bytes[tensor])
                depth.append(reached)
            writes = tuple(made[tensor] for tensor in step.writes)
            if is_late:
                waited.update(writes)
            overwrites = step.overwrites and (run.renews is None or step.repeat_overwrites)
            steps.append(
                dataclasses.replace(step, reads=tuple(reads), writes=writes, overwrites=overwrites)
            )
        blocks.append(range(len(steps) - len(originals), len(steps)))

        kept = originals[-1].writes if run.renews is None else run.renews
        current.update((tensor, made[tensor]) for tensor in kept)
        for tensor in kept:
            if tensor in can_trigger and (
                furthest is None or depth[made[tensor]] > depth[furthest]
            ):
                furthest = made[tensor]
        if run.renews is not None:
            added_seconds += sum(step.seconds for step in originals)

    outputs = frozenset(current[tensor] for tensor in flow.outputs)
    return UnrolledRuns(
        Dataflow(steps, blocks, buffer_of, tensor_bytes, outputs), runs, triggers, added_seconds
    )
