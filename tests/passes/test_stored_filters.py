"""Filters that loading does not copy."""

import pytest

from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.passes import StoredFiltersPass
from onnx_memopt.target.estimate import estimate_peak
from tests.helpers import assert_same_outputs, parse, signal

DEEP = [f"w{i}" for i in range(4)]


def network():
    layers = " ".join(f"h{i + 1} = Conv<pads = [1, 1, 1, 1]>(h{i}, w{i})" for i in range(4))
    text = f"""g (float[1, 16, H, W] x) => (float[1, 512, ?, ?] h4) {{
        wide = Conv(x, first) h0 = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(wide)
        {layers} }}"""
    return parse(text, {"first": (512, 16, 1, 1), **dict.fromkeys(DEEP, (512, 512, 3, 3))})


def goal(side, **more):
    return Goal(Sizes({"x": (1, 16, side, side)}), external_data=True, **more)


def test_the_filters_of_small_maps_stay_as_they_are_stored():
    model, wanted = network(), goal(56, max_slowdown=3)
    before = estimate_peak(model, wanted).peak_bytes
    assert StoredFiltersPass().run(model, wanted)
    gated = {node.inputs[0].name for node in model.graph if node.op_type == "Reshape"}
    assert gated and gated <= set(DEEP)
    assert estimate_peak(model, wanted).peak_bytes < 0.9 * before
    assert_same_outputs(network(), model, [{"x": signal(1, 16, n, 16)} for n in (56, 9)])


@pytest.mark.parametrize(
    "wanted",
    [
        goal(56, max_slowdown=1),
        goal(56, max_slowdown=3, budget_bytes=2**30),
        goal(56, provider="cuda"),
    ],
    ids=["no time", "budget met", "gpu"],
)
def test_filters_keep_the_fast_layout_where_nothing_is_to_gain(wanted):
    assert not StoredFiltersPass().run(network(), wanted)
