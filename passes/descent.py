"""One attempt of the search: bringing a model's activations down to a level."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Mapping

import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import drop_unproven_sizes
from onnx_memopt.passes.candidates import Candidate, HotSpot
from onnx_memopt.target.prices import graph_seconds, trip_count
from onnx_memopt.target.timeline import Timeline, build_timeline
from onnx_memopt.units import MIB, format_bytes

_MOST_ROUNDS = 12
_BAND = 0.4  # a round treats the spots that are at least this share of the highest
_LEAST_GAIN = 0.1
_RAISED_LEVEL = 0.75  # of a peak that will stay: there is no use in going far below it elsewhere
_LEAST_BODY_SHARE = 0.25
_LEAST_BODY_BYTES = 16 * MIB
_MOST_OBSTACLES = 5
_WORTH_A_HINT_BYTES = 64 * MIB
_NOT_WORTH_A_ROUND_BYTES = 16 * MIB
_FREE_SHARE = 0.005  # of the time: an offer that reaches the level for this needs no rival
_BOLD_SHARE = 0.7  # of the time that is left, for one spot


class Descent:
    """Finds the highest steps, applies the best candidate for each, analyses again and repeats."""

    def __init__(
        self,
        model: ir.Model,
        goal: Goal,
        proposers: Mapping[str, Callable[[HotSpot], Iterable[Candidate]]],
        *,
        is_bold: bool = False,
    ) -> None:
        """A bold descent lets one spot take most of the time, hoping that the rest are cheap."""
        self._is_bold = is_bold
        self.forgone_bytes = 0
        """The highest peak that it accepted where a bold descent would go clearly lower."""
        self.model, self.goal, self._proposers = model, goal, proposers
        self._analyse()
        self._seconds = max(graph_seconds(model.graph, self.shapes, goal.device), 1e-9)
        self.summaries: dict[str, list[str]] = collections.defaultdict(list)
        self.rewrites = 0
        self.added_share = 0.0
        """The time added so far, as a share of the original's."""
        self.ran_out_of_time = False
        self._level_bytes = 0
        self._slack = 1.0 if goal.budget_bytes else 1 + _LEAST_GAIN  # Only a budget is sharp.
        self._too_dear: list[tuple[str, int, int]] = []  # pass, bytes at the spot, bytes offered
        self._stuck: set[ir.Node] = set()

    def _analyse(self) -> None:
        self.shapes = infer_shapes(self.model, self.goal.sizes)
        self.timeline = build_timeline(self.model.graph, self.shapes)

    def lower_to(self, level_bytes: int, to_beat_bytes: float = math.inf) -> bool:
        """False if it gave up, because a peak of `to_beat_bytes` will stay."""
        self._level_bytes = level_bytes
        drop_unproven_sizes(self.model.graph, self.shapes)
        for _ in range(_MOST_ROUNDS):
            stuck_before = len(self._stuck)
            chosen = self._choose(self.timeline, held_bytes=0, runs=1)
            if self._level_bytes >= _RAISED_LEVEL * to_beat_bytes:
                return False
            for name, candidate in chosen:
                if all(node.graph is not None for node in candidate.copied):
                    candidate.apply()
                    self.summaries[name].append(candidate.summary)
                    self.rewrites += 1
            if chosen:
                self.model.graph.sort()
                self._analyse()
            if self.ran_out_of_time or (not chosen and len(self._stuck) == stuck_before):
                break
            is_near = self.timeline.peak_bytes <= level_bytes + _NOT_WORTH_A_ROUND_BYTES
            if is_near and not self.goal.budget_bytes:
                break
        return True

    @property
    def has_reached_its_level(self) -> bool:
        """The level as it was raised, to near a peak that stays."""
        return self.timeline.peak_bytes <= self._level_bytes

    def _choose(
        self, timeline: Timeline, held_bytes: int, runs: int
    ) -> list[tuple[str, Candidate]]:
        """Candidates for separate steps of one scope, above which `held_bytes` are alive."""
        live = timeline.live_bytes
        steps = [step for step, node in enumerate(timeline.order) if node not in self._stuck]
        steps.sort(key=lambda step: -live[step])
        chosen: list[tuple[str, Candidate]] = []
        is_taken = [False] * len(live)
        is_passed = [False] * len(live)
        excess = [0, *itertools.accumulate(max(n - self._level(held_bytes), 0) for n in live)]
        for step in steps:
            if (
                live[step] <= self._slack * self._level(held_bytes)
                or live[step] < _BAND * live[steps[0]]
            ):
                break
            if is_passed[step] or self.ran_out_of_time:
                continue
            if inner := self._choose_in_bodies(timeline, step, held_bytes, runs):
                chosen += inner
                is_taken[step] = True
                continue
            spot = HotSpot(
                self.model, self.goal, self.shapes, timeline, step, self._level(held_bytes)
            )
            offer = self._best_offer(spot, excess, runs)
            span = _plateau(live, step) if offer is None else _span(offer[1])
            is_passed[span.start : span.stop] = [True] * len(span)
            if offer is None:
                self._stuck.update(timeline.order[index] for index in span)
                self._expect(timeline, step, held_bytes + live[step])
            elif not any(is_taken[span.start : span.stop]):
                is_taken[span.start : span.stop] = [True] * len(span)
                self.added_share += runs * offer[1].added_seconds / self._seconds
                self._expect(timeline, span[-1], held_bytes + offer[1].peak_bytes)
                chosen.append(offer)
        return chosen

    def _level(self, held_bytes: int) -> int:
        least = max(int(_LEAST_BODY_SHARE * held_bytes), min(self._level_bytes, _LEAST_BODY_BYTES))
        return max(self._level_bytes - held_bytes, least)

    def _expect(self, timeline: Timeline, step: int, peak_bytes: int) -> None:
        """Raise the level to near a peak that will stay.

        Results do not count: the arena cannot put them where smaller tensors were.
        """
        results = {timeline.buffer_of.get(value) for value in timeline.graph.outputs}
        peak_bytes -= sum(b.nbytes for b in results if b is not None and b.first_step <= step)
        self._level_bytes = max(self._level_bytes, int(_RAISED_LEVEL * peak_bytes))

    def _choose_in_bodies(
        self, timeline: Timeline, step: int, held_bytes: int, runs: int
    ) -> list[tuple[str, Candidate]]:
        node = timeline.order[step]
        around = held_bytes + timeline.live_bytes[step] - timeline.scratch_bytes[step]
        if node.op_type == "If":  # its results are counted inside the branch
            around = held_bytes + timeline.carried_bytes[step]
        return [
            offer
            for body in timeline.bodies.get(node, ())
            for offer in self._choose(body, around, runs * trip_count(node, self.shapes))
        ]

    def _best_offer(
        self, spot: HotSpot, excess: list[int], runs: int
    ) -> tuple[str, Candidate] | None:
        """The cheapest for what it removes of those that reach the level, or else the lowest."""
        worthwhile = max(spot.level_bytes, (1 - _LEAST_GAIN) * spot.timeline.live_bytes[spot.step])
        offers: list[tuple[str, Candidate]] = []
        for name, propose in self._proposers.items():
            offers += [(name, each) for each in propose(spot) if each.peak_bytes <= worthwhile]
            if any(
                each.peak_bytes <= spot.level_bytes
                and runs * each.added_seconds <= _FREE_SHARE * self._seconds
                for _, each in offers
            ):
                break
        allowed = (self.goal.max_slowdown - 1) * self._seconds / runs
        left = allowed - self.added_share * self._seconds / runs
        for name, each in offers:
            if each.added_seconds > left:
                self._too_dear.append((name, spot.timeline.live_bytes[spot.step], each.peak_bytes))
        offers = [offer for offer in offers if offer[1].added_seconds <= allowed]
        if not offers:
            return None

        def removed(offer: tuple[str, Candidate]) -> int:
            span = _span(offer[1])
            return max(excess[span.stop] - excess[span.start], 1) + offer[1].freed_byte_steps

        def price(offer: tuple[str, Candidate]) -> float:
            return offer[1].added_seconds / removed(offer)

        # The other spots need their share of the time too.
        fair = [offer for offer in offers if price(offer) * excess[-1] <= left]
        bold = [offer for offer in offers if offer[1].added_seconds <= _BOLD_SHARE * left]
        if affordable := fair + bold * self._is_bold:
            least = min(candidate.peak_bytes for _, candidate in affordable)
            limit = max(spot.level_bytes, (1 + _LEAST_GAIN) * least)
            offers = [offer for offer in affordable if offer[1].peak_bytes <= limit]
        best = min(offers, key=price)
        peak = best[1].peak_bytes
        if any(max(other.peak_bytes, spot.level_bytes) < _RAISED_LEVEL * peak for _, other in bold):
            self.forgone_bytes = max(self.forgone_bytes, peak)
        if best[1].added_seconds > left:
            self.ran_out_of_time = True
            return None
        return best

    def passes_short_of_time(self, peak: int) -> set[str]:
        """Those that offered to go far below a peak of so many bytes, at too high a price."""
        return {
            name
            for name, spot_bytes, offered_bytes in self._too_dear
            if spot_bytes >= peak and offered_bytes < min(peak / 2, peak - _WORTH_A_HINT_BYTES)
        }

    def obstacles(self) -> list[str]:
        """The largest tensors alive at the peak, and the node that runs then."""
        alive: list[tuple[int, str]] = []
        timeline, where = self.timeline, ""
        while timeline.order:
            step = timeline.live_bytes.index(timeline.peak_bytes)
            node = timeline.order[step]
            where = f"at {node.op_type} {node.name or ''}".rstrip()
            alive += [
                (buffer.nbytes, f"{buffer.values[-1].name}")
                for buffer in timeline.buffers
                if buffer.values and buffer.first_step <= step <= buffer.last_step
            ]
            if node not in timeline.bodies:
                alive.append((timeline.scratch_bytes[step], "scratch"))
                break
            timeline = max(timeline.bodies[node], key=lambda body: body.peak_bytes)
        largest = sorted(alive, key=lambda item: -item[0])[:_MOST_OBSTACLES]
        return [
            f"{name} ({format_bytes(nbytes)}, alive {where})"
            for nbytes, name in largest
            if nbytes * 100 > largest[0][0]
        ]


def _span(candidate: Candidate) -> range:
    return range(candidate.first_step, candidate.last_step + 1)


def _plateau(live: list[int], step: int) -> range:
    """The steps around one that are about as high."""
    floor = (1 - _LEAST_GAIN) * live[step]
    first = last = step
    while first > 0 and floor <= live[first - 1] <= live[step]:
        first -= 1
    while last + 1 < len(live) and floor <= live[last + 1] <= live[step]:
        last += 1
    return range(first, last + 1)
