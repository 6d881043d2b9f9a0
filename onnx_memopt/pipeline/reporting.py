"""Gathers the figures of a run into its report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx_memopt.errors import describe_fault
from onnx_memopt.goal import Goal
from onnx_memopt.graph.editing import working_copy
from onnx_memopt.limits import CLEAR_TIME_SHARE, LEAST_GAIN_BYTES, RESOLUTION
from onnx_memopt.modelio import has_external_data
from onnx_memopt.passes.flash_attention import describe_flash_attention
from onnx_memopt.pipeline import trade
from onnx_memopt.pipeline.baseline import Original
from onnx_memopt.pipeline.check import Checked
from onnx_memopt.pipeline.compiler import Compiler
from onnx_memopt.report.remedies import describe_large_output, find_side_outputs
from onnx_memopt.report.summary import Figures, FrontierRow, FurtherSize, Report
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.search.cost import Cost, cost_of
from onnx_memopt.search.recipe import Recipe
from onnx_memopt.search.search import Candidate
from onnx_memopt.target.remaining import describe_obstacles
from onnx_memopt.units import format_bytes
from onnx_memopt.validate.job import Measurement


def summarise(
    original: Original,
    goal: Goal,
    compiler: Compiler,
    checked: Checked,
    *,
    measured_before: Measurement | None,
    rejected: Checked | None,
    further_labels: Sequence[str],
    goal_flags: Sequence[str],
    search_flags: Sequence[str],
) -> Report:
    """The report of the rewritten graph. `rejected` is a pick that the check replaced."""
    check, compiled = checked.check, checked.compiled
    before, after = Figures.of(measured_before), Figures.of(check.measurement)
    if race := check.race:
        before = replace(before, seconds=race.original_seconds)
        after = replace(after, seconds=race.original_seconds * race.ratio)
    report = Report(
        shapes=dict(goal.sizes.shapes),
        assumed=original.assumed(),
        stated=original.stated,
        provider=goal.provider,
        before=before,
        after=after,
        comparisons=tuple(check.comparisons),
        notes=(*original.notes, *_remarks(goal, checked)),
        rewritten=compiled.changed or bool(original.wanted),
        budget_bytes=goal.budget_bytes,
        peaks_are_private=goal.map_weights,
        concurrency=goal.concurrency,
    )
    report = _with_further(report, goal, further_labels, checked, None)
    try:
        candidate = compiled.candidate or _without_recipe(compiler, checked, goal)
        was = compiler.original.estimate.stored(external_data=has_external_data(original.model))
        report = replace(
            report,
            before=replace(before, estimated_peak_bytes=was.peak_bytes),
            after=replace(after, estimated_peak_bytes=candidate.cost.peak_bytes),
            estimated_time_ratio=candidate.cost.time_ratios[0],
            notes=(*report.notes, *_hints(original, goal, candidate, compiler)),
        )
        report = _with_further(report, goal, further_labels, checked, candidate.cost)
        flags = tuple(dict.fromkeys((*goal_flags, *search_flags)))
        report = _with_trade(report, compiler, candidate, checked, rejected, flags, search_flags)
    except Exception as error:
        note = f"the estimates are not complete, after {describe_fault(error)}"
        report = replace(report, notes=(*report.notes, note))
    peak_bytes = report.after.peak_bytes or report.after.estimated_peak_bytes
    is_within = peak_bytes is not None and peak_bytes <= (goal.budget_bytes or 0)
    return replace(
        report,
        notes=tuple(dict.fromkeys(report.notes)),
        budget_met=None if goal.budget_bytes is None else is_within,
    )


def _with_further(
    report: Report, goal: Goal, labels: Sequence[str], checked: Checked, cost: Cost | None
) -> Report:
    """With the times at the further sizes and at the small one."""
    check, ratios = checked.check, dict(enumerate(cost.time_ratios[1:] if cost else ()))
    also_at = tuple(
        FurtherSize.of(label, sizes, check.further_races.get(label), ratios.get(index))
        for index, (label, sizes) in enumerate(zip(labels, goal.also_at, strict=True))
    )
    estimated = cost.small_time_ratio if cost else None
    small = FurtherSize.of(None, goal.small, check.small_race, estimated) if goal.small else None
    notes = report.notes
    if goal.budget_bytes and small and cost and (small.time_ratio or 1) > 1 + CLEAR_TIME_SHARE:
        slower = f"they take {small.time_ratio:.2f} times the time"
        notes += (f"the budget outranks the speed of small calls: {slower}",)
    return replace(report, also_at=also_at, small=small, notes=notes)


def _without_recipe(compiler: Compiler, checked: Checked, goal: Goal) -> Candidate:
    analysed = AnalysedModel(working_copy(checked.compiled.model, inlined=True), goal)
    cost = cost_of(analysed, compiler.original)
    return Candidate(Recipe(), cost, analysed.estimate)


def _remarks(goal: Goal, checked: Checked) -> Iterator[str]:
    check = checked.check
    if goal.map_weights and not checked.compiled.changed:
        yield "the graph is as it was, so the runtime copies weights as it did"
    if check.out_of_memory:
        yield "the result does not fit in this machine's memory at that size either"
    if check.measurement and not check.measurement.is_own_peak:
        yield "the driver reports only the whole device's memory, others' included"


def _hints(
    original: Original, goal: Goal, candidate: Candidate, compiler: Compiler
) -> Iterator[str]:
    """The flags that would lower the peak further."""
    peak_bytes, wrap = candidate.cost.peak_bytes, candidate.recipe.wrap
    mapped = candidate.estimate.stored(external_data=True)
    beside = compiler.original.estimate if wrap and wrap.has_small_path else None
    saving = peak_bytes - (mapped.wrapped_peak_bytes(wrap, beside) if wrap else mapped.peak_bytes)
    if saving > max(LEAST_GAIN_BYTES, RESOLUTION * peak_bytes):
        yield f"--external-data would save about {format_bytes(saving)} more (estimated)"
    if side := find_side_outputs(original.model, candidate.estimate, peak_bytes):
        fewer = compiler.without_outputs(side.names)
        other = fewer.compile()
        cost = (other.candidate or _without_recipe(fewer, Checked(other), goal)).cost
        if cost.peak_bytes < (1 - RESOLUTION) * peak_bytes:
            yield side.describe(cost.peak_bytes)
    if hint := describe_large_output(candidate.estimate, peak_bytes, original.wanted):
        yield hint
    if not goal.runtime_ops and (hint := describe_flash_attention(compiler.original)):
        yield hint


def _with_trade(
    report: Report,
    compiler: Compiler,
    candidate: Candidate,
    checked: Checked,
    rejected: Checked | None,
    flags: tuple[str, ...],
    search_flags: Sequence[str],
) -> Report:
    search, cost, estimate = compiler.search, candidate.cost, candidate.estimate
    row = FrontierRow(cost.peak_bytes, cost.time_ratios[0], flags)
    if search and rejected and checked.compiled.candidate:
        row = trade.recipe_row(search, candidate, search_flags) or row
    chosen = trade.checked_row(checked, row)
    others = list(trade.other_rows(search, candidate, rejected, search_flags)) if search else []
    rows = trade.frontier_rows(chosen, report.before, others)
    return replace(
        report,
        obstacles=tuple(describe_obstacles(estimate)),
        frontier=tuple(rows),
        chosen_row=rows.index(chosen),
        remaining=tuple(trade.remaining(estimate, search, chosen, rows)),
        peak_parts=trade.peak_parts(estimate, chosen.peak_bytes),
    )
