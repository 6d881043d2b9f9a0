"""The ways to lower one graph's peak by reordering it and repeating nodes, each with its price."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx_memopt.ops.facts import Shapes
from onnx_memopt.passes.gates import can_gate
from onnx_memopt.passes.schedule.scope import read_scope
from onnx_memopt.solvers.dataflow import peak_bytes
from onnx_memopt.solvers.eviction import Run, plan_evictions
from onnx_memopt.solvers.eviction_costs import Uses
from onnx_memopt.solvers.eviction_replay import Replay, replay
from onnx_memopt.target.timeline import Timeline

_LEAST_GAIN_SHARE = 0.03
_NEGLIGIBLE_SHARE = 1e-4
_NEGLIGIBLE_BYTES = 512  # Enough for any shape.
_NEAR_MISS_SHARE = 0.1
_BISECTIONS = 6
_CLOSE_ENOUGH = 1.08


@dataclass(frozen=True)
class Option:
    played: Replay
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

    def toward(self, level_bytes: int, most_seconds: float) -> list[Option]:
        """Options from the fastest to the smallest, each clearly smaller than the one before."""
        found = [self._reordered]
        too_low, enough = level_bytes, self._reordered.peak_bytes
        budget_bytes = level_bytes
        for _ in range(1 + _BISECTIONS):
            if enough <= level_bytes or (len(found) > 1 and enough < too_low * _CLOSE_ENOUGH):
                break
            option = self._simulate(budget_bytes, most_seconds)
            if option is not None:
                found.append(option)
            if option is not None and option.peak_bytes <= budget_bytes:
                enough = budget_bytes
            else:
                too_low = budget_bytes
            budget_bytes = math.isqrt(max(too_low, 1) * enough)

        worthwhile: list[Option] = []
        least_bytes = self.scope.present_bytes
        for option in sorted(found, key=lambda o: (o.played.added_seconds, o.peak_bytes)):
            reaches_level = option.peak_bytes <= level_bytes < least_bytes
            if reaches_level or option.peak_bytes < least_bytes * (1 - _LEAST_GAIN_SHARE):
                worthwhile.append(option)
                least_bytes = option.peak_bytes
        return worthwhile

    def _simulate(self, budget_bytes: int, most_seconds: float) -> Option | None:
        runs = plan_evictions(self._uses, budget_bytes, most_seconds)
        option = None if runs is None else self._option(runs)
        # The simulation does not see what holding an input in hindsight adds to earlier steps.
        if option and 0 < option.peak_bytes - budget_bytes < _NEAR_MISS_SHARE * budget_bytes:
            runs = plan_evictions(self._uses, 2 * budget_bytes - option.peak_bytes, most_seconds)
            if runs is not None:
                option = min(option, self._option(runs), key=lambda each: each.peak_bytes)
        return option

    def _option(self, runs: list[Run]) -> Option:
        played = replay(self.scope.flow, runs, self._can_trigger)
        return Option(played, peak_bytes(played.flow, range(len(runs))))
