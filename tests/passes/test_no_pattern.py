import json
from pathlib import Path

import onnxruntime as ort

from onnx_memopt.passes import NoPatternPass
from tests.helpers import assert_same_outputs, parse, run, session, signal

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
