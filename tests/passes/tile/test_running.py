"""Softmax, ArgMax, TopK and CumSum along the axis that is cut."""

import numpy as np
import pytest

from onnx_memopt.passes.tile.rewrite import apply_region
from tests.helpers import assert_same_outputs, parse, signal
from tests.passes.tile.test_tile import squeezed
from tests.tiling import finest_stream, forced_tilings, regions

ALONG = ("ArgMax", "ArgMin", "CumSum", "LogSoftmax", "Softmax", "TopK")
LENGTHS = (24, 37, 6, 5)
FILTERS = {"taps": (3, 3, 3), "wide": (3, 3, 5), "k": np.array([5]), "last": np.array(2)}


def model_of(nodes, outputs="float[] y", opset=18):
    return parse(f"g (float[B, 3, N] x) => ({outputs}) {{ {nodes} }}", FILTERS, opset)


def along_last_axis(model, seed_index=-1, **options):
    """The copy whose loops go along the last axis, through all nodes."""
    found = forced_tilings(model, {"x": signal(2, 3, 24)}, seed_index, **options)
    (tiled,) = (
        copy
        for copy, region in found
        if len(region.placements) == len(model.graph)
        and not any(
            p.factor.is_parallel for n, p in region.placements.items() if n.op_type in ALONG
        )
    )
    return tiled


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("node", "outputs"),
    [
        ("y = ArgMax<axis = 2>(x)", "int64[] y"),
        ("y = ArgMax<axis = 2, select_last_index = 1>(x)", "int64[] y"),
        ("y = ArgMin<axis = -1, keepdims = 0>(x)", "int64[] y"),
        ("y, z = TopK(x, k)", "float[] y, int64[] z"),
        ("y, z = TopK<largest = 0>(x, k)", "float[] y, int64[] z"),
    ],
)
def test_ties_are_broken_as_the_runtime_breaks_them(node, outputs, opset):
    model = model_of(node, outputs, opset + ("select_last" in node))
    feeds = [{"x": np.sign(np.round(signal(2, 3, n)))} for n in (*LENGTHS, 200)]
    feeds += [{"x": np.full((1, 3, 21), fill, np.float32)} for fill in (0, -np.inf, np.inf)]
    for units in (1, 7):
        assert_same_outputs(model, along_last_axis(model, units=units), feeds, share=0)


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("fill", [-np.inf, -1e9, np.finfo(np.float32).min])
def test_a_tile_may_be_all_masked(operator, fill):
    model, x = model_of(f"y = {operator}(x)"), 50 * signal(2, 3, 24)
    x[0, :, :10] = x[1, :, 10:] = fill
    x[1, 0] = max(fill, -1e9)
    assert_same_outputs(model, along_last_axis(model), [{"x": x}], share=1e-6)


def test_both_loops_of_a_softmax_see_the_same_large_scores():
    text = """g (float[N, 300] a, float[300, M] b) => (float[N, M] y) {
        s = MatMul(a, b) y = Softmax(s) }"""
    feed = {"a": 99 * signal(5, 300), "b": 99 * signal(300, 200)}
    model, tiled = parse(text), parse(text)
    timeline, shapes, region = list(regions(tiled, feed, -1, None))[-1]
    apply_region(tiled, timeline, shapes, region, [1, 150], moves_filters=False)
    tiled.graph.sort()
    assert_same_outputs(model, tiled, [feed])


def test_a_long_sum_rounds_as_the_whole_does():
    model = model_of("y = CumSum(x, last)")
    assert_same_outputs(model, along_last_axis(model), [{"x": signal(1, 3, 5001) + 9}], share=0)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize(
    "nodes",
    [
        "a = Conv<pads = [2, 2]>(x, wide) y = CumSum<{}>(a, last)",
        "a = CumSum<{}>(x, last) y = Conv<pads = [4, 0]>(a, wide)",
        "a = Conv<pads = [1, 1], strides = [2]>(x, taps) b = CumSum<{}>(a, last)"
        " c = ConvTranspose<strides = [3]>(b, wide) y = CumSum(c, last)",
    ],
)
def test_a_halo_stays_out_of_a_sum(nodes, exclusive):
    model = model_of(nodes.format(f"exclusive = {exclusive}"))
    feeds = [{"x": signal(2, 3, n)} for n in (*LENGTHS, 101)]
    for units in (2, 9):
        assert_same_outputs(model, along_last_axis(model, units=units), feeds)


@pytest.mark.parametrize(
    ("node", "outputs"),
    [("y, z = TopK(b, k)", "float[] y, int64[] z"), ("y = Softmax(b)", "float[] y")],
)
def test_the_trips_that_fill_carried_rows_do_not_count(node, outputs):
    layers = "a = Conv<pads = [2, 2]>(x, wide) b = Conv<pads = [1, 1]>(a, taps)"
    model = model_of(f"{layers} {node}", outputs)
    tiled = along_last_axis(model, stream=finest_stream)
    assert_same_outputs(model, tiled, [{"x": signal(2, 3, n)} for n in LENGTHS])


def test_a_matrix_that_is_read_both_ways_is_never_whole():
    text = """g (float[1, N, 16] a, float[16, M] b) => (int64[] right, int64[] left) {
        s = MatMul(a, b) down = Softmax<axis = 1>(s) across = Softmax<axis = 2>(s)
        both = Mul(down, across) right = ArgMax<axis = 2>(both) left = ArgMax<axis = 1>(both) }"""
    feeds = [{"a": signal(1, n, 16) / 4, "b": signal(16, m)} for n, m in ((2000, 1500), (301, 77))]
    squeezed(parse(text), feeds, shrinks=16)
