"""A range that is measured at run time magnifies any change of rounding before it."""

import numpy as np
import pytest

from onnx_memopt.goal import Goal
from onnx_memopt.passes import TilePass
from tests.fuzz.differences import sizes_of
from tests.helpers import assert_same_outputs, parse, signal

LAYER = """q{i}, s{i}, z{i} = DynamicQuantizeLinear(x{i}) p{i} = MatMulInteger(q{i}, up, z{i})
    f{i} = Cast<to = 1>(p{i}) g{i} = Mul(f{i}, s{i}) h{i} = {step} x{j} = MatMul(h{i}, down)"""


@pytest.mark.parametrize(
    ("step", "outside"), [("LayerNormalization(g{i}, gain)", ["p0"]), ("Sin(g{i})", [])]
)
def test_only_the_last_integer_product_shares_a_loop_with_a_layer_norm(step, outside):
    layers = " ".join(LAYER.format(i=i, j=i + 1, step=step.format(i=i)) for i in range(2))
    up = np.random.default_rng(0).integers(-60, 60, (8, 1024), dtype=np.int8)
    text = f"g (float[N, 8] x0) => (float[N, 8] x2) {{ {layers} }}"
    model = parse(text, {"up": up, "down": (1024, 8), "gain": (1024,)})
    result = model.clone()
    goal = Goal(sizes_of({"x0": signal(2**16, 8)}), budget_bytes=1, max_slowdown=2)
    assert TilePass().run(result, goal)
    assert [n.outputs[0].name for n in result.graph if n.op_type == "MatMulInteger"] == outside
    assert_same_outputs(model, result, [{"x0": signal(300, 8)}, {"x0": signal(20_001, 8)}])
