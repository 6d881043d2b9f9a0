"""The one search over the passes that trade time for memory.

An attempt takes a *level* of activation bytes and brings a copy of the model down to it. The
search makes a few attempts at different levels, and keeps the best by the estimated peak.
"""

from __future__ import annotations

import abc
import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import adopt, working_copy
from onnx_memopt.passes.base import MemoryPass
from onnx_memopt.passes.candidates import Candidate, HotSpot
from onnx_memopt.passes.descent import Descent
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.units import MIB

# Results this close to the least peak count as equal, and the fastest of them wins.
_NEAR_SHARE, _NEAR_BYTES = 0.1, 32 * MIB
_SAME_TIME_SHARE = 0.02  # of the original's time: the prices are no finer than this
_LOWEST_LEVEL_BYTES = 16 * MIB
_LOWEST_LEVEL_OF_A_BUDGET_BYTES = 1 * MIB
_ARENA_SLACK = 1.3
_MOST_ATTEMPTS = 5
_MOST_NOTES = 3
_RULING_SHARE = 0.8


class SearchPass(MemoryPass):
    """A pass that offers candidates to the search. Alone, it is the search with only its own."""

    obstacles: Sequence[str] = ()
    """After a call: the largest tensors that are still alive at the peak."""
    changed = False
    """After a call: whether one of this pass's candidates was applied."""

    @abc.abstractmethod
    def propose(self, spot: HotSpot) -> Iterable[Candidate]:
        """Ways to lower the bytes alive at the spot. Nothing is changed yet."""

    def declines(self, model: ir.Model) -> str | None:
        """Why the pass can do nothing for this model, if so."""
        return None

    def run(self, model: ir.Model, goal: Goal) -> bool:
        return search(model, goal, [self])


@dataclass(frozen=True)
class _Result:
    descent: Descent
    level_bytes: int
    peak_bytes: int
    fixed_bytes: int
    """The part of the peak that no level changes."""


def search(model: ir.Model, goal: Goal, passes: Sequence[SearchPass]) -> bool:
    """Rewrite the sorted model in place, and say whether it changed."""
    reasons = {each: each.declines(model) for each in passes}
    proposers = {each.name: each.propose for each in passes if reasons[each] is None}
    original = _result(Descent(model, goal, proposers), 0)
    results = [original]
    level = _first_level(original, goal) if proposers else None
    while level is not None and len(results) <= _MOST_ATTEMPTS:
        descent = Descent(working_copy(model, inlined=True), goal, proposers)
        descent.lower_to(level)
        results.append(_result(descent, level))
        level = _next_level(results, goal)

    lowest = min(results, key=lambda result: result.peak_bytes)
    if _could_be_bolder(lowest, goal):
        descent = Descent(working_copy(model, inlined=True), goal, proposers, is_bold=True)
        if descent.lower_to(lowest.level_bytes, lowest.descent.timeline.peak_bytes):
            results.append(_result(descent, lowest.level_bytes))

    best = _best(results, goal).descent
    reached = best.timeline.peak_bytes
    for each in passes:
        each.notes = _notes(best.summaries[each.name]) or [
            reasons[each] or "nothing worth its time"
        ]
        if any(each.name in r.descent.passes_short_of_time(reached) for r in results):
            each.notes.append("a higher --max-slowdown may save much more")
        each.obstacles = best.obstacles()
        each.changed = bool(best.summaries[each.name])
    if best.model is not model:
        adopt(model, best.model)
    return best.model is not model


def _result(descent: Descent, level_bytes: int) -> _Result:
    estimate = estimate_peak(descent.model, descent.goal, descent.shapes)
    # The second run's pattern is the business of `no-pattern`.
    peak = max(estimate.load_peak_bytes, estimate.peak_bytes - estimate.pattern_bytes)
    return _Result(descent, level_bytes, peak, estimate.weight_bytes + estimate.runtime_bytes)


def _first_level(original: _Result, goal: Goal) -> int | None:
    alive = original.descent.timeline.peak_bytes
    # The sizes inside a function are only known once it is inlined.
    is_hidden = bool(original.descent.model.functions)
    if goal.budget_bytes is None:
        level = goal.tile_growth * _LOWEST_LEVEL_BYTES
        return level if is_hidden or alive > level else None
    if original.peak_bytes <= goal.budget_bytes and not is_hidden:
        return None
    room = (goal.budget_bytes - original.fixed_bytes) / _ARENA_SLACK
    lowest = max(_LOWEST_LEVEL_OF_A_BUDGET_BYTES, min(alive // 16, _LOWEST_LEVEL_BYTES))
    return int(max(min(room, 0.9 * alive or room), lowest))


def _next_level(results: list[_Result], goal: Goal) -> int | None:
    original, last = results[0], results[-1]
    too_slow = [r.level_bytes for r in results[1:] if r.descent.ran_out_of_time]
    if too_slow:
        # Bisect between the levels that cost too much and those that do not.
        low = max(too_slow)
        high = min(r.descent.timeline.peak_bytes for r in results if not r.descent.ran_out_of_time)
        high = min([high, *(r.level_bytes for r in results[1:] if r.level_bytes > low)])
        if goal.budget_bytes is not None and last.peak_bytes <= goal.budget_bytes:
            return None
        is_near = high - low <= max(_NEAR_SHARE * (low + original.fixed_bytes), _NEAR_BYTES / 2)
        return None if is_near else math.isqrt(low * high)
    reached = last.descent.timeline.peak_bytes
    if goal.budget_bytes is not None and reached <= last.level_bytes:
        room, used = goal.budget_bytes - last.fixed_bytes, last.peak_bytes - last.fixed_bytes
        has_fitted = any(r.peak_bytes <= goal.budget_bytes for r in results[1:-1])
        is_cheap = last.descent.added_share <= _SAME_TIME_SHARE or used > 0.85 * room
        if room <= 0 or used <= 0 or (used <= room and (is_cheap or has_fitted)):
            return None
        return max(int(0.95 * reached * room / used), _LOWEST_LEVEL_OF_A_BUDGET_BYTES)
    # A slightly higher level may need fewer loops or larger tiles.
    descent = last.descent
    is_raised = last.level_bytes < reached and descent.has_reached_its_level
    is_plain = descent.rewrites == 1 or is_raised
    is_cheap = descent.added_share <= _SAME_TIME_SHARE
    if len(results) > 2 or not descent.rewrites or (is_plain and is_cheap):
        return None
    results_bytes = sum(descent.shapes.nbytes(value) or 0 for value in descent.model.graph.outputs)
    if results_bytes < _RULING_SHARE * reached and reached < original.descent.timeline.peak_bytes:
        return reached + int(_NEAR_BYTES / 2 / _ARENA_SLACK)
    # The results are the peak, and tiles come on top of them.
    near_bytes = max(_NEAR_BYTES, _NEAR_SHARE * last.peak_bytes)
    return last.level_bytes + int(near_bytes / 2 / _ARENA_SLACK)


def _could_be_bolder(result: _Result, goal: Goal) -> bool:
    """Whether thrift set its peak, and left most of the time unused."""
    descent = result.descent
    return (
        result.peak_bytes > (goal.budget_bytes or 0)
        and descent.forgone_bytes
        > max(2 * _NEAR_BYTES, _RULING_SHARE * descent.timeline.peak_bytes)
        and descent.added_share < (goal.max_slowdown - 1) / 2
    )


def _best(results: list[_Result], goal: Goal) -> _Result:
    results = [r for r in results if r is results[0] or r.descent.rewrites]
    least = min(r.peak_bytes for r in results)
    if goal.budget_bytes is None:
        limit = least + max(_NEAR_SHARE * least, _NEAR_BYTES)
    else:
        limit = max(goal.budget_bytes, least)
    near = [r for r in results if r.peak_bytes <= limit]
    if near[0] is results[0] and not (results[0].descent.model.functions and len(results) > 1):
        return results[0]
    near = [r for r in near if r is not results[0]] or results[1:]
    fastest = min(r.descent.added_share for r in near)
    as_fast = [r for r in near if r.descent.added_share <= fastest + _SAME_TIME_SHARE]
    # Each rewrite has a fixed cost, which shows on small inputs.
    return min(as_fast, key=lambda r: (r.descent.rewrites, r.peak_bytes))


def _notes(summaries: list[str]) -> list[str]:
    counts = collections.Counter(summaries)
    lines = [text if count == 1 else f"{text} ({count} times)" for text, count in counts.items()]
    if len(lines) <= _MOST_NOTES:
        return lines
    return [*lines[: _MOST_NOTES - 1], f"and {len(lines) - _MOST_NOTES + 1} more"]
