"""Compares any two models: outputs, peak and time."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.analysis.interface import required_inputs
from onnx_memopt.analysis.sizes import describe_inputs
from onnx_memopt.errors import InputError
from onnx_memopt.modelio import load_model
from onnx_memopt.pipeline.baseline import Original, run_original
from onnx_memopt.progress import Progress
from onnx_memopt.report.summary import Figures, FurtherSize, Report
from onnx_memopt.validate.bench import open_bench
from onnx_memopt.validate.job import Settings
from onnx_memopt.validate.numerics import Tolerance
from onnx_memopt.validate.variants import number_draws, random_nodes


def compare_models(
    original: Original,
    other_file: Path,
    settings: Settings,
    tolerance: Tolerance,
    *,
    measure: bool,
    progress: Progress,
) -> tuple[Report, str | None]:
    """The figures of both, and how the other model differs from the original, if it does."""
    other = load_model(other_file)
    if _input_names(other) != _input_names(original.model):
        raise InputError(
            f"the models take different inputs: {describe_inputs(original.model)} "
            f"against {describe_inputs(other)}"
        )
    number_draws(other, like=original.model)
    with open_bench(settings) as bench:
        reference = run_original(original, bench, tolerance, measure=measure, progress=progress)
        progress("Running the second model")
        other_file = bench.stage_model(other) if random_nodes(other) else other_file
        check = reference.check(other_file)
    if not (check.comparisons or check.problem):
        causes = [*reference.notes, *["the second model does not fit"] * check.out_of_memory]
        raise InputError(f"no outputs could be compared: {'; '.join(causes)}")
    before, after = Figures.of(reference.measurement), Figures.of(check.measurement)
    if race := check.race:
        before = replace(before, seconds=race.original_seconds)
        after = replace(after, seconds=race.original_seconds * race.ratio)
    elif before.seconds and after.seconds:
        check.notes.append("the two were not timed by turns, so these are cold times")
    sizes, small = original.further_sizes(), original.small_size()
    further = [FurtherSize.of(label, sizes[label], r) for label, r in check.further_races.items()]
    report = Report(
        shapes=dict(original.sizes.shapes),
        assumed=original.assumed(),
        stated=original.stated,
        provider=settings.provider,
        before=before,
        after=after,
        comparisons=tuple(check.comparisons),
        notes=(*original.notes, *reference.notes, *check.notes),
        also_at=tuple(further),
        small=FurtherSize.of(None, small, check.small_race) if small else None,
        concurrency=settings.concurrency,
    )
    return report, check.problem


def _input_names(model: ir.Model) -> set[str | None]:
    return {value.name for value in required_inputs(model)}
