"""What the runtime merges or fuses, and what it does not, stays so under every rewrite."""

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.wrap import wrap
from onnx_memopt.goal import Sizes
from onnx_memopt.passes import NoPatternPass, TilePass
from onnx_memopt.passes.canonicalise.quantisers import settled
from tests.helpers import assert_same_outputs, parse, signal
from tests.tiling import forced_tilings

FEEDS = [{"x": signal(rows, 32)} for rows in (24, 37)]
SIZES = Sizes({"x": (24, 32)})


def pair(source, result, scale, zero="zero"):
    return (
        f" {result}_q = QuantizeLinear({source}, {scale}, {zero})"
        f" {result} = DequantizeLinear({result}_q, {scale}, {zero}) "
    )


def model_of(nodes, **more):
    draw = np.random.default_rng(0)
    numbers = {"coarse": 0.25, "fine": 0.02, "finer": 0.013, "equal": 0.02, "one": 1}
    weights = {name: np.array(number, np.float32) for name, number in numbers.items()}
    weights |= {"zero": np.array(128, np.uint8), "low": np.array(9, np.uint8), "wide": np.array(9)}
    weights |= {name: draw.integers(-99, 99, (32, 32), np.int8) for name in "pq"}
    return parse(f"g (float[N, 32] x) => (float[N, 32] y) {{ {nodes} }}", weights | more, opset=21)


def assert_rewrites_agree(model, share):
    start = settled(model.clone(), SIZES)
    assert settled(start, SIZES) is start
    wrapped, count = start.clone(), len(start.graph)
    assert wrap(wrapped, infer_shapes(wrapped, SIZES), moves_filters=True)
    results = [start, wrapped]
    for first in (0, count // 2, count - 1):
        tilings = forced_tilings(start, FEEDS[0], units=8, span=range(first, count))
        results.append(next(tilings)[0])
    for result in results:
        assert_same_outputs(model, result, FEEDS, share)


FIRST = pair("x", "a", "coarse")


@pytest.mark.parametrize(
    "nodes",
    [
        FIRST + pair("a", "y", "fine"),
        FIRST + pair("a", "y", "fine", "low"),
        FIRST + "cast = Cast<to = 2>(wide)" + pair("a", "y", "fine", "cast"),
        FIRST + "b = Identity(a) c = Mul(one, b)" + pair("c", "y", "fine"),
        FIRST + pair("a", "b", "fine", "low") + pair("b", "y", "finer"),
        FIRST + pair("a", "b", "fine", "low") + pair("b", "c", "finer") + pair("c", "y", "fine"),
        FIRST + pair("a", "b", "fine") + "c = Neg(b) y = Mul(b, c)",
        FIRST + pair("a", "b", "fine") + "y = Add(a, b)",
        FIRST + pair("a", "b", "fine") + "s = Shape(a) y = Reshape(b, s)",
        FIRST + "b = Neg(a)" + pair("b", "y", "fine"),
    ],
)
def test_pairs_in_a_row_round_as_in_the_original(nodes):
    assert_rewrites_agree(model_of(nodes), share=0)


@pytest.mark.parametrize(
    "rest",
    [
        "y = Neg(b)",
        "y = MatMul(b, w)",
        "t = Transpose<perm = [1, 0]>(w) y = MatMul(b, t)",
        "s = ReduceSum(w) y = Add(b, s)",
        "y = Mul(b, equal)",
        "v = DequantizeLinear(q, finer) y = MatMul(b, v)",
        "v = DequantizeLinear(p, fine) y = MatMul(b, v)",
        "v = DequantizeLinear(p, equal) y = MatMul(b, v)",
        "v = DequantizeLinear(p, finer) y = MatMul(b, v)",
        pair("a", "c", "coarse") + "d = Sub(c, c) y = Add(b, d)",
    ],
)
def test_a_quantised_matrix_is_fused_only_where_it_was(rest):
    model = model_of(f"w = DequantizeLinear(q, fine) a = MatMul(x, w) b = Neg(a) {rest}")
    assert_rewrites_agree(model, share=1e-5)


@pytest.mark.parametrize("make", [TilePass, NoPatternPass])
def test_a_pass_settles_the_quantisers_first(make):
    nodes = f"h = MatMul(x, up) {pair('h', 'a', 'coarse')} {pair('a', 'b', 'fine')} t = Tanh(b)"
    model = model_of(f"{nodes} y = MatMul(t, down)", up=(32, 1024), down=(1024, 32))
    result = model.clone()
    assert make(shapes={"x": (16384, 32)}, budget="1MiB", max_slowdown=100)(result).modified
    assert_same_outputs(model, result, FEEDS)
