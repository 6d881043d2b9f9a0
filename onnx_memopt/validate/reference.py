"""The original model's outputs, peak and time, against which any other model is checked."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.wanted import Wanted
from onnx_memopt.errors import InputError
from onnx_memopt.modelio.walk import tensors
from onnx_memopt.validate.bench import Bench
from onnx_memopt.validate.child import Runs, run_model
from onnx_memopt.validate.feed_files import Feed
from onnx_memopt.validate.feeds import amplified, other_feed, resize_feed
from onnx_memopt.validate.job import LOAD, Failure, Measurement, Trial, fetch, store
from onnx_memopt.validate.numerics import (
    NOISE_FACTOR,
    Comparison,
    Difference,
    Tolerance,
    differences,
)
from onnx_memopt.validate.other_sizes import other_shapes, smaller_shapes
from onnx_memopt.validate.seeding import random_nodes

_LARGE = "large"
_LARGE_PEAKS = (4096, 512, 64)
"""Tried in turn on a float16 model, in which a square overflows from 256 up."""
_AMPLE_ELEMENTS = 1024


class RefusedFeedError(InputError):
    """The original loads, but does not run on the feed."""


@dataclass
class Check:
    """How a model did beside the original."""

    measurement: Measurement | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    problem: str | None = None
    """The first mismatch, or why the model did not run where the original does."""
    failed_trial: Trial | None = None
    out_of_memory: bool = False
    """It does not fit at the target size, and neither does the original."""
    notes: list[str] = field(default_factory=list)
    race: Any = None
    further_races: Any = field(default_factory=dict)


class Reference:
    """Runs the original once, on the target feed and on feeds of other sizes."""

    def __init__(
        self,
        bench: Bench,
        model: ir.Model,
        model_file: Path,
        feed: Feed,
        *,
        tolerance: Tolerance | None,
        measure: bool,
        wanted: Wanted | None = None,
        further: Mapping[str, Feed] | None = None,
        too_large: Callable[[Feed], bool] = lambda feed: False,
        progress: Callable[[str], None] = lambda text: None,
    ) -> None:
        """Without a `tolerance` no outputs are compared. `too_large` spares hopeless runs.

        Another model is held to only the `wanted` parts of the outputs. It is also compared on
        the `further` feeds, which come by their descriptions.
        """
        self.wanted = wanted or Wanted()
        self._bench, self._model, self.model_file = bench, model, model_file
        self._tolerance, self._measure, self._progress = tolerance, measure, progress
        self._is_random = bool(random_nodes(model))
        self._noise: dict[tuple[Trial, bool], dict[str, float]] = {}
        self.notes: list[str] = []
        self.target = bench.stage_feed(feed)
        self.further = [bench.stage_feed(each, label) for label, each in (further or {}).items()]
        """Those on which the original runs. The group of each is its description."""
        self.measurement: Measurement | None = None
        self.outputs: dict[Trial, Path] = {}

        failure = self._try(feed, self.target, too_large)
        self.fits = failure is None
        if failure is not None:
            note = f"the original does not fit at {self.target.sizes} ({failure.message})"
            if tolerance is not None:
                self._shrink_until_it_fits(feed, too_large)
                note += f", so outputs were compared at up to {next(iter(self.outputs)).sizes}"
            self.notes.append(note)

    def _shrink_until_it_fits(self, feed: Feed, too_large: Callable[[Feed], bool]) -> None:
        while shapes := smaller_shapes(self._model, _shapes_of(feed)):
            feed = resize_feed(self._model, feed, shapes)
            with contextlib.suppress(RefusedFeedError):
                if self._try(feed, self._bench.stage_feed(feed), too_large) is None:
                    return
        raise InputError(
            "the original runs out of memory at every size that it takes, so there is nothing to "
            "compare with; give --no-verify"
        )

    def _try(self, feed: Feed, first: Trial, too_large: Callable[[Feed], bool]) -> Failure | None:
        """Run the original on `feed` and the other sizes; return why not, if memory ran out."""
        if too_large(feed):
            return Failure("memory", "its estimated peak is far above the free memory")
        trials = [first, *self.further]
        if self._tolerance is not None:
            for group, shapes in other_shapes(self._model, _shapes_of(feed)):
                trials.append(self._bench.stage_feed(other_feed(self._model, feed, shapes), group))
        self._progress(f"Running the original at {first.sizes}")
        runs = self._run(self.model_file, trials, measure=self._measure and first == self.target)
        self._narrow(runs)
        failure = runs.first_failure
        if failure is None:
            self.measurement = runs.measurement
            self.outputs = {trials[index]: path for index, path in runs.output_files.items()}
            for index, trial in enumerate(self.further, 1):
                if refusal := runs.failures.get(index):
                    self.notes.append(
                        f"the original does not run at {trial.group}: {refusal.message}"
                    )
            self.further = [trial for trial in self.further if trial in self.outputs]
            if len(trials) > 1 and len(self.outputs) == 1:
                self.notes.append("the original refused every other size that was tried")
            if self._tolerance is not None and _has_float16(self._model):
                self._try_large_values()
        elif LOAD in runs.failures:
            hint = " (--custom-ops loads a library)" if "registered" in failure.message else ""
            raise InputError(f"ONNX Runtime cannot load the model: {failure.message}{hint}")
        elif failure.kind != "memory":
            raise RefusedFeedError(
                f"ONNX Runtime cannot run the model at {first.sizes}: {failure.message}"
            )
        return failure

    def _try_large_values(self) -> None:
        """Add a trial of the largest values on which the original stays finite, at a small size."""
        by_size = sorted(self.outputs, key=lambda trial: trial.feed_file.stat().st_size)
        for small in by_size:
            feed = fetch(small.feed_file)
            if sum(getattr(content, "size", 0) for content in feed.values()) >= _AMPLE_ELEMENTS:
                break
        for peak in _LARGE_PEAKS:
            if (louder := amplified(feed, peak)) is None:
                return
            trial = self._bench.stage_feed(louder, _LARGE)
            trial = dataclasses.replace(trial, sizes=f"{small.sizes} with values up to {peak}")
            runs = self._narrow(self._run(self.model_file, [trial], measure=False))
            if runs.output_files and all(map(_is_finite, runs.outputs(0).values())):
                self.outputs[trial] = runs.output_files[0]
                return

    def _narrow(self, runs: Runs) -> Runs:
        """Keep what is wanted of the original's outputs. A size that lacks it is not compared."""
        for index in [*runs.output_files] if self.wanted and self._tolerance else ():
            try:
                store(runs.output_files[index], self.wanted.of(runs.outputs(index)))
            except IndexError as error:
                del runs.output_files[index]
                runs.failures[index] = Failure("error", f"the slice does not fit: {error}")
        return runs

    def _run(self, model_file: Path, trials: list[Trial], *, measure: bool) -> Runs:
        return run_model(
            model_file,
            trials,
            self._bench.settings,
            self._bench.folder,
            measure=measure,
            keep="nothing" if self._tolerance is None else "values",
            reload=self._is_random,
        )

    def check(self, model_file: Path, only: Trial | None = None, *, measure: bool = True) -> Check:
        """Compare another model on every feed, and measure it; with `only`, just on that feed."""
        check = Check()
        trials = [only] if only else list(self.outputs)
        measure = measure and self._measure and only is None
        if measure and not self.fits:
            runs = run_model(
                model_file,
                [self.target],
                self._bench.settings,
                self._bench.folder,
                measure=True,
                keep="nothing",
            )
            check.measurement, measure, failure = runs.measurement, False, runs.first_failure
            check.out_of_memory = failure is not None and failure.kind == "memory"
            if failure and not check.out_of_memory:
                check.problem = f"it does not run at {self.target.sizes}: {failure.message}"
                return check
        runs = self._run(model_file, trials, measure=measure)
        check.measurement = check.measurement or runs.measurement
        for index, trial in enumerate(trials):
            if LOAD in runs.failures:
                check.problem = f"it does not load: {runs.failures[LOAD].message}"
            elif index in runs.failures:
                check.problem = f"it does not run at {trial.sizes}: {runs.failures[index].message}"
            elif self._tolerance is not None:
                check.problem = self._compare(trial, runs.outputs(index), self._tolerance, check)
                runs.output_files[index].unlink()
            if check.problem:
                check.failed_trial = trial
                break
        return check

    def _compare(self, trial: Trial, got: Any, tolerance: Tolerance, check: Check) -> str | None:
        found = differences(fetch(self.outputs[trial]), got)
        noise: dict[str, float] = {}
        if tolerance.is_automatic and any(
            not (d.unlike or d.passes(tolerance)) for d in found.values()
        ):
            noise = self._own_noise(trial, optimised=False)
        failing = {n: d for n, d in found.items() if not d.passes(tolerance, noise.get(n, 0))}
        if failing and trial.group == _LARGE and self._is_chaotic(trial, failing):
            return None

        def severity(name: str) -> tuple[bool, float]:
            return name in failing, found[name].relative

        name = max(found, key=severity)
        worst = found[name]
        allowed = worst.allowed(tolerance, noise.get(name, 0)) / (worst.magnitude or 1)
        check.comparisons.append(Comparison(trial.sizes, name, worst.relative, allowed))
        if trial.group == "target":
            check.notes += [
                f"output {output!r} has no finite value on these inputs, so it shows little"
                for output, difference in found.items()
                if not difference.has_finite_values
            ]
        return _describe(name, worst, allowed, trial) if failing else None

    def _is_chaotic(self, trial: Trial, failing: dict[str, Difference]) -> bool:
        """Large values saturate a model, until one rounding moves it as far as the other did."""
        if any(difference.unlike for difference in failing.values()):
            return False
        noise = self._own_noise(trial, optimised=True)
        return all(d.absolute <= NOISE_FACTOR * noise.get(name, 0) for name, d in failing.items())

    def _own_noise(self, trial: Trial, *, optimised: bool) -> dict[str, float]:
        """How far the original moves from itself on inputs that are one rounding off."""
        if (key := (trial, optimised)) not in self._noise:
            import onnxruntime as ort

            self._progress("Measuring the original's own rounding noise")
            level = {"graph_optimization_level": ort.GraphOptimizationLevel.ORT_DISABLE_ALL}
            settings = dataclasses.replace(self._bench.settings, options={} if optimised else level)
            nudged = {name: _nudge(content) for name, content in fetch(trial.feed_file).items()}
            trials = [self._bench.stage_feed(nudged)]
            runs = self._narrow(run_model(self.model_file, trials, settings, self._bench.folder))
            found = (
                differences(fetch(self.outputs[trial]), runs.outputs(0))
                if runs.output_files
                else {}
            )
            self._noise[key] = {name: d.absolute for name, d in found.items() if not d.unlike}
        return self._noise[key]


def _shapes_of(feed: Feed) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feed.items() if isinstance(array, np.ndarray)}


def _has_float16(model: ir.Model) -> bool:
    types = [each.dtype for each in model.graph.inputs] + [each.dtype for each in tensors(model)]
    return ir.DataType.FLOAT16 in types


def _is_finite(output: Any) -> bool:
    is_float = isinstance(output, np.ndarray) and output.dtype.kind == "f"
    return not is_float or bool(np.isfinite(output).all())


def _nudge(content: Any) -> Any:
    """Move measured-looking floats by their last bit. Whole numbers are masks, ids or switches."""
    if not isinstance(content, np.ndarray) or content.dtype.kind != "f" or content.size < 16:
        return content
    is_moved = (np.random.default_rng(0).random(content.shape) < 0.5) & (
        content != np.round(content)
    )
    return np.where(is_moved, np.nextafter(content, content.dtype.type(0)), content)


def _describe(name: str, difference: Difference, allowed: float, trial: Trial) -> str:
    if difference.unlike:
        return f"output {name!r} {difference.unlike} at {trial.sizes}"
    return (
        f"output {name!r} differs by {difference.absolute:.2g} at {trial.sizes}, which is "
        f"{difference.relative:.2g} of its largest value ({allowed:.2g} is allowed)"
    )
