"""A detector's head runs on each level of its pyramid, and gives what it gave on their join."""

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.passes import TilePass
from onnx_memopt.passes.canonicalise.pyramids import find_heads, split_head
from tests.helpers import assert_same_outputs, parse, signal
from tests.profiling import most_in_use

DECODERS = {
    "bins": """
        size = Shape(joined) cells = Gather(size, two) stated = Concat<axis = 0>(lead, cells)
        bins = Reshape(joined, stated) turned = Transpose<perm = [0, 2, 1, 3]>(bins)
        odds = Softmax<axis = 1>(turned) y = Conv(odds, ramp)""",
    "parts": """
        box, rest = Split<axis = 1>(joined, sizes) best = ReduceMax(rest, one)
        score = Sigmoid(best) y = Mul(box, score)""",
    "ranked": "best = ReduceMax(joined, one) y, places = TopK(best, two)",
    "anchored": "box = Slice(joined, one, two, one) y = Add(box, anchors)",
    "across cells": "odds = Softmax(joined) y = ReduceMax(odds, one)",
    "no smaller": "y = Sigmoid(joined)",
}


def detector(decoder, shape="N, 16, H, W"):
    levels = (
        f"c{n} = Conv<strides = [{n}, {n}]>(x, w{n}) l{n} = Reshape(c{n}, flat)" for n in (1, 2, 4)
    )
    text = f"""g (float[{shape}] x) => (float[] y) {{
        {" ".join(levels)} joined = Concat<axis = -1>(l1, l2, l4) {DECODERS[decoder]} }}"""
    numbers = {"flat": [0, 64, -1], "lead": [0, 4, 16], "sizes": [4, 60], "one": [1], "two": [2]}
    weights = {name: np.array(each) for name, each in numbers.items()}
    weights |= {f"w{n}": (64, 16, 1, 1) for n in (1, 2, 4)}
    weights |= {"ramp": (1, 16, 1, 1), "anchors": (1, 1, 126)}
    return parse(text, {name: each for name, each in weights.items() if name in text})


def heads_of(model):
    shapes = infer_shapes(model, Sizes({"x": (2, 16, 8, 12)}))
    return shapes, find_heads(model.graph, shapes)


@pytest.mark.parametrize(
    ("decoder", "shape"),
    [
        *((each, "N, 16, H, W") for each in ("bins", "parts", "ranked")),
        *((each, "2, 16, 8, 12") for each in ("bins", "anchored")),
    ],
)
def test_the_levels_are_never_joined(decoder, shape):
    model = detector(decoder, shape)
    shapes, (head,) = heads_of(model)
    split_head(model, shapes, head)
    model.graph.sort()
    assert "joined" not in {value.name for node in model.graph for value in node.outputs}
    sizes = [(2, 16, 8, 12), *[(1, 16, 1, 1), (3, 16, 7, 5)] * ("N" in shape)]
    assert_same_outputs(detector(decoder, shape), model, [{"x": signal(*s)} for s in sizes])


@pytest.mark.parametrize("decoder", ["across cells", "no smaller"])
def test_a_head_that_would_gain_nothing_stays(decoder):
    assert heads_of(detector(decoder))[1] == []


def test_a_loop_runs_from_a_map_to_its_boxes():
    model, feed = detector("bins", "1, 16, 256, 256"), {"x": signal(1, 16, 256, 256)}
    assert TilePass()(model).modified
    assert_same_outputs(detector("bins"), model, [feed])
    assert most_in_use(model, feed) < 64 * 256 * 256 * 4
