import itertools
import json
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from benchmarks import harness
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.wrap import wrap
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.passes import NoPatternPass
from onnx_memopt.target.arena import MOST_RESERVED_BYTES
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.units import GIB, MIB
from tests.helpers import assert_same_outputs, parse, run, session, signal, small_inputs
from tests.profiling import profile

TEXT = """g (float[N, 8] x) => (float[N, 8] y, float[N, 8] x, float[8, 1024] up, int64[2] shape) {
    wide = MatMul(x, up) h = Exp(wide) down = Transpose(up) y = MatMul(h, down)
    shape = Shape(h) }"""


def wrapped():
    model = parse(TEXT, {"up": (8, 1024)})
    assert NoPatternPass(shapes={"x": (4096, 8)})(model).modified
    return model


def arena_bytes_after_each_run(model, folder):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    running = session(model, options)
    for _ in range(2):
        running.run(None, {"x": signal(4096, 8)})
    events = json.loads(Path(running.end_profiling()).read_text())
    return [int(e["args"]["mem_arena_held"]) for e in events if e["args"].get("op_name") == "Exp"]


def test_the_second_run_takes_no_more_memory(tmp_path):
    first, second = arena_bytes_after_each_run(parse(TEXT, {"up": (8, 1024)}), tmp_path)
    assert second > 1.5 * first
    first, second = arena_bytes_after_each_run(wrapped(), tmp_path)
    assert second == first


def test_matrices_that_a_loop_must_now_pack_are_reported():
    looping = """g (float[N, 4, 8] x) => (float[N, 4, 8] y) {
        wide = MatMul(x, up) h = Exp(wide)
        y = Scan<num_scan_inputs = 1, body = b (float[4, 1024] row) => (float[4, 8] out) {
            out = MatMul(row, down) }>(h) }"""
    weights, one = {"up": (8, 1024), "down": (1024, 8)}, NoPatternPass(dims={"N": 4096})
    assert one(parse(looping, weights)).modified
    assert "pack their matrices on each call" in one.notes[0]
    assert one(parse(TEXT, {"up": (8, 1024)})).modified
    assert "matrices" not in one.notes[0]


def test_outputs_of_every_kind_keep_their_names_and_values():
    model, result = parse(TEXT, {"up": (8, 1024)}), wrapped()
    assert [value.name for value in result.graph.outputs] == ["y", "x", "up", "shape"]
    assert_same_outputs(model, result, [{"x": signal(count, 8)} for count in (77, 1, 0)])


def test_it_does_not_wrap_twice_or_for_nothing():
    assert not NoPatternPass(shapes={"x": (4096, 8)})(wrapped()).modified
    assert not NoPatternPass(shapes={"x": (16, 8)})(parse(TEXT, {"up": (8, 1024)})).modified


def test_stale_stored_shapes_do_not_size_the_results():
    model = parse(
        "g (float[N, 8] x) => (float[2, 1024] y) <float[2, 1024] wide, float[2, 1024] h> "
        "{ wide = MatMul(x, up) h = Exp(wide) y = Sin(h) }",
        {"up": (8, 1024)},
    )
    result = model.clone()
    assert NoPatternPass(shapes={"x": (4096, 8)})(result).modified
    assert run(result, {"x": signal(77, 8)})[0].shape == (77, 1024)


# Each tensor is too large for the regions that the earlier ones have left.
GROWING = """g (float[N, 256] x) => (float[N, 1] y) { a = MatMul(x, w1) b = MatMul(a, w2)
    c = MatMul(b, w3) d = MatMul(c, w4) e = MatMul(d, w5) f = MatMul(e, w6) h = MatMul(f, w7)
    y = MatMul(h, w8) }"""
WIDTHS = [256, 250, 1, 500, 1, 1000, 1, 2000, 1]
ROWS = 8192
RESERVED_BYTES = 64 * MIB + 4


def growing(reserved_bytes):
    weights = {f"w{i}": shape for i, shape in enumerate(itertools.pairwise(WIDTHS), 1)}
    model = parse(GROWING, weights)
    shapes = infer_shapes(model, Sizes({"x": (ROWS, 256)}))
    small = small_inputs(model, shapes)
    assert wrap(model, shapes, moves_filters=True, reserved_bytes=reserved_bytes, small=small)
    return model


def test_the_reservation_runs_first_and_holds_every_later_tensor():
    kernels = profile(growing(RESERVED_BYTES), {"x": signal(ROWS, 256)})
    first, *later = (each for each in kernels if each.op_type in ("LSTM", "MatMul"))
    assert first.op_type == "LSTM" and first.bytes_held >= 2 * (RESERVED_BYTES - 4)
    assert later[0].bytes_in_use < RESERVED_BYTES / 4
    assert {each.bytes_held for each in later} == {first.bytes_held}


@pytest.mark.parametrize("nbytes", [RESERVED_BYTES, MOST_RESERVED_BYTES, 64 * GIB])
def test_the_reservation_is_within_every_providers_limits_and_is_not_written(nbytes):
    model, sizes = growing(nbytes), Sizes({"x": (ROWS, 256)})
    (lstm,) = (node for node in model.graph.all_nodes() if node.op_type == "LSTM")
    steps, batch, _ = infer_shapes(model, sizes).concrete(lstm.inputs[0])
    floats = steps * batch * 4 * lstm.attributes.get_int("hidden_size")
    assert min(nbytes, MOST_RESERVED_BYTES) <= 4 * floats < 8 * GIB
    assert steps <= 65_535 and "clip" in lstm.attributes
    assert estimate_peak(model, Goal(sizes)).peak_bytes < 128 * MIB + 4 * floats / 10


@pytest.mark.parametrize("rows", [ROWS // 2, 1, 0])
def test_a_small_input_reserves_nothing(rows):
    feed = {"x": signal(rows, 256)}
    kernels = profile(growing(RESERVED_BYTES), feed)
    assert {"MatMul", "LSTM"} & {each.op_type for each in kernels} == {"MatMul"}
    assert_same_outputs(growing(0), growing(RESERVED_BYTES), [feed])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the meter reads /proc")
def test_the_reservation_lowers_the_measured_peak(tmp_path):
    np.savez(tmp_path / "feed.npz", x=signal(ROWS, 256))
    peaks_mib = []
    for reserved_bytes in (0, RESERVED_BYTES, 2 * RESERVED_BYTES):
        ir.save(growing(reserved_bytes), tmp_path / "model.onnx")
        peaks_mib.append(harness.measure(tmp_path / "model.onnx", tmp_path / "feed.npz").peak_mib)
    print(peaks_mib)
    assert peaks_mib[1] < 0.75 * peaks_mib[0]
    assert peaks_mib[2] < peaks_mib[1] + 8  # Only the arena's own tables grow with it.
