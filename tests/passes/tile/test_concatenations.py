"""A convolution of joined channels as a sum of convolutions."""

import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.passes import TilePass
from onnx_memopt.search.offers import Site
from onnx_memopt.target.timeline import build_timeline
from tests.helpers import assert_same_outputs, parse, signal
from tests.profiling import profile
from tests.tiling import forced_tilings

FEEDS = [{"x": signal(n, 16, h, w)} for n, h, w in ((1, 32, 24), (2, 6, 10))]


def decoder(ending, width=16):
    """A skip, and a map that comes up again with lengths that are equal only if the run works."""
    text = f"""g (float[N, 16, H, W] x) => (float[N, ?, ?, ?] y)
        <float[4] twice = {{1, 1, 2, 2}}> {{
        skip = Conv(x, w) low = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(skip)
        high = Resize(low, "", twice) both = Concat<axis = 1>(skip, high)
        z = Conv<pads = [1, 1, 1, 1]>(both, joint, bias) {ending} }}"""
    return parse(text, {"w": (16, 16, 1, 1), "joint": (width, 32, 3, 3), "bias": (width,)})


def prepared(model):
    copy, sizes = model.clone(), Sizes({"x": FEEDS[0]["x"].shape})
    shapes = infer_shapes(copy, sizes)
    TilePass().restate(Site(copy, Goal(sizes), shapes, build_timeline(copy.graph, shapes)), None)
    copy.graph.sort()
    return copy


def test_the_join_goes_and_the_sum_takes_no_kernel():
    model = decoder("r = Relu(z) y = Sin(r)")
    result = prepared(model)
    *_, (tiled, _) = forced_tilings(result, FEEDS[0], units=4)
    for each in (result, tiled):
        assert_same_outputs(model, each, FEEDS, share=1e-5)
        kernels = [k.op_type for k in profile(each, FEEDS[0]) if k.output_bytes > 4096]
        assert "Conv" in kernels and not {"Concat", "Add", "Relu"} & {*kernels}


@pytest.mark.parametrize(
    ("ending", "width"),
    [("y = LeakyRelu(z)", 16), ("y = Relu(z)", 64), ("y = Concat<axis = 1>(z, both)", 16)],
    ids=["a lost fusion", "a sum larger than the join", "another reader"],
)
def test_it_stays_where_the_sum_would_cost_more(ending, width):
    assert [node.op_type for node in prepared(decoder(ending, width)).graph].count("Conv") == 2
