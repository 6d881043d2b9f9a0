"""The runtime aborts on loading if a subgraph captures some values that follow a dequantiser."""

import numpy as np
import pytest

from tests.helpers import assert_same_outputs, parse, signal, weight
from tests.recurrent import RAGGED, STEPS, shrunk

FORMS = {
    "view": "{0} = Reshape(levels, {0}_shape)",
    "two views": "wide = Unsqueeze(levels, zero) {0} = Squeeze(wide, zero)",
    "idle node": "same = Identity(levels) {0} = Reshape(same, {0}_shape)",
    "quantiser": "again = QuantizeLinear(levels, s, z) {0} = DequantizeLinear(again, s, z)",
}
CELL = """a = MatMul(now, w2) b = MatMul(h, r2) sum = Add(a, b) new = Tanh(sum)
    live = Less(t, column) next = Where(live, new, h)"""
RECURRENCES = {
    "kernel": '"", last = RNN<hidden_size = 32>(x, w, r, "", lengths, h0)',
    "scan": f"""last = Scan<num_scan_inputs = 2, body = step (float[?, 32] h, float[?, 32] now,
        int32 t) => (float[?, 32] next) {{ {CELL} }}>(h2, x, times)""",
}
SHAPES = {"x": [0, 0, 32], "h0": [1, -1, 32], "h2": [-1, 32], "w": [1, 32, 32]}


def feed_of(lengths):
    rows = len(lengths)
    return {
        "x_in": signal(STEPS, rows, 32),
        "h0_in": signal(1, rows, 32),
        "h2_in": signal(rows, 32),
        "lengths": np.int32(lengths),
    }


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("recurrence", "operand"), [("kernel", "x"), ("kernel", "w"), ("scan", "x"), ("scan", "h2")]
)
def test_the_result_loads(recurrence, operand, form):
    plain = " ".join(f"{name} = Neg({name}_in)" for name in SHAPES if name != operand)
    text = f"""g (float[{STEPS}, B, 32] x_in, float[1, B, 32] h0_in, float[B, 32] h2_in,
        int32[B] lengths) => (float[] last)
    <float s = {{0.05}}, uint8 z = {{128}}, int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
        q = QuantizeLinear({operand}_in, s, z) levels = DequantizeLinear(q, s, z)
        {FORMS[form].format(operand)} {plain} column = Unsqueeze(lengths, one)
        {RECURRENCES[recurrence]} }}"""
    weights = {"w_in": weight("w", (1, 32, 32)), "r": (1, 32, 32), "w2": (32, 32), "r2": (32, 32)}
    weights |= {f"{operand}_shape": np.array(SHAPES[operand]), "times": np.int32(range(STEPS))}
    model = parse(text, weights)
    feeds = [feed_of(RAGGED), feed_of([3, 1])]
    assert_same_outputs(model, shrunk(model, feeds[0]), feeds)
