import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_memopt.goal import Goal
from onnx_memopt.modelio import load_model, to_proto
from onnx_memopt.passes import WeightsPass
from onnx_memopt.passes.weights import contents, duplicates
from onnx_memopt.passes.weights.folding import needless_copies, unfoldings
from onnx_memopt.target.estimate import estimate_peak
from tests.helpers import assert_same_outputs, parse, session, signal, weight
from tests.profiling import profile

MATRIX = weight("matrix", (64, 64))
TABLE = weight("table", (1000, 64))
FEEDS = [{"x": signal(rows, 64)} for rows in (512, 3, 0)]
IDS = [{"x": np.arange(rows * 3).reshape(3, rows) % 1000} for rows in (512, 1, 0)]
LEANEST = {"budget": 1, "max_slowdown": 10}
TWO_LAYERS = "g (float[N, 64] x {}) => (float[N, 64] y) {{ h = MatMul(x, a) y = MatMul(h, b) }}"
TIED = """g (int64[B, T] x) => (float[B, T, 1000] y) {{
    rows = Gather(table, x)
    h = Tanh(rows)
    {}
    y = MatMul(h, turned)
}}"""


@pytest.fixture
def free_unfolding(monkeypatch):
    """Takes every unfolding before the search, which finds one copy alone no gain."""
    monkeypatch.setattr(
        "onnx_memopt.passes.weights.needless_copies",
        lambda model, shapes: (
            [*needless_copies(model, shapes)] or unfoldings(estimate_peak(model, Goal(), shapes))
        ),
    )


def treated(model, feeds, **options):
    """The result and the notes, once it is shown to compute the same."""
    result = load_model(model)
    weights = WeightsPass(shapes={"x": feeds[0]["x"].shape}, **options)
    weights(result)
    assert_same_outputs(to_proto(load_model(model)), to_proto(result), feeds, share=1e-5)
    return result, "\n".join(weights.notes)


def runtime_weight_bytes(model, folder):
    """The bytes of the constants that the runtime ends up with, after its folding."""
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(folder / "folded.onnx")
    session(model, options)
    folded = ir.load(folder / "folded.onnx").graph
    return sum(value.const_value.nbytes for value in folded.initializers.values())


def saved_externally(model, folder):
    onnx.save(ir.to_proto(model), folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def test_equal_weights_are_merged():
    result, notes = treated(parse(TWO_LAYERS.format(""), {"a": MATRIX, "b": MATRIX}), FEEDS)
    assert list(result.graph.initializers) == ["a"]
    assert "duplicates merged: 1" in notes


@pytest.mark.parametrize("last", [(0.0, 1.0), (0.0, -0.0)])
def test_weights_that_differ_in_their_last_element_are_not(last):
    a, b = MATRIX.copy(), MATRIX.copy()
    a[-1, -1], b[-1, -1] = last
    assert not WeightsPass()(parse(TWO_LAYERS.format(""), {"a": a, "b": b})).modified


def test_a_default_that_the_caller_may_override_is_left_alone():
    model = parse(TWO_LAYERS.format(", float[64, 64] b"), {"a": MATRIX, "b": MATRIX})
    result, _ = treated(model, [*FEEDS, FEEDS[1] | {"b": MATRIX * 2}])
    assert list(result.graph.initializers) == ["a", "b"]


def test_constant_nodes_of_sibling_branches_are_merged():
    text = """g (float[N, 64] x, bool flag) => (float[N, 64] y) {
        y = If<then_branch = t () => (float[N, 64] p) { w = Constant() p = MatMul(x, w) },
               else_branch = e () => (float[N, 64] q) { w = Constant() h = Neg(x) q = MatMul(h, w) }
        >(flag)
    }"""
    model = parse(text)
    for node in model.graph.all_nodes():
        if node.op_type == "Constant":
            node.attributes.add(ir.AttrTensor("value", ir.tensor(MATRIX)))
    result, _ = treated(model, [FEEDS[1] | {"flag": np.array(flag)} for flag in (True, False)])
    assert len(result.graph.initializers) == 1
    assert "Constant" not in [node.op_type for node in result.graph.all_nodes()]


def test_external_weights_are_compared_without_being_held(tmp_path, monkeypatch):
    large = weight("large", (64, 2**15))
    weights = {"a": large, "b": large, "c": large + 1, "d": np.ascontiguousarray(large.T)}
    text = """g (float[N, 64] x) => (float[N, 64] y) {
        p = MatMul(x, a) q = MatMul(x, b) r = MatMul(x, c) h = Sum(p, q, r) y = MatMul(h, d)
    }"""
    model = load_model(saved_externally(parse(text, weights), tmp_path))
    hashed = []
    monkeypatch.setattr(duplicates, "digest", lambda t: hashed.append(t.name) or contents.digest(t))
    tracemalloc.start()
    WeightsPass(shapes={"x": (16, 64)}, **LEANEST)(model)
    most_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(model.graph.initializers) == ["a", "c"]
    assert hashed == ["a", "b"]
    assert most_bytes < large.nbytes / 2


@pytest.mark.parametrize("is_stored_twice", [False, True])
def test_a_tied_embedding_is_held_once(is_stored_twice, tmp_path):
    if is_stored_twice:
        model = parse(TIED.format(""), {"turned": np.ascontiguousarray(TABLE.T), "table": TABLE})
    else:
        model = parse(TIED.format("turned = Transpose(table)"), {"table": TABLE})
    result, notes = treated(model, IDS)
    assert runtime_weight_bytes(model, tmp_path) >= 2 * TABLE.nbytes
    assert runtime_weight_bytes(result, tmp_path) < 1.01 * TABLE.nbytes
    assert "Transpose" not in [kernel.op_type for kernel in profile(result, IDS[0])]
    assert "held once: 1" in notes
    assert not WeightsPass(shapes={"x": (3, 512)})(result).modified


def test_a_matrix_that_is_nearly_the_transpose_stays():
    turned = np.ascontiguousarray(TABLE.T)
    turned[-1, -1] += 1
    result, _ = treated(parse(TIED.format(""), {"turned": turned, "table": TABLE}), IDS)
    assert len(result.graph.initializers) == 2


def test_a_tie_that_costs_too_much_time_is_left():
    model = parse(TIED.format("turned = Transpose(table)"), {"table": TABLE})
    _, notes = treated(model, [IDS[1]])
    assert "held once" not in notes
    _, notes = treated(model, [IDS[1]], **LEANEST)
    assert "held once" in notes


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ("w = Cast<to = 1>(half) h = MatMul(x, w)", "only when needed"),
        ("w = Expand(row, full) h = MatMul(x, w)", "only when needed"),
        ("v = Tile(row, times) w = Tanh(v) h = MatMul(x, w)", "only when needed"),
        ("w = ConstantOfShape<value = float[1] {2}>(full) h = MatMul(x, w)", "only when needed"),
        ("w = Expand(row, full) t = Unsqueeze(x, last) a = Add(t, row) h = Mul(a, w)", "broadcast"),
        ("w = Cast<to = 1>(half) i = ArgMax<axis = 1>(x) h = Gather(w, i)", "after lookup"),
    ],
)
def test_folding_makes_no_large_copy(body, note, tmp_path, free_unfolding):
    weights = {
        "half": weight("half", (64, 1024)).astype(np.float16),
        "row": (1, 1024),
        "full": np.array([64, 1024]),
        "times": np.array([64, 1]),
        "last": np.array([2]),
    }
    used = {name: spec for name, spec in weights.items() if name in body}
    model = parse(f"g (float[N, 64] x) => (float[] y) {{ {body} y = Sin(h) }}", used)
    result, notes = treated(model, [{"x": signal(16, 64)}, *FEEDS[1:]], **LEANEST)
    assert note in notes
    assert runtime_weight_bytes(result, tmp_path) <= runtime_weight_bytes(model, tmp_path) * 0.51


def test_each_unfolded_copy_is_made_just_before_its_use():
    lines = [f"w{i} = Cast<to = 1>(half{i}) h{i + 1} = MatMul(h{i}, w{i})" for i in range(4)]
    weights = {f"half{i}": weight(f"{i}", (256, 256)).astype(np.float16) for i in range(4)}
    text = f"g (float[N, 256] x) => (float[N, 256] h4) {{ h0 = Sin(x) {' '.join(lines)} }}"
    feed = {"x": signal(64, 256)}
    result, _ = treated(parse(text, weights), [feed], **LEANEST)
    ran = [k.op_type for k in profile(result, feed) if k.op_type in ("Cast", "MatMul")]
    assert ran == ["Cast", "MatMul"] * 4


def test_filters_stay_constant():
    text = "g (float[1, 64, H, W] x) => (float[] y) { w = Cast<to = 1>(half) y = Conv(x, w) }"
    model = parse(text, {"half": weight("half", (256, 64, 3, 3)).astype(np.float16)})
    assert not WeightsPass(**LEANEST)(model).modified


def test_packed_weights_are_stored_largest_first():
    text = """g (float[N, 64] x) => (float[N, 65536] y) {
        h = Add(x, bias) y = MatMul(h, large)
    }"""
    model = parse(text, {"bias": (64,), "large": np.zeros((64, 65536), np.float32)})
    assert WeightsPass()(model).modified
    assert list(model.graph.initializers) == ["large", "bias"]
    assert not WeightsPass()(model).modified


def test_a_mask_that_follows_from_fixed_sizes_is_not_folded(tmp_path, free_unfolding):
    """The scores also depend on the mask's shape, so the mask cannot wait for all of that."""
    text = """g (float[4, 256, 256] x) => (float[] y) {
        sizes = Shape(x)  length = Gather(sizes, one)  places = Range(zero, length, one)
        column = Unsqueeze(places, last)  apart = Sub(column, places)
        near = Less(apart, one)  mask = Cast<to = 1>(near)
        square = Shape(mask)  target = Concat<axis = 0>(last, square)
        scores = Reshape(x, target)  y = Add(mask, scores)
    }"""
    model = parse(text, {"zero": np.array(0), "one": np.array(1), "last": np.array([-1])})
    result, notes = treated(model, [{"x": signal(4, 256, 256)}], **LEANEST)
    assert "only when needed" in notes
    assert runtime_weight_bytes(result, tmp_path) < 2**13 < runtime_weight_bytes(model, tmp_path)
