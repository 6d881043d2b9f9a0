"""Write branches.onnx: a dense mixture of twelve experts, with seeded weights.

The runtime's default order computes every expert before it adds any, so all of their results are
alive at once. `onnx-memopt models/branches.onnx -o out.onnx --passes schedule` mends that.
"""

from pathlib import Path

import numpy as np
import onnx

EXPERTS, FEATURES, WIDTH, HIDDEN = 12, 16, 256, 4


def build() -> onnx.ModelProto:
    shapes = {"embed": (FEATURES, WIDTH), "router": (WIDTH, EXPERTS), "head": (WIDTH, FEATURES)}
    shares = ", ".join(f"share{index}" for index in range(EXPERTS))
    lines = [
        "sum0 = MatMul(x, embed)",
        "scores = MatMul(sum0, router)",
        "shares = Softmax(scores)",
        f"{shares} = Split<axis = -1, num_outputs = {EXPERTS}>(shares)",
    ]
    for index in range(EXPERTS):
        shapes |= {f"down{index}": (WIDTH, HIDDEN), f"up{index}": (HIDDEN, WIDTH)}
        lines += [
            f"narrow{index} = MatMul(sum0, down{index})",
            f"active{index} = Relu(narrow{index})",
            f"expert{index} = MatMul(active{index}, up{index})",
            f"weighted{index} = Mul(expert{index}, share{index})",
            f"sum{index + 1} = Add(sum{index}, weighted{index})",
        ]
    lines.append(f"y = MatMul(sum{EXPERTS}, head)")

    tokens = f"float[batch, sequence, {FEATURES}]"
    body = "\n".join(lines)
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> branches ({tokens} x) => ({tokens} y) {{{body}}}'
    )
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        array = (rng.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


if __name__ == "__main__":
    onnx.save(build(), Path(__file__).with_suffix(".onnx"))
