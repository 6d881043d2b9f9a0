"""Every declared pair runs on its real kernel, with the input and the output at one address."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnx_memopt.errors import InputError
from onnx_memopt.ops import aliasing
from tests.helpers import parse, signal

SHAPE = (3, 16, 37, 64)  # Large enough for several threads, and for a kernel's blocks to show.
X, OTHER, ROW = signal(*SHAPE), signal(*SHAPE, seed=1), signal(64)
CHANNELS = np.abs(signal(16)) + 0.5
POSITIVE = np.abs(X) + 0.5
LIKE_X = ["Add", "Sub", "Mul", "Div", "Sum", "Max", "Min", "PRelu"]
BROADCASTS = [OTHER, ROW, np.array(1.5, np.float32), signal(3, 1, 1, 64), signal(3, 16, 37, 1)]

# For each operator, calls of (inputs, attributes). Input 0 and the declared input change places.
CALLS = {
    **{name: [([X, other], {}) for other in BROADCASTS] for name in LIKE_X},
    **{
        name: [([X, a, b], {}) for a in BROADCASTS[:3] for b in BROADCASTS[:3]] + [([X], {})]
        for name in ["Sum", "Max", "Min"]
    },
    **{name: [([X > 0, o > 0], {}) for o in BROADCASTS[:2]] for name in ["And", "Or", "Xor"]},
    **{name: [([POSITIVE], {})] for name in ["Log", "Sqrt"]},
    **{name: [([X], {}), ([X], {"axis": 1})] for name in ["Softmax", "LogSoftmax"]},
    **{name: [([X, ROW], {})] for name in ["BiasGelu", "RMSNormalization"]},
    "Pow": [([POSITIVE, o], {}) for o in [*BROADCASTS, *np.array([[2], [3]], np.float32)]],
    "Not": [([X > 0], {})],
    "Cast": [([X * 9], {"to": onnx.TensorProto.INT32})],
    "Clip": [([X, *np.array([[-0.5], [0.5]], np.float32)], {})],
    "Reshape": [([X, np.array([-1, 4])], {})],
    "Squeeze": [([X[None], np.array([0])], {})],
    "Unsqueeze": [([X, np.array([0])], {})],
    "ScatterElements": [([X, np.ones((1, 2, 3, 4), np.int64), signal(1, 2, 3, 4)], {})],
    "TensorScatter": [([X, signal(3, 16, 2, 64), np.array([0, 5, 9])], {})],
    "LayerNormalization": [([X, ROW, ROW], {}), ([X, X[0, 0]], {"axis": 2})],
    "SimplifiedLayerNormalization": [([X, ROW], {})],
    "SkipLayerNormalization": [([X[0], OTHER[0], ROW, ROW, ROW], {}), ([X[0], X[1], ROW], {})],
    "InstanceNormalization": [([X, CHANNELS, CHANNELS], {})],
    "BatchNormalization": [([X, *[CHANNELS] * 4], {})],
    "Conv": [([X, signal(16, 16, 1, 1), CHANNELS, OTHER], {"activation": "Relu"})],
}


def both_ways(domain, op_type, index, inputs, attributes, device):
    """The output when it has memory of its own, and when it is bound to input `index`."""
    names = [f"in{position}" for position in range(len(inputs))]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, ["y"], domain=domain, **attributes)],
        "g",
        [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), None
            )
            for name, array in zip(names, inputs, strict=True)
        ],
        [onnx.helper.make_empty_tensor_value_info("y")],
    )
    imports = [onnx.helper.make_opsetid(*entry) for entry in {domain: 1, "": 24}.items()]
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=10)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [f"{device.upper()}ExecutionProvider"]
    session = ort.InferenceSession(model.SerializeToString(), options, providers)
    (wanted,) = session.run(None, dict(zip(names, inputs, strict=True)))

    values = [ort.OrtValue.ortvalue_from_numpy(array.copy(), device) for array in inputs]
    binding = session.io_binding()
    for name, value in zip(names, values, strict=True):
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y", device, 0, wanted.dtype, wanted.shape, values[index].data_ptr())
    session.run_with_iobinding(binding)
    return wanted, values[index].numpy().copy().view(wanted.dtype).reshape(wanted.shape)


def declared():
    for (domain, op_type), pairs in aliasing.declared_operators().items():
        for pair in pairs:
            for device in sorted(pair.devices):
                marks = [pytest.mark.gpu] * (device == "cuda")
                yield pytest.param(domain, op_type, pair.input, device, marks=marks)


@pytest.mark.parametrize(("domain", "op_type", "index", "device"), list(declared()))
def test_a_declared_pair_is_right_at_one_address(domain, op_type, index, device):
    for inputs, attributes in CALLS.get(op_type, [([X], {})]):
        if index == 1:
            inputs = inputs[::-1]
        wanted, got = both_ways(domain, op_type, index, inputs, attributes, device)
        assert np.array_equal(got, wanted, equal_nan=True)


@pytest.mark.parametrize(
    ("domain", "op_type", "attributes"),
    [
        ("", "Gelu", {"approximate": "tanh"}),
        ("com.microsoft", "QuickGelu", {}),
        ("", "Transpose", {}),
    ],
)
def test_the_same_check_fails_kernels_that_are_wrong_in_place(domain, op_type, attributes):
    wanted, got = both_ways(domain, op_type, 0, [X], attributes, "cpu")
    assert not np.allclose(got, wanted)


def test_what_the_stock_runtime_reuses():
    model = parse("g (float[4] x) => (float[4] y) { a = Identity(x)\nb = Relu(a)\ny = Add(b, b) }")
    assert [aliasing.runtime_reuse(node) for node in model.graph] == ["view", "overwrite", None]


@pytest.mark.parametrize(
    "arguments", [{"pairs": [0, 0]}, {"pairs": [(-1, 0)]}, {"kind": "x"}, {"providers": ["tpu"]}]
)
def test_a_bad_declaration_is_refused(arguments):
    with pytest.raises(InputError):
        aliasing.register_inplace("Mine", **arguments)
    assert ("", "Mine") not in aliasing.declared_operators()
