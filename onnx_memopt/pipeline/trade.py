"""What the run gave up and could still gain: the frontier, and what is left at the peak."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx_memopt.goal import Goal
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.pipeline.catalogue import PASSES, Entry
from onnx_memopt.pipeline.check import Checked
from onnx_memopt.report.summary import (
    AN_OUTPUT,
    Figures,
    FrontierRow,
    PassReport,
    PeakParts,
    Remaining,
)
from onnx_memopt.search.search import Candidate, Search
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.target.remaining import Alive, largest_alive

_SHOWN_LIMITS = (2.0, 1.0, 1.3, 1.1)
"""The frontier shows the best recipe within each of these times, the most telling first."""
_MOST_ROWS = 5


def goal_flags(goal: Goal) -> tuple[str, ...]:
    """The limit and the budget, as they were given."""
    flags = [] if goal.budget_bytes is None else ["--budget", _exact_amount(goal.budget_bytes)]
    if goal.is_limit_given:
        flags += ["--max-slowdown", f"{goal.max_slowdown:g}"]
    return tuple(flags)


def search_flags(
    goal: Goal, entries: Sequence[Entry], reports: Sequence[PassReport]
) -> tuple[str, ...]:
    """Those that decide which recipes there are."""
    flags = ["--external-data"] * (goal.external_data and not goal.map_weights)
    flags += ["--flat"] * goal.flat
    flags += [f"--concurrency={goal.concurrency}"] * (goal.concurrency > 1)
    noted = {each.name for each in reports if each.notes}
    if any(entry.follows_data and entry.name in noted for entry in entries):
        flags += goal_flags(replace(goal, budget_bytes=None))
    flags += [entry.flag for entry in PASSES if entry.flag and entry.runs_for(goal)]
    skipped = [entry.name for entry in PASSES if entry.runs_for(goal) and entry not in entries]
    return (*flags, *(("--skip", ",".join(skipped)) if skipped else ()))


def checked_row(checked: Checked, estimated: FrontierRow) -> FrontierRow:
    """A row with its measured figures, as far as there are any."""
    measurement, race = checked.check.measurement, checked.check.race
    return FrontierRow(
        measurement.peak_bytes if measurement else estimated.peak_bytes,
        race.ratio if race else estimated.time_ratio,
        estimated.flags,
        is_measured=bool(measurement and (race or not checked.compiled.changed)),
    )


def recipe_row(search: Search, candidate: Candidate, flags: Sequence[str]) -> FrontierRow | None:
    if (key := search.recipes.key(candidate.recipe)) is None:
        return None
    cost = candidate.cost
    return FrontierRow(cost.peak_bytes, cost.time_ratios[0], ("--recipe", key, *flags))


def other_rows(
    search: Search, chosen: Candidate, rejected: Checked | None, flags: Sequence[str]
) -> Iterator[FrontierRow]:
    """The most telling first: a pick that was measured and replaced, and then estimates."""
    tried = rejected and rejected.compiled.candidate
    if rejected and tried and (row := recipe_row(search, tried, flags)):
        yield checked_row(rejected, row)
    for each in search.alternatives(chosen, _SHOWN_LIMITS):
        if each.recipe.rewrites and each.recipe not in (chosen.recipe, tried and tried.recipe):
            row = recipe_row(search, each, flags)
            if row and each.estimate.goal.small and row.peak_bytes < chosen.cost.peak_bytes:
                ratio = search.candidate(each.recipe).cost.small_time_ratio
                row = replace(row, small_time_ratio=ratio)
            yield from filter(None, [row])


def frontier_rows(
    chosen: FrontierRow, before: Figures, others: Sequence[FrontierRow]
) -> list[FrontierRow]:
    """The chosen row, the original, and those of the others that differ from them in peak."""
    flags = ("--passes", ",".join(entry.name for entry in PASSES if entry.kind == "annotate"))
    peak_bytes = before.peak_bytes or before.estimated_peak_bytes or 0
    rows = [chosen]
    for row in (FrontierRow(peak_bytes, 1.0, flags, before.peak_bytes is not None), *others):
        peaks = (sorted([row.peak_bytes, known.peak_bytes]) for known in rows)
        if all(high - low > 2 * RESOLUTION * high for low, high in peaks):
            rows.append(row)
    return sorted(rows[:_MOST_ROWS], key=lambda row: -row.peak_bytes)


def _exact_amount(nbytes: int) -> str:
    return str(nbytes) if nbytes % 2**20 else f"{nbytes // 2**20}MiB"


def remaining(
    estimate: Estimate, search: Search | None, chosen: FrontierRow, rows: Sequence[FrontierRow]
) -> list[Remaining]:
    leaner = next((row for row in rows if row.peak_bytes < chosen.peak_bytes), None)

    def reason(alive: Alive) -> str:
        if alive.is_output:
            return AN_OUTPUT
        if not alive.is_tile and search and (refusal := search.refusal(alive.name)):
            return refusal.reason
        if leaner and leaner.time_ratio > chosen.time_ratio:
            return f"less would take {leaner.time_ratio:.2f} times the time"
        if leaner and (leaner.small_time_ratio or 1) > 1 + RESOLUTION:
            return f"less would take {leaner.small_time_ratio:.2f} times the time of a small call"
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
    # Outputs may not be alive at the fullest step, so the parts can add up to more than the peak.
    parts: list[int] = []
    callers = estimate.goal.concurrency
    for nbytes in (estimate.weight_bytes, callers * estimate.output_bytes, callers * live_bytes):
        parts.append(max(min(nbytes, peak_bytes - estimate.runtime_bytes - sum(parts)), 0))
    return PeakParts(parts[0], parts[1], parts[2], peak_bytes - sum(parts))
