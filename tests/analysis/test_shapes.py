"""Symbolic shapes, held against the runtime at sizes other than those they were inferred for."""

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from tests.fuzz.differences import assert_shapes_hold
from tests.helpers import assert_same_outputs, parse, signal
from tests.passes.tile.random_graphs import image_case, token_case
from tests.tiling import forced_tilings


def infer(model, **shapes):
    return infer_shapes(model, Sizes(shapes))


def assert_all_shapes_hold(model, feeds):
    assert len(assert_shapes_hold(model, feeds)) == sum(len(node.outputs) for node in model.graph)


@pytest.mark.parametrize("make", [image_case, token_case])
@pytest.mark.parametrize("seed", range(15))
def test_random_graphs(make, seed):
    assert_all_shapes_hold(*make(seed))


def test_a_shape_with_one_entry_replaced_is_followed():
    model = parse("""g (float[N] x) => (float[3, N] y)
        <int64[2] old = {3, 1}, int64[1] last = {-1}> {
        s = Shape(x) new = ScatterElements(old, last, s) y = ConstantOfShape(new) }""")
    assert infer(model, x=(7,)).concrete(model.graph.outputs[0]) == (3, 7)
    assert_all_shapes_hold(model, [{"x": signal(n)} for n in (7, 2)])


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    "nodes",
    [
        "m = Sub(n, five) r = Range(zero, m, two)",
        "m = Sub(n, five) h = Div(m, two) p = Add(h, five) r = Range(zero, p, two)",
        "m = Mod(n, five) r = Range(m, zero, back)",
        "f = Cast<to = 1>(n) h = Div(f, half) c = Ceil(h) i = Cast<to = 7>(c)"
        " r = Range(zero, i, two)",
        "m = Sub(s, fives) r = Slice(x, m, s)",
        "m = Neg(fives) r = Slice(x, m, fives)",
        "e = Equal(s, back) w = Where(e, fives, s) r = Expand(half, w)",
        "p = Concat<axis = 0>(s, fives) r = Pad(x, p)",
        "r = Tile(x, s)",
    ],
)
def test_shape_arithmetic(nodes, opset):
    text = f"""g (float[N] x) => (float[N] y) <int64 zero = {{0}}, int64 two = {{2}},
        int64 five = {{5}}, int64 back = {{-1}}, int64[1] fives = {{5}}, float half = {{2}}> {{
        y = Relu(x) s = Shape(x) n = Gather(s, zero) {nodes} }}"""
    assert_all_shapes_hold(parse(text, opset=opset), [{"x": signal(n)} for n in (12, 7, 4, 2, 1)])


@pytest.mark.parametrize("rounding", ["Ceil", "Floor", "Identity"])
@pytest.mark.parametrize(
    "nodes",
    [
        "m = Mul(n, rate) f = Cast<to = 1>(m) q = Div(f, other)",
        "f = Cast<to = 1>(n) m = Mul(f, real_rate) q = Div(m, other)",
        "m = Mul(n, rate) f = Cast<to = 1>(m) q = Div(f, shift)",
        "m = Mul(n, rate) f = Cast<to = 11>(m) d = Cast<to = 11>(other) q = Div(f, d)",
        "f = Cast<to = 1>(n) m = Add(f, far) q = Sub(m, far)",
    ],
)
def test_lengths_are_rounded_as_float32_rounds_them(nodes, rounding):
    text = f"""g (float[N] x) => (float[N] y) <int64 zero = {{0}}, int64 one = {{1}},
        int64 rate = {{{5 * 999_999}}}, float real_rate = {{{5 * 999_999}}},
        float other = {{{7 * 999_999}}}, float shift = {{{2**24}}}, float far = {{{2**25}}}> {{
        y = Relu(x) s = Shape(x) n = Gather(s, zero) {nodes}
        w = {rounding}(q) i = Cast<to = 7>(w) r = Range(zero, i, one) }}"""
    feeds = [{"x": np.zeros(n, np.float32)} for n in (50, *range(7, 700, 7))]
    assert_all_shapes_hold(parse(text), feeds)


def test_a_long_signal_is_resized_to_a_rounded_length():
    text = 'g (uint8[1, 1, N] x) => (uint8[1, 1, ?] y) { y = Resize(x, "", scales) }'
    model = parse(text, {"scales": np.array([1, 1, 0.5], np.float32)})
    assert_all_shapes_hold(model, [{"x": np.zeros((1, 1, n), np.uint8)} for n in (9, 2**24 + 3)])


def test_a_range_of_floats_broadcasts_to_the_length_that_it_counts():
    text = """g (float[N] x) => (float[N] y) <float zero = {0}, float one = {1}> {
        n = Size(x) f = Cast<to = 1>(n) r = Range(zero, f, one) y = Add(x, r) }"""
    model = parse(text)
    shapes = infer(model, x=(9,))
    assert shapes.dims(model.graph.outputs[0]) == shapes.dims(model.graph.inputs[0])


SCALED = "f = Cast<to = 1>(s) g = Mul(f, share) h = Floor(g) e = Cast<to = 7>(h)"
SIGNED = "c = Greater(s, fives) m = Neg(twos) e = Where(c, m, twos)"


@pytest.mark.parametrize(
    "nodes",
    [
        f'{SCALED} t = Concat<axis = 0>(rows, e) r = Resize(x, "", "", t)',
        f"{SCALED} p = Concat<axis = 0>(zeros, e, zeros, e) r = Pad(x, p)",
        f"{SIGNED} p = Concat<axis = 0>(zeros, e, zeros, twos) r = Pad(x, p)",
        f"{SIGNED} r = Slice(x, zeros, e, ones)",
        f"{SIGNED} r = Slice(x, e, s, ones)",
        "e = Sub(fives, s) r = Slice(x, zeros, e, ones)",
        "m = Sub(s, fives) c = Equal(m, twos) e = Where(c, far, m) r = Slice(x, zeros, e, ones)",
        "w = Mul(s, s) f = Cast<to = 1>(w) g = Sqrt(f) i = Cast<to = 6>(g) e = Cast<to = 7>(i)"
        " t = Concat<axis = 0>(rows, ones, e) r = Reshape(x, t)",
        "a, b = Split(both, parts) t = Concat<axis = 0>(a, ones, b) r = Reshape(x, t)",
    ],
)
def test_no_arithmetic_on_one_length_hides_that_rows_are_independent(nodes):
    text = f"""g (float[B, N] input) => (float[] y) <float share = {{0.7}}, int64[1] zeros = {{0}},
        int64[1] ones = {{1}}, int64[1] twos = {{2}}, int64[1] fives = {{5}},
        int64[1] far = {{{2**63 - 1}}}, int64[2] parts = {{1, 1}}> {{
        x = Sin(input) both = Shape(x) rows = Gather(both, zeros) s = Gather(both, ones)
        {nodes} y = Cos(r) }}"""
    model, feeds = parse(text), [{"input": signal(b, n)} for b, n in ((6, 12), (5, 7), (7, 3))]
    assert_all_shapes_hold(model, feeds)
    tiled, region = next(forced_tilings(model, feeds[0]))
    assert [len(stage.placements) for stage in region.stages] == [3]
    assert_same_outputs(model, tiled, feeds)


def test_a_computed_target_may_turn_into_minus_one():
    text = """g (float[N] x) => (float[?] y) <int64[1] fives = {5}, int64[1] rest = {-1}> {
        s = Shape(x) c = Greater(s, fives) t = Where(c, s, rest) y = Reshape(x, t) }"""
    assert_all_shapes_hold(parse(text), [{"x": signal(n)} for n in (12, 3)])


def test_one_name_for_two_inputs_makes_no_equality():
    model = parse(
        "g (float[N] a, float[N] b) => (float[N] y, float[N] z) { y = Relu(a) z = Relu(b) }"
    )
    shapes = infer(model, a=(4,), b=(4,))
    assert shapes.dims(model.graph.outputs[0]) != shapes.dims(model.graph.outputs[1])


def test_an_input_without_a_rank_is_sized_but_proves_nothing():
    model = parse("g (float[] x) => (float[] y) { y = Relu(x) }")
    shapes, (y,) = infer(model, x=(4, 8)), model.graph.outputs
    assert (shapes.nbytes(y), shapes.dims(y)) == (128, None)


def test_an_unknown_size_is_not_zero():
    model = parse("g (float[N] x) => (int64[1, ?] y) { y = NonZero(x) }")
    shapes, (y,) = infer(model, x=(4,)), model.graph.outputs
    assert (shapes.nbytes(y), shapes.unsized) == (None, [y])


def test_a_default_that_can_be_overridden_is_no_constant():
    model = parse(
        "g (float[N] x, int64[1] r) => (float[?] y) { y = Tile(x, r) }", {"r": np.array([2])}
    )
    assert infer(model, x=(4,)).constant(model.graph.inputs[1]) is None


def test_a_state_that_grows_in_a_loop_loses_its_length():
    text = """g (float[N, 3] x, int64 steps) => (float[?, 3] y) {
        y = Loop(steps, "", x) <body = b (int64 i, bool on, float[?, 3] s)
            => (bool go, float[?, 3] t) {
            go = Identity(on) t = Concat<axis = 0>(s, x) }> }"""
    model = parse(text)
    shapes = infer(model, x=(4, 3))
    rows, columns = shapes.dims(model.graph.outputs[0])
    assert rows != shapes.dims(model.graph.inputs[0])[0]
    assert columns == 3
