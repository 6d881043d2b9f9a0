"""Pipelines of `ai.onnx.ml` operators, whose shapes the runtime mostly does not infer."""

import pytest

from tests.helpers import assert_same_outputs, parse, signal
from tests.tiling import forced_tilings


@pytest.mark.parametrize(
    ("kind", "labels"), [("int64", "ints = [3, 5]"), ("string", 'strings = ["cat", "dog"]')]
)
def test_a_whole_pipeline_goes_into_one_loop(kind, labels):
    model = parse(
        f"""g (float[N, 4] x) => ({kind}[N] label, float[N, 2] scores) {{
            scaled = ai.onnx.ml.Scaler<offset = [0.5], scale = [2.]>(x)
            unit = ai.onnx.ml.Normalizer<norm = "L2">(scaled)
            label, scores = ai.onnx.ml.LinearClassifier<classlabels_{labels},
                intercepts = [0., 0.1], coefficients = [1., -2., 3., 0.5, -1., 2., 0.25, 4.]>(unit)
        }}"""
    )
    feeds = [{"x": signal(rows, 4)} for rows in (30, 17, 1, 0)]
    ((tiled, _),) = forced_tilings(model, feeds[0], seed_index=0)
    assert not any(node.domain for node in tiled.graph)
    assert_same_outputs(model, tiled, feeds)
