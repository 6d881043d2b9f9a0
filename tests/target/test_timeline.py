from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.dependencies import captured
from onnx_memopt.target.timeline import build_timeline
from tests.helpers import parse

UNIT = 1000 * 4
BRANCH = """a = Exp(x) y = If(c) <
    then_branch = t () => (float[N] p) { b = Exp(a) d = Exp(b) p = Add(b, d) },
    else_branch = e () => (float[N] q) { q = Neg(x) }>"""


def model_of(nodes):
    return parse(f"g (float[N] x, bool c) => (float[N] y) {{ {nodes} }}")


def live_units(nodes):
    model = model_of(nodes)
    timeline = build_timeline(model.graph, infer_shapes(model, Sizes({"x": (1000,)})))
    return [nbytes / UNIT for nbytes in timeline.live_bytes]


def test_views_and_last_readers_take_no_buffer():
    assert live_units("a = Exp(x) b = Identity(a) d = Relu(b) y = Exp(d)") == [1, 1, 1, 2]


def test_a_value_with_a_later_reader_is_not_overwritten():
    assert live_units("a = Exp(x) b = Relu(a) y = Add(a, b)") == [1, 2, 3]


def test_an_output_is_never_a_view():
    assert live_units("a = Exp(x) y = Identity(a)") == [1, 2]


def test_a_body_counts_at_its_node_with_what_it_captures():
    assert live_units(BRANCH) == [1, 4]
    assert {value.name for value in captured(model_of(BRANCH).graph[-1])} == {"a", "x"}


def test_a_change_of_layout_frees_its_source_before_the_result_comes():
    text = "g (float[1, 16, 8, 8] x) => (float[] y) { a = Sin(x) b = Conv(a, w) y = Conv(b, w) }"
    model = parse(text, {"w": (16, 16, 1, 1)})
    timeline = build_timeline(model.graph, infer_shapes(model, Sizes({"x": (1, 16, 8, 8)})))
    assert (timeline.live_bytes[1], timeline.relaid_bytes[1]) == (3 * 4096, 4096)
