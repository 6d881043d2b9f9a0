"""Planning small models, and random graphs that are rich in views and in-place operators."""

import random

import numpy as np

from onnx_memopt.passes.buffer_share import BufferSharePass
from onnx_memopt.passes.inplace_inferer import InplaceInfererPass
from onnx_memopt.plan.records import read_plan
from tests.helpers import parse


def annotate(model, **goal):
    InplaceInfererPass(**goal)(model)
    BufferSharePass(**goal)(model)
    return read_plan(model)


def node_making(model, name):
    return next(node for node in model.graph.all_nodes() if node.outputs[0].name == name)


_STEPS = [
    "{y} = Relu({a})",
    "{y} = Tanh({a})",
    "{y} = Neg({a})",
    "{y} = Softmax({a})",
    "{y} = Identity({a})",
    "{y} = Add({a}, {b})",
    "{y} = Sub({a}, {b})",
    "{y} = Mul({a}, {b})",
    "{y} = Sum({a}, {b}, {c})",
    "{y} = MatMul({a}, w)",
    "{y} = Gelu({a})",
    "{y} = LayerNormalization<epsilon = 1.0>({a}, gain)",
    "{y}_ = Unsqueeze({a}, zero)\n{y}__ = Sigmoid({y}_)\n{y} = Squeeze({y}__, zero)",
    "{y}_ = Shape({b})\n{y}__ = Flatten<axis = 0>({a})\n{y} = Reshape({y}__, {y}_)",
    "{y}_ = ReduceMax({a}, zero)\n{y} = Add({y}_, {b})",
    "{y}_ = ReduceMax<keepdims = 0>({a})\n{y} = Sub({a}, {y}_)",
    "{y}_, {y}__ = Split<axis = 1, num_outputs = 2>({a})\n{y} = Concat<axis = 1>({y}__, {y}_)",
]
_BRANCH = (
    "{y}_ = ReduceMax<keepdims = 0>({c})\n{y}__ = Greater({y}_, half)\n{y} = If({y}__) <"
    "then_branch = t() => (float[?, 8] {y}t) {{ {y}s = Abs({a})\n{y}t = Neg({y}s) }},"
    "else_branch = e() => (float[?, 8] {y}e) {{ {y}e = Add({a}, {b}) }}>"
)


def random_model(seed, length=14):
    """A graph from x[rows, 8] with forks, views, subgraphs and several outputs."""
    rng = random.Random(seed)
    names, lines = ["x"], []
    for index in range(length):
        a, b, c = names[-1] if rng.random() < 0.6 else rng.choice(names), *rng.choices(names, k=2)
        step = _BRANCH if rng.random() < 0.08 else rng.choice(_STEPS)
        lines.append(step.format(y=f"v{index}", a=a, b=b, c=c))
        names.append(f"v{index}")
    outputs = ", ".join(f"float[?, 8] {name}" for name in [*rng.sample(names[1:-1], 2), names[-1]])
    weights = {
        "w": (8, 8),
        "gain": (8,),
        "zero": np.array([0]),
        "half": np.array(0.5, np.float32),
    }
    body = "\n".join(lines)
    return parse(f"g (float[rows, 8] x) => ({outputs}) {{ {body} }}", weights, opset=20)
