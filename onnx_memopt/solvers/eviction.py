"""What to drop, and when to compute it again, to run a dataflow within a budget.

This is Dynamic Tensor Rematerialization (Kirisame et al., 2021) played ahead of time: the next
use of each buffer is known, so its whole idle time stands in for staleness.
"""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from onnx_memopt.limits import MOST_REPEATS
from onnx_memopt.solvers.dataflow import Dataflow, FlowStep
from onnx_memopt.solvers.eviction_costs import DroppedCosts, Recomputation, Uses


@dataclass(frozen=True, slots=True)
class Run:
    """One execution of a block."""

    block: int
    renews: tuple[int, ...] | None = None
    """For a repeat, the tensors that later runs read from this one. None for the first run."""


def plan_evictions(uses: Uses, budget_bytes: int, most_seconds: float) -> list[Run] | None:
    """The blocks in their order, with the repeats that come nearest to the budget.

    None if those repeats would take more than `most_seconds`.
    """
    return _Simulation(uses, budget_bytes).play(most_seconds)


class _Simulation:
    def __init__(self, uses: Uses, budget_bytes: int) -> None:
        self._uses, self._budget_bytes = uses, budget_bytes
        self._flow: Dataflow = uses.flow
        self._now = 0
        self._live_bytes = 0
        self._resident: dict[int, set[int]] = {}  # buffer -> its tensors that are up to date
        self._released: dict[int, set[int]] = {}  # the same, as they were when it was last freed
        self._held_until: dict[int, int] = {}  # buffers kept for the sake of a dropped one
        self._expiring: dict[int, list[int]] = {}
        self._locks: Counter[int] = Counter()
        self._idle: list[tuple[float, int, int]] = []  # least score, buffer, idle since
        self._idle_since: dict[int, int] = {}
        self._dropped = DroppedCosts()

    def play(self, most_seconds: float) -> list[Run] | None:
        uses = self._uses
        runs: list[Run] = []
        seconds = 0.0
        for self._now, block in enumerate(uses.order):
            pending = [*self._repeats_for(block), block]
            for each in pending:
                self._locks.update(uses.input_buffers[each])
            for each in pending[:-1]:
                runs.append(Run(each, self._execute(each)))
                seconds += uses.seconds[each]
            self._execute(block)
            runs.append(Run(block))
            for buffer in self._expiring.pop(self._now, ()):
                self._settle(buffer)
            if seconds > most_seconds or len(runs) > MOST_REPEATS * len(uses.order):
                return None
        return runs

    def _repeats_for(self, block: int) -> Sequence[int]:
        """The blocks to run again so that all that `block` reads is there."""
        uses = self._uses
        repeats: set[int] = set()
        wanted = list(uses.inputs[block])
        while wanted:
            tensor = wanted.pop()
            buffer, maker = self._flow.buffer_of[tensor], self._flow.maker[tensor]
            if tensor in self._resident.get(buffer, ()) or maker in repeats:
                continue
            if uses.repeatable[maker]:
                repeats.add(maker)
                wanted += uses.inputs[maker]
            else:
                self._revive(buffer)
                self._resident[buffer].add(tensor)
        return sorted(repeats, key=uses.position.__getitem__)

    def _execute(self, block: int) -> tuple[int, ...]:
        """Run the block, and return the tensors that it brought up to date."""
        uses, flow = self._uses, self._flow
        dying = {
            buffer
            for buffer in uses.input_buffers[block]
            if self._locks[buffer] == 1 and not self._is_wanted_later(buffer)
        }
        self._make_room(
            max(
                own_bytes - sum(flow.tensor_bytes[buffer] for buffer in done & dying)
                for own_bytes, done in uses.stages[block]
            )
        )

        renewed = []
        for tensor in uses.results[block]:
            buffer = flow.buffer_of[tensor]
            if buffer not in self._resident:
                self._resident[buffer] = set()
                self._live_bytes += flow.tensor_bytes[buffer]
                self._dropped.remove(buffer)
            if tensor not in self._resident[buffer]:
                self._resident[buffer].add(tensor)
                renewed.append(tensor)
        for buffer in uses.input_buffers[block]:
            self._locks[buffer] -= 1
        for buffer in {*uses.input_buffers[block], *(flow.buffer_of[t] for t in renewed)}:
            self._settle(buffer)
        return tuple(renewed)

    def _is_wanted_later(self, buffer: int) -> bool:
        return max(self._uses.last_use[buffer], self._held_until.get(buffer, 0)) > self._now

    def _settle(self, buffer: int) -> None:
        """Free a buffer that was just used, or note that it now lies idle."""
        if self._locks[buffer] or buffer not in self._resident:
            return
        if not self._is_wanted_later(buffer):
            self._free(buffer)
        elif self._uses.is_droppable(buffer) and self._uses.last_use[buffer] > self._now:
            self._idle_since[buffer] = self._now
            least_seconds = self._uses.seconds[self._flow.maker[buffer]]
            score = self._score(buffer, least_seconds, self._flow.tensor_bytes[buffer])
            heapq.heappush(self._idle, (score, buffer, self._now))

    def _free(self, buffer: int) -> None:
        self._released[buffer] = self._resident.pop(buffer)
        self._live_bytes -= self._flow.tensor_bytes[buffer]
        self._idle_since.pop(buffer, None)

    def _revive(self, buffer: int) -> None:
        """Undo the freeing of a buffer, as if it had been kept."""
        if buffer not in self._resident:
            self._resident[buffer] = self._released[buffer]
            self._live_bytes += self._flow.tensor_bytes[buffer]
            self._dropped.remove(buffer)

    def _next_use(self, buffer: int) -> int:
        times = self._uses.times[buffer]
        return times[bisect_right(times, self._now)]

    def _score(self, buffer: int, seconds: float, saved_bytes: int) -> float:
        return seconds / (saved_bytes * (self._next_use(buffer) - self._idle_since[buffer]))

    def _make_room(self, needed_bytes: int) -> None:
        """Drop the idle buffers with the least scores until `needed_bytes` fit, if they can."""
        while self._idle and self._live_bytes + needed_bytes > self._budget_bytes:
            least_score, buffer, since = heapq.heappop(self._idle)
            if self._idle_since.get(buffer) != since or self._locks[buffer]:
                continue  # It comes back into the heap when its present use ends.
            if self._held_until.get(buffer, 0) >= self._now:
                continue
            scored = [
                (self._score(buffer, self._dropped.cost_of(buffer, r), r.saved_bytes), i, r)
                for i, r in enumerate(self._uses.recomputations(buffer, self._next_use(buffer)))
            ]
            if not scored:
                continue
            score, _, way = min(scored)
            if score > least_score:  # Scores only grow as neighbours go, so look again lazily.
                heapq.heappush(self._idle, (score, buffer, since))
            else:
                self._drop(buffer, way)

    def _drop(self, buffer: int, way: Recomputation) -> None:
        until = self._next_use(buffer)
        self._free(buffer)
        self._dropped.add(buffer, way)
        for held in way.held:
            self._revive(held)
            self._held_until[held] = max(self._held_until.get(held, 0), until)
            self._expiring.setdefault(until, []).append(held)


@dataclass(frozen=True)
class UnrolledRuns:
    """Block `i` of `flow` is `runs[i]`; each run writes tensors of its own."""

    flow: Dataflow
    runs: Sequence[Run]
    triggers: dict[int, int]
    """For each step that starts a repeat from older tensors, a tensor that it must wait for."""
    added_seconds: float


def replay(flow: Dataflow, runs: Sequence[Run], can_trigger: Collection[int] = ()) -> UnrolledRuns:
    """The runs as a dataflow. Repeats wait for the furthest tensor so far in `can_trigger`."""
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
            steps.append(replace(step, reads=tuple(reads), writes=writes, overwrites=overwrites))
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
