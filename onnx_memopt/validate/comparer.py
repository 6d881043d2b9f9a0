"""Decides whether outputs match the original's, with further runs where they are in doubt."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.analysis.wanted import Wanted
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.editing import working_copy
from onnx_memopt.validate.bench import Bench
from onnx_memopt.validate.feeds import shapes_of
from onnx_memopt.validate.job import Settings, Trial, fetch
from onnx_memopt.validate.numerics import (
    NOISE_FACTOR,
    Band,
    Comparison,
    Difference,
    Tolerance,
    differences,
)
from onnx_memopt.validate.ties import are_tied, scores_behind, shaken
from onnx_memopt.validate.variants import in_float64, nudged, part_of, with_nudged_weights

LARGE = "large"
"""The group of the trial whose values are near the limit of float16."""

Outputs = Mapping[str, Any]
Noise = dict[str, tuple[Band, ...]]

_LEAST_SECONDS, _MOST_RUNS = 10, 3
"""A further run may take these seconds plus so many of the original's, loading included."""


@dataclasses.dataclass
class TrialResult:
    """The outcome on one trial."""

    comparison: Comparison | None = None
    """None if the trial does not count."""
    problem: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Comparer:
    """Holds the original's outputs on each trial, and compares another model's with them."""

    bench: Bench
    model: ir.Model
    tolerance: Tolerance
    wanted: Wanted
    output_files: Mapping[Trial, Path]
    run_seconds: float
    """What it took to load the original and run its first trial."""
    make_room: Callable[[], bool]
    """Frees memory after a run lacked it, and says whether there was any to free."""
    progress: Callable[[str], None]
    settings: Settings
    """Those with which the original runs."""

    def __post_init__(self) -> None:
        self._noise = functools.cache(self._measure_noise)
        self._true_outputs = functools.lru_cache(1)(self._run_in_float64)

    def compare(self, trial: Trial, got: Outputs) -> TrialResult:
        wanted, tolerance = fetch(self.output_files[trial]), self.tolerance
        found = differences(wanted, got)
        noise: Noise = dict.fromkeys(found, ())
        failing = {name for name, each in found.items() if not each.passes(tolerance)}
        labels = {name for name in failing if found[name].changed_labels}
        notes = [
            f"output {name!r} has no finite value on these inputs, so it shows little"
            for name, each in found.items()
            if trial.group == "target" and not each.has_finite_values
        ]
        if tolerance.is_automatic and not any(each.unlike for each in found.values()):
            # On a small feed, noise may flip no quantiser by chance, so the largest counts too.
            for source in dict.fromkeys([trial, next(iter(self.output_files))]):
                if failing - labels:
                    noise = {n: noise[n] + self._noise(source).get(n, ()) for n in found}
                    failing = {n for n in failing if not found[n].passes(tolerance, noise[n])}
            floats = failing - labels
            if (
                trial.group == LARGE
                and floats
                and all(_is_within_noise(found[n], noise[n]) for n in floats)
            ):
                return TrialResult()
            for name in self._nearer_to_float64(trial, wanted, got, floats):
                failing.remove(name)
                notes.append(
                    f"output {name!r} differs beyond the tolerance, but is no further than the "
                    "original's from a run in float64"
                )
        tied = 0
        if failing == labels != set() and self._are_tied(
            trial, wanted, {n: got[n] for n in labels}
        ):
            tied, failing = sum(found[name].changed_labels for name in labels), set()
            found |= dict.fromkeys(labels, Difference())

        name = max(sorted(failing) or found, key=lambda name: found[name].relative)
        band = found[name].worst_band(tolerance, noise[name])
        allowed = band.allowed(tolerance, noise[name]) / (band.scale or 1)
        error = found[name].relative if found[name].unlike else band.relative
        problem = _describe(name, found[name], band, allowed, trial) if failing else None
        return TrialResult(Comparison(trial.sizes, name, error, allowed, tied), problem, notes)

    def _measure_noise(self, trial: Trial) -> Noise:
        self.progress("Measuring the original's own rounding noise")
        return self._noise_of(self.model, trial, fetch(self.output_files[trial]), self.wanted)

    def _noise_of(self, model: ir.Model, trial: Trial, outputs: Outputs, wanted: Wanted) -> Noise:
        """How far `model` moves from `outputs` when inputs and weights are one rounding off.

        It also runs in the plain layout, whose kernels add up in another order. Fusions stay.
        """
        import onnxruntime as ort

        level = {"graph_optimization_level": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED}
        feed = {name: nudged(content) for name, content in fetch(trial.feed_file).items()}
        with self._running(
            with_nudged_weights(model), dataclasses.replace(self.settings, options=level)
        ) as run:
            moved = run(feed)
        found = differences(outputs, wanted.of(moved)) if moved else {}
        return {name: each.bands for name, each in found.items()}

    def _nearer_to_float64(
        self, trial: Trial, wanted: Outputs, got: Outputs, names: set[str]
    ) -> list[str]:
        """The outputs in which `got` is nowhere further from a float64 run than `wanted` is."""
        if not names or not (true := self._true_outputs(trial)):
            return []
        true = {name: true[name] for name in sorted(names)}
        before, after = differences(true, wanted), differences(true, got)
        return [
            name
            for name in true
            if not (before[name].unlike or after[name].unlike)
            and all(
                new.error <= max(old.error, new.allowed(self.tolerance))
                for old, new in zip(before[name].bands, after[name].bands, strict=True)
            )
        ]

    def _run_in_float64(self, trial: Trial) -> Outputs | None:
        import onnxruntime as ort

        feed = fetch(trial.feed_file)
        model = None
        with contextlib.suppress(Exception):  # A graph that cannot be analysed gets no excuse.
            model = in_float64(self.model, Sizes(shapes_of(feed)))
        if model is None:
            return None
        self.progress("Running the original in float64")
        # Fusions would lead to kernels that lack the type, and folding would copy every weight.
        options = {"graph_optimization_level": ort.GraphOptimizationLevel.ORT_DISABLE_ALL}
        settings = Settings(
            "cpu", self.settings.custom_ops, options, in_pieces=self.settings.in_pieces
        )
        with self._running(model, settings) as run:
            outputs = run(feed)
        return outputs and self.wanted.of(outputs)

    def _are_tied(self, trial: Trial, wanted: Outputs, got: Outputs) -> bool:
        """Whether the original gives the labels of `got` when its scores move by their noise."""
        feed, model = fetch(trial.feed_file), working_copy(self.model, inlined=True)
        names = None
        with contextlib.suppress(Exception):
            names = scores_behind(model, infer_shapes(model, Sizes(shapes_of(feed))), got)
        if not names:
            return False
        self.progress("Looking for ties among the original's scores")
        with self._running(head := part_of(model, names)) as run:
            scores = run(feed)
        if not scores or not all(isinstance(each, np.ndarray) for each in scores.values()):
            return False
        noise = self._noise_of(head, trial, scores, Wanted())
        with self._running(part_of(model, got, names)) as run:
            draws = itertools.takewhile(bool, (run(feed | draw) for draw in shaken(scores, noise)))
            return are_tied(wanted, got, (self.wanted.of(draw or {}) for draw in draws))

    @contextlib.contextmanager
    def _running(
        self, model: ir.Model, settings: Settings | None = None
    ) -> Iterator[Callable[[dict[str, Any]], Outputs | None]]:
        """A function that runs `model`. It gives None if that fails, or once the time is up."""
        model_file, outputs_file = self.bench.stage_model(model), self.bench.new_file("outputs")
        child = self.bench.child(model_file, settings or self.settings)
        deadline = time.monotonic() + _LEAST_SECONDS + _MOST_RUNS * self.run_seconds

        def run(feed: dict[str, Any]) -> Outputs | None:
            trial = self.bench.stage_feed(feed)
            failure = child.run(trial, outputs_file, timeout=deadline - time.monotonic())
            trial.feed_file.unlink()
            if failure and failure.kind == "memory" and self.make_room():
                return run(feed)
            return None if failure else fetch(outputs_file)

        try:
            yield run
        finally:
            child.close()
            self.bench.discard_model(model_file)
            outputs_file.unlink(missing_ok=True)


def _is_within_noise(difference: Difference, noise: tuple[Band, ...]) -> bool:
    """Whether one rounding moves the output as far as this difference, as large inputs can."""
    moved = max((band.error for band in noise), default=0)
    return all(band.error <= NOISE_FACTOR * moved for band in difference.bands)


def _describe(name: str, difference: Difference, band: Band, allowed: float, trial: Trial) -> str:
    if difference.unlike:
        return f"output {name!r} {difference.unlike} at {trial.sizes}"
    if count := difference.changed_labels:
        return (
            f"output {name!r} differs in {count:,} of its values at {trial.sizes}, beyond any tie"
        )
    return (
        f"output {name!r} differs by {band.error:.2g} at {trial.sizes}, which is "
        f"{band.relative:.2g} of its scale ({allowed:.2g} is allowed)"
    )
