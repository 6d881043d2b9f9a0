"""Results without control flow, and those for a GPU, run on the CPU."""

import numpy as np
import pytest

from onnx_memopt import optimize
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.reserving import reserve_first
from onnx_memopt.goal import Sizes
from onnx_memopt.units import MIB
from tests.helpers import assert_same_outputs, parse, signal, small_inputs
from tests.profiling import profile

UNCHECKED = {"verify": False, "measure": False}
FEEDS = [{"x": signal(rows, 8)} for rows in (4099, 33, 1, 0)]


def widening():
    text = """g (float[N, 8] x) => (float[N, 8] y) {
        wide = MatMul(x, up) h = Tanh(wide) y = MatMul(h, down) }"""
    return parse(text, {"up": (8, 512), "down": (512, 8)})


def operators(result):
    return [node.op_type for node in result.model.graph.all_nodes()]


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
def test_a_flat_result_has_no_control_flow_and_takes_any_size(provider):
    goal = {"shapes": {"x": (2**20, 8)}, "provider": provider, "max_slowdown": 1.5}
    result = optimize(widening(), flat=True, **goal, **UNCHECKED)
    found = operators(result)
    assert 1 < found.count("Tanh") <= 32
    assert "--flat" in result.report.frontier[result.report.chosen_row].flags
    assert not [op for op in found if op in ("Scan", "Loop", "If") or "Sequence" in op]
    assert 3 * result.report.after.estimated_peak_bytes < result.report.before.estimated_peak_bytes
    assert_same_outputs(widening(), result.model, FEEDS)


def test_tiles_for_a_gpu_are_written_out_and_read_no_size_from_it():
    result = optimize(widening(), shapes={"x": (2**20, 8)}, provider="cuda", **UNCHECKED)
    found = operators(result)
    assert found.count("Tanh") > 1 and not {"Scan", "Size", "LSTM"} & set(found)
    assert_same_outputs(widening(), result.model, FEEDS)


def test_the_spare_tiles_of_a_small_batch_are_empty():
    text = """g (float[N, T, 8] x) => (float[N, T, 8] y) { wide = MatMul(x, up) h = Tanh(wide)
        heads = Reshape(h, split) p = Softmax<axis = 1>(heads) joined = Reshape(p, merge)
        y = MatMul(joined, down) }"""
    shapes = {"split": np.array([0, 0, -1, 64]), "merge": np.array([0, 0, -1])}
    model = parse(text, {"up": (8, 512), "down": (512, 8), **shapes})
    result = optimize(model, shapes={"x": (16, 2048, 8)}, flat=True, **UNCHECKED).model
    kernels = profile(result, {"x": signal(2, 50, 8)})
    sizes = [each.output_bytes for each in kernels if each.op_type == "Tanh"]
    assert len(sizes) > 2 and sum(sizes) == 2 * 50 * 512 * 4
    assert_same_outputs(model, result, [{"x": signal(n, 50, 8)} for n in (1, 2, 17, 40)])


@pytest.mark.parametrize(("rows", "least_bytes"), [(4099, 64 * MIB), (33, 0)])
def test_a_reservation_without_a_branch_runs_first_unless_the_input_is_small(rows, least_bytes):
    model = widening()
    shapes = infer_shapes(model, Sizes({"x": (4099, 8)}))
    reserve_first(model, shapes, 32 * MIB + 4, small_inputs(model, shapes))
    first = next(k for k in profile(model, {"x": signal(rows, 8)}) if k.op_type == "MatMul")
    assert least_bytes <= first.bytes_held < least_bytes + 4 * MIB
    assert_same_outputs(widening(), model, FEEDS)


@pytest.mark.parametrize(("mask", "is_tiled"), [("", False), (', "", mask', True)])
def test_fused_attention_holds_scores_on_a_gpu_only_with_a_mask_of_padding(mask, is_tiled):
    text = f"""g (float16[B, S, 64] x, int32[B, S] mask) => (float16[B, S, 64] y) {{
        y = com.microsoft.MultiHeadAttention<num_heads = 4, unidirectional = 1>(x, x, x{mask}) }}"""
    feed = {"x": np.zeros((8, 4096, 64), np.float16), "mask": np.ones((8, 4096), np.int32)}
    result = optimize(parse(text), inputs=feed, provider="cuda", max_slowdown=2, **UNCHECKED)
    assert (operators(result) != ["MultiHeadAttention"]) == is_tiled
