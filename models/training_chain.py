"""A forward and a backward pass through equal layers: the gradient of sum(h²)/2 for the input.

python models/training_chain.py LAYERS OUT.onnx
"""

import sys

import numpy as np
import onnx

WIDTH = 64


def build(layers: int) -> onnx.ModelProto:
    lines = [f"z{i} = MatMul(h{i}, w{i})\nh{i + 1} = Tanh(z{i})" for i in range(layers)]
    gradient = f"h{layers}"
    for i in reversed(range(layers)):
        lines += [
            f"square{i} = Mul(h{i + 1}, h{i + 1})",
            f"slope{i} = Sub(one, square{i})",
            f"dz{i} = Mul({gradient}, slope{i})",
            f"dh{i} = Gemm<transB = 1>(dz{i}, w{i})",
        ]
        gradient = f"dh{i}"

    rows, body = f"float[rows, {WIDTH}]", "\n".join(lines)
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> chain ({rows} h0) => ({rows} dh0)'
        f"<float one = {{1}}> {{{body}}}"
    )
    rng = np.random.default_rng(0)
    for i in range(layers):
        rotation = np.linalg.qr(rng.standard_normal((WIDTH, WIDTH)))[0].astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(rotation, f"w{i}"))
    return model


if __name__ == "__main__":
    onnx.save(build(int(sys.argv[1])), sys.argv[2])
