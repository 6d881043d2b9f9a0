"""Dead buffers between loops are given back, whatever the file says of their shapes."""

import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.hiding import hide_sizes
from onnx_memopt.goal import Sizes
from onnx_memopt.target.timeline import build_timeline
from tests.helpers import assert_same_outputs, parse, signal
from tests.profiling import most_in_use, profile
from tests.tiling import forced_tilings

SIDES = [(256, 1024), (512, 512), (1024, 256), (128, 2048), (2048, 128), (64, 4096)]
FEED = {"x": signal(512, 512)}


def regrouping_layers(*, stores_shapes):
    """Two layers, each of which takes one tensor through the same six shapes."""
    lines = [
        f"r{i} = Reshape(v{i}, s{i % len(SIDES)}) v{i + 1} = CumSum(r{i}, zero)"
        for i in range(2 * len(SIDES))
    ]
    text = f"g (float[512, 512] x) => (float y) {{ a = Sin(x) v0 = Cos(a) {' '.join(lines)}"
    weights = {f"s{i}": np.array(side) for i, side in enumerate(SIDES)} | {"zero": np.array(0)}
    model = parse(f"{text} y = ReduceMax<keepdims = 0>(v{len(lines)}) }}", weights)
    for index, node in enumerate(list(model.graph)[2:-1] if stores_shapes else ()):
        node.outputs[0].dtype = ir.DataType.FLOAT
        node.outputs[0].shape = ir.Shape(SIDES[index // 2 % len(SIDES)])
    return model


@pytest.mark.parametrize("stores_shapes", [False, True])
def test_no_buffer_waits_for_the_next_layer(stores_shapes):
    model = regrouping_layers(stores_shapes=stores_shapes)
    tiled, _ = next(forced_tilings(model, FEED, seed_index=0, units=64, span=range(2)))
    assert_same_outputs(model, tiled, [FEED])
    before, after = most_in_use(model, FEED), most_in_use(tiled, FEED)
    assert before >= 6 * FEED["x"].nbytes > 2 * after


def test_no_dead_stack_waits_for_a_later_loop():
    text = """g (float[512, 512] x) => (float y) {
        a = Sin(x) b = Slice(a, back, far, first, back)
        wide = Concat<axis = 0>(b, b, b) top = ReduceMax(wide)
        c = Add(x, top) d = Slice(c, back, far, first, back) y = ReduceMax<keepdims = 0>(d) }"""
    bounds = {"back": np.array([-1]), "far": np.array([-(2**62)]), "first": np.array([0])}
    model = tiled = parse(text, bounds)
    for name in ("Add", "Sin"):
        step = [node.op_type for node in model.graph].index(name)
        tiled, _ = next(forced_tilings(tiled, FEED, step, units=64))
    assert_same_outputs(model, tiled, [FEED])
    assert most_in_use(tiled, FEED) < 4.5 * FEED["x"].nbytes


LAYERS = {
    "SkipLayerNormalization": (
        "float[N, S, 16]",
        "b = MatMul(v, m) c = Add(b, v) y = LayerNormalization(c, g, g)",
    ),
    "Conv": ("float[N, 16, H, W]", "b = Conv(v, w) c = Conv(v, u) d = Add(b, c) y = Relu(d)"),
}


@pytest.mark.parametrize(("kernel", "layer"), LAYERS.items(), ids=LAYERS)
def test_a_sum_is_still_fused(kernel, layer):
    kind, nodes = layer
    weights = {"m": (16, 16), "g": (16,), "w": (16, 16, 1, 1), "u": (16, 16, 1, 1)}
    model = parse(
        f"g ({kind} x) => (float[] z) {{ v = Add(x, x) {nodes} z = Sin(y) }}",
        {name: shape for name, shape in weights.items() if f" {name}" in nodes},
    )
    feed = {"x": signal(*[16] * (kind.count(",") + 1))}
    shapes = infer_shapes(model, Sizes({"x": feed["x"].shape}))
    hide_sizes(model, build_timeline(model.graph, shapes), shapes, list(model.graph), 0)
    kernels = [each.op_type for each in profile(model, feed)]
    assert kernel in kernels and kernels.count("Add") == 1
