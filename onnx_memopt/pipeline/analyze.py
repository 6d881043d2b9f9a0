"""Where a model's memory goes, what fits a budget, and which runtime options help."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.goal import Goal
from onnx_memopt.modelio import has_external_data
from onnx_memopt.modelio.atomic import write_text
from onnx_memopt.passes.half_weights.exact import exact_bytes
from onnx_memopt.pipeline.baseline import Original, observe_sizes, run_original
from onnx_memopt.pipeline.catalogue import select_passes
from onnx_memopt.pipeline.collector import rare_collections
from onnx_memopt.pipeline.compiler import Compiled, Compiler
from onnx_memopt.pipeline.result import Result
from onnx_memopt.progress import Progress
from onnx_memopt.report.analysis import Analysis
from onnx_memopt.report.findings import estimate_model
from onnx_memopt.report.html import Page, render
from onnx_memopt.report.summary import Figures
from onnx_memopt.report.tables import DimensionFit
from onnx_memopt.target.remaining import describe_obstacles
from onnx_memopt.target.scaling import dimensions, growth, largest_fit, resized
from onnx_memopt.validate.advice import Advice, advise
from onnx_memopt.validate.bench import Bench, make_settings, open_bench
from onnx_memopt.validate.feed_files import FeedSource, read_feed
from onnx_memopt.validate.feeds import make_feed
from onnx_memopt.validate.job import Measurement, Settings, Trial

_MOST_DIMENSIONS = 8


def analyze(
    original: Original,
    goal: Goal,
    settings: Settings | None,
    *,
    with_advice: bool,
    with_result: bool,
    progress: Progress,
) -> Analysis:
    """Where the memory goes. It runs the model only with `settings`, and optimises on request."""
    measured, advice = None, None
    if settings is not None:
        with open_bench(replace(settings, times_warm_runs=True)) as bench:
            reference = run_original(original, bench, None, measure=True, progress=progress)
            original.notes += reference.notes
            measured = reference.measurement
            original.sizes = observe_sizes(original.model, original.sizes, original.given, bench)
            if with_advice and measured and original.path:
                advice = _advise_on(
                    original.model, original.path, bench, reference.target, measured, goal, progress
                )

    progress("Estimating")
    model, further = original.model, original.further_sizes()
    goal = replace(
        goal, sizes=original.sizes, also_at=(*further.values(),), small=original.small_size()
    )
    before = estimate_model(model, replace(goal, external_data=False))
    varied = dimensions(model, goal.sizes)
    if len(varied) > _MOST_DIMENSIONS:
        original.notes.append(f"only {_MOST_DIMENSIONS} of {len(varied)} dimensions are varied")
        del varied[_MOST_DIMENSIONS:]
    analysis = Analysis(
        before,
        original.assumed(),
        original.stated,
        [growth(model, before.goal, dimension) for dimension in varied],
        Figures.of(measured),
        goal.budget_bytes,
        original.notes,
        advice,
        exact_bytes(model),
    )
    if not with_result:
        return analysis

    # A budget would stop the search at this size's needs, and the question is how far it can go.
    leanest = replace(
        goal, budget_bytes=None, external_data=goal.external_data or has_external_data(model)
    )
    compiled = _optimised(model, leanest, progress)
    original.notes += [f"{one.name} was {one.notes[0]}" for one in compiled.passes if one.failed]
    fits = []
    if budget := goal.budget_bytes:
        for dimension in varied:
            progress(f"Looking for the largest {dimension.label}")
            fit = largest_fit(model, before.goal, dimension, budget)
            result = compiled.model
            if fit.size and fit.size >= dimension.size and not fit.is_limit:
                # Inputs that fit already may be too small to be worth a rewrite.
                size = min(2 * fit.size, dimension.limit or 2 * fit.size)
                larger = replace(leanest, sizes=resized(model, goal.sizes, dimension, size))
                result = _optimised(model, larger, progress).model
            optimised = largest_fit(result, leanest, dimension, budget)
            fits.append(DimensionFit(dimension.label, fit, optimised))
    after = estimate_model(compiled.model, leanest)
    obstacles = describe_obstacles(after.estimate)
    return replace(analysis, after=after, fits=fits, passes=compiled.passes, obstacles=obstacles)


@rare_collections()
def _optimised(model: ir.Model, goal: Goal, progress: Progress) -> Compiled:
    compiler = Compiler(model, model, goal, select_passes(None, (), goal), progress)
    return compiler.annotated(compiler.compile())


def advise_on_result(
    result: Result,
    model_file: Path,
    inputs: FeedSource,
    custom_ops: Iterable[str],
    progress: Progress,
) -> Advice | None:
    """Measure runtime options on a saved result; None if it does not run at its sizes."""
    model, goal = result.model, result._goal
    feed = make_feed(model, goal.sizes, read_feed(model, inputs) if inputs else {})
    with open_bench(make_settings(goal.provider, custom_ops, goal.concurrency)) as bench:
        progress("Measuring the default options")
        default = bench.measure(model_file, trial := bench.stage_feed(feed))
        if default is None:
            return None
        return _advise_on(model, model_file, bench, trial, default, goal, progress)


def write_page(path: str, result: Result, model_name: str, advice: Advice | None) -> None:
    before = estimate_model(result._original, replace(result._goal, external_data=False))
    after = estimate_model(result.model, result._goal)
    write_text(path, render(Page(model_name, before, after, result.report, (), advice)))


def _advise_on(
    model: ir.Model,
    model_file: Path,
    bench: Bench,
    trial: Trial,
    default: Measurement,
    goal: Goal,
    progress: Progress,
) -> Advice:
    """Measure runtime options on a saved model, whose figures without them are `default`."""

    def measure(option: str, settings: Settings) -> Measurement | None:
        progress(f"Measuring {option}")
        return bench.measure(model_file, trial, settings)

    return advise(
        measure,
        bench.settings,
        default,
        operators={node.op_type for node in model.graph.all_nodes()},
        max_slowdown=goal.max_slowdown,
        model_file=str(model_file),
    )
