"""Runs of views that the runtime would fuse wrongly."""

import pytest

from onnx_memopt import optimize
from onnx_memopt.emit.views import settle_views
from tests.helpers import assert_same_outputs, parse, signal
from tests.portable import sizes_of

FEED = {"x": signal(4, 6)}


def views(ending, output):
    return parse(f"""g (float[4, 6] x) => ({output} y)
        <int64[1] first = {{0}}, int64[1] one = {{1}}, int64[2] wide = {{2, 12}}> {{
        s = Shape(x) lengths = Concat<axis = 0>(one, s) v = Reshape(x, lengths) {ending} }}""")


@pytest.mark.parametrize(
    ("ending", "output"),
    [
        ("y = Squeeze(v, first)", "float[4, 6]"),
        ("w = Reshape(v, wide) y = Exp(w)", "float[A, B]"),
        ("u = Identity(v) t = Squeeze(u, first) w = Reshape(t, wide) y = Exp(w)", "float[A, B]"),
    ],
)
def test_a_run_that_ends_in_a_static_shape_becomes_one_reshape(ending, output):
    result = views(ending, output)
    settle_views(result, sizes_of(FEED))
    assert [node.op_type for node in result.graph if node.op_type != "Exp"] == [
        "Constant",
        "Reshape",
    ]
    assert_same_outputs(views(ending, output), result, [FEED])


def test_a_shape_that_the_runtime_does_not_know_stays_hidden():
    result = views("w = Squeeze(v, first) y = Exp(w)", "float[A, B]")
    before = list(result.graph)
    settle_views(result, sizes_of(FEED))
    assert list(result.graph) == before


def test_an_output_declared_for_one_batch_size_serves_others():
    text = """g (float[N, 4096, 2] x) => (float[1, 4096, 2] y) {
        a = MatMul(x, k) b = Tanh(a) y = MatMul(b, j) }"""
    model = parse(text, {"k": (2, 4096), "j": (4096, 2)})
    feeds = [{"x": signal(batch, 4096, 2)} for batch in (1, 2)]
    result = optimize(model.clone(), inputs=feeds[0], flat=True, measure=False, verify=False).model
    assert result.graph.outputs[0].producer().op_type == "Squeeze"
    assert_same_outputs(model, result, feeds)
