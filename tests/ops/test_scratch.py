"""The shipped requests, against what the runtime's profiler says that each kernel took."""

import json
from pathlib import Path

import onnxruntime as ort
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Sizes
from onnx_memopt.ops import scratch
from tests.helpers import parse, session, signal

# The arena rounds a first request up to a power of two, so each is sized just under one.
HEADS = (2, 4, 360, 16)
TOKENS = (2, 360, 64)
KERNELS = [
    ("ConvTranspose<strides = [2, 2]>(x, w)", (2, 8, 64, 64), {"w": (8, 16, 4, 4)}),
    ("ConvTranspose<group = 2>(x, w)", (1, 8, 12000), {"w": (8, 6, 7)}),
    ("Softmax<axis = 1>(x)", (8, 128, 256), {}),
    ("LogSoftmax<axis = 0>(x)", (8, 128, 256), {}),
    ("LSTM<hidden_size = 32>(x, w, r)", (250, 32, 8), {"w": (1, 128, 8), "r": (1, 128, 32)}),
    ("GRU<hidden_size = 32>(x, w, r)", (340, 32, 8), {"w": (1, 96, 8), "r": (1, 96, 32)}),
    ("RNN<hidden_size = 32>(x, w, r)", (250, 32, 8), {"w": (1, 32, 8), "r": (1, 32, 32)}),
    (
        'GRU<hidden_size = 32, direction = "bidirectional">(x, w, r)',
        (340, 32, 8),
        {"w": (2, 96, 8), "r": (2, 96, 32)},
    ),
    (
        'LSTM<hidden_size = 32, direction = "bidirectional">(x, w, r)',
        (250, 32, 8),
        {"w": (2, 128, 8), "r": (2, 128, 32)},
    ),
    ("Where(c, x, x)", (4096, 64), {"c": signal(64) > 0}),
    ("Attention(x, x, x)", HEADS, {}),
    ("com.microsoft.Attention<num_heads = 4>(x, w, b)", TOKENS, {"w": (64, 192), "b": (192,)}),
    ("com.microsoft.MultiHeadAttention<num_heads = 4>(x, x, x)", (16, 300, 256), {}),
    (
        "com.microsoft.MultiHeadAttention<num_heads = 4>(x, x, x, , , b)",
        TOKENS,
        {"b": (1, 1, 360, 360)},
    ),
    ("com.microsoft.BiasGelu(x, b)", (4096, 64), {"b": (64,)}),
]


def one_node(call, shape, weights):
    rank = 4 if "hidden_size" in call else len(shape)
    result = ", ".join("?" * rank)
    return parse(f"g (float{list(shape)} x) => (float[{result}] y) {{ y = {call} }}", weights, 23)


@pytest.mark.parametrize(("call", "shape", "weights"), KERNELS, ids=[k[0] for k in KERNELS])
def test_a_request_is_what_the_kernel_takes(tmp_path, call, shape, weights):
    model = one_node(call, shape, weights)
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    running = session(model, options)
    running.run(None, {"x": signal(*shape)})
    events = json.loads(Path(running.end_profiling()).read_text())
    (kernel,) = [event["args"] for event in events if "mem_in_use_peak" in event.get("args", ())]
    measured = int(kernel["mem_in_use_peak"]) - int(kernel["mem_bytes_in_use"])
    requested = scratch.scratch_bytes(model.graph[0], infer_shapes(model, Sizes()))
    assert requested == pytest.approx(measured, rel=0.25)


def test_softmax_on_the_last_axis_asks_for_nothing():
    model = one_node("Softmax(x)", (8, 8), {})
    assert scratch.scratch_bytes(model.graph[0], infer_shapes(model, Sizes())) == 0


def test_requests_of_a_user_are_told_apart_by_lifetime(monkeypatch):
    monkeypatch.setattr(scratch, "_RULES", {})
    scratch.register_scratch("Neg", lambda call: call.shape()[0] * call.itemsize)
    scratch.register_scratch("Neg", lambda call: 7, name="saved", until=lambda node: "backward")
    model = one_node("Neg(x)", (8, 8), {})
    node, shapes = model.graph[0], infer_shapes(model, Sizes())
    assert scratch.scratch_bytes(node, shapes) == 32
    assert scratch.saved_scratch(node, shapes) == [scratch.ScratchRequest("saved", 7, "backward")]


def test_a_size_must_be_a_function():
    with pytest.raises(InputError, match="function"):
        scratch.register_scratch("Neg", 64)
