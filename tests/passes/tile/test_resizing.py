"""Resize as gathered rows: equal to the runtime's own at any length, and then cut."""

import itertools

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal
from onnx_memopt.passes import TilePass
from onnx_memopt.passes.canonicalise.resizing import can_gather, gather_rows, worth_gathering
from onnx_memopt.target.estimate import estimate_peak
from tests.fuzz.differences import sizes_of
from tests.helpers import assert_same_outputs, parse, signal
from tests.tiling import forced_tilings

GRIDS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
MODES = [
    'mode = "nearest", nearest_mode = "floor"',
    'mode = "nearest", nearest_mode = "ceil"',
    'mode = "nearest"',
    'mode = "linear"',
    'mode = "cubic"',
    'mode = "cubic", exclude_outside = 1, cubic_coeff_a = -0.5',
]
# From and to. The first is the target; then drift, single rows, shrinking, and equal lengths.
LENGTHS = {
    1: [((7,), (23,)), ((1501,), (4999,)), ((1,), (4,)), ((9,), (4,)), ((5,), (5,))],
    2: [
        ((7, 5), (23, 12)),
        ((1501, 2), (4999, 3)),
        ((1, 2), (5, 7)),
        ((2, 1), (9, 3)),
        ((3, 3), (1, 1)),
        ((19, 9), (4, 5)),
        ((5, 4), (5, 9)),
        ((5, 4), (5, 4)),
    ],
    3: [((4, 3, 5), (11, 7, 5)), ((1, 2, 3), (3, 5, 4)), ((3, 3, 3), (3, 3, 3))],
}


def spoiled(array):
    """With a NaN or an infinity in each plane: at the ends, and between."""
    array = array.copy()
    planes = array.reshape(-1, array[0, 0].size)
    marks = itertools.product([np.nan, np.inf, -np.inf], [0, -1, planes.shape[1] // 2])
    for plane, (value, place) in zip(planes, marks, strict=False):
        plane[place] = value
    return array


def assert_gathers_alike(model, feeds):
    result = model.clone()
    shapes, node = infer_shapes(result, sizes_of(feeds[0])), result.graph[-1]
    assert can_gather(node, shapes)
    gather_rows(result, shapes, node)
    feeds = feeds + [feed | {"x": spoiled(feed["x"])} for feed in feeds]
    assert_same_outputs(model, result, feeds, share=2e-6)
    cuts = {}
    for tiled, region in forced_tilings(result, feeds[0]):
        cuts[region.stages[0].made[region.stages[0].exports[0]].axis] = tiled
    assert_same_outputs(model, cuts[2], feeds, share=2e-6)


@pytest.mark.parametrize(
    ("axes", "mode", "grid"),
    [(2, mode, grid) for mode in MODES[2:4] for grid in GRIDS]
    + [(2, mode, grid) for mode, grid in zip(MODES[:2] + MODES[4:], GRIDS[::-1], strict=False)]
    + [(2, MODES[4], GRIDS[0])]
    + [(axes, mode, grid) for axes in (1, 3) for mode in MODES[2:4] for grid in GRIDS[::3]],
)
def test_sizes_of_the_run(axes, mode, grid):
    before, after = (", ".join(names[:axes]) for names in ("DHW", "EFG"))
    text = f"""g (float[B, 3, {before}] x, float[B, 3, {after}] like) => (float[B, 3, {after}] y) {{
        size = Shape(like)
        y = Resize<{mode}, coordinate_transformation_mode = "{grid}">(x, , , size) }}"""
    feeds = [{"x": signal(3, 3, *a), "like": signal(3, 3, *b)} for a, b in LENGTHS[axes]]
    assert_gathers_alike(parse(text, opset=19), feeds)


@pytest.mark.parametrize("scales", [(3, 1.7), (1.2, 3), (3, 1.2), (1.25, 1.25)])
@pytest.mark.parametrize("mode", MODES[2:5])
def test_scales_also_where_they_leave_a_length_as_it_is(mode, scales):
    text = f"""g (float[B, 3, H, W] x) => (float[B, 3, ?, ?] y) {{
        y = Resize<{mode}, axes = [2, 3]>(x, , s) }}"""
    sizes = [(3, 9, 7), (3, 3, 8), (3, 8, 3), (3, 3, 2), (1, 1201, 2)]
    feeds = [{"x": signal(batch, 3, *rest)} for batch, *rest in sizes]
    assert_gathers_alike(parse(text, {"s": np.float32(scales)}), feeds)


MASK_HEAD = """g (float[1, 3, H, W] x) => (float[1, H, W] y) {{
    logits = Conv<strides = [{stride}, {stride}]>(x, head)
    lead = Shape<end = 2>(logits)
    extent = Shape<start = 2>(x)
    size = Concat<axis = 0>(lead, extent)
    big = Resize<mode = "linear">(logits, , , size)
    p = Softmax<axis = 1>(big)
    y = ReduceMax<keepdims = 0>(p, channels) }}"""


def mask_head(stride):
    weights = {"head": (60, 3, 1, 1), "channels": np.array([1])}
    return parse(MASK_HEAD.format(stride=stride), weights)


def test_a_mask_head_keeps_its_saving_at_an_odd_size():
    model, even, odd = mask_head(8), *({"x": signal(1, 3, n, 320)} for n in (256, 259))
    result = model.clone()
    assert TilePass().run(result, Goal(sizes_of(even)))
    before, after = (estimate_peak(each, Goal(sizes_of(odd))) for each in (model, result))
    assert after.activation_bytes + after.scratch_bytes < before.activation_bytes / 4
    assert_same_outputs(model, result, [even, odd])


def test_a_window_stays_if_it_is_proven_or_the_source_is_large():
    text = """g (float[1, 3, H, W] x) => (float[1, 3, ?, ?] y) {
        y = Resize<mode = "linear">(x, , s) }"""
    for model in (parse(text, {"s": np.float32([1, 1, 8, 8])}), mask_head(2)):
        shapes = infer_shapes(model, sizes_of({"x": signal(1, 3, 64, 64)}))
        peak_bytes = 2 * max(shapes.nbytes(node.outputs[0]) for node in model.graph)
        assert worth_gathering(model.graph, shapes, peak_bytes) == []


def test_an_empty_source_is_not_gathered():
    text = """g (float[1, 3, 0, W] x) => (float[1, 3, ?, ?] y) {
        y = Resize<mode = "linear">(x, , s) }"""
    model = parse(text, {"s": np.float32([1, 1, 3, 3])})
    shapes = infer_shapes(model, sizes_of({"x": signal(1, 3, 0, 8)}))
    assert not can_gather(model.graph[-1], shapes)
