"""Running a kernel with an input and its output at one address."""

import onnx_ir as ir
import onnxruntime as ort

from tests.fuzz.calls import Input


def both_ways(call, sizes, index, device):
    """The output in its own memory, and written over input `index`. None if it is too small."""
    feed = call.feed(sizes) | call.weights
    call.inputs = {name: Input(array.dtype, ["N"] * array.ndim) for name, array in feed.items()}
    call.weights = {}
    model = call.model()
    node = model.graph[-1]
    if index == 1:  # so that the operand that is broadcast is not the one written over
        first, second = node.inputs
        node.replace_input_with(0, second)
        node.replace_input_with(1, first)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [f"{device.upper()}ExecutionProvider"]
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, providers)
    wanted, shared = session.run(None, feed)[0], node.inputs[index].name
    if wanted.nbytes != feed[shared].nbytes:
        return None

    values = {name: ort.OrtValue.ortvalue_from_numpy(a.copy(), device) for name, a in feed.items()}
    binding = session.io_binding()
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    address = values[shared].data_ptr()
    binding.bind_output(call.outputs[0], device, 0, wanted.dtype, wanted.shape, address)
    for name in call.outputs[1:]:
        binding.bind_output(name, device)
    session.run_with_iobinding(binding)
    return wanted, values[shared].numpy().copy().view(wanted.dtype).reshape(wanted.shape)
