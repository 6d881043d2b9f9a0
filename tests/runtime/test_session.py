import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_memopt import InputError, Session
from onnx_memopt.modelio import save_model
from onnx_memopt.ops import aliasing
from onnx_memopt.ops.dims import dim
from onnx_memopt.ops.facts import Fact
from onnx_memopt.runtime import executor
from onnx_memopt.runtime.executor import BudgetError, budget_for, usable_bytes
from tests.helpers import parse, run, session, signal
from tests.plan_helpers import annotate, random_model
from tests.runtime.session_helpers import MLP, assert_agrees, mlp, one_thread, open_session

ROW_BYTES = 32 * 4


def rows(count, width=32):
    return {"x": signal(count, width)}


def test_tensors_share_one_arena():
    model, planned = mlp(), open_session(mlp())
    assert_agrees(planned, model, rows(100))
    stats = planned.stats
    assert (stats.segments, stats.overwrites, stats.unplanned) == (5, 2, None)
    assert stats.arena_bytes == stats.lower_bound_bytes == 2 * 100 * ROW_BYTES


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(s, marks=pytest.mark.slow) for s in range(10, 60))]
)
def test_random_graphs_agree_at_changing_sizes(seed):
    model = random_model(seed)
    planned = open_session(model)
    for count in (9, 1, 300, 9):
        assert_agrees(planned, model, rows(count, 8))
    assert planned.stats.unplanned is None


def test_it_describes_the_model_as_the_runtime_does():
    model = mlp()
    model.metadata_props["author"] = "me"
    stock, planned = session(model), open_session(model)
    for getter in ("get_inputs", "get_outputs"):
        wanted, got = (
            [(a.name, a.type, a.shape) for a in getattr(s, getter)()] for s in (stock, planned)
        )
        assert got == wanted
    assert planned.get_providers() == stock.get_providers()
    assert planned.get_modelmeta().custom_metadata_map == {"author": "me"}
    assert planned.get_modelmeta().graph_name == "g"


@pytest.mark.parametrize("form", ["path", "external", "bytes", "proto"])
def test_every_form_of_model(tmp_path, form):
    path = tmp_path / "a model.onnx"
    save_model(mlp(), path, external_data=form == "external")
    given = {"bytes": path.read_bytes, "proto": lambda: onnx.load(path)}.get(form, lambda: path)
    planned = open_session(given())
    assert_agrees(planned, mlp(), rows(3))
    assert planned.stats.segments == 5


def test_the_options_are_left_as_they_were():
    options = one_thread()
    Session(mlp(), options)
    assert (options.optimized_model_filepath, options.enable_mem_pattern) == ("", True)
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_ALL


def test_weights_in_the_options_take_effect():
    options, other = one_thread(), np.eye(32, dtype=np.float32)
    value = ort.OrtValue.ortvalue_from_numpy(other)
    options.add_initializer("w", value)
    assert_agrees(Session(mlp(), options), parse(MLP, {"w": other}), rows(3))


def test_fused_and_blocked_convolutions_are_planned():
    text = """g (float[n, 3, h, w] x) => (float[n, 20, ?, ?] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w1)
        b = Relu(a)
        c = Conv<pads = [1, 1, 1, 1]>(b, w2)
        d = Add(c, b)
        e = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
        f = Erf(e)
        g = Conv(f, w3)
        y = Resize(g, , scales)
    }"""
    weights = {"w1": (20, 3, 3, 3), "w2": (20, 20, 3, 3), "w3": (20, 20, 1, 1)}
    model = parse(text, {**weights, "scales": np.array([1, 1, 2, 2], np.float32)})
    planned = open_session(model)
    assert_agrees(planned, model, {"x": signal(2, 3, 17, 22)})
    assert planned.stats.arena_bytes >= 2 * 20 * 17 * 22 * 4
    assert not planned._executor._distrusted


GELU = """g (float[rows, 32] x) => (float[rows, 32] y) {
    a = MatMul(x, w)
    b = com.microsoft.QuickGelu(a)
    y = MatMul(b, w)
}"""


def test_a_kernel_that_is_wrong_in_place_fails_its_probe():
    aliasing.register_inplace("QuickGelu", domain="com.microsoft")
    model = parse(GELU, {"w": (32, 32)})
    planned = open_session(model)
    assert_agrees(planned, model, rows(2))
    assert planned.stats.overwrites == 0


def test_one_arena_follows_the_largest_input(monkeypatch):
    monkeypatch.setattr(executor, "CACHED_SIZES", 3)
    planned = open_session(mlp())
    planned.run(None, rows(2000))
    arena = planned._executor.arena
    for count in (5, 1999, 0, 700, 31):
        assert_agrees(planned, mlp(), rows(count))
    assert planned._executor.arena is arena
    assert arena.nbytes == 2 * 2000 * ROW_BYTES
    assert len(planned._executor._cache) == 3


def test_sizes_that_depend_on_the_data():
    text = """g (float[rows, 32] x) => (float[?] y, float[rows, 32] z) {
        a = Neg(x)
        keep = Greater(a, zero)
        flat = Reshape(a, all)
        mask = Reshape(keep, all)
        some = Compress(flat, mask)
        y = Exp(some)
        total = ReduceSum(y)
        z = Add(a, total)
    }"""
    model = parse(text, {"zero": np.float32([0]), "all": np.array([-1])})
    planned = open_session(model)
    for x in (signal(9, 32), signal(9, 32, seed=1), np.ones((9, 32), np.float32)):
        assert_agrees(planned, model, {"x": x})
    assert planned.stats.arena_bytes > 0


def test_a_wrongly_inferred_shape_is_survived(monkeypatch):
    wrong = {"Tanh": lambda node, shapes: [Fact(ir.DataType.FLOAT, (dim(500), dim(32)))]}
    monkeypatch.setattr("onnx_memopt.runtime.program.runtime_rules", lambda operators: wrong)
    planned = open_session(mlp())
    assert_agrees(planned, mlp(), rows(7))
    assert planned._executor._distrusted == {1}


def test_results_stay_valid_and_inputs_untouched():
    text = """g (float[rows, 32] x)
        => (float[?, ?] y, float[rows, 32] x, float[?, ?] v, float[32, 32] w) {
        a = Relu(x)
        y = Neg(a)
        v = Flatten<axis = 0>(y)
    }"""
    model, feed = parse(text, {"w": (32, 32)}), rows(4)
    planned = open_session(model)
    first = planned.run(None, feed)
    planned.run(None, {"x": -feed["x"]})
    np.testing.assert_array_equal(feed["x"], rows(4)["x"])
    for wanted, got in zip(run(model, feed), first, strict=True):
        np.testing.assert_array_equal(got, wanted)
        assert sum(np.shares_memory(got, other) for other in [*first, feed["x"]]) == 1
    assert [a.shape for a in planned.run(["v", "y"], feed)] == [(1, 128), (4, 32)]
    assert planned.stats.unplanned is None


def test_run_copies_where_it_must():
    planned, x = open_session(mlp()), signal(6, 32)
    (wanted,) = planned.run(None, {"x": x})
    for given in (np.asfortranarray(x), x.tolist(), ort.OrtValue.ortvalue_from_numpy(x)):
        np.testing.assert_array_equal(planned.run(None, {"x": given})[0], wanted)


@pytest.mark.parametrize(
    ("names", "feed", "cause"),
    [
        (None, {}, "missing: x"),
        (None, {**rows(2), "z": 1}, "no input 'z'; it has x"),
        (["q"], rows(2), "no output 'q'; it has y"),
        (None, {"x": np.zeros((2, 32))}, "float32, not float64"),
        (None, rows(2, 31), "takes .*32, not 2x31"),
        (None, {"x": "text"}, "is no tensor"),
    ],
)
def test_a_bad_call_names_the_cause(names, feed, cause):
    with pytest.raises(InputError, match=cause):
        open_session(mlp()).run(names, feed)


def test_a_kernel_error_leaves_the_session_usable():
    model = parse("g (float[n] x, int64[m] i) => (float[m] y) { a = Neg(x)\ny = Gather(a, i) }")
    planned = open_session(model)
    with pytest.raises(Exception, match="out of data bounds"):
        planned.run(None, {"x": signal(3), "i": np.array([7])})
    assert_agrees(planned, model, {"x": signal(3), "i": np.array([2])})


def test_an_initializer_can_be_overridden():
    model = parse(MLP.replace("x)", "x, float[32, 32] w)", 1), {"w": (32, 32)})
    planned = open_session(model)
    assert_agrees(planned, model, rows(3))
    assert_agrees(planned, model, {**rows(3), "w": signal(32, 32)})
    assert planned.stats.unplanned is None


@pytest.mark.parametrize("opset", [7, 9, 10])
def test_old_opsets_are_planned(opset):
    text = """g (float[rows, 32] x) => (float[?, ?] y) {
        s = Shape(x)
        a = Tanh(x)
        f = Reshape(a, flat)
        b = Exp(f)
        c = Add(b, f)
        y = Reshape(c, s)
    }"""
    model = parse(text, {"flat": np.array([1, -1])}, opset=opset, ir_version=4)
    planned = open_session(model)
    assert_agrees(planned, model, rows(3))
    assert planned.stats.unplanned is None


def test_a_sequence_stays_inside_one_segment():
    text = """g (float[rows, 32] x) => (float[?, 32] y) {
        a = Neg(x)
        list = SequenceConstruct(a, x)
        b = Exp(a)
        longer = SequenceInsert(list, b)
        c = ConcatFromSequence<axis = 0>(longer)
        y = Tanh(c)
    }"""
    planned = open_session(parse(text))
    assert_agrees(planned, parse(text), rows(3))
    assert planned.stats.unplanned is None


def test_strings_run_whole():
    planned = open_session(parse("g (string[n] x) => (string[n] y) { y = Identity(x) }"))
    assert list(planned.run(None, {"x": np.array(["a", "b"], object)})[0]) == ["a", "b"]
    assert "'x' is no tensor" in planned.stats.unplanned


LOOP = """g (float[rows, 32] x) => (float[rows, 32] y) {
    y = Scan<num_scan_inputs = 1, body = b(float[32] r) => (float[32] t) {
        s = Tanh(r)
        t = Neg(s)
    }>(x)
}"""


def test_a_model_that_is_one_loop_runs_whole():
    planned = open_session(parse(LOOP))
    assert_agrees(planned, parse(LOOP), rows(3))
    assert "inside If, Loop or Scan" in planned.stats.unplanned


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (b"junk", "not a readable ONNX model"),
        ("missing.onnx", "cannot be read"),
        (7, "not int"),
        (parse("g (float[2] x) => (float[2] y) { y = local.Nope(x) }"), "cannot load.*Nope"),
    ],
    ids=["junk", "missing", "number", "unknown operator"],
)
def test_a_bad_model_names_the_cause(model, cause):
    with pytest.raises(InputError, match=cause):
        open_session(model)


def test_a_stale_plan_is_noticed():
    model = mlp()
    annotate(model)
    model.graph[1].op_type = "Sigmoid"
    with pytest.warns(UserWarning, match="no longer matches"):
        assert_agrees(open_session(model), model, rows(3))


@pytest.mark.parametrize("text", [MLP, LOOP])
def test_a_budget_that_is_too_small_names_one_that_does(text):
    model = parse(text, {"w": (32, 32)})
    with pytest.raises(BudgetError, match="least that would do") as refusal:
        open_session(model, budget="10KiB").run(None, rows(1000))
    least = refusal.value.least_bytes
    assert_agrees(open_session(model, budget=least), model, rows(1000))
    with pytest.raises(BudgetError):
        open_session(model, budget=least - 1).run(None, rows(1000))


@pytest.mark.parametrize(
    "needed", [1, 14, 15, 16, 30, 31, 10**6, 15 * 2**26, 15 * 2**26 + 1, 10**10]
)
def test_the_least_budget_is_the_inverse_of_the_usable_share(needed):
    assert usable_bytes(budget_for(needed)) >= needed > usable_bytes(budget_for(needed) - 1)


def test_sessions_of_one_model_share_its_weights_until_the_last_is_gone(tmp_path):
    path = tmp_path / "m.onnx"
    save_model(mlp(), path)
    first, second = Session(path), Session(str(path), budget="1GiB", evict=True)
    assert first._loaded is second._loaded
    save_model(parse(MLP, {"w": signal(32, 32)}), path)
    assert Session(path)._loaded is not first._loaded
    assert_agrees(second, mlp(), rows(3))
    loaded = weakref.ref(first._loaded)
    del first, second
    gc.collect()
    assert loaded() is None


def test_calls_from_several_threads():
    options, model = one_thread(), mlp()
    sessions = [Session(model, options), Session(model, options)]
    assert sessions[0]._loaded is sessions[1]._loaded
    feeds = [rows(count) for count in (3, 500, 64)]
    wanted = [run(model, feed)[0] for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda i: sessions[i % 2].run(None, feeds[i % 3])[0], range(120))
        for index, got in enumerate(results):
            np.testing.assert_array_equal(got, wanted[index % 3])


@pytest.mark.parametrize("inputs", ["float[b, 3, n, 8] x", "float[] x"])
def test_a_kernel_whose_inference_needs_ranks(inputs):
    text = f"g ({inputs}) => (float[] y, float[] scores) {{ y, , , scores = Attention(x, x, x) }}"
    model = parse(text, opset=23)
    assert_agrees(open_session(model), model, {"x": signal(2, 3, 4, 8)})
