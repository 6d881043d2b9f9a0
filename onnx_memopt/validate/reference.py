"""The original model's outputs, peak and time, against which any other model is checked."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_memopt.analysis.wanted import Wanted
from onnx_memopt.errors import InputError
from onnx_memopt.modelio.walk import tensors
from onnx_memopt.target.estimate import Estimate
from onnx_memopt.validate.bench import Bench
from onnx_memopt.validate.child import Child, available_bytes
from onnx_memopt.validate.comparer import LARGE, Comparer
from onnx_memopt.validate.feed_files import Feed
from onnx_memopt.validate.feeds import (
    amplified,
    normalised_pictures,
    other_feed,
    resize_feed,
    shapes_of,
)
from onnx_memopt.validate.job import Failure, Measurement, Settings, Timing, Trial, fetch, store
from onnx_memopt.validate.numerics import Comparison, Tolerance
from onnx_memopt.validate.other_sizes import other_shapes, smaller_shapes
from onnx_memopt.validate.race import Race, run_race
from onnx_memopt.validate.variants import random_nodes

_LARGE_PEAKS = (4096, 512, 64)
"""Tried in turn on a float16 model, in which a square overflows from 256 up."""
_AMPLE_ELEMENTS = 1024
_FAINT = 1e-3
"""An output that stays below this shows little. PP-OCR's detector stays under 1e-5 on noise from
0 to 1, where rounding is 7% of its output, and reaches 0.04 on normalised noise."""
_HOPELESS_RATIO = 2
"""An estimate this many times the free memory is believed without a run."""
_COSTLY_SECONDS = 1.0
"""From this estimated time of a run up, the other sizes are made smaller."""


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
    race: Race | None = None
    """At the target size; None unless both models were measured there, and their outputs match."""
    further_races: dict[str, Race] = field(default_factory=dict)
    """At the further sizes, by their descriptions."""
    small_race: Race | None = None


class Reference:
    """The original's runs on the target feed and on feeds of other sizes.

    Its child stays loaded while there is room, so the runs that gave the peak also warm the race.
    """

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
        small: Feed | None = None,
        estimate: Callable[[Feed], Estimate | None] = lambda feed: None,
        progress: Callable[[str], None] = lambda text: None,
    ) -> None:
        """Without a `tolerance` no outputs are compared. `estimate` spares costly runs.

        Another model is held to only the `wanted` parts of the outputs. It is also compared on
        the `further` feeds, which come by their descriptions, and on that of a `small` call.
        """
        self.wanted = wanted or Wanted()
        self._bench, self._model, self.model_file = bench, model, model_file
        self._tolerance, self._measure, self._progress = tolerance, measure, progress
        self._is_random = bool(random_nodes(model))
        self._estimate, self._settings = estimate, bench.settings
        self._child = bench.child(model_file, is_random=self._is_random)
        self._timed_alone: dict[Trial, list[Timing]] | None = None
        """The original's runs, once its child has had to make room."""
        self._comparer: Comparer | None = None
        self.notes: list[str] = []
        self.target = bench.stage_feed(feed)
        self.further = [bench.stage_feed(each, label) for label, each in (further or {}).items()]
        """Those on which the original runs. The group of each is its description."""
        self._small = [bench.stage_feed(small, "small call")] if small else []
        self.measurement: Measurement | None = None
        self.outputs: dict[Trial, Path] = {}

        failure = self._try(feed, self.target)
        self.fits = failure is None
        if failure is not None:
            note = f"the original does not fit at {self.target.sizes} ({failure.message})"
            self.notes.append(note + ("" if tolerance is None else self._make_it_fit(feed)))

    def _make_it_fit(self, feed: Feed) -> str:
        """Run the original at a smaller size, or else in pieces. Returns the end of the note."""
        smaller = feed
        while shapes := smaller_shapes(self._model, shapes_of(smaller)):
            smaller = resize_feed(self._model, smaller, shapes)
            with contextlib.suppress(RefusedFeedError):
                if self._try(smaller, trial := self._bench.stage_feed(smaller)) is None:
                    return f", so outputs were compared at up to {trial.sizes}"
        self._settings = Settings(custom_ops=self._settings.custom_ops, in_pieces=True)
        self._child = self._bench.child(self.model_file, self._settings, is_random=self._is_random)
        if (failure := self._try(feed, self.target)) is None:
            return ", so its outputs come from a run in pieces, with its tensors on disk"
        return f", nor in pieces ({failure.message})"

    def _try(self, feed: Feed, first: Trial) -> Failure | None:
        """Run the original on `feed` and the other sizes; return why not, if memory ran out."""
        is_stock = not self._settings.in_pieces
        estimate = self._estimate(feed)
        if is_stock and estimate and estimate.peak_bytes > _HOPELESS_RATIO * available_bytes():
            return Failure("memory", "its estimated peak is far above the free memory")
        self._progress(f"Running the original at {first.sizes}{'' if is_stock else ' in pieces'}")
        start = time.monotonic()
        measure = is_stock and self._measure and first == self.target
        if failure := self._record(first, measure=measure):
            self._child.close()
            if is_stock:
                _raise_unless_memory(failure, first)
            return failure
        seconds, self.measurement = time.monotonic() - start, self._child.measurement
        for trial in self.further:
            if refusal := self._record(trial):
                self.notes.append(f"the original does not run at {trial.group}: {refusal.message}")
        self.further = [trial for trial in self.further if trial in self.outputs]
        if self._tolerance is not None:
            self._try_other_sizes(feed, bool(estimate and estimate.seconds > _COSTLY_SECONDS))
        self._small = [trial for trial in self._small if self._record(trial) is None]
        if self._tolerance is not None:
            if _has_float16(self._model):
                self._try_large_values()
            self._comparer = Comparer(
                self._bench,
                self._model,
                self._tolerance,
                self.wanted,
                self.outputs,
                seconds,
                self._make_room,
                self._progress,
                self._settings,
            )
        if not (self.measurement and self._child.leaves_room_for_another()):
            self._make_room()
        return None

    def _record(self, trial: Trial, *, measure: bool = False) -> Failure | None:
        """Run the original, and keep what is wanted of its outputs."""
        file = self._bench.new_file("outputs")
        if failure := self._child.run(trial, file if self._tolerance else None, measure=measure):
            return failure
        if self.wanted and self._tolerance:
            try:
                store(file, self.wanted.of(fetch(file)))
            except IndexError as error:
                return Failure("error", f"the slice does not fit: {error}")
        self.outputs[trial] = file
        return None

    def _try_other_sizes(self, feed: Feed, is_costly: bool) -> None:
        """Add a trial for each group of sizes: the first that the original takes."""
        (first, first_file), *_ = self.outputs.items()
        pictures = normalised_pictures(self._model, feed)
        if is_faint := bool(pictures) and any(map(_is_faint, fetch(first_file).values())):
            feed = feed | pictures
        is_settled: dict[str, bool] = {}
        for group, shapes in other_shapes(self._model, shapes_of(feed), is_costly=is_costly):
            if not is_settled.get(group):
                trial = self._bench.stage_feed(other_feed(self._model, feed, shapes), group)
                is_settled[group] = self._record(trial) is None
        if is_settled and len(self.outputs) == 1:
            self.notes.append("the original refused every other size that was tried")
        if is_faint and not is_settled.get("ragged"):
            trial = self._bench.stage_feed(feed, "normalised")
            self._record(dataclasses.replace(trial, sizes=f"{first.sizes} normalised"))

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
            trial = self._bench.stage_feed(louder, LARGE)
            trial = dataclasses.replace(trial, sizes=f"{small.sizes} with values up to {peak}")
            if self._record(trial) is None:
                if all(map(_is_finite, fetch(self.outputs[trial]).values())):
                    return
                del self.outputs[trial]

    def _make_room(self) -> bool:
        """Time the original alone and end its child; False if that was done before."""
        if self._timed_alone is not None:
            return False
        self._timed_alone = {}
        with contextlib.closing(self._child) as child, contextlib.suppress(ChildProcessError):
            for trial in [self.target, *self.further, *self._small] if self.measurement else ():
                self._timed_alone[trial] = [*child.warm_up(trial), child.time(trial)]
        return True

    def check(
        self,
        model_file: Path,
        only: Sequence[Trial] | None = None,
        *,
        measure: bool = True,
        limit: float | None = None,
    ) -> Check:
        """Compare another model on every feed, and measure and time it; with `only`, just compare.

        A time that seems to be over `limit` times the original's is confirmed by further runs.
        """
        check = Check()
        measure = measure and self._measure and only is None
        with contextlib.closing(self._bench.child(model_file, is_random=self._is_random)) as child:
            if measure and not self.fits and (failure := child.run(self.target, measure=True)):
                check.out_of_memory = failure.kind == "memory"
                if not check.out_of_memory:
                    check.problem = _describe(failure, self.target)
                    return check
            for trial in self.outputs if only is None else only:
                is_measured = measure and self.fits and trial == self.target
                self._check_trial(child, trial, check, measure=is_measured)
                check.measurement = child.measurement
                if check.problem:
                    check.failed_trial = trial
                    return check
            check.measurement = child.measurement
            if self.measurement and check.measurement:
                self._progress("Timing both by turns")
                races = {t: self._race(child, t, limit) for t in (self.target, *self.further)}
                check.race = races.pop(self.target)
                check.further_races = {t.group: race for t, race in races.items() if race}
                check.small_race = next((self._race(child, t, None) for t in self._small), None)
        return check

    def _check_trial(self, child: Child, trial: Trial, check: Check, *, measure: bool) -> None:
        file = self._bench.new_file("outputs") if self._comparer else None
        failure = child.run(trial, file, measure=measure)
        if failure and failure.kind == "memory" and self._make_room():
            failure = child.run(trial, file, measure=measure)
        if failure and failure.kind == "memory" and self._settings.in_pieces:
            check.out_of_memory = True  # It is no worse than the original.
        elif failure:
            check.problem = _describe(failure, trial)
        elif self._comparer and file:
            result = self._comparer.compare(trial, fetch(file))
            file.unlink()
            check.problem = result.problem
            check.comparisons += filter(None, [result.comparison])
            check.notes += [note for note in result.notes if note not in check.notes]

    def _race(self, child: Child, trial: Trial, limit: float | None) -> Race | None:
        original, alone = self._child, self._timed_alone
        with contextlib.suppress(ChildProcessError):
            if alone is None or trial in alone:
                return run_race(
                    None if alone else functools.partial(original.time, trial),
                    functools.partial(child.time, trial),
                    limit or math.inf,
                    (alone[trial] if alone else original.warm_up(trial), child.warm_up(trial)),
                )
        return None


def _raise_unless_memory(failure: Failure, trial: Trial) -> None:
    if failure.at_load:
        hint = " (--custom-ops loads a library)" if "registered" in failure.message else ""
        raise InputError(f"ONNX Runtime cannot load the model: {failure.message}{hint}")
    if failure.kind != "memory":
        raise RefusedFeedError(
            f"ONNX Runtime cannot run the model at {trial.sizes}: {failure.message}"
        )


def _has_float16(model: ir.Model) -> bool:
    types = [each.dtype for each in model.graph.inputs] + [each.dtype for each in tensors(model)]
    return ir.DataType.FLOAT16 in types


def _is_faint(output: Any) -> bool:
    is_float = isinstance(output, np.ndarray) and output.dtype.kind == "f"
    return is_float and max(output.max(initial=0), -output.min(initial=0)) < _FAINT


def _is_finite(output: Any) -> bool:
    is_float = isinstance(output, np.ndarray) and output.dtype.kind == "f"
    return not is_float or bool(np.isfinite(output).all())


def _describe(failure: Failure, trial: Trial) -> str:
    what = "load" if failure.at_load else f"run at {trial.sizes}"
    return f"it does not {what}: {failure.message}"
