"""A sample run, for the lengths that depend on the data."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.validate.bench import Bench
from onnx_memopt.validate.child import run_model
from onnx_memopt.validate.feed_files import Feed
from onnx_memopt.validate.feeds import make_feed


def observe_sizes(model: ir.Model, sizes: Sizes, given: Feed, bench: Bench) -> Sizes:
    """`sizes` with the shapes that only a run can tell; raises `InputError` if it fails.

    Only the nodes that lead to those values run, so the costly end of a model often does not.
    """
    unsized = infer_shapes(model, sizes).unsized
    names = {value.name for value in unsized if value.graph is model.graph and value.producer()}
    if not names:
        return sizes
    cut = model.clone()
    cut.graph.outputs.clear()
    cut.graph.outputs.extend(v for node in cut.graph for v in node.outputs if v.name in names)
    for value in cut.graph.outputs:
        value.shape = None
    RemoveUnusedNodesPass()(cut)

    model_file = bench.stage_model(cut)
    trial = bench.stage_feed(make_feed(model, sizes, given))
    runs = run_model(model_file, [trial], bench.settings, bench.folder, keep="shapes")
    bench.discard_model(model_file)
    if runs.first_failure:
        raise InputError(runs.first_failure.message)
    observed = {name: shape for name, shape in runs.outputs(0).items() if shape is not None}
    return dataclasses.replace(sizes, observed=observed)
