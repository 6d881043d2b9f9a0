import numpy as np
import pytest

from onnx_memopt import InputError, register_inplace, register_operator, register_scratch
from onnx_memopt.runtime import operators
from tests.helpers import parse, signal, weight
from tests.plan_helpers import node_making
from tests.runtime.session_helpers import open_session

EXECUTORS = [{}, {"budget": "1MiB", "evict": True}]
TEXT = """g (float[n, 16] x) => (float[n, 16] y) {
    a = MatMul(x, w)
    b = local.Scale(a, gain)
    y = MatMul(b, w)
}"""
WEIGHTS = {"w": (16, 16), "gain": (16,)}
W, GAIN = weight("w", (16, 16)), weight("gain", (16,))


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    monkeypatch.setattr(operators, "_OPERATORS", {})


def register_scale():
    calls = []

    def scale(call):
        calls.append(call)
        np.multiply(*call.inputs, out=call.outputs[0])

    register_operator("Scale", scale, domain="local")
    return calls


@pytest.mark.parametrize("keywords", EXECUTORS)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_python_operator_honours_its_declared_pair(keywords, in_place):
    calls, x = register_scale(), signal(5, 16)
    if in_place:
        register_inplace("Scale", domain="local")
    session = open_session(parse(TEXT, WEIGHTS), **keywords)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], (x @ W * GAIN) @ W, atol=1e-5)
    (call,) = calls
    assert (call.inputs[0].ctypes.data == call.outputs[0].ctypes.data) == in_place
    assert not call.inputs[0].flags.writeable
    assert [argument.name for argument in (*session.get_inputs(), *session.get_outputs())] == [
        "x",
        "y",
    ]


def test_inputs_outputs_and_scratch_are_views_of_the_arena():
    calls = register_scale()
    register_scratch("Scale", lambda call: 100 * call.shape()[0], domain="local")
    session = open_session(parse(TEXT, WEIGHTS))
    session.run(None, {"x": signal(16, 16)})
    arena, (call,) = session._executor.arena, calls
    assert call.scratch["scratch"].nbytes == 1600
    assert arena.nbytes == 1024 + 1024 + 1600
    for view in (call.inputs[0], call.outputs[0], call.scratch["scratch"]):
        assert arena.address <= view.ctypes.data <= arena.address + arena.nbytes - view.nbytes


@pytest.mark.parametrize("keywords", EXECUTORS)
def test_scratch_is_kept_until_the_named_node(keywords):
    def forward(call):
        call.scratch["signs"].view(bool)[:] = call.inputs[0].ravel() > 0
        np.maximum(call.inputs[0], 0, out=call.outputs[0])

    def backward(call):
        signs = call.scratch["signs"].view(bool).reshape(call.inputs[0].shape)
        np.multiply(call.inputs[0], signs, out=call.outputs[0])

    register_operator("Forward", forward, domain="local")
    register_operator("Backward", backward, domain="local")
    register_scratch(
        "Forward", lambda call: np.prod(call.shape()), domain="local", name="signs", until="back"
    )
    text = """g (float[n, 16] x) => (float[n, 16] y) {
        a = local.Forward(x)
        b = MatMul(a, w)
        c = MatMul(b, w)
        d = MatMul(c, w)
        y = local.Backward(d)
    }"""
    model, x = parse(text, {"w": W}), signal(64, 16)
    node_making(model, "y").name = "back"
    (y,) = open_session(model, **keywords).run(None, {"x": x})
    np.testing.assert_allclose(y, np.maximum(x, 0) @ W @ W @ W * (x > 0), atol=1e-4)


@pytest.mark.parametrize("keywords", EXECUTORS)
def test_own_shapes_and_types_after_a_size_that_depends_on_the_data(keywords):
    def summarise(call):
        call.outputs[0][...] = np.repeat(call.inputs[0], 2)
        call.outputs[1][...] = call.scratch["scratch"].size

    register_operator(
        "Summarise",
        summarise,
        domain="local",
        output_shapes=lambda call: [(2 * call.shape()[1],), ()],
        output_types=[np.float32, np.int64],
    )
    register_scratch("Summarise", lambda call: call.output_shapes[0][0], domain="local")
    text = """g (float[n] x) => (float[?] y, int64 count) {
        where = NonZero(x)
        twice, count = local.Summarise(where)
        y = Neg(twice)
    }"""
    y, count = open_session(parse(text), **keywords).run(None, {"x": np.float32([0, 1, 0, 1])})
    assert (y.tolist(), count.tolist()) == ([-1, -1, -3, -3], 4)


def test_its_error_reaches_the_caller():
    register_operator("Scale", lambda call: 1 / 0, domain="local")
    with pytest.raises(ZeroDivisionError):
        open_session(parse(TEXT, WEIGHTS)).run(None, {"x": signal(2, 16)})


def test_one_inside_a_subgraph_is_refused():
    register_scale()
    text = """g (float[4] x, bool c) => (float[4] y) {
        y = If(c) <then_branch = t() => (float[4] p) { p = local.Scale(x, x) },
                   else_branch = e() => (float[4] q) { q = Neg(x) }>
    }"""
    with pytest.raises(InputError, match="inside a subgraph"):
        open_session(parse(text))


@pytest.mark.parametrize(
    "keywords",
    [{"domain": ""}, {"domain": "a", "output_types": [str]}, {"domain": "a", "output_shapes": 1}],
)
def test_a_bad_registration_is_refused(keywords):
    with pytest.raises(InputError):
        register_operator("Mine", print, **keywords)
