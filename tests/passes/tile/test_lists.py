"""Loops that fill a list, as TorchScript exports a state-space model."""

import numpy as np
import pytest

from onnx_memopt.passes.canonicalise.lists import stack_lists
from tests.fuzz.differences import assert_shapes_hold, load, sizes_of
from tests.helpers import assert_same_outputs, parse, signal
from tests.passes.tile.test_tile import squeezed

PARTS = {
    "going": "going = Identity(yes)",
    "state": "following = Add(kept, step)",
    "append": "longer = SequenceInsert(list, following)",
    "stack": "axis = 1, new_axis = 1",
}
FEEDS = [{"x": signal(b, t, 1)} for b, t in ((1, 200), (3, 7), (1, 1), (0, 4))]


def model_of(layers=1, outputs="", opset=17, **parts):
    layer = """wide@ = Mul(x@, up) first@ = Gather<axis = 1>(wide@, zero) none@ = SequenceEmpty()
        shape@ = Shape(x@) count@ = Gather(shape@, one)
        all@, last@, sums@ = Loop(count@, yes, none@, first@) <body = step (int64 t, bool on,
            seq(float[]) list, float[] h) => (bool going, seq(float[]) longer, float[] following,
            float[] sum) {{ step = Gather<axis = 1>(wide@, t) kept = Tanh(h) sum = Cast<to = 1>(t)
            {going} {state} {append} }}>
        stack@ = ConcatFromSequence<{stack}>(all@)
        """.format(**PARTS | parts)
    text = "".join(
        layer.replace("@", str(n)) + f"x{n + 1} = ReduceMax<axes = [2]>(stack{n}) "
        for n in range(layers)
    ).replace("x0", "x")
    weights = {"up": signal(2048), "yes": np.array(True)}
    weights |= {"zero": np.array(0), "one": np.array(1)}
    return parse(
        f"g (float[B, T, 1] x) => (float[] x{layers}{outputs}) {{ {text} }}", weights, opset
    )


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"opset": 13},
        {"going": "going = Identity(on)"},
        {"stack": "axis = 0, new_axis = 1"},
        {"stack": "axis = -1, new_axis = 1"},
        {"append": "longer = SequenceInsert(list, h)"},
        {"append": "longer = SequenceInsert(list, first@)"},
    ],
)
def test_a_scan_gives_the_same_steps_and_states(parts):
    model = model_of(outputs=", float[] last0, float[] sums0", **parts)
    assert "stack0" in {value.name for value in assert_shapes_hold(model, FEEDS)}
    result = model.clone()
    assert stack_lists(result, sizes_of(FEEDS[0])) == 1
    assert not any("Sequence" in node.op_type for node in result.graph.all_nodes())
    assert load(model)[1] or not load(result)[1]
    assert_same_outputs(model, result, FEEDS, share=0)


@pytest.mark.parametrize(
    "parts",
    [
        {"going": "going = Less(t, one)"},
        {"state": "following = Concat<axis = 0>(kept, step)"},
        {"append": "longer = SequenceInsert(list, following, zero)"},
        {"append": "n = SequenceLength(list) longer = SequenceInsert(list, following)"},
        {"stack": "axis = 0"},
        {"outputs": ", seq(float[]) all0"},
    ],
)
def test_other_loops_stay(parts):
    assert stack_lists(model_of(**parts), sizes_of(FEEDS[0])) == 0


def test_stacked_layers_are_cut_along_their_channels():
    squeezed(model_of(2), [{"x": signal(1, 1000, 1)}, *FEEDS[1:3]], shrinks=4)
