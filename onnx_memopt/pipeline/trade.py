"""What the run gave up and could still gain: the frontier, and what is left at the peak."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from onnx_memopt.goal import DEFAULT_MAX_SLOWDOWN, Goal
from onnx_memopt.passes.search import Point, Search
from onnx_memopt.pipeline.attempts import Attempt
from onnx_memopt.pipeline.catalogue import PASSES
from onnx_memopt.report.summary import FrontierRow, PeakParts, Remaining
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.target.remaining import Alive, largest_alive

_SLOWDOWNS = (1.0, DEFAULT_MAX_SLOWDOWN, 1.3, 2.0)
_MOST_ROWS = 5
_APART = 1.05


def chosen_row(goal: Goal, peak_bytes: int, time_ratio: float) -> FrontierRow:
    return FrontierRow(peak_bytes, time_ratio, _flags(goal))


def frontier_rows(
    chosen: FrontierRow, original_bytes: int, others: Iterable[FrontierRow]
) -> list[FrontierRow]:
    """The original, the chosen row, and those of the others that differ from them in peak."""
    annotating = ",".join(entry.name for entry in PASSES if entry.kind == "annotate")
    rows = [chosen]
    for row in (FrontierRow(original_bytes, 1.0, ("--passes", annotating)), *others):
        peaks = (sorted([row.peak_bytes, known.peak_bytes]) for known in rows)
        if all(high > _APART * low for low, high in peaks):
            rows.append(row)
    return sorted(rows[:_MOST_ROWS], key=lambda row: -row.peak_bytes)


def other_rows(
    goal: Goal, search: Search, point: Point, too_slow: Sequence[Attempt]
) -> Iterator[FrontierRow]:
    """The most telling first. All are estimates, but for those that were tried and too slow."""
    known = [point]
    for attempt in too_slow:
        if (race := attempt.worst_race) and attempt.draft.point:
            known.append(attempt.draft.point)
            allowed = dataclasses.replace(goal, max_slowdown=math.ceil(race.high * 20) / 20)
            yield FrontierRow(int(attempt.peak_bytes), race.ratio, _flags(allowed))
    for slowdown in sorted(_SLOWDOWNS, key=lambda each: each < goal.max_slowdown):
        other = dataclasses.replace(goal, max_slowdown=slowdown, budget_bytes=None)
        if too_slow and slowdown <= goal.max_slowdown:
            continue
        if (found := search.other_point(other, known)) and found.plan and found not in known:
            known.append(found)
            yield FrontierRow(found.peak_bytes, found.time_ratio, _flags(other))
    searching = ",".join(entry.name for entry in PASSES if entry.kind == "search")
    plain = dataclasses.replace(goal, max_slowdown=DEFAULT_MAX_SLOWDOWN, budget_bytes=None)
    if point.plan:
        yield FrontierRow(search.untouched.peak_bytes, 1.0, ("--skip", searching, *_flags(plain)))


def _flags(goal: Goal) -> tuple[str, ...]:
    flags = [] if goal.budget_bytes is None else ["--budget", _exact_amount(goal.budget_bytes)]
    if goal.max_slowdown != DEFAULT_MAX_SLOWDOWN:
        flags += ["--max-slowdown", f"{goal.max_slowdown:g}"]
    flags += ["--external-data"] * (goal.external_data and not goal.map_weights)
    flags += ["--flat"] * goal.flat
    return (*flags, *(entry.flag for entry in PASSES if entry.flag and entry.runs_for(goal)))


def _exact_amount(nbytes: int) -> str:
    return str(nbytes) if nbytes % 2**20 else f"{nbytes // 2**20}MiB"


def remaining(
    estimate: Estimate, search: Search | None, chosen: FrontierRow, rows: Sequence[FrontierRow]
) -> list[Remaining]:
    leaner = next((row for row in rows if row.peak_bytes < chosen.peak_bytes), None)

    def reason(alive: Alive) -> str:
        if alive.is_output:
            return "an output"
        if not alive.is_tile and search and (refusal := search.refusal(alive.name)):
            return refusal.reason
        if leaner and leaner.time_ratio > chosen.time_ratio:
            return f"less would take {leaner.time_ratio:.2f} times the time"
        if leaner and "--budget" in chosen.flags:
            return "the budget is met without a further rewrite"
        if alive.is_tile:
            return "one tile; a smaller one would gain little"
        return (
            "a kernel's scratch" if alive.is_scratch else "no tile frees it for less than it holds"
        )

    return [Remaining(a.name, a.shape, a.size_bytes, reason(a)) for a in largest_alive(estimate)]


def peak_parts(estimate: Estimate, peak_bytes: int) -> PeakParts:
    alive_outputs = sum(alive.size_bytes for alive in largest_alive(estimate) if alive.is_output)
    live_bytes = estimate.activation_bytes + estimate.scratch_bytes - alive_outputs
    parts: list[int] = []
    for nbytes in (estimate.weight_bytes, estimate.output_bytes, max(live_bytes, 0), peak_bytes):
        parts.append(min(nbytes, peak_bytes - sum(parts)))
    return PeakParts(*parts)
