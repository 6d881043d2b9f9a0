"""The `rematerialize` pass: drop tensors that lie idle across the peak, and compute them again."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from onnx_memopt.passes.candidates import Candidate, HotSpot
from onnx_memopt.passes.rematerialize.copies import write_replay
from onnx_memopt.passes.rematerialize.options import Option, Options, idle_bytes
from onnx_memopt.passes.schedule.anchors import plan_anchors
from onnx_memopt.passes.search import SearchPass
from onnx_memopt.units import format_bytes

__all__ = ["RematerializePass"]

_LEAST_IDLE_SHARE = 0.12
_MOST_SHARE_OF_A_BODY = 0.85


class RematerializePass(SearchPass):
    """Trade time for memory where tensors wait long for their next use, as in a backward pass."""

    name = "rematerialize"

    _last_spot: HotSpot | None = None
    _last_offers: Iterable[Candidate] = ()

    def propose(self, spot: HotSpot) -> Iterable[Candidate]:
        """Each candidate reorders the spot's whole graph, so all its spots get the same ones."""
        last = self._last_spot
        if last is None or last.timeline is not spot.timeline:
            self._last_spot, self._last_offers = spot, _offers(spot)
        return self._last_offers


def _offers(spot: HotSpot) -> list[Candidate]:
    timeline = spot.timeline
    excess_bytes = timeline.peak_bytes - spot.level_bytes
    if idle_bytes(timeline) < min(excess_bytes, _LEAST_IDLE_SHARE * timeline.peak_bytes):
        return []
    options = Options(timeline, spot.shapes, spot.goal.device)
    most_seconds = (spot.goal.max_slowdown - 1) * sum(s.seconds for s in options.scope.flow.steps)
    offers = (
        _offer(spot, options, each) for each in options.toward(spot.level_bytes, most_seconds)
    )
    # A body's level is only a rough share of the whole, so a small step toward it is not taken.
    share = 1 if timeline.graph is spot.model.graph else _MOST_SHARE_OF_A_BODY
    return [offer for offer in offers if offer and offer.peak_bytes <= share * timeline.peak_bytes]


def _offer(spot: HotSpot, options: Options, option: Option) -> Candidate | None:
    scope, played = options.scope, option.played
    last_nodes = [scope.groups[run.block][-1] for run in played.runs]
    anchoring = plan_anchors(
        played.flow,
        range(len(played.runs)),
        option.peak_bytes,
        last_nodes,
        spot.shapes,
        spot.goal.device,
    )
    if anchoring is None:
        return None
    copies = sum(len(scope.groups[run.block]) for run in played.runs if run.renews is not None)
    change = f"{format_bytes(spot.timeline.peak_bytes)} -> {format_bytes(option.peak_bytes)}"
    action = f"repeated {copies} node{'s' * (copies > 1)}" if copies else "reordered"
    return Candidate(
        f"{action}: planned activations {change}",
        0,
        len(spot.timeline.order) - 1,
        option.peak_bytes,
        played.added_seconds,
        partial(write_replay, spot.model, scope, spot.shapes, played, anchoring),
    )
