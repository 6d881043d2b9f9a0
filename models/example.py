"""Writes example.onnx: a small text encoder whose attention takes far more memory than its weights.

python models/example.py
"""

from pathlib import Path

import numpy as np
import onnx

VOCABULARY, POSITIONS, WIDTH, HEADS, HIDDEN, LAYERS = 256, 512, 64, 8, 256, 2

LAYER = """
    normed{i} = LayerNormalization(x{i}, gain)
    q{i} = MatMul(normed{i}, query{i})
    k{i} = MatMul(normed{i}, key{i})
    v{i} = MatMul(normed{i}, value{i})
    q_split{i} = Reshape(q{i}, split)
    k_split{i} = Reshape(k{i}, split)
    v_split{i} = Reshape(v{i}, split)
    queries{i} = Transpose<perm = [0, 2, 1, 3]>(q_split{i})
    keys{i} = Transpose<perm = [0, 2, 3, 1]>(k_split{i})
    values{i} = Transpose<perm = [0, 2, 1, 3]>(v_split{i})
    scores{i} = MatMul(queries{i}, keys{i})
    masked{i} = Add(scores{i}, bias)
    attention{i} = Softmax<axis = -1>(masked{i})
    context{i} = MatMul(attention{i}, values{i})
    by_token{i} = Transpose<perm = [0, 2, 1, 3]>(context{i})
    joined{i} = Reshape(by_token{i}, join)
    attended{i} = Add(x{i}, joined{i})
    wide{i} = MatMul(attended{i}, up{i})
    active{i} = Relu(wide{i})
    narrow{i} = MatMul(active{i}, down{i})
    x{next} = Add(attended{i}, narrow{i})
"""

GRAPH = """
<ir_version: 8, opset_import: ["": 18]>
encoder (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask)
    => (float[batch, {width}] embedding)
<
    int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] middle = {{1, 2}},
    int64[4] split = {{0, 0, {heads}, {head_width}}}, int64[3] join = {{0, 0, {width}}},
    float open = {{0}}, float closed = {{-10000}}
>
{{
    length = Shape<start = 1>(input_ids)
    tokens = Gather(token_table, input_ids)
    positions = Slice(position_table, zero, length, zero)
    x0 = Add(tokens, positions)
    is_real = Cast<to = 9>(attention_mask)
    key_bias = Where(is_real, open, closed)
    bias = Unsqueeze(key_bias, middle)
    {layers}
    embedding = ReduceMean<keepdims = 0>(x{last}, one)
}}
"""


def build() -> onnx.ModelProto:
    layers = "".join(LAYER.format(i=i, next=i + 1) for i in range(LAYERS))
    sizes = {"width": WIDTH, "heads": HEADS, "head_width": WIDTH // HEADS, "last": LAYERS}
    model = onnx.parser.parse_model(GRAPH.format(layers=layers, **sizes))
    for node in model.graph.node:
        node.name = node.output[0]

    shapes = {"token_table": (VOCABULARY, WIDTH), "position_table": (POSITIONS, WIDTH)}
    for i in range(LAYERS):
        shapes |= {f"{name}{i}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
        shapes |= {f"up{i}": (WIDTH, HIDDEN), f"down{i}": (HIDDEN, WIDTH)}
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape) / shape[0] ** 0.5 for name, shape in shapes.items()}
    for name, array in {**weights, "gain": np.ones(WIDTH)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    return model


if __name__ == "__main__":
    onnx.save(build(), Path(__file__).with_suffix(".onnx"))
