"""The whole pipeline: load, rewrite, validate, plan."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnx_memopt.analysis.wanted import read_wanted
from onnx_memopt.errors import InputError, ValidationError, describe_fault
from onnx_memopt.goal import DEFAULT_MAX_SLOWDOWN, Goal, Sizes
from onnx_memopt.limits import MAX_PROTO_BYTES
from onnx_memopt.modelio import ModelSource, has_external_data
from onnx_memopt.modelio.external import is_bulky
from onnx_memopt.modelio.load import protect
from onnx_memopt.modelio.walk import tensors
from onnx_memopt.options import make_goal
from onnx_memopt.passes.canonicalise.narrowing import narrowed
from onnx_memopt.passes.flash_attention import describe_flash_attention
from onnx_memopt.passes.search import Search
from onnx_memopt.pipeline import trade
from onnx_memopt.pipeline.attempts import Attempt, Trials, peak_noise_bytes, undone
from onnx_memopt.pipeline.baseline import Original, open_original, run_original
from onnx_memopt.pipeline.catalogue import Entry, select_passes
from onnx_memopt.pipeline.result import Result
from onnx_memopt.pipeline.sample import observe_sizes
from onnx_memopt.pipeline.stages import Draft, Drafter, Progress, run_passes
from onnx_memopt.plan.records import read_plan
from onnx_memopt.report.remedies import describe_large_output
from onnx_memopt.report.summary import Figures, FrontierRow, FurtherSize, PlanFigures, Report
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.target.remaining import describe_obstacles
from onnx_memopt.units import MIB, format_bytes
from onnx_memopt.validate.bench import Bench, make_settings, open_bench
from onnx_memopt.validate.feed_files import FeedSource
from onnx_memopt.validate.job import Measurement
from onnx_memopt.validate.numerics import Tolerance
from onnx_memopt.validate.plan_check import check_plan
from onnx_memopt.validate.reference import Reference

_WORTH_A_NOTE_BYTES = 4 * MIB


def optimize(
    model: ModelSource,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dims: Mapping[str, int] | None = None,
    inputs: FeedSource | None = None,
    also_at: Iterable[Mapping[str, int]] = (),
    budget: int | str | None = None,
    max_slowdown: float = DEFAULT_MAX_SLOWDOWN,
    provider: str = "cpu",
    passes: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
    slice_outputs: str | Iterable[str] = (),
    drop_outputs: str | Iterable[str] = (),
    external_data: bool = False,
    map_weights: bool = False,
    runtime_ops: bool = False,
    flat: bool = False,
    verify: bool = True,
    measure: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    custom_ops: Iterable[str | os.PathLike[str]] = (),
    progress: Progress | None = None,
) -> Result:
    """Rewrite a model to need less memory, and check it on ONNX Runtime. `model` is not changed.

    Args:
        model: A path, a ModelProto, its bytes or an onnx_ir.Model.
        shapes: The shape to optimise for, by input name.
        dims: The size to optimise for, by dimension name. The rest get realistic sizes.
        inputs: Real inputs, as arrays by name or as the files that `--inputs` takes.
        also_at: Further sizes at which `max_slowdown` must hold, each as the dimensions that
            differ. For a model with a cache, the step of one token is such a size anyway.
        budget: The whole peak to stay under, in bytes or as text such as `512MiB`.
            If it is missed, the best result is returned and `report.budget_met` is false.
        max_slowdown: How many times the original's time the result may take.
        provider: `cpu`, `cuda` or `cuda:N`.
        passes: The names of the passes to run; all by default.
        skip: The names of passes to leave out.
        slice_outputs: Parts of outputs to return in place of the whole, such as `logits[:, -1:]`.
        drop_outputs: The names of outputs to leave out.
        external_data: Optimise for, and later save with, weights in a file beside the model.
        map_weights: Leave the weights in that file, where the system can drop them. The peaks
            and the budget are then of private memory alone. Implies `external_data`.
        runtime_ops: Allow ONNX Runtime's own operators in the result, for its flash attention.
        flat: Add no Scan, Loop, If or sequence, for runtimes that lack them.
        verify: Compare the outputs with the original's, at several sizes.
        measure: Measure peak and time, and keep a rewrite only if it helps.
        rtol: The error allowed as a share of an output's largest magnitude.
        atol: The error allowed on top of that. Without both, type and noise decide.
        custom_ops: Libraries of custom operators that the model needs to run.
        progress: Called with a short text as each slow step begins.

    Raises:
        InputError: The model, an input or an option cannot be used.
        ValidationError: Not even the unchanged graph gives the original's outputs.
    """
    progress = progress or (lambda text: None)
    goal, tolerance = make_goal(provider, budget, max_slowdown), Tolerance(rtol, atol)
    if map_weights and goal.device != "cpu":
        raise InputError("--map-weights is for the CPU: a GPU needs the weights in its own memory")
    goal = dataclasses.replace(goal, map_weights=map_weights, runtime_ops=runtime_ops)
    entries = select_passes(passes, skip, goal)
    rewrites = [entry for entry in entries if entry.kind != "annotate"]
    progress("Loading the model")
    subject = open_original(model, shapes, dims, inputs, progress)
    subject.wanted = read_wanted(subject.model, subject.sizes, slice_outputs, drop_outputs)
    subject.also_at = [also_at] if isinstance(also_at, Mapping) else [*also_at]
    is_huge = _weight_bytes(subject.model) > MAX_PROTO_BYTES
    external_data = external_data or map_weights or is_huge or has_external_data(subject.model)

    # Without any checks, the sample run must work on a machine that lacks the device.
    settings = make_settings(goal.provider if verify or measure else "cpu", custom_ops)
    settings = dataclasses.replace(settings, counts_mapped_apart=map_weights)
    protect(subject.model, settings.custom_ops)
    with open_bench(settings) as bench:
        reference = None
        if verify or measure:
            reference = run_original(
                subject, bench, tolerance if verify else None, measure=measure, progress=progress
            )
            subject.notes += reference.notes
        sizes = _observe(subject, bench, progress) if entries else subject.sizes
        further = subject.further_sizes()
        if reference is not None:
            further = {trial.group: further[trial.group] for trial in reference.further}
        goal = dataclasses.replace(
            goal, sizes=sizes, external_data=external_data, flat=flat, also_at=(*further.values(),)
        )
        rewrite = functools.partial(_rewrite, subject, goal, rewrites, reference, bench, progress)
        try:
            outcome = rewrite(pushes_slices=True)
        except ValidationError as error:
            if not subject.wanted.picks:
                raise
            subject.notes.append(f"outputs are computed whole and then sliced, or else {error}")
            outcome = rewrite(pushes_slices=False)
    annotations = [entry for entry in entries if entry.kind == "annotate"]
    result, races = (
        _finish(subject, goal, outcome, annotations, progress),
        outcome.attempt.further_races,
    )
    figures = (FurtherSize.of(label, each, races.get(label)) for label, each in further.items())
    return dataclasses.replace(
        result, report=dataclasses.replace(result.report, also_at=(*figures,))
    )


@dataclasses.dataclass(frozen=True)
class _Outcome:
    start: ir.Model
    """The original, with only the outputs that are wanted."""
    attempt: Attempt
    search: Search | None
    measured_before: Measurement | None = None
    too_slow: Sequence[Attempt] = ()


def _rewrite(
    subject: Original,
    goal: Goal,
    rewrites: Sequence[Entry],
    reference: Reference | None,
    bench: Bench,
    progress: Progress,
    *,
    pushes_slices: bool,
) -> _Outcome:
    start = subject.model
    if subject.wanted:
        start = narrowed(start, subject.wanted, goal.sizes, pushes=pushes_slices)
    if reference is None:
        drafter = Drafter(start, goal, rewrites, progress)
        return _Outcome(start, Attempt(drafter.draft()), drafter.search)
    trials = Trials(start, goal, rewrites, reference, bench, progress)
    best = trials.best()
    subject.notes += trials.notes + best.check.notes
    return _Outcome(start, best, trials.drafter.search, reference.measurement, trials.too_slow)


def _weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in tensors(model) if is_bulky(tensor))


def _observe(subject: Original, bench: Bench, progress: Progress) -> Sizes:
    progress("Working out shapes")
    try:
        return observe_sizes(subject.model, subject.sizes, subject.given, bench)
    except InputError as error:
        subject.notes.append(f"some lengths depend on the data, and a sample run failed: {error}")
    except Exception as error:
        subject.notes.append(f"no sample run was made, after {describe_fault(error)}")
    return subject.sizes


def _finish(
    subject: Original,
    goal: Goal,
    outcome: _Outcome,
    annotations: Sequence[Entry],
    progress: Progress,
) -> Result:
    """Plan the kept graph, and gather the report."""
    attempt, original = outcome.attempt, subject.model
    draft, measured = attempt.draft, attempt.check.measurement

    @functools.cache
    def estimate(model: ir.Model, external_data: bool) -> Estimate | None:
        return subject.estimate(model, dataclasses.replace(goal, external_data=external_data))

    progress("Estimating the peak")
    was = estimate(original, has_external_data(original))
    now = estimate(kept := draft.model if draft.changed else outcome.start, goal.external_data)
    if measured is None and draft.changed and was and now and _is_higher(now, was):
        subject.notes.append(
            f"the rewritten graph was estimated to peak higher ({format_bytes(now.peak_bytes)}), "
            "so the graph is written as it was"
        )
        draft = undone(draft, outcome.start)
        now = estimate(kept := outcome.start, goal.external_data)
    before = Figures.of(outcome.measured_before, was.peak_bytes if was else None)
    after = Figures.of(measured, now.peak_bytes if now else None)
    if race := attempt.race:
        before = dataclasses.replace(before, seconds=race.original_seconds)
        after = dataclasses.replace(after, seconds=race.original_seconds * race.ratio)
    elif draft.changed and before.seconds and after.seconds:
        subject.notes.append("the two do not run in one process, so these are cold times")
    if now and not goal.external_data and _weight_bytes(original) > _WORTH_A_NOTE_BYTES:
        mapped = estimate(kept, True) or now
        if (saving := now.peak_bytes - mapped.peak_bytes) > _WORTH_A_NOTE_BYTES and _is_higher(
            now, mapped
        ):
            subject.notes.append(
                f"--external-data would save about {format_bytes(saving)} more (estimated)"
            )
    if now and (hint := describe_large_output(now, subject.wanted)):
        subject.notes.append(hint)
    if was and not goal.runtime_ops and (hint := describe_flash_attention(outcome.start, goal)):
        subject.notes.append(hint)
    if goal.map_weights and not draft.changed:
        subject.notes.append("the graph is as it was, so the runtime copies weights as it did")
    if attempt.check.out_of_memory:
        subject.notes.append("the result does not fit in this machine's memory at that size either")
    if measured and not measured.is_own_peak:
        subject.notes.append("the driver reports only the whole device's memory, others' included")

    planned = run_passes(draft.model, goal, annotations, progress)
    has_plan = any(one.name == "buffer-share" and not one.failed for one in planned.passes)
    plan = read_plan(planned.model) if has_plan else None
    if plan is not None:
        progress("Checking the plan")
        check_plan(planned.model, plan)

    peak_bytes = after.estimated_peak_bytes if after.peak_bytes is None else after.peak_bytes
    is_within = peak_bytes is not None and peak_bytes <= (goal.budget_bytes or 0)
    report = Report(
        shapes=dict(goal.sizes.shapes),
        assumed=subject.assumed(),
        provider=goal.provider,
        before=before,
        after=after,
        comparisons=tuple(attempt.check.comparisons),
        notes=tuple(dict.fromkeys(subject.notes)),
        rewritten=draft.changed or bool(subject.wanted),
        passes=(*draft.passes, *planned.passes),
        plan=PlanFigures(plan.arena_bytes, plan.lower_bound_bytes) if plan else None,
        budget_bytes=goal.budget_bytes,
        peaks_are_private=goal.map_weights,
        budget_met=None if goal.budget_bytes is None else is_within,
    )
    if was and now:
        report = _with_trade(report, goal, draft, outcome, was, now)
    return Result(planned.model, plan, report, original, goal)


def _is_higher(one: Estimate, other: Estimate) -> bool:
    return one.peak_bytes > other.peak_bytes + peak_noise_bytes(other.peak_bytes)


def _with_trade(
    report: Report, goal: Goal, draft: Draft, outcome: _Outcome, was: Estimate, now: Estimate
) -> Report:
    search, race = outcome.search, outcome.attempt.race
    estimated_ratio = now.seconds / was.seconds if was.seconds else 1.0
    peak_bytes = report.after.peak_bytes or now.peak_bytes
    chosen = trade.chosen_row(goal, peak_bytes, race.ratio if race else estimated_ratio)
    others: list[FrontierRow] = []
    notes = report.notes
    try:
        if search:
            others += trade.other_rows(
                goal, search, draft.point or search.untouched, outcome.too_slow
            )
    except Exception as error:
        notes += (f"the frontier is not complete, after {describe_fault(error)}",)
    rows = trade.frontier_rows(chosen, report.before.peak_bytes or was.peak_bytes, others)
    return dataclasses.replace(
        report,
        notes=notes,
        obstacles=tuple(describe_obstacles(now)),
        frontier=tuple(rows),
        chosen_row=rows.index(chosen),
        remaining=tuple(trade.remaining(now, search, chosen, rows)),
        peak_parts=trade.peak_parts(now, peak_bytes),
        estimated_time_ratio=estimated_ratio,
    )
