import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.ops import scratch
from tests.helpers import parse


def one_node(call):
    return parse(f"g (float[8, 8] x) => (float[8, 8] y) {{ y = {call} }}")


def test_softmax_on_the_last_axis_asks_for_nothing():
    model = one_node("Softmax(x)")
    assert scratch.scratch_bytes(model.graph[0], infer_shapes(model, Sizes())) == 0


def test_requests_of_a_user_are_told_apart_by_lifetime():
    scratch.register_scratch("Neg", lambda call: call.shape()[0] * call.itemsize)
    scratch.register_scratch("Neg", lambda call: 7, name="saved", until=lambda node: "backward")
    model = one_node("Neg(x)")
    node, shapes = model.graph[0], infer_shapes(model, Sizes())
    assert scratch.scratch_bytes(node, shapes) == 32
    assert scratch.saved_scratch(node, shapes) == [scratch.ScratchRequest("saved", 7, "backward")]


def test_a_size_must_be_a_function():
    with pytest.raises(InputError, match="function"):
        scratch.register_scratch("Neg", 64)
