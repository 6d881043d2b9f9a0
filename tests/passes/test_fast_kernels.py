"""A body runs the kernels that the original does, as the runtime's own saved graph tells."""

from collections import Counter

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.wrap import wrap
from onnx_memopt.goal import Goal
from onnx_memopt.passes import TilePass
from onnx_memopt.target.estimate import estimate_peak
from tests.fuzz.differences import sizes_of
from tests.helpers import assert_same_outputs, parse, session, signal, weight
from tests.tiling import count_scans

SHAPES = {"u": (32, 3, 3, 3), "v": (32, 32, 3, 3), "b": (32,), "w": (3, 32, 3, 3)}
PADDED = "Conv<pads = [1, 1, 1, 1]>"
FILTERS = {
    "stored": "k = Identity(v)  c = Identity(b)",
    "cast": "h = Cast<to = 11>(v)  k = Cast<to = 1>(h)  c = Identity(b)",
    "reshaped": "f = Flatten(v)  s = Shape(v)  k = Reshape(f, s)  c = Transpose(b)",
    "standardised": "m = ReduceMean(v, inner)  k = Sub(v, m)  c = Identity(b)",
}


def floating(filters, dtype):
    kind = "float16" if dtype is np.float16 else "float"
    text = f"""g ({kind}[1, 3, H, W] x) => ({kind}[1, 3, H, W] y) {{ {FILTERS[filters]}
        p = {PADDED}(x, u)  q = Relu(p)  r = {PADDED}(q, k, c)  t = Add(q, r)
        y = {PADDED}(t, w) }}"""
    weights = {name: weight(name, shape).astype(dtype) for name, shape in SHAPES.items()}
    return parse(text, weights | {"inner": np.array([1, 2, 3])})


def quantised():
    lines = ["x_q = QuantizeLinear(x, s, z)  x_d = DequantizeLinear(x_q, s, z)"]
    calls = {"p": f"{PADDED}(x_d, u_d)", "r": f"{PADDED}(p_d, v_d)", "t": "Add(p_d, r_d)"}
    lines += [f"{name}_d = DequantizeLinear({name}, fine, centre)" for name in "uvw"]
    for name, call in (calls | {"y": f"{PADDED}(t_d, w_d)"}).items():
        lines += [f"{name} = {call}  {name}_q = QuantizeLinear({name}, s, z)"]
        lines += [f"{name}_d = DequantizeLinear({name}_q, s, z)"]
    weights = {name: (weight(name, SHAPES[name]) * 60).astype(np.int8) for name in "uvw"}
    weights |= {"s": np.array(0.04, np.float32), "fine": np.array(1 / 60, np.float32)}
    weights |= {"z": np.array(128, np.uint8), "centre": np.array(0, np.int8)}
    text = f"g (float[1, 3, H, W] x) => (float[1, 3, H, W] y_d) {{ {' '.join(lines)} }}"
    return parse(text, weights)


MODELS = {name: (floating(name, np.float32), np.float32) for name in FILTERS}
MODELS |= {f"{n} float16": (floating(n, np.float16), np.float16) for n in ("stored", "reshaped")}
MODELS["quantised"] = quantised(), np.float32


def saved_kernels(model, path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(path)
    session(model, options)
    return Counter((node.domain, node.op_type) for node in ir.load(path).graph.all_nodes())


def convolutions(kernels):
    return {key: n for key, n in kernels.items() if "Conv" in key[1]}


@pytest.mark.parametrize("rewrite", ["tile", "wrap", "tile and wrap"])
@pytest.mark.parametrize("name", MODELS)
def test_a_body_keeps_the_convolutions_of_the_original(name, rewrite, tmp_path):
    model, dtype = MODELS[name]
    feed, result = {"x": signal(1, 3, 640, 384).astype(dtype)}, model.clone()
    if "tile" in rewrite:
        TilePass().run(result, Goal(sizes_of(feed), budget_bytes=1, max_slowdown=1.5))
        assert count_scans(result)
    if "wrap" in rewrite:
        assert wrap(result, infer_shapes(result, sizes_of(feed)), moves_filters=True)
    before, after = (saved_kernels(each, tmp_path / "saved.onnx") for each in (model, result))
    assert convolutions(after) == convolutions(before)
    assert not any("Reorder" in op_type for _, op_type in after - before)
    for node in result.graph.all_nodes():  # further out, integer filters would not be packed
        if node.op_type == "DequantizeLinear" and node.inputs[0].is_initializer():
            assert node.inputs[0].graph is node.graph
    feeds = [{"x": feed["x"][:, :, :331, :97]}]
    assert_same_outputs(model, result, feeds, share=2e-3 if dtype is np.float16 else 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_the_estimate_has_the_convolutions_of_the_saved_graph(name, tmp_path):
    model, _ = MODELS[name]
    saved = saved_kernels(model, tmp_path / "saved.onnx")
    kernels = estimate_peak(model, Goal(sizes_of({"x": signal(1, 3, 8, 8)}))).program.kernels
    kinds = Counter(work.kind for kernel in kernels for work in kernel.work)
    assert kinds["blocked convolution"] == saved["com.microsoft.nchwc", "Conv"]
    assert kinds["integer product"] == saved["com.microsoft", "QLinearConv"]
    dequantisers = sum(kernel.node.op_type == "DequantizeLinear" for kernel in kernels)
    assert dequantisers == saved["", "DequantizeLinear"]
