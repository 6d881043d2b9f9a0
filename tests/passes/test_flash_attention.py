import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt import optimize
from onnx_memopt.passes import FlashAttentionPass
from tests.helpers import assert_same_outputs, parse, run, signal

GRAPH = """g (float[B, S, 8] q, float[B, L, 8] k, float[B, L, 8] v) => (y) {{
    {}
}}"""
CONSTANTS = {
    "split": np.array([0, 0, 2, 4]),
    "single": np.array([0, 0, 1, 8]),
    "merged": np.array([0, 0, 8]),
    "half": np.array(0.5, np.float32),
    "zero": np.array(0, np.float32),
    "least": np.array(-np.inf, np.float32),
    "start": np.array(0),
    "one": np.array(1),
    "front": np.array([0]),
    "back": np.array([4]),
}
HEADS = """q4 = Reshape(q, split)  qt = Transpose<perm=[0,2,1,3]>(q4)
    k4 = Reshape(k, split)  kt = Transpose<perm=[0,2,3,1]>(k4)
    v4 = Reshape(v, split)  vt = Transpose<perm=[0,2,1,3]>(v4) """
SCORES = HEADS + "s = MatMul(qt, kt) "
MERGE = " o = MatMul(p, vt)  ot = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(ot, merged)"
COUNTED = """sizes = Shape(s)  keys = Gather(sizes, last)  count = Range(start, keys, one)
    seen = GreaterOrEqual(count, {})  full = Expand(seen, sizes)
    bias = Where(full, zero, least)  m = Add(s, bias)  p = Softmax(m)"""
GUARDED = SCORES + "r = Softmax(s)  bad = IsNaN(r)  p = Where(bad, zero, r)" + MERGE

FLASH = {
    "scaled scores": SCORES + "m = Div(s, half)  p = Softmax(m)" + MERGE,
    "scaled operands": HEADS
    + "qs = Mul(half, qt)  ks = Mul(kt, half)  s = MatMul(qs, ks)  p = Softmax(s)"
    + MERGE,
    "heads stay apart": SCORES + "p = Softmax(s)  y = MatMul(p, vt)",
    "no heads": "kt = Transpose<perm=[0,2,1]>(k) s = MatMul(q, kt) p = Softmax(s) y = MatMul(p, v)",
    "keys first": """qt = Transpose<perm=[0,2,1]>(q)  s = MatMul(k, qt)  p = Softmax<axis=1>(s)
        vt = Transpose<perm=[0,2,1]>(v)  y = MatMul(vt, p)""",
    "fused product": """s = com.microsoft.FusedMatMul<transB=1, alpha=0.3>(q, k)
        p = Softmax(s)  y = MatMul(p, v)""",
    "one head of keys": """q4 = Reshape(q, split)  qt = Transpose<perm=[0,2,1,3]>(q4)
        k1 = Reshape(k, single)  k4 = Slice(k1, front, back, third)
        kt = Transpose<perm=[0,2,3,1]>(k4)  vt = Transpose<perm=[0,2,1,3]>(k4)
        s = MatMul(qt, kt)  p = Softmax(s)"""
    + MERGE,
    "a mask that hides nothing": SCORES + COUNTED.format("start") + MERGE,
    "a guard against NaN": GUARDED,
}
KERNELS_THAT_REFUSE_EMPTY_INPUTS = {
    "einsum": """q4 = Reshape(q, split)  k4 = Reshape(k, split)  v4 = Reshape(v, split)
        s = Einsum<equation="bqhd,bkhd->hbqk">(q4, k4)  p = Softmax(s)
        y = Einsum<equation="bjnc,nbij->binc">(v4, p)""",
    "standard": "y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v)",
    "standard, grouped": """kk = Slice(k, front, back, second)  vv = Slice(v, front, back, second)
        y = Attention<q_num_heads=4, kv_num_heads=2, scale=0.3>(q, kk, vv)""",
    "standard, split": HEADS + "kk = Transpose<perm=[0,2,1,3]>(k4)  y = Attention(qt, kk, vt)",
}
NOT_FLASH = {
    "a mask that hides a key": SCORES + COUNTED.format("one") + MERGE,
    "a bias": SCORES + "b = Sin(s)  m = Add(s, b)  p = Softmax(m)" + MERGE,
    "normalised over queries": SCORES + "p = Softmax<axis=2>(s)" + MERGE,
    "normalised over heads": SCORES + "p = Softmax<axis=1>(s)" + MERGE,
    "a scale of zero": SCORES + "m = Mul(s, zero)  p = Softmax(m)" + MERGE,
    "inverted scores": SCORES + "m = Div(half, s)  p = Softmax(m)" + MERGE,
    "another reader": SCORES + "p = Softmax(s)  o = MatMul(p, vt)  t = ReduceMax(p)  y = Add(o, t)",
    "another fill": GUARDED.replace("bad, zero", "bad, half"),
    "causal": "y = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(q, k, v)",
}
SIZES = [(2, 70, 60), (1, 1, 1), (3, 5, 301)]
EMPTY = [(0, 3, 3), (2, 0, 3), (2, 3, 0)]


def feed(batch, rows, keys):
    lengths = {"q": rows, "k": keys, "v": keys}
    return {name: signal(batch, n, 8, seed=ord(name)) for name, n in lengths.items()}


def both(body, opset=23):
    text = GRAPH.format(body)
    more = {"last": np.array(-1), "second": np.array([2]), "third": np.array([3])}
    weights = {name: array for name, array in (CONSTANTS | more).items() if name in body}
    original, result = parse(text, weights, opset), parse(text, weights, opset)
    for model in (original, result):
        model.graph.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    FlashAttentionPass(dims={"B": 2, "S": 70, "L": 60})(result)
    return original, result


def operators(model):
    return [node.op_type for node in model.graph]


@pytest.mark.parametrize("name", FLASH | KERNELS_THAT_REFUSE_EMPTY_INPUTS)
def test_attention_is_found_however_it_is_spelled(name):
    original, result = both((FLASH | KERNELS_THAT_REFUSE_EMPTY_INPUTS)[name])
    assert operators(result).count("MultiHeadAttention") == 1
    assert not {"Softmax", "MatMul", "Einsum", "Attention"} & {*operators(result)}
    assert_same_outputs(original, result, [feed(*size) for size in SIZES + EMPTY * (name in FLASH)])


@pytest.mark.parametrize("name", NOT_FLASH)
def test_what_the_kernel_does_not_compute_stays(name):
    original, result = both(NOT_FLASH[name])
    assert operators(result) == operators(original)
    assert result.opset_imports == original.opset_imports


def test_keys_that_only_the_target_size_gives_a_batch_are_broadcast():
    original, result = both(FLASH["scaled scores"])
    assert_same_outputs(original, result, [feed(1, 9, 7) | {"q": signal(3, 9, 8)}])


def test_an_old_softmax_counts_only_along_the_last_axis():
    original, result = both(FLASH["no heads"].replace("Softmax", "Softmax<axis=2>"), opset=11)
    assert "MultiHeadAttention" in operators(result)
    assert_same_outputs(original, result, [feed(*size) for size in SIZES + EMPTY])
    assert "Softmax" in operators(both(FLASH["keys first"], opset=11)[1])


@pytest.mark.parametrize("body", [GUARDED, FLASH["scaled scores"]], ids=["guarded", "plain"])
def test_numbers_that_are_not_finite_spread_as_they_did(body):
    original, result = both(body)
    feeds = [feed(2, 9, 7) for _ in range(6)]
    for each, name, number in zip(feeds, "qkvqkv", [np.nan] * 3 + [np.inf] * 3, strict=True):
        each[name][0, 1, 0] = number
    assert not np.isfinite(run(original, feeds[2])[0]).all()
    assert_same_outputs(original, result, feeds)


@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_domain_is_added_only_on_request_and_the_summary_says_when_to_ask(is_allowed):
    original, _ = both(FLASH["scaled scores"])
    options = {"dims": {"B": 2, "S": 70, "L": 60}, "verify": False, "measure": False}
    result = optimize(original, runtime_ops=is_allowed, **options)
    assert ("com.microsoft" in result.model.opset_imports) == is_allowed
    assert any("--runtime-ops" in note for note in result.report.notes) != is_allowed
