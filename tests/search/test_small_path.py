"""Small inputs run the original graph, beside the loops for large ones."""

import functools
import tempfile

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_memopt import optimize
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.graph.editing import stored_weights
from onnx_memopt.graph.roles import NodeRole, has_role
from onnx_memopt.ops.dims import minimum
from onnx_memopt.passes.tile.tiles import Tiles
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.target.small_inputs import bytes_at, live_bytes_formula
from onnx_memopt.target.timeline import build_timeline
from onnx_memopt.units import MIB, PAGE_BYTES
from tests.helpers import assert_same_outputs, parse, run, session, signal
from tests.profiling import profile
from tests.tiling import forced_tilings

UNCHECKED = {"verify": False, "measure": False}
TARGET = {"x": (32, 512, 32)}


def attention():
    text = """g (float[batch, seq, 32] x) => (float[batch, seq, 32] y) {
        q = MatMul(x, wq) k = Transpose<perm = [0, 2, 1]>(x) scores = MatMul(q, k)
        p = Softmax(scores) mixed = MatMul(p, x) h = MatMul(mixed, up) a = Tanh(h)
        y = MatMul(a, down) }"""
    return parse(text, {"wq": (32, 32), "up": (32, 512), "down": (512, 32)})


def convolutions(channels):
    text = """g (float[batch, 3, height, width] x) => (float[batch, 2, height, width] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, stem) b = Relu(a) c = Conv(b, wide) d = Relu(c)
        y = Conv(d, head) }"""
    weights = {"stem": (channels, 3, 3, 3), "wide": (channels, channels, 1, 1)}
    return parse(text, weights | {"head": (2, channels, 1, 1)})


@functools.cache
def optimised():
    return optimize(attention(), shapes=TARGET, **UNCHECKED)


def has_small_path(result):
    return any(has_role(node, NodeRole.SMALL_PATH) for node in result.model.graph)


def large_weights(model):
    return [id(t) for _, t in stored_weights(model.graph) if t.nbytes > PAGE_BYTES]


@pytest.mark.parametrize("shape", [(32, 512), (1, 2048), (64, 16), (4, 64)])
def test_the_formula_follows_the_live_bytes_at_other_sizes(shape):
    model, sizes = attention(), Sizes({"x": (*shape, 32)})
    shapes = infer_shapes(model, Sizes(TARGET))
    formula = live_bytes_formula(build_timeline(model.graph, shapes), shapes)
    live_bytes = build_timeline(model.graph, infer_shapes(model, sizes)).peak_bytes
    assert 0.9 * live_bytes <= bytes_at(formula, sizes) <= 2 * live_bytes


@pytest.mark.parametrize(
    ("shape", "loops"), [((1, 12), False), ((4, 64), False), ((31, 500), True)]
)
def test_only_large_inputs_enter_a_loop(shape, loops):
    feed = {"x": signal(*shape, 32)}
    assert ("Scan" in {each.op_type for each in profile(optimised().model, feed)}) == loops
    assert_same_outputs(attention(), optimised().model, [feed])


def test_fixing_the_free_dimensions_keeps_the_branches():
    options, feed = ort.SessionOptions(), {"x": signal(31, 500, 32)}
    for name, size in (("batch", 31), ("seq", 500)):
        options.add_free_dimension_override_by_name(name, size)
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = f"{folder}/saved.onnx"
        outputs = session(optimised().model, options).run(None, feed)
        assert "Scan" not in {node.op_type for node in onnx.load(f"{folder}/saved.onnx").graph.node}
    assert np.allclose(outputs[0], run(attention(), feed)[0], atol=1e-4)


def test_the_file_is_valid_and_holds_each_weight_once():
    model = optimised().model
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert has_small_path(optimised())
    assert len(large_weights(model)) == len(set(large_weights(model))) == 2


def test_the_report_and_the_plan_are_those_of_the_branch_that_runs():
    report, model = optimised().report, optimised().model
    assert report.small.shapes == {"x": (1, 16, 32)}
    assert report.small.time_ratio == pytest.approx(1, abs=0.03)
    again = estimate_peak(model, Goal(Sizes(TARGET))).peak_bytes
    assert again == pytest.approx(report.after.estimated_peak_bytes, rel=0.15)
    assert optimised().plan.arena_bytes < 16 * MIB  # the original's scores take 32


@pytest.mark.parametrize("size", [{"x": (1, 12, 32)}, {"batch": 1, "seq": 12}])
def test_a_small_further_size_costs_the_target_nothing(size):
    result = optimize(attention(), shapes=TARGET, also_at=[size], **UNCHECKED)
    peaks = [each.report.after.estimated_peak_bytes for each in (result, optimised())]
    assert peaks[0] <= 1.03 * peaks[1]
    assert result.report.also_at[0].time_ratio == pytest.approx(1, abs=0.03)


def test_few_filters_serve_both_branches_from_one_copy_in_the_file():
    model = convolutions(64)
    result = optimize(
        model, shapes={"x": (1, 3, 1024, 1024)}, also_at=[{"x": (1, 3, 8, 8)}], **UNCHECKED
    )
    assert has_small_path(result)
    assert len(large_weights(result.model)) == len(set(large_weights(result.model))) == 2
    for side in (8, 640):
        feed = {"x": signal(1, 3, side, side)}
        assert "ReorderOutput" in {each.op_type for each in profile(result.model, feed)} or (
            "ReorderOutput" not in {each.op_type for each in profile(model, feed)}
        )
        assert_same_outputs(model, result.model, [feed])


def test_many_filters_are_not_held_twice():
    result = optimize(convolutions(2048), shapes={"x": (1, 3, 512, 512)}, **UNCHECKED)
    assert result.report.rewritten and not has_small_path(result)


def test_a_budget_outranks_small_calls():
    text = """g (float[batch, seq, 64] x) => (float[batch, seq, 64] y) { a = MatMul(x, up)
        b = Tanh(a) c = MatMul(b, wide) d = Tanh(c) y = MatMul(d, down) }"""
    model = parse(text, {"up": (64, 2048), "wide": (2048, 2048), "down": (2048, 64)})
    options = {"shapes": {"x": (64, 512, 64)}, **UNCHECKED}
    fast, lean = optimize(model, **options).report, optimize(model, budget=1, **options).report
    assert fast.small.time_ratio < 1.1 < lean.small.time_ratio
    assert lean.after.estimated_peak_bytes < fast.after.estimated_peak_bytes
    assert any("the budget outranks the speed of small calls" in note for note in lean.notes)


def test_several_callers_share_the_weights_and_fit_a_budget_together():
    options = {"shapes": TARGET, "budget": "37MiB", **UNCHECKED}
    one, four = (optimize(attention(), concurrency=n, **options) for n in (1, 4))
    peaks = [
        estimate_peak(each.model, Goal(Sizes(TARGET), concurrency=4)).peak_bytes
        for each in (one, four)
    ]
    assert four.report.budget_met and peaks[1] <= 37 * MIB < peaks[0]


@pytest.mark.slow
def test_loops_are_checked_at_the_sizes_that_the_small_path_keeps_from_them(monkeypatch):
    piece_of = Tiles.piece_of

    def wrong_in_one_trip(tiles, tile, value, cut):
        one = tiles.body.op("Cast", tiles.body.dim(minimum(tiles.beside_core, 1)), to=1)
        return tiles.body.op("Mul", piece_of(tiles, tile, value, cut), one)

    monkeypatch.setattr(Tiles, "piece_of", wrong_in_one_trip)
    result = optimize(attention(), shapes=TARGET, measure=False)
    assert any("'tile'" in note and "differs" in note for note in result.report.notes)
    assert_same_outputs(attention(), result.model, [{"x": np.ones((1, 3, 32), np.float32)}])


@pytest.mark.parametrize("rows", [3, 5, 7])
def test_a_middling_batch_repeats_no_row(rows):
    text = """g (float[batch, seq, 8] x) => (float[batch, seq, 8] y) {
        wide = MatMul(x, up) h = Tanh(wide) y = MatMul(h, down) }"""
    model = parse(text, {"up": (8, 64), "down": (64, 8)})
    tiled, _ = next(iter(forced_tilings(model, {"x": signal(32, 64, 8)}, 1, units=1)))
    kernels = profile(tiled, {"x": signal(rows, 30, 8)})
    assert sum(k.output_bytes for k in kernels if k.op_type == "Tanh") == rows * 30 * 64 * 4


@pytest.mark.slow
def test_the_peak_is_measured_with_all_callers():
    one, four = (
        optimize(attention(), shapes=TARGET, concurrency=n, verify=False).report for n in (1, 4)
    )
    assert four.before.peak_bytes > 1.5 * one.before.peak_bytes
