"""Float32 weights that are stored in 16 bits."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnx_memopt import Session, optimize
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.wrap import wrap
from onnx_memopt.modelio import load_model, save_model
from onnx_memopt.passes import HalfWeightsPass, half_weights
from onnx_memopt.passes.half_weights import exact as exactness
from onnx_memopt.passes.weights import contents
from onnx_memopt.units import KIB, MIB
from tests.halves import BFLOAT16, FLOAT16, MODELS, analysed, exact, halved, layers, parse_exact
from tests.helpers import assert_same_outputs, parse, run, signal
from tests.portable import sizes_of
from tests.profiling import most_in_use, profile

PRODUCT = "g (float[T, 256] x) => (float[T, 256] y) { h = MatMul(x, a) y = MatMul(h, b) }"
ROWS = {"x": signal(5, 256)}


def large_types(model):
    weights = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    return [tensor.dtype for tensor in weights if tensor.nbytes >= 64 * KIB]


def casts(graph):
    return sum(node.op_type == "Cast" for node in graph)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_halved_weights_give_the_same_outputs_and_are_not_folded(name, is_wrapped):
    model, feed = MODELS[name]
    result = halved(model, feed)
    if is_wrapped:
        assert wrap(result, infer_shapes(result, sizes_of(feed)), moves_filters=True)
    assert set(large_types(result)) == {BFLOAT16 if "bfloat16" in name else FLOAT16}
    assert len(large_types(result)) == len(large_types(model))
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    others = {key: -abs(array if name == "static" else array[:1]) for key, array in feed.items()}
    assert_same_outputs(model, result, [feed, others], share=1e-5)
    assert "Cast" in {kernel.op_type for kernel in profile(result, feed)}


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_every_number_of_the_type_comes_back_bit_for_bit(dtype):
    """With subnormals, negative zero, infinities and every quiet NaN that NumPy keeps."""
    with np.errstate(invalid="ignore"):
        numbers = np.arange(2**16, dtype=np.uint16).view(dtype.numpy()).astype(np.float32)
    bits = numbers.view(np.uint32)
    bits[np.isnan(numbers)] |= 1 << 22
    bits[np.isnan(numbers)] &= 0xFFFFFFFF if dtype == FLOAT16 else 0xFFC00000
    text = "g (int64[N] at) => (float[N] y) { y = GatherElements(w, at) }"
    feed = {"at": np.arange(2**16)}
    result = halved(parse(text, {"w": numbers}), feed)
    assert large_types(result) == [dtype]
    np.testing.assert_array_equal(run(result, feed)[0].view(np.uint32), bits)


@pytest.mark.parametrize(
    "bits",
    [0x3F800001, 0x00000001, 0x7F7FFFFF, 0x7FA00000, 0x7FC00001],
    ids=["one ulp", "subnormal", "largest", "signalling NaN", "long payload"],
)
def test_a_matrix_with_one_inexact_value_is_kept(bits, monkeypatch):
    monkeypatch.setattr(contents, "_BAND_BYTES", 100 * KIB)
    spoilt = exact("b", (256, 256))
    spoilt.view(np.uint32)[-1, -2] = bits
    result = halved(parse(PRODUCT, {"a": exact("a", (256, 256)), "b": spoilt}), ROWS)
    assert result.graph.initializers["b"].const_value.tobytes() == spoilt.tobytes()
    assert sorted(large_types(result)) == [ir.DataType.FLOAT, FLOAT16]


_QUANTISED = """g (float[T, 256] x) => (float[T, 4096] y) { y = com.microsoft.MatMulNBits
    <K = 256, N = 4096, bits = 4, block_size = 32>(x, q, w) }"""
_BETWEEN_QUANTISERS = """s = Constant<value = float {0.1}>() q = QuantizeLinear(x, s)
    d = DequantizeLinear(q, s) p = Gemm(d, w) r = QuantizeLinear(p, s) y = DequantizeLinear(r, s)"""
_ONE = "g (float[T, 256] x{}) => (float[T, 256] y{}) {{ {} }}"
_SQUARE = {"w": (256, 256)}
LEFT_ALONE = {
    "no Cast of the type": parse_exact(
        _ONE.format("", "", "y = MatMul(x, w)"), _SQUARE, BFLOAT16, opset=12
    ),
    "an input": parse_exact(_ONE.format(", float[256, 256] w", "", "y = MatMul(x, w)"), _SQUARE),
    "an output": parse_exact(
        _ONE.format("", ", float[256, 256] v", "v = Identity(w) y = MatMul(x, v)"), _SQUARE
    ),
    "folded": parse_exact(_ONE.format("", "", "v = Exp(w) y = MatMul(x, v)"), _SQUARE),
    "an unknown reader": parse_exact(_ONE.format("", "", "y = local.Mine(x, w)"), _SQUARE),
    "quantised on loading": parse_exact(_ONE.format("", "", _BETWEEN_QUANTISERS), _SQUARE),
    "scales": parse(
        _QUANTISED, {"q": np.zeros((4096, 8, 16), np.uint8), "w": exact("w", (4096, 8))}
    ),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_weight_that_must_stay_a_float32_constant_has_no_option(name):
    assert not HalfWeightsPass().options(analysed(LEFT_ALONE[name], ROWS))


@pytest.mark.parametrize("name", ["layers", "tied", "tied in bfloat16", "own head"])
def test_one_copy_or_slice_is_alive_at_a_time_as_the_estimate_says(name):
    model, feed = MODELS[name]
    result = halved(model, feed)
    stored_bytes = sum(v.const_value.nbytes for v in result.graph.initializers.values())
    estimate = analysed(result, feed).estimate
    assert estimate.weight_bytes == pytest.approx(stored_bytes, abs=KIB)
    assert estimate.activation_bytes < (1.1 if name == "layers" else 6.1) * MIB
    for is_priority in (False, True):
        in_use = [k.bytes_in_use for k in profile(result, feed, priority_based=is_priority)]
        assert max(in_use) - in_use[0] <= estimate.activation_bytes + 64 * KIB


def test_a_widening_waits_for_every_input_of_its_reader():
    """The runtime visits an input that is ready from the start first, or last."""
    lines = " ".join(
        f"c{i} = Slice(h0, at{i}, last) h{i + 1} = Gemm(h{i}, w{i}, c{i})" for i in range(6)
    )
    numbers = " ".join(f"at{i} = Constant<value = int64[1] {{{i}}}>()" for i in range(6))
    lines = lines.replace(", last)", ", last, zero, far)")
    text = f"""g (float[T, 512] h0) => (float[T, 512] h6) {{ {numbers}
        last = Constant<value = int64[1] {{9}}>() far = Constant<value = int64[1] {{9}}>()
        zero = Constant<value = int64[1] {{0}}>() {lines} }}"""
    model = parse_exact(text, {f"w{i}": (512, 512) for i in range(6)})
    feed = {"h0": signal(9, 512)}
    assert most_in_use(halved(model, feed), feed) < (3 + 1.5) * MIB


def test_a_loop_of_many_trips_has_its_weight_widened_before_it_or_else_in_each():
    model, feed = MODELS["loop"]
    assert casts(halved(model, feed, 0).graph) == 1
    assert casts(halved(model, feed, -1).graph) == 0


def test_each_branch_widens_for_itself():
    result = halved(*MODELS["branches"])
    assert [casts(graph) for graph in result.graphs()] == [0, 1, 1]


def test_a_table_is_gathered_from_first():
    text = "g (int64[T] ids) => (float[T, 256] y) { y = Gather(w, ids) }"
    result = halved(parse_exact(text, {"w": (999, 256)}), {"ids": np.arange(3)})
    assert [node.op_type for node in result.graph] == ["Gather", "Cast"]


def test_external_weights_are_tested_and_written_a_band_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_BAND_BYTES", 256 * KIB)
    model, feed = MODELS["tied"]
    save_model(model, tmp_path / "in.onnx", True)
    stored = load_model(tmp_path / "in.onnx")
    tracemalloc.start()
    try:
        assert exactness.exact_bytes(stored) == 12_001 * 256 * 4
        written = save_model(halved(stored, feed), tmp_path / "out.onnx")
        assert tracemalloc.get_traced_memory()[1] < 3 * MIB
    finally:
        tracemalloc.stop()
    assert written[1].stat().st_size == 12_001 * 256 * 2
    assert_same_outputs(model, onnx.load(written[0]), [feed], share=1e-5)


def compiled(model, rows, **flags):
    return optimize(
        model, dims={"T": rows}, external_data=True, verify=False, measure=False, **flags
    )


def test_the_search_takes_what_a_budget_needs_and_shows_the_rest_as_a_row():
    model = layers(24)
    free = compiled(model, 1)
    assert FLOAT16 not in large_types(free.model)
    key = min(free.report.frontier, key=lambda row: row.peak_bytes).flags[1]
    assert FLOAT16 in large_types(compiled(model, 1, recipe=key).model)
    tight = compiled(model, 1, budget="52MiB", max_slowdown=9)
    assert tight.report.budget_met
    assert set(large_types(tight.model)) == {FLOAT16, ir.DataType.FLOAT}


def test_halves_go_with_loops_and_with_mapped_weights():
    model, feed = layers(3), {"h0": signal(777, 256)}
    tiled = compiled(model, 8192, budget="1MiB", max_slowdown=9).model
    assert any(node.op_type == "Scan" for node in tiled.graph.all_nodes())
    mapped = compiled(model, 8, map_weights=True, recipe="0,half-weights:3").model
    for result in (tiled, mapped):
        assert FLOAT16 in large_types(result)
        assert len(large_types(result)) == len(large_types(model))
        assert_same_outputs(model, result, [feed])


@pytest.mark.parametrize("budget", [None, "28MiB"])
def test_no_weight_is_stored_in_both_types_for_the_sake_of_small_inputs(budget):
    model = layers(2)
    result = compiled(model, 4096, budget=budget, max_slowdown=9).model
    assert len(large_types(result)) == len(large_types(model))


@pytest.mark.parametrize("name", ["layers", "tied in bfloat16", "loop"])
def test_a_session_runs_halved_weights(name):
    model, feed = MODELS[name]
    got = Session(ir.to_proto(halved(model, feed))).run(None, feed)
    np.testing.assert_allclose(got[0], run(model, feed)[0], atol=1e-4)


def test_a_step_takes_the_last_few_cheap_weights_and_leaves_the_dear_one():
    estimate = SimpleNamespace(weight_bytes=200, activation_bytes=0)
    ends = half_weights._step_ends([1] * 78 + [22], [1.0] * 78 + [2.0], estimate)
    assert ends == [25, 50, 78, 79]
