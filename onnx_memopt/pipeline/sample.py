"""A sample run, for the lengths that depend on the data."""

from __future__ import annotations

import contextlib
import dataclasses

import onnx_ir as ir

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.validate.bench import Bench
from onnx_memopt.validate.feed_files import Feed
from onnx_memopt.validate.feeds import make_feed
from onnx_memopt.validate.job import fetch
from onnx_memopt.validate.variants import part_of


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
    return dataclasses.replace(sizes, observed=observed)
