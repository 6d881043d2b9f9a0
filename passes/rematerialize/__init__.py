"""The `rematerialize` pass: drop tensors that lie idle across the peak, and compute them again."""

from __future__ import annotations

from functools import partial

from onnx_memopt.emit.hiding import hide_sizes
from onnx_memopt.passes.base import SearchPass
from onnx_memopt.passes.rematerialize.copies import write_replay
from onnx_memopt.passes.rematerialize.options import Option, Options, idle_bytes
from onnx_memopt.passes.schedule.anchors import plan_anchors
from onnx_memopt.passes.schedule.scope import Scope
from onnx_memopt.search.offers import Edit, Proposal, Site
from onnx_memopt.solvers.planner import Offer
from onnx_memopt.units import format_bytes

__all__ = ["RematerializePass"]

_LEAST_IDLE_SHARE = 0.12


class RematerializePass(SearchPass):
    """Trade time for memory where tensors wait long for their next use, as in a backward pass."""

    name = "rematerialize"

    def propose(self, site: Site) -> Proposal:
        """Each offer reorders the whole graph."""
        timeline, proposal = site.timeline, Proposal()
        if idle_bytes(timeline) > max(site.floor_bytes, _LEAST_IDLE_SHARE * timeline.peak_bytes):
            options = Options(timeline, site.shapes, site.goal.device)
            # An order knows nothing of the copies that changes of layout make.
            unseen_bytes = timeline.peak_bytes - options.scope.present_bytes
            for option in options.ladder(options.scope.present_bytes - site.floor_bytes):
                steps = range(len(timeline.order))
                offer = Offer(steps, option.peak_bytes + unseen_bytes, option.played.added_seconds)
                proposal.add(offer, partial(_edit, site, options.scope, option))
        return proposal


def _edit(site: Site, scope: Scope, option: Option) -> Edit | None:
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
