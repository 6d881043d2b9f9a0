"""Settles the sizes, and runs the original at them."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir

from onnx_memopt.analysis.configs import StatedSize
from onnx_memopt.analysis.interface import axis_sizes, dynamic_axes
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.analysis.sizes import (
    SizeChanges,
    format_shape,
    resolve_sizes,
    step_dims,
    with_dims,
)
from onnx_memopt.analysis.small_size import small_size
from onnx_memopt.analysis.stated import configured_sizes, demanded_sizes, describe_stated
from onnx_memopt.analysis.wanted import Wanted
from onnx_memopt.errors import InputError, describe_fault
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.modelio import ModelSource, load_model
from onnx_memopt.modelio.load import protect
from onnx_memopt.progress import Notice, Progress
from onnx_memopt.target.estimate import Estimate, estimate_peak
from onnx_memopt.units import format_bytes
from onnx_memopt.validate.bench import Bench, describe_shapes
from onnx_memopt.validate.child import available_bytes
from onnx_memopt.validate.feed_files import (
    Feed,
    FeedSource,
    describe_missing,
    feed_files,
    read_feed,
)
from onnx_memopt.validate.feeds import make_feed, other_feed
from onnx_memopt.validate.job import fetch
from onnx_memopt.validate.numerics import Tolerance
from onnx_memopt.validate.other_sizes import plainer_shapes
from onnx_memopt.validate.reference import Reference, RefusedFeedError
from onnx_memopt.validate.variants import number_draws, part_of, random_nodes

_STEP = "one token with a full cache"


@dataclass
class Original:
    """The model as it came, and what the user said of its inputs."""

    model: ir.Model
    path: Path | None
    shapes: Mapping[str, Sequence[int]]
    dims: Mapping[str, int]
    given: Feed
    wanted: Wanted = field(default_factory=Wanted)
    also_at: Sequence[SizeChanges] = ()
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.stated: dict[str, StatedSize] = {}
        self.sizes = self.sizes_with({})
        self._small: tuple[Sizes | None, Sizes | None] = None, None
        if missing := describe_missing(self.model, self.given):
            self.notes.append(missing)
        axes = dynamic_axes(self.model)
        told = {axis.label for axis in axes} - self.assumed().keys()
        if self.path:
            self.stated, notes = configured_sizes(self.model, self.path, told)
            self.notes += notes
        if free := [axis for axis in axes if axis.label not in told]:
            try:
                self.stated |= demanded_sizes(self.model, self.sizes_with({}), free)
            except Exception as error:
                self.notes.append(f"no size was read from the graph, after {describe_fault(error)}")
        self.sizes = self.sizes_with({})

    def sizes_with(self, dims: Mapping[str, int]) -> Sizes:
        """The sizes, with these in place of assumed ones."""
        stated = {label: each.size for label, each in self.stated.items()}
        return resolve_sizes(self.model, self.shapes, {**self.dims, **dims}, self.given, stated)

    def assumed(self) -> dict[str, int]:
        """The size of each dimension that nobody gave, and no file states."""
        axes = dynamic_axes(self.model)
        told = {*self.shapes, *self.given}
        labels = {a.label for a in axes if a.input_name in told or "" in told}
        labels |= {*self.dims, *self.stated}
        sizes = axis_sizes(axes, self.sizes.shapes)
        return {axis.label: size for axis, size in sizes.items() if axis.label not in labels}

    def further_sizes(self) -> dict[str, Sizes]:
        """The other sizes at which the limit on time holds, by their descriptions."""
        asked = {", ".join(map(_describe_change, each.items())): each for each in self.also_at}
        found: dict[str, Sizes] = {}
        for label, dims in {_STEP: step_dims(self.model, self.sizes), **asked}.items():
            sizes = with_dims(self.model, self.sizes, dims, self.given) if dims else self.sizes
            if all(sizes.shapes != known.shapes for known in (self.sizes, *found.values())):
                found[label] = sizes
        return found

    def small_size(self) -> Sizes | None:
        """The size of a small call, unless it is one of the further sizes."""
        if self.sizes is not self._small[0]:
            try:
                self._small = self.sizes, small_size(self.model, self.sizes)
            except Exception as error:
                self._small = self.sizes, None
                self.notes.append(f"no small size was priced, after {describe_fault(error)}")
        known = [each.shapes for each in self.further_sizes().values()]
        return small if (small := self._small[1]) and small.shapes not in known else None

    def announcement(self) -> Notice:
        """The sizes, told before the slow work so that a user can stop it and give others."""
        text = f"Sizes: {describe_shapes(self.sizes.shapes)}"
        if assumed := [f"{label}={size}" for label, size in self.assumed().items()]:
            text += (
                f" (assumed {', '.join(assumed[:8])}; set yours with --shape, --dim or --inputs)"
            )
        return Notice(text + f"; {describe_stated(self.stated)}" * bool(self.stated))

    def estimate(self, model: ir.Model, goal: Goal) -> Estimate | None:
        try:
            return estimate_peak(model, goal)
        except Exception as error:
            self.notes.append(f"no peak was estimated, after {describe_fault(error)}")
            return None


def _describe_change(change: tuple[str, int | Sequence[int]]) -> str:
    name, size = change
    return (
        f"{name} {format_shape(size)}".strip() if isinstance(size, Iterable) else f"{name}={size}"
    )


def open_original(
    source: ModelSource,
    shapes: Mapping[str, Sequence[int]] | None,
    dims: Mapping[str, int] | None,
    inputs: FeedSource | None,
    progress: Progress = lambda text: None,
) -> Original:
    model = load_model(source)
    number_draws(model)
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    given = {} if inputs is None else read_feed(model, inputs)
    protect(model, feed_files(inputs or ()))
    original = Original(model, path, shapes or {}, dims or {}, given)
    progress(original.announcement())
    return original


def run_original(
    original: Original,
    bench: Bench,
    tolerance: Tolerance | None,
    *,
    measure: bool,
    progress: Progress,
) -> Reference:
    """Run the original. If it refuses unasked sizes, others take their place in `original`."""
    model = original.model
    is_reusable = original.path is not None and not random_nodes(model)
    model_file = original.path if original.path and is_reusable else bench.stage_model(model)

    def estimate(feed: Feed) -> Estimate | None:
        if bench.settings.provider != "cpu":
            return None
        return original.estimate(model, Goal(resolve_sizes(model, feed=feed)))

    def reference_at(sizes: Sizes) -> Reference:
        original.sizes = sizes
        _check_inputs_fit(model, sizes)
        feed = make_feed(model, sizes, original.given)

        def feed_at(other: Sizes) -> Feed:
            _check_inputs_fit(model, other)
            return make_feed(model, other, other_feed(model, feed, other.shapes))

        further = {label: feed_at(other) for label, other in original.further_sizes().items()}
        small = original.small_size()
        return Reference(
            bench,
            model,
            model_file,
            feed,
            tolerance=tolerance,
            measure=measure,
            wanted=original.wanted,
            further=further,
            small=feed_at(small) if small else None,
            estimate=estimate,
            progress=progress,
        )

    try:
        return reference_at(original.sizes)
    except RefusedFeedError as error:
        refusal = error
    tried = [original.sizes]
    for sizes in _second_choices(original):
        if sizes in tried:
            continue
        tried.append(sizes)
        try:
            reference = reference_at(sizes)
        except RefusedFeedError:
            continue
        progress(original.announcement())
        original.notes.append(
            f"the original refuses {describe_shapes(tried[0].shapes)}, so the result is for "
            f"{describe_shapes(sizes.shapes)}, a mere guess: it may save nothing on larger inputs "
            "until you give their sizes"
        )
        return reference
    if describe_missing(model, original.given) is None and original.given:
        raise refusal
    raise InputError(f"{refusal}; the inputs were generated, so try real ones with --inputs")


def _second_choices(original: Original) -> Iterator[Sizes]:
    """Other sizes for the assumed dimensions, and at last also for the stated ones."""
    while True:
        yield (first := original.sizes_with({}))
        assumed = original.assumed()
        free = [axis for axis in dynamic_axes(original.model) if axis.label in assumed]
        for shapes in plainer_shapes(original.model, first.shapes):
            yield original.sizes_with({a.label: n for a, n in axis_sizes(free, shapes).items()})
        if not original.stated:
            return
        original.stated = {}


def observe_sizes(model: ir.Model, sizes: Sizes, given: Feed, bench: Bench) -> Sizes:
    """`sizes` with the shapes that only a run can tell; raises `InputError` if it fails.

    Only the nodes that lead to those values run, so the costly end of a model often does not.
    """
    unsized = infer_shapes(model, sizes).unsized
    names = {value.name for value in unsized if value.graph is model.graph and value.producer()}
    if not names:
        return sizes
    model_file = bench.stage_model(part_of(model, names))
    trial, shapes_file = bench.stage_feed(make_feed(model, sizes, given)), bench.new_file("shapes")
    with contextlib.closing(bench.child(model_file)) as child:
        failure = child.run(trial, shapes_file, only_shapes=True)
    bench.discard_model(model_file)
    if failure:
        raise InputError(failure.message)
    observed = {name: shape for name, shape in fetch(shapes_file).items() if shape is not None}
    return replace(sizes, observed=observed)


def _check_inputs_fit(model: ir.Model, sizes: Sizes) -> None:
    nbytes = sum(
        math.prod(sizes.shapes[value.name])
        * (8 if value.dtype.is_string() else value.dtype.itemsize)
        for value in model.graph.inputs
        if value.name in sizes.shapes and value.name and value.dtype is not None
    )
    if 3 * nbytes > available_bytes():  # This process, a file and a child each hold them.
        raise InputError(
            f"the inputs alone take {format_bytes(nbytes)}, too much to run here; "
            "give smaller sizes, or --no-verify --no-measure"
        )
