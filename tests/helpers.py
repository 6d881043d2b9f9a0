"""Building small models and running them."""

import math
import zlib

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from onnx_memopt.target.small_inputs import SmallInputs, live_bytes_formula
from onnx_memopt.target.timeline import build_timeline


def weight(name, shape):
    """Seeded values, scaled to keep activations near one."""
    fan_in = shape[0] if len(shape) == 2 else math.prod(shape[1:])
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return np.asarray(rng.standard_normal(shape) / math.sqrt(fan_in), np.float32)


def signal(*shape, seed=0):
    """Noise that drifts along every axis, so that no tile has the statistics of the whole."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    for ramp in np.ix_(*(np.linspace(-1, 1, size) for size in shape)):
        values += ramp
    return np.asarray(values, np.float32)


def parse(text, weights=None, opset=18, ir_version=10):
    """A model from a graph in ONNX text. Each weight is an array, or a shape to fill."""
    versions = {"com.microsoft": 1, "local": 1, "ai.onnx.ml": 5 if "TreeEnsemble<" in text else 3}
    others = [f'"{name}": {version}' for name, version in versions.items() if f"{name}." in text]
    imports = ", ".join([f'"": {opset}', *others])
    proto = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>{text}")
    for name, spec in (weights or {}).items():
        array = spec if isinstance(spec, np.ndarray) else weight(name, spec)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return ir.from_proto(proto)


def session(model, options=None):
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    options = options or ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def run(model, feed):
    return session(model).run(None, feed)


def assert_same_outputs(original, result, feeds, share=1e-4):
    """Integers must be equal, and floats within `share` of the largest reference value."""
    before, after = session(original), session(result)
    for feed in feeds:
        sizes = {name: array.shape for name, array in feed.items()}
        for wanted, got in zip(before.run(None, feed), after.run(None, feed), strict=True):
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), sizes
            if wanted.dtype.kind == "f":
                largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(got, wanted, 0, share * largest, err_msg=str(sizes))
            else:
                np.testing.assert_array_equal(got, wanted, err_msg=str(sizes))


def small_inputs(model, shapes, share=0.5):
    """The inputs that need at most this share of what the target size does."""
    live_bytes = live_bytes_formula(build_timeline(model.graph, shapes), shapes)
    most_bytes = int(share * live_bytes.hint)
    return SmallInputs(live_bytes, most_bytes, most_bytes)
