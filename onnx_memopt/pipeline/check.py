"""Confirms the search's pick on the runtime. It replaces the pick only for a clear fault."""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnx_memopt.errors import ValidationError
from onnx_memopt.goal import Goal
from onnx_memopt.limits import LEAST_GAIN_BYTES, RESOLUTION
from onnx_memopt.modelio import has_external_data
from onnx_memopt.pipeline.compiler import Choose, Compiled, Compiler
from onnx_memopt.progress import Progress
from onnx_memopt.search.cost import Cost, Miss
from onnx_memopt.search.recipe import Recipe
from onnx_memopt.target.estimate import Wrap
from onnx_memopt.units import format_bytes
from onnx_memopt.validate.bench import Bench
from onnx_memopt.validate.job import Trial
from onnx_memopt.validate.reference import Check, Reference

_PROMISED_ERROR = 0.15
"""The share by which the manual says that an estimated peak may miss."""
_MOST_DROPPED = 4


@dataclass(frozen=True)
class Checked:
    """A compiled model, and how it ran."""

    compiled: Compiled
    check: Check = field(default_factory=Check)

    @property
    def cost(self) -> Cost | None:
        """As it was measured. A time that was not is the estimate."""
        check, candidate = self.check, self.compiled.candidate
        if check.measurement is None or candidate is None:
            return None
        races = [check.race, *check.further_races.values()]
        measured = dict(enumerate(race.ratio for race in races if race)) if check.race else {}
        ratios = (measured.get(i, ratio) for i, ratio in enumerate(candidate.cost.time_ratios))
        return Cost(check.measurement.peak_bytes, tuple(ratios))


class Checker:
    """Holds what a compiler makes against the original."""

    def __init__(
        self, compiler: Compiler, goal: Goal, reference: Reference, bench: Bench, progress: Progress
    ) -> None:
        self._compiler, self._goal, self._reference = compiler, goal, reference
        self._bench, self._progress = bench, progress
        self._limit = goal.max_slowdown
        self._dropped: collections.Counter[str] = collections.Counter()
        self.notes: list[str] = []
        self.rejected: Checked | None = None
        """The first pick, if another took its place."""

    def confirmed(self, choose: Choose | None = None) -> Checked:
        """The result to write. A recipe that `choose` gives is held to no limit or budget."""
        self._limit = math.inf if choose else self._goal.max_slowdown
        checked = self._valid(choose)
        candidate, measured = checked.compiled.candidate, checked.cost
        search, breach = self._compiler.search, self._too_slow(checked) or self._too_large(checked)
        if breach and candidate and measured and search and not choose:
            miss = Miss(candidate.cost, measured, search.least_bytes)
            other = search.pick(self._goal, miss)
            if other.recipe != candidate.recipe:
                self.notes.append(f"the estimate was wrong, so another recipe was taken: {breach}")
                self.rejected, checked = checked, self._valid(lambda _: other)
        if fault := self._too_slow(checked) or self._heavier(checked):
            self.notes.append(f"the estimate was wrong, so the graph is written as it was: {fault}")
            self.rejected = self.rejected or checked
            return self._run(self._compiler.unchanged(checked.compiled))
        if miss_note := self._too_large(checked) or self._misjudged(checked):
            self.notes.append(f"the estimate was wrong: {miss_note}")
        return checked

    def _too_slow(self, checked: Checked) -> str | None:
        check, candidate = checked.check, checked.compiled.candidate
        races = {"": check.race} | {f" at {k}": race for k, race in check.further_races.items()}
        for index, (where, race) in enumerate(races.items() if checked.compiled.changed else ()):
            if race and race.low > self._limit:
                was = f", not {candidate.cost.time_ratios[index]:.2f}" if candidate else ""
                return f"a result took {race.ratio:.2f} times the time{where}{was}"
        return None

    def _too_large(self, checked: Checked) -> str | None:
        candidate, measured = checked.compiled.candidate, checked.cost
        budget_bytes = self._goal.budget_bytes or math.inf
        if (
            candidate
            and measured
            and candidate.cost.peak_bytes <= budget_bytes < measured.peak_bytes
        ):
            return _peaks(measured.peak_bytes, candidate.cost.peak_bytes)
        return None

    def _misjudged(self, checked: Checked) -> str | None:
        candidate, measured = checked.compiled.candidate, checked.cost
        if candidate and measured:
            error_bytes = abs(measured.peak_bytes - candidate.cost.peak_bytes)
            if error_bytes > max(_PROMISED_ERROR * measured.peak_bytes, LEAST_GAIN_BYTES):
                return _peaks(measured.peak_bytes, candidate.cost.peak_bytes)
        return None

    def _heavier(self, checked: Checked) -> str | None:
        before, after = self._reference.measurement, checked.check.measurement
        if not (before and after and checked.compiled.changed):
            return None
        if after.peak_bytes - before.peak_bytes > max(
            RESOLUTION * before.peak_bytes, LEAST_GAIN_BYTES
        ):
            return f"a result peaked at {format_bytes(after.peak_bytes)}, above the original"
        return None

    def _valid(self, choose: Choose | None) -> Checked:
        """The chosen result, less whatever rewrites turn out to change the outputs."""
        while (checked := self._run(self._compiler.compile(choose))).check.problem:
            choose = self._drop_culprit(checked)
        return checked

    def _run(self, compiled: Compiled) -> Checked:
        self._progress("Running the result")
        reference, external_data = self._reference, self._goal.external_data
        is_new = compiled.changed or bool(reference.wanted)
        is_new |= external_data != has_external_data(compiled.model)
        model_file = self._bench.stage_model(compiled.model, external_data)
        limit = self._limit if compiled.changed else math.inf
        check = reference.check(model_file, measure=is_new, limit=limit)
        self._bench.discard_model(model_file)
        check = check if check.problem else self._behind_small_path(compiled) or check
        if check.problem and not compiled.changed:
            raise ValidationError(
                f"the model differs from itself when it is written and run again: {check.problem}"
            )
        if not is_new:
            check.measurement = reference.measurement
        return Checked(compiled, check)

    def _behind_small_path(self, compiled: Compiled) -> Check | None:
        """A failure of the rewrites on those feeds that the small path keeps from them."""
        recipe, search = compiled.candidate and compiled.candidate.recipe, self._compiler.search
        trials = [trial for trial in self._reference.outputs if trial != self._reference.target]
        if not (recipe and recipe.wrap and recipe.wrap.has_small_path and search and trials):
            return None
        check = self._compare(search.emit(replace(recipe, wrap=Wrap())), trials)
        return check if check.problem else None

    def _compare(self, model: ir.Model, trials: Sequence[Trial] | None) -> Check:
        model = self._compiler.with_interface(model)
        model_file = self._bench.stage_model(model, self._goal.external_data)
        check = self._reference.check(model_file, trials, measure=False)
        self._bench.discard_model(model_file)
        return check

    def _drop_culprit(self, checked: Checked) -> Choose | None:
        """Find the first rewrite after which the failure shows, by bisection, and leave it out."""
        compiler, search, problem = self._compiler, self._compiler.search, checked.check.problem
        recipe = checked.compiled.candidate.recipe if checked.compiled.candidate else Recipe()
        steps: list[str | Recipe] = [p.name for p in compiler.canonicalised().passes if p.changed]
        steps += search.recipes.prefixes(recipe) if search else ()

        def fails(step: str | Recipe) -> bool:
            self._progress("Looking for the rewrite at fault")
            if isinstance(step, str):
                model = compiler.canonicalised(step).model
            else:
                assert search is not None
                model = search.emit(step)
            failed = checked.check.failed_trial
            return self._compare(model, [failed] if failed else None).problem is not None

        culprit = steps[bisect.bisect_left(steps, True, hi=len(steps) - 1, key=fails)]
        if isinstance(culprit, Recipe):
            assert search is not None
            name, summary = search.recipes.built(culprit)[0].rewrites[-1]
            if not (culprit.choices or culprit.wrap or culprit.offers):
                self.notes.append(f"restatements were left out: after them, {problem}")
                compiler.leave_out_restatements()
                return None
            # A pass that is wrong again and again is wrong at heart, and each try takes a run.
            if not (culprit.choices or culprit.wrap) and self._dropped[name] < _MOST_DROPPED:
                self._dropped[name] += 1
                self.notes.append(f"one rewrite of {name!r} ({summary}) was dropped: {problem}")
                rest = search.recipes.without_offer(recipe, culprit)
                return lambda _: search.candidate(rest)
            culprit = name
        self.notes.append(f"the pass {culprit!r} was left out: after it, {problem}")
        compiler.leave_out(culprit)
        return None


def _peaks(measured_bytes: int, estimated_bytes: int) -> str:
    return f"a result peaked at {format_bytes(measured_bytes)}, not {format_bytes(estimated_bytes)}"
