"""The `rematerialize` pass: drop tensors that lie idle across the peak, and compute them again."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from onnx_memopt.emit.gates import can_gate
from onnx_memopt.emit.hiding import hide_sizes
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.ops.facts import MAX_CONTENTS, Shapes
from onnx_memopt.passes.base import SearchPass
from onnx_memopt.passes.rematerialize.copies import write_replay
from onnx_memopt.passes.schedule.anchors import plan_anchors
from onnx_memopt.passes.schedule.scope import Scope, read_scope
from onnx_memopt.search.offers import Edit, Proposal, Site
from onnx_memopt.solvers.dataflow import peak_bytes, unavoidable_bytes
from onnx_memopt.solvers.eviction import Run, UnrolledRuns, plan_evictions, replay
from onnx_memopt.solvers.eviction_costs import Uses
from onnx_memopt.solvers.planner import Offer, undominated
from onnx_memopt.target.timeline import Timeline
from onnx_memopt.units import format_bytes

__all__ = ["RematerializePass"]

_SHAPE_BYTES = 8 * MAX_CONTENTS  # the largest tensor of lengths
_BUDGET_RATIO = 0.85
"""Each budget that is tried, as a share of the one before."""


@dataclass(frozen=True)
class Rematerialized:
    """An order with repeats, and its planned peak."""

    played: UnrolledRuns
    peak_bytes: int


def idle_bytes(timeline: Timeline) -> int:
    """What is alive at the peak although the node there neither reads nor writes it."""
    step = timeline.live_bytes.index(timeline.peak_bytes)
    node = timeline.order[step]
    busy = {timeline.buffer_of.get(value) for value in node.inputs if value is not None}
    return timeline.carried_bytes[step] - sum(buffer.nbytes for buffer in busy if buffer)


class BudgetSweep:
    """Simulates the graph of `timeline`, in its best order, under different budgets."""

    def __init__(self, timeline: Timeline, shapes: Shapes, device: str) -> None:
        self.scope = read_scope(timeline, shapes, device)
        # Tensors so small that all of them together could not move the peak.
        share = RESOLUTION / max(len(self.scope.values), 1)
        negligible_bytes = max(_SHAPE_BYTES, int(share * timeline.peak_bytes))
        flow, order = self.scope.flow, self.scope.best_order()
        self._uses = Uses(flow, order, negligible_bytes)
        # Shape arithmetic may be folded away, and then holds nothing back.
        self._can_trigger = {
            tensor
            for tensor, value in enumerate(self.scope.values)
            if can_gate(value, shapes) and shapes.fact(value).contents is None
        }
        self._reordered = self._option([Run(block) for block in order])

    def frontier(self, most_bytes: int) -> list[Rematerialized]:
        """The schedules below `most_bytes`, from the fastest to the last within twice the time."""
        found, flow = [self._reordered], self.scope.flow
        most_seconds, budget_bytes = sum(s.seconds for s in flow.steps), found[0].peak_bytes
        while (budget_bytes := int(_BUDGET_RATIO * budget_bytes)) > unavoidable_bytes(
            flow
        ) * _BUDGET_RATIO:
            budget_bytes = max(budget_bytes, unavoidable_bytes(flow))
            if (runs := plan_evictions(self._uses, budget_bytes, most_seconds)) is None:
                break
            found.append(self._option(runs))
        gains = [each for each in found if each.peak_bytes < most_bytes]
        return undominated(gains, lambda each: (each.played.added_seconds, each.peak_bytes))

    def _option(self, runs: list[Run]) -> Rematerialized:
        played = replay(self.scope.flow, runs, self._can_trigger)
        return Rematerialized(played, peak_bytes(played.flow, range(len(runs))))


class RematerializePass(SearchPass):
    """Trade time for memory where tensors wait long for their next use, as in a backward pass."""

    name = "rematerialize"

    def propose(self, site: Site) -> Proposal:
        """Each offer reorders the whole graph."""
        timeline, proposal = site.timeline, Proposal()
        first_step_bytes = (1 - _BUDGET_RATIO) * timeline.peak_bytes
        if idle_bytes(timeline) > max(site.floor_bytes, first_step_bytes):
            options = BudgetSweep(timeline, site.shapes, site.goal.device)
            # An order knows nothing of the copies that changes of layout make.
            unseen_bytes = timeline.peak_bytes - options.scope.present_bytes
            for option in options.frontier(options.scope.present_bytes - site.floor_bytes):
                steps = range(len(timeline.order))
                offer = Offer(steps, option.peak_bytes + unseen_bytes, option.played.added_seconds)
                proposal.add(offer, partial(_edit, site, options.scope, option))
        return proposal


def _edit(site: Site, scope: Scope, option: Rematerialized) -> Edit | None:
    played = option.played
    last_nodes = [scope.groups[run.block][-1] for run in played.runs]
    anchoring = plan_anchors(
        played.flow,
        range(len(played.runs)),
        option.peak_bytes,
        last_nodes,
        site.shapes,
        site.goal.device,
    )
    if anchoring is None:
        return None
    copies = sum(len(scope.groups[run.block]) for run in played.runs if run.renews is not None)
    change = f"{format_bytes(site.timeline.peak_bytes)} -> {format_bytes(option.peak_bytes)}"
    action = f"repeated {copies} node{'s' * (copies > 1)}" if copies else "reordered"

    def apply() -> None:
        write_replay(site.model, scope, site.shapes, played, anchoring)
        hide_sizes(site.model, site.timeline, site.shapes, list(scope.graph), site.floor_bytes)

    return Edit(f"{action}: planned activations {change}", apply)
