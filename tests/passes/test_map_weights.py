import sys

import numpy as np
import pytest

from onnx_memopt import optimize
from onnx_memopt.errors import InputError
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.passes import MapWeightsPass
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.units import MIB
from tests.helpers import assert_same_outputs, parse, signal

LAYERS = """g (float[{}, 1024] x) => (float[{}, 1024] y) {{
    h = MatMul(x, a)  turned = Transpose(b)  i = MatMul(h, turned)  y = Gemm<transB=1>(i, c)
}}"""
FILTERS = "g (float[1, 64, H, W] x) => (float[1, 64, H, W] y) { y = Conv<pads=[1,1,1,1]>(x, a) }"


def layers(rows="N", width=1024):
    shapes = {"a": (1024, width), "b": (1024, width), "c": (1024, 1024)}
    return parse(LAYERS.format(rows, rows), shapes)


def test_no_matrix_is_copied_and_the_outputs_stay():
    result, goal = layers(), Goal(Sizes({"x": (8, 1024)}), external_data=True, map_weights=True)
    assert estimate_peak(result, goal).weight_bytes == 12 * MIB
    mapping = MapWeightsPass.for_goal(goal)
    mapping(result)
    assert estimate_peak(result, goal).weight_bytes < MIB
    assert "packs them again" in mapping.notes[1]
    assert_same_outputs(layers(), result, [{"x": signal(rows, 1024)} for rows in (8, 1, 0)])


@pytest.mark.parametrize(("max_slowdown", "is_mapped"), [(1.0, False), (20, True)])
def test_filters_give_up_their_fast_layout_only_within_the_time(max_slowdown, is_mapped):
    original, result = (parse(FILTERS, {"a": (64, 64, 3, 3)}) for _ in range(2))
    mapping = MapWeightsPass(dims={"H": 64, "W": 64}, budget=1, max_slowdown=max_slowdown)
    assert mapping(result).modified == is_mapped
    assert ("filters that are not copied" in "".join(mapping.notes)) == is_mapped
    assert_same_outputs(original, result, [{"x": signal(1, 64, 5, 7)}])


def test_a_matrix_that_is_quantised_on_loading_stays_a_constant():
    text = """g (float[N, 256] x) => (float[N, 256] y) {
        q = QuantizeLinear(a, scale)  d = DequantizeLinear(q, scale)  y = MatMul(x, d) }"""
    model = parse(text, {"a": (256, 256), "scale": np.array(0.01, np.float32)})
    assert not MapWeightsPass()(model).modified


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells mapped pages apart")
@pytest.mark.parametrize("rows", ["N", pytest.param(1, marks=pytest.mark.slow)])
def test_the_budget_is_held_against_private_memory(rows, tmp_path):
    options = {"shapes": {"x": (1, 1024)}, "max_slowdown": 1000, "verify": False}
    result = optimize(layers(rows, 4096), map_weights=True, budget="16MiB", **options)
    report = result.report
    assert report.before.peak_bytes > 32 * MIB
    assert report.budget_met and report.after.mapped_bytes > 32 * MIB
    assert "--map-weights" in report.frontier[report.chosen_row].flags
    assert len(result.save(tmp_path / "m.onnx")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map_weights": True, "provider": "cuda"}, "is for the CPU"),
        ({"passes": "map-weights"}, "needs --map-weights"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        optimize(layers(), **options)
