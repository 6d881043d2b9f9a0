"""PRelu as arithmetic."""

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.passes.canonicalise.branchless import finite_slopes, multiply_out
from tests.fuzz.differences import sizes_of
from tests.helpers import assert_same_outputs, parse, signal

ODD = np.array([np.nan, np.inf, -np.inf, 0, 3e38, -3e38, 1e-30, -2] * 5, np.float32)
FEEDS = [{"x": signal(2, 37)}, {"x": np.stack([ODD, ODD])}, {"x": signal(2, 0)}]


def sloped(slopes):
    text = "g (float[2, N] x) => (float[2, N] y) { s = Unsqueeze(slopes, last) y = PRelu(x, s) }"
    model = parse(text, {"slopes": np.array(slopes, np.float32), "last": np.array([1])})
    return model, infer_shapes(model, sizes_of(FEEDS[0]))


@pytest.mark.parametrize("slopes", [(0.25, 1), (-3, 0.1), (0, 0.5), (1.5, -0.2)])
def test_the_values_stay(slopes):
    model, shapes = sloped(slopes)
    multiply_out(model, shapes, model.graph[-1], finite_slopes(model.graph[-1], shapes))
    assert "PRelu" not in {node.op_type for node in model.graph}
    assert_same_outputs(sloped(slopes)[0], model, FEEDS, share=0)


@pytest.mark.parametrize("slope", [np.inf, np.nan])
def test_a_slope_that_would_spoil_positive_values_keeps_its_node(slope):
    model, shapes = sloped((slope, 0.5))
    assert finite_slopes(model.graph[-1], shapes) is None
