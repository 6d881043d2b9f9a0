import gc
import weakref

import numpy as np
import onnxruntime as ort
import pytest

from onnx_memopt import InputError, register_operator
from onnx_memopt.runtime import operators
from tests.helpers import parse, run, signal
from tests.runtime.session_helpers import mlp, open_session


class Foreign:
    """A tensor of another library: it has DLPack and nothing else."""

    def __init__(self, array, device=(1, 0)):
        self.array, self.device = array, device

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self.device


WRAPPERS = [lambda array: array, Foreign, ort.OrtValue.ortvalue_from_numpy]
LOOP = """g (float[rows, 32] x) => (float[rows, 32] y) {
    y = Scan<num_scan_inputs = 1, body = b(float[32] r) => (float[32] t) {
        s = Tanh(r)
        t = Neg(s)
    }>(x)
}"""
KINDS = {
    "static": (mlp, {}),
    "evicting": (mlp, {"budget": "1MiB", "evict": True}),
    "whole": (lambda: parse(LOOP), {}),
}


@pytest.fixture(scope="module", params=KINDS)
def opened(request):
    build, keywords = KINDS[request.param]
    return build(), open_session(build(), **keywords)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_bind_once_and_run_many_times(opened, wrap):
    model, session = opened
    x, y = np.zeros((2, 5, 32), np.float32)
    output = wrap(y)
    binding = session.bind({"x": wrap(x)}, {"y": output})
    for seed in range(2):
        x[:] = signal(5, 32, seed=seed)
        assert binding.run()[0] is output
        np.testing.assert_allclose(y, run(model, {"x": x})[0], atol=1e-6)
        np.testing.assert_array_equal(x, signal(5, 32, seed=seed))


def test_an_output_that_is_not_bound_is_new_each_time(opened):
    model, session = opened
    binding = session.bind({"x": signal(5, 32)})
    (first,), (second,) = binding.run(), binding.run()
    assert not np.shares_memory(first, second)
    np.testing.assert_allclose(first, run(model, {"x": signal(5, 32)})[0], atol=1e-6)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_kernels_see_the_very_addresses(monkeypatch, wrap):
    monkeypatch.setattr(operators, "_OPERATORS", {})
    seen = []

    def spy(call):
        seen.append((call.inputs[0].ctypes.data, call.outputs[0].ctypes.data))
        call.outputs[0][...] = call.inputs[0]

    register_operator("Spy", spy, domain="local")
    text = """g (float[n, 8] x) => (float[?, ?] y) {
        v = Flatten<axis = 0>(x)
        s = local.Spy(v)
        y = Relu(s)
    }"""
    x, y = signal(4, 8), np.zeros((1, 32), np.float32)
    open_session(parse(text)).bind({"x": wrap(x)}, {"y": wrap(y)}).run()
    assert seen == [(x.ctypes.data, y.ctypes.data)]
    np.testing.assert_array_equal(y, np.maximum(x, 0).reshape(1, 32))


def test_bound_memory_is_kept_alive():
    x = signal(5, 32)
    alive = weakref.ref(x)
    binding = open_session(mlp()).bind({"x": x})
    del x
    gc.collect()
    assert alive() is not None
    np.testing.assert_array_equal(binding.run()[0], run(mlp(), {"x": signal(5, 32)})[0])


def test_a_donated_input_is_overwritten_and_saves_its_size():
    model = parse(
        "g (float[n, 32] x) => (float[n, 32] y) { a = Tanh(x)\ny = MatMul(a, w) }", {"w": (32, 32)}
    )
    session, x = open_session(model), signal(5, 32)
    (wanted,) = session.bind({"x": x}).run()
    assert session.stats.arena_bytes == x.nbytes
    np.testing.assert_array_equal(session.bind({"x": x}, donate=["x"]).run()[0], wanted)
    assert session.stats.arena_bytes == 0
    np.testing.assert_allclose(x, np.tanh(signal(5, 32)), atol=1e-6)


def test_an_output_never_stays_in_a_donated_input():
    model = parse("g (float[n] x) => (float[n] y) { a = Tanh(x)\ny = Neg(a) }")
    x = signal(9)
    (y,) = open_session(model).bind({"x": x}, donate=["x"]).run()
    assert not np.shares_memory(x, y)
    np.testing.assert_allclose(y, -np.tanh(signal(9)), atol=1e-6)


def test_an_output_whose_size_depends_on_the_data():
    session = open_session(
        parse("g (float[n] x) => (int64[1, ?] y) { a = Neg(x)\ny = NonZero(a) }")
    )
    x, y = np.float32([0, 1, 0, 2]), np.zeros((1, 2), np.int64)
    binding = session.bind({"x": x}, {"y": y})
    assert binding.run()[0].tolist() == [[1, 3]]
    x[0] = 1
    with pytest.raises(InputError, match="wrong shape"):
        binding.run()
    assert session.run(None, {"x": x})[0].tolist() == [[0, 1, 3]]


X, Y = np.zeros((2, 5, 32), np.float32)
FROZEN = np.frombuffer(bytes(640), np.float32).reshape(5, 32)
MISALIGNED = np.zeros(641, np.uint8)[1:].view(np.float32).reshape(5, 32)
MISMATCHES = {
    "must hold float32, not float64": ({"x": X.astype(float)}, {}),
    "must hold float32, not int32": ({"x": ort.OrtValue.ortvalue_from_numpy(X.view("i"))}, {}),
    "must hold float32, not >f4": ({"x": X.astype(">f4")}, {}),
    "takes .*, not 5x4x8": ({"x": X.reshape(5, 4, 8)}, {}),
    "'x' is not contiguous": ({"x": np.asfortranarray(X)}, {}),
    "'y' is not contiguous": ({"x": X}, {"y": Foreign(np.asfortranarray(Y))}),
    "not aligned": ({"x": MISALIGNED}, {}),
    "is on cuda:1, and must be on cpu": ({"x": Foreign(X, (2, 1))}, {}),
    "not list": ({"x": X.tolist()}, {}),
    "is 5x32 for these inputs, not 4x32": ({"x": X}, {"y": Y[:4]}),
    "read-only": ({"x": X}, {"y": FROZEN}),
    "overlaps 'x'": ({"x": X}, {"y": X}),
    "no output 'z'": ({"x": X}, {"z": Y}),
    "missing: x": ({}, {}),
}


@pytest.mark.parametrize("cause", MISMATCHES)
def test_a_mismatch_is_refused_when_binding(opened, cause):
    with pytest.raises(InputError, match=cause):
        opened[1].bind(*MISMATCHES[cause])


def test_only_writable_bound_inputs_can_be_donated(opened):
    with pytest.raises(InputError, match="read-only"):
        opened[1].bind({"x": FROZEN}, donate=["x"])
    with pytest.raises(InputError, match="cannot donate 'z'"):
        opened[1].bind({"x": X}, donate=["z"])
