"""Rewrites, checks, and tries again where measurement disagrees with the search's prices."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.errors import ValidationError
from onnx_memopt.goal import Goal
from onnx_memopt.modelio import has_external_data
from onnx_memopt.pipeline.catalogue import Entry
from onnx_memopt.pipeline.stages import Draft, Progress, run_passes
from onnx_memopt.plan.fingerprint import fingerprint
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.units import MIB, format_bytes
from onnx_memopt.validate.bench import Bench
from onnx_memopt.validate.job import Measurement
from onnx_memopt.validate.reference import Check, Reference

_MOST_SEARCHES = 3
_TIMING_NOISE = 1.08
_TIMING_NOISE_SECONDS = 0.0005
_PEAK_NOISE = 0.02
_CLEARLY_FASTER = 0.8
_TILE_GROWTH = 3
_LEAST_SPARE_TIME = 0.15
_CLEARLY_LEANER = 0.75


@dataclass
class Attempt:
    draft: Draft
    check: Check = field(default_factory=Check)
    slowdown: float | None = None
    """Set only if it is surely beyond the limit."""


def peak_noise_bytes(peak_bytes: int) -> float:
    return max(MIB, _PEAK_NOISE * peak_bytes)


class Trials:
    """Finds the best rewrite that passes validation."""

    def __init__(
        self, original: ir.Model, goal: Goal, reference: Reference, bench: Bench, progress: Progress
    ) -> None:
        self._original, self._goal = original, goal
        self._reference, self._bench, self._progress = reference, bench, progress
        self._attempts: dict[str, Attempt] = {}
        self.before = reference.measurement
        self.notes: list[str] = []

    def best(self, entries: Sequence[Entry]) -> Attempt:
        """The attempt to keep; its draft is unchanged if no rewrite is worth keeping."""
        goal: Goal | None = self._goal
        is_searching = any(entry.kind == "search" for entry in entries)
        for _ in range(_MOST_SEARCHES if is_searching else 1):
            if goal is not None:
                goal = self._corrected(goal, self._attempt(goal, entries))
        tried = list(self._attempts.values())
        if is_searching:
            self._spend_spare_time(tried[0], entries)
        if is_searching and all(attempt.slowdown for attempt in tried):
            self._attempt(self._goal, [entry for entry in entries if entry.kind != "search"])

        worthwhile = [a for a in self._attempts.values() if not a.slowdown and self._helps(a)]
        best = min(worthwhile, key=self._rank, default=None)
        leanest = min(self._attempts.values(), key=self._rank)
        if leanest.slowdown and (best is None or self._rank(leanest) < self._rank(best)):
            self.notes.append(
                f"a rewrite that peaks at {format_bytes(_peak(leanest))} took "
                f"{leanest.slowdown:.2f} times the time and was dropped; "
                f"--max-slowdown {leanest.slowdown + 0.05:.1f} allows it"
            )
        elif best is None and leanest.draft.changed:
            self.notes.append(
                f"the rewritten graph was no better (it peaks at {format_bytes(_peak(leanest))}), "
                "so the graph is written as it was"
            )
        return best or self._unchanged(leanest)

    def _spend_spare_time(self, first: Attempt, entries: Sequence[Entry]) -> None:
        """Prices do not count on the cache. Where it won much time back, search with that too."""
        goal, before, after = self._goal, self.before, first.check.measurement
        if before is None or after is None or after.peak_bytes <= (goal.budget_bytes or 0):
            return
        spare = goal.max_slowdown - after.seconds / before.seconds
        if spare < goal.max_slowdown - 1 + _LEAST_SPARE_TIME:
            return
        bolder = dataclasses.replace(goal, max_slowdown=goal.max_slowdown + spare)
        draft = run_passes(self._original, bolder, entries, self._progress)
        first_bytes, bolder_bytes = (
            estimate_peak(each.model, goal).peak_bytes for each in (first.draft, draft)
        )
        if bolder_bytes > _CLEARLY_LEANER * first_bytes:
            return
        attempt = self._validated(draft, bolder, entries)
        # Its price says that it is too slow, so it gets no allowance for noise.
        measured = attempt.check.measurement
        if measured and self.before and measured.seconds > goal.max_slowdown * self.before.seconds:
            attempt.slowdown = measured.seconds / self.before.seconds

    def _attempt(self, goal: Goal, entries: Sequence[Entry]) -> Attempt:
        draft = run_passes(self._original, goal, entries, self._progress)
        return self._validated(draft, goal, entries)

    def _validated(self, draft: Draft, goal: Goal, entries: Sequence[Entry]) -> Attempt:
        key = fingerprint(draft.model) if draft.changed else ""
        if key not in self._attempts:
            attempt = self._attempts[key] = Attempt(draft)
            self._validate(attempt, goal, entries)
        return self._attempts[key]

    def _validate(self, attempt: Attempt, goal: Goal, entries: Sequence[Entry]) -> None:
        self._progress("Running the result")
        model_file = self._bench.stage_model(attempt.draft.model, goal.external_data)
        stored_alike = goal.external_data == has_external_data(self._original)
        if attempt.draft.changed or not stored_alike:
            attempt.check = self._reference.check(model_file)
        else:  # Only the writing of the file is new, and the smallest feed shows that.
            trials = list(self._reference.outputs)
            attempt.check = self._reference.check(model_file, trials[-1]) if trials else Check()
            attempt.check.measurement = self.before
        if attempt.check.problem:
            raise ValidationError(self._blame(attempt, goal, entries))
        if attempt.draft.changed:
            self._time(attempt, model_file)
        self._bench.discard_model(model_file)

    def _time(self, attempt: Attempt, model_file: Path) -> None:
        """Believe a slowdown only if it is still there after both are timed again."""
        after = attempt.check.measurement
        if self.before is None or after is None or not self._is_slow(self.before, after):
            return
        self._progress("Timing both again")
        before = self._reference.remeasure() or self.before
        again = self._bench.measure(model_file, self._reference.target) or after
        self.before = _with_best_times(self.before, before)
        after = attempt.check.measurement = _with_best_times(after, again)
        if self._is_slow(before, after):
            attempt.slowdown = after.seconds / self.before.seconds

    def _is_slow(self, before: Measurement, after: Measurement) -> bool:
        limit = self._goal.max_slowdown * _TIMING_NOISE
        if after.seconds <= before.seconds * limit + _TIMING_NOISE_SECONDS:
            return False
        # Other programs stretch the time on the clock, but hardly the CPU time of this one.
        return self._goal.device != "cpu" or after.cpu_seconds > before.cpu_seconds * limit

    def _corrected(self, goal: Goal, attempt: Attempt) -> Goal | None:
        """The goal that makes up for what was mispriced, or None if nothing was."""
        if attempt.slowdown:
            share = min(0.5, (self._goal.max_slowdown - 1) / (attempt.slowdown - 1))
            return dataclasses.replace(
                goal,
                max_slowdown=1 + (goal.max_slowdown - 1) * share,
                tile_growth=_TILE_GROWTH * goal.tile_growth,
            )
        wanted, measured = self._goal.budget_bytes, attempt.check.measurement
        if wanted and goal.budget_bytes and measured and measured.peak_bytes > wanted:
            share = 0.95 * wanted / measured.peak_bytes
            return dataclasses.replace(goal, budget_bytes=max(1, int(goal.budget_bytes * share)))
        return None

    def _helps(self, attempt: Attempt) -> bool:
        before, after = self.before, attempt.check.measurement
        if before is None or after is None or not attempt.draft.changed:
            return True
        saved, noise = before.peak_bytes - after.peak_bytes, peak_noise_bytes(before.peak_bytes)
        limit = _CLEARLY_FASTER * min(before.seconds, before.seconds - _TIMING_NOISE_SECONDS)
        is_faster = (
            after.seconds < limit and after.cpu_seconds < _CLEARLY_FASTER * before.cpu_seconds
        )
        return saved > noise or (saved > -noise and is_faster)

    def _rank(self, attempt: Attempt) -> tuple[int, float]:
        """Within the budget the fastest is best, and otherwise the leanest."""
        measured = attempt.check.measurement
        if measured and measured.peak_bytes <= (self._goal.budget_bytes or 0):
            return 0, measured.seconds
        return 1, _peak(attempt)

    def _unchanged(self, dropped: Attempt) -> Attempt:
        attempt = self._attempt(self._goal, [])
        attempt.draft = undone(dropped.draft, attempt.draft.model)
        return attempt

    def _blame(self, attempt: Attempt, goal: Goal, entries: Sequence[Entry]) -> str:
        """Name the first pass after which the failure shows, by bisection."""
        problem, trial = attempt.check.problem, attempt.check.failed_trial
        changed = {report.name for report in attempt.draft.passes if report.changed}
        suspects = [index for index, entry in enumerate(entries) if entry.name in changed]
        if not suspects:
            return f"the model differs from itself when it is written and run again: {problem}"
        low, high = 0, len(suspects) - 1
        while low < high:
            middle = (low + high) // 2
            self._progress("Looking for the pass at fault")
            draft = run_passes(
                self._original, goal, entries[: suspects[middle] + 1], lambda _: None
            )
            model_file = self._bench.stage_model(draft.model, goal.external_data)
            if self._reference.check(model_file, trial).problem:
                high = middle
            else:
                low = middle + 1
            self._bench.discard_model(model_file)
        name = entries[suspects[low]].name
        return f"after the pass {name!r}, {problem}; --skip {name} leaves that pass out"


def undone(draft: Draft, original: ir.Model) -> Draft:
    """The original in place of a draft whose changes are not kept."""
    passes = [
        dataclasses.replace(report, changed=False, notes=("tried, and undone",))
        if report.changed
        else report
        for report in draft.passes
    ]
    return Draft(original, passes, draft.obstacles)


def _peak(attempt: Attempt) -> float:
    return attempt.check.measurement.peak_bytes if attempt.check.measurement else float("inf")


def _with_best_times(first: Measurement, second: Measurement) -> Measurement:
    return dataclasses.replace(
        first,
        seconds=min(first.seconds, second.seconds),
        cpu_seconds=min(first.cpu_seconds, second.cpu_seconds),
    )
