"""Relative shifts by Reshape and Slice, cut by rows."""

import numpy as np
import pytest

from onnx_memopt.passes import TilePass
from tests.helpers import assert_same_outputs, parse, signal
from tests.passes.tile.test_tile import alive, shapes_of
from tests.tiling import forced_tilings

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64[1] c0 = {0}, int64[1] c1 = {1},
    int64[1] c2 = {2}, int64[1] rest = {-1}, int64[1] end = {9223372036854775807},
    int64[3] few = {3, 0, 1}, int64[6] pads = {0, 0, 1, 0, 0, 0}>"""
SHIFT = """b = Shape<end = 1>(x) n = Shape<start = 1, end = 2>(x) w = Shape<start = 2>(x)
    less = Sub(w, c1) there = Concat<axis = 0>(b, {width}, n) back = Concat<axis = 0>(b, n, less)
    folded = Reshape(x, there) cropped = Slice(folded, c1, end, c1)
    shifted = Reshape(cropped, back)"""
CROPS = {
    "slice": "y = Slice(shifted, c0, n, c2)",
    "inner slice": "y = Slice(shifted, c2, n, rest)",
    "range": "m = Squeeze(n) at = Range(zero, m, one) y = Gather<axis = 2>(shifted, at)",
    "list": "y = Gather<axis = -1>(shifted, few)",
}
# In the last ones, rows are too short, and run on into each other.
FEEDS = [
    {"x": signal(2, n, w)} for n, w in ((12, 24), (31, 62), (9, 40), (1, 5), (12, 23), (9, 10))
]


def shifted_by_rows(crop, width="w", outputs="float[] y"):
    nodes = SHIFT.format(width=width)
    model = parse(f"g (float[B, N, W] x) => ({outputs}) {CONSTANTS} {{ {nodes} {crop} }}")
    found = forced_tilings(model, FEEDS[0], units=5)
    return model, [m for m, r in found if any(p.factor.shift for p in r.placements.values())]


@pytest.mark.parametrize("width", ["w", "rest"])
@pytest.mark.parametrize("crop", CROPS)
def test_each_tile_is_shifted_by_its_place(crop, width):
    model, (tiled,) = shifted_by_rows(CROPS[crop], width)
    assert_same_outputs(model, tiled, FEEDS, share=0)


@pytest.mark.parametrize(
    ("crop", "outputs"),
    [
        ("y = Slice(shifted, c0, less, c2)", "float[] y"),
        (CROPS["slice"], "float[] y, float[] shifted"),
        (f"z = Neg(cropped) {CROPS['slice']}", "float[] y, float[] z"),
    ],
)
def test_rows_that_run_into_each_other_stay_whole(crop, outputs):
    assert shifted_by_rows(crop, outputs=outputs)[1] == []


def test_attention_of_one_head_with_relative_positions_is_cut_by_rows():
    text = f"""g (float[1, N, 16] q, float[1, 16, L] p) => (float[1, N, 16] z) {CONSTANTS} {{
        relative = MatMul(q, p) x = Pad(relative, pads) {SHIFT.format(width="w")} {CROPS["slice"]}
        shares = Softmax(y) z = MatMul(shares, q) }}"""
    feeds = [{"q": signal(1, n, 16), "p": signal(1, 16, 2 * n - 1) / 8} for n in (1200, 701, 1)]
    result = parse(text)
    TilePass(shapes=shapes_of(feeds[0]))(result)
    assert_same_outputs(parse(text), result, feeds)
    assert alive(result, feeds[0]) < 1200 * 1200 * np.float32().nbytes
