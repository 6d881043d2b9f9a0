"""Holds the search's pick against the runtime, and steps to a neighbour where it falls short."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnx_memopt.errors import ValidationError
from onnx_memopt.goal import Goal
from onnx_memopt.modelio import has_external_data
from onnx_memopt.passes.search import Point, Search
from onnx_memopt.pipeline.catalogue import Entry
from onnx_memopt.pipeline.stages import Choose, Draft, Drafter, Progress
from onnx_memopt.units import MIB, format_bytes
from onnx_memopt.validate.bench import Bench
from onnx_memopt.validate.race import Race
from onnx_memopt.validate.reference import Check, Reference

_MOST_NEIGHBOURS = 2
_MOST_EDITS_DROPPED = 4
_PEAK_NOISE = 0.02
_CLEARLY_FASTER = 0.8


@dataclass
class Attempt:
    draft: Draft
    check: Check = field(default_factory=Check)
    race: Race | None = None
    further_races: dict[str, Race] = field(default_factory=dict)
    """At the further sizes, by their descriptions."""

    @property
    def worst_race(self) -> Race | None:
        races = [*filter(None, [self.race]), *self.further_races.values()]
        return max(races, key=lambda race: race.low, default=None)

    def where(self, race: Race) -> str:
        return "".join(f" at {label}" for label, r in self.further_races.items() if r is race)

    @property
    def peak_bytes(self) -> float:
        return self.check.measurement.peak_bytes if self.check.measurement else math.inf


def peak_noise_bytes(peak_bytes: int) -> float:
    return max(MIB, _PEAK_NOISE * peak_bytes)


class Trials:
    """Finds the point to write: valid, within the time, and a measured gain."""

    def __init__(
        self,
        original: ir.Model,
        goal: Goal,
        entries: Sequence[Entry],
        reference: Reference,
        bench: Bench,
        progress: Progress,
    ) -> None:
        self._original, self._goal, self._entries = original, goal, entries
        self._reference, self._bench, self._progress = reference, bench, progress
        self.drafter = Drafter(original, goal, entries, progress)
        self.too_slow: list[Attempt] = []
        self.notes: list[str] = []
        self._dropped: list[str] = []

    def best(self) -> Attempt:
        """The attempt to keep; its draft is unchanged if no rewrite is worth keeping."""
        tried = self._walk()
        spenders = {entry.name for entry in self._entries if entry.spends_time}
        acted = {report.name for report in tried[-1].draft.passes if report.changed}
        if all(map(self._is_too_slow, tried)) and spenders & acted and acted - spenders:
            self._leave_out(spenders)
            tried += self._walk()
        self.too_slow = [attempt for attempt in tried if self._is_too_slow(attempt)]
        kept = [a for a in tried if not self._is_too_slow(a) and self._helps(a)]
        best = min(kept, key=lambda attempt: attempt.peak_bytes, default=None)
        leanest = min(tried, key=lambda attempt: attempt.peak_bytes)
        if (race := leanest.worst_race) and self._is_too_slow(leanest):
            self.notes.append(
                f"a rewrite that peaks at {format_bytes(leanest.peak_bytes)} took "
                f"{race.ratio:.2f} times the time{leanest.where(race)} and was dropped"
            )
        elif best is None:
            self.notes.append(
                f"the rewritten graph was no better (it peaks at "
                f"{format_bytes(leanest.peak_bytes)}), so the graph is written as it was"
            )
        for race in (best.race, *best.further_races.values()) if best else ():
            if best and race and race.ratio > self._goal.max_slowdown:
                self.notes.append(
                    f"this machine is too noisy to tell whether the time{best.where(race)} is "
                    f"within {self._goal.max_slowdown:g} (it measured {race.low:.2f} to "
                    f"{race.high:.2f}), so the estimate was trusted"
                )
        return best or self._checked(undone(leanest.draft, self._original))

    def _walk(self) -> list[Attempt]:
        """The search's pick, and the neighbours that it gave way to."""
        tried = [self._valid(None)]
        while choose := self._neighbour(tried):
            tried.append(self._valid(choose))
        return tried

    def _leave_out(self, names: Collection[str]) -> None:
        self._entries = [entry for entry in self._entries if entry.name not in names]
        self.drafter = Drafter(self._original, self._goal, self._entries, self._progress)

    def _is_too_slow(self, attempt: Attempt) -> bool:
        return (race := attempt.worst_race) is not None and race.low > self._goal.max_slowdown

    def _neighbour(self, tried: Sequence[Attempt]) -> Choose | None:
        """How to pick the next point, if the last one was too slow or above the budget."""
        goal, last, search = self._goal, tried[-1], self.drafter.search
        if (point := last.draft.point) is None or search is None:
            return None
        if (race := last.worst_race) and self._is_too_slow(last):
            if len(tried) > _MOST_NEIGHBOURS:
                found = search.untouched
            else:
                found = search.faster_than(point, race.ratio - goal.max_slowdown)
        elif (goal.budget_bytes or math.inf) < last.peak_bytes < math.inf:
            if len(tried) > _MOST_NEIGHBOURS or any(map(self._is_too_slow, tried)):
                return None
            share = (1 - _PEAK_NOISE) * (goal.budget_bytes or 0) / last.peak_bytes
            found = search.pick(
                dataclasses.replace(goal, budget_bytes=int(share * point.peak_bytes))
            )
        else:
            return None
        return None if any(a.draft.point == found for a in tried) else functools.partial(_at, found)

    def _valid(self, choose: Choose | None) -> Attempt:
        """The draft, less whatever rewrites turn out to change the outputs."""
        while (attempt := self._checked(self.drafter.draft(choose))).check.problem:
            choose = self._drop_culprit(attempt)
        return attempt

    def _checked(self, draft: Draft) -> Attempt:
        self._progress("Running the result")
        goal, reference = self._goal, self._reference
        model_file = self._bench.stage_model(draft.model, goal.external_data)
        is_new = draft.changed or bool(reference.wanted)
        is_new |= goal.external_data != has_external_data(self._original)
        limit = goal.max_slowdown if draft.changed else None
        check = reference.check(model_file, measure=is_new, limit=limit)
        attempt = Attempt(draft, check, check.race, check.further_races)
        if attempt.check.problem and not draft.changed:
            raise ValidationError(
                f"the model differs from itself when it is written and run again: "
                f"{attempt.check.problem}"
            )
        if not is_new:
            attempt.check.measurement = reference.measurement
        self._bench.discard_model(model_file)
        return attempt

    def _helps(self, attempt: Attempt) -> bool:
        before = self._reference.measurement
        if before is None or attempt.check.measurement is None or not attempt.draft.changed:
            return True
        saved, noise = before.peak_bytes - attempt.peak_bytes, peak_noise_bytes(before.peak_bytes)
        is_faster = attempt.race is not None and attempt.race.high < _CLEARLY_FASTER
        return saved > noise or (saved > -noise and is_faster)

    def _drop_culprit(self, attempt: Attempt) -> Choose | None:
        """Find the first rewrite after which the failure shows, by bisection, and leave it out."""
        point, trial = attempt.draft.point, attempt.check.failed_trial

        def fails(step: tuple[str, Choose | None]) -> bool:
            self._progress("Looking for the rewrite at fault")
            draft = self.drafter.draft(step[1], last_pass=step[0])
            model_file = self._bench.stage_model(draft.model, self._goal.external_data)
            problem = self._reference.check(model_file, trial, measure=False).problem
            self._bench.discard_model(model_file)
            return problem is not None

        whole = functools.partial(_at, point) if point else None
        steps = [(each.name, whole) for each in attempt.draft.passes if each.changed]
        name = steps[bisect.bisect_left(steps, True, hi=len(steps) - 1, key=fails)][0]
        search, plan = self.drafter.search, point and point.plan
        if search and point and plan and name in dict(point.summaries):
            prefixes = plan.prefixes()
            index = bisect.bisect_left(
                prefixes,
                True,
                hi=len(prefixes) - 1,
                key=lambda prefix: fails((name, lambda s: s.made(prefix))),
            )
            name, summary = search.made(prefixes[index]).summaries[-1]
            rest = plan.without(prefixes[index])
            if rest.prefixes() and self._dropped.count(name) < _MOST_EDITS_DROPPED:
                self._dropped.append(name)
                self.notes.append(
                    f"one rewrite of {name!r} ({summary}) was dropped: {attempt.check.problem}"
                )
                return functools.partial(_at, search.made(rest))
        self.notes.append(f"the pass {name!r} was left out: after it, {attempt.check.problem}")
        self._leave_out([name])
        return None


def _at(point: Point, _: Search) -> Point:
    return point


def undone(draft: Draft, original: ir.Model) -> Draft:
    """The original in place of a draft whose changes are not kept."""
    passes = (
        dataclasses.replace(report, changed=False, notes=("tried, and undone",))
        if report.changed
        else report
        for report in draft.passes
    )
    return Draft(original, tuple(passes))
