"""The ways to lower one graph's peak by reordering it and repeating nodes, each with its price."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_memopt.emit.gates import can_gate
from onnx_memopt.ops.facts import Shapes
from onnx_memopt.passes.schedule.scope import read_scope
from onnx_memopt.solvers.dataflow import peak_bytes, unavoidable_bytes
from onnx_memopt.solvers.eviction import Run, UnrolledRuns, plan_evictions, replay
from onnx_memopt.solvers.eviction_costs import Uses
from onnx_memopt.solvers.planner import undominated
from onnx_memopt.target.timeline import Timeline

_NEGLIGIBLE_SHARE = 1e-4
_NEGLIGIBLE_BYTES = 512  # Enough for any shape.
_RUNG = 0.85
"""Each budget that is tried, as a share of the one before."""


@dataclass(frozen=True)
class Option:
    played: UnrolledRuns
    peak_bytes: int


def idle_bytes(timeline: Timeline) -> int:
    """What is alive at the peak although the node there neither reads nor writes it."""
    step = timeline.live_bytes.index(timeline.peak_bytes)
    node = timeline.order[step]
    busy = {timeline.buffer_of.get(value) for value in node.inputs if value is not None}
    return timeline.carried_bytes[step] - sum(buffer.nbytes for buffer in busy if buffer)


class Options:
    """Simulates the graph of `timeline`, in its best order, under different budgets."""

    def __init__(self, timeline: Timeline, shapes: Shapes, device: str) -> None:
        self.scope = read_scope(timeline, shapes, device)
        negligible_bytes = max(_NEGLIGIBLE_BYTES, int(_NEGLIGIBLE_SHARE * timeline.peak_bytes))
        flow, order = self.scope.flow, self.scope.best_order()
        self._uses = Uses(flow, order, negligible_bytes)
        # Shape arithmetic may be folded away, and then holds nothing back.
        self._can_trigger = {
            tensor
            for tensor, value in enumerate(self.scope.values)
            if can_gate(value, shapes) and shapes.fact(value).contents is None
        }
        self._reordered = self._option([Run(block) for block in order])

    def ladder(self, most_bytes: int) -> list[Option]:
        """From the fastest below `most_bytes` to the last that does not double the time."""
        found, flow = [self._reordered], self.scope.flow
        most_seconds, budget_bytes = sum(s.seconds for s in flow.steps), found[0].peak_bytes
        while (budget_bytes := int(_RUNG * budget_bytes)) > unavoidable_bytes(flow) * _RUNG:
            budget_bytes = max(budget_bytes, unavoidable_bytes(flow))
            if (runs := plan_evictions(self._uses, budget_bytes, most_seconds)) is None:
                break
            found.append(self._option(runs))
        gains = [each for each in found if each.peak_bytes < most_bytes]
        return undominated(gains, lambda each: (each.played.added_seconds, each.peak_bytes))

    def _option(self, runs: list[Run]) -> Option:
        played = replay(self.scope.flow, runs, self._can_trigger)
        return Option(played, peak_bytes(played.flow, range(len(runs))))
