"""LSTM, GRU and RNN nodes with lengths."""

import functools

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings

from onnx_memopt.passes.shrink_memory import groups
from tests.helpers import assert_same_outputs, parse, run, signal, weight
from tests.recurrent import (
    EDGE_LENGTHS,
    RAGGED,
    STEPS,
    largest_result,
    random_lengths,
    shrink,
    shrunk,
    work_share,
)

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
HIDDEN = 128  # wide enough for groups of 16 to 64 rows


def kernel_weights(kind, inputs, directions=1, suffix=""):
    rows = GATES[kind] * HIDDEN
    return {
        f"w{suffix}": weight(f"w{suffix}", (directions, rows, inputs)) * 10,
        f"r{suffix}": weight(f"r{suffix}", (directions, rows, HIDDEN)) * 10,
    }


def layer(kind, direction, opset=18):
    """One kernel with every input and output."""
    count = 2 if direction == "bidirectional" else 1
    cell = (", h0", ", c", ", float[D, B, H] c") if kind == "LSTM" else ("", "", "")
    text = f"""
    g (float[T, B, 3] x, int32[B] lengths, float[{count}, B, {HIDDEN}] h0)
    => (float[T, D, B, H] y, float[D, B, H] h{cell[2]}) {{
        y, h{cell[1]} = {kind}<direction = "{direction}", hidden_size = {HIDDEN}>(
            x, w, r, b, lengths, h0{cell[0]})
    }}"""
    bias = {"b": (count, 2 * GATES[kind] * HIDDEN)}
    return parse(text, kernel_weights(kind, 3, count) | bias, opset)


def layer_feed(lengths, steps=7, directions=1):
    rows = len(lengths)
    states = signal(directions, rows, HIDDEN)
    return {"x": signal(steps, rows, 3), "lengths": np.int32(lengths), "h0": states}


def around(lines, outputs="float[B, N] out"):
    """An embedding before a GRU whose per-step output is `states`, batch first."""
    text = f"""
    g (int64[B, T] ids, int32[B] lengths, float[B, T, 1] gain) => ({outputs})
    <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[3] merge = {{0, 0, -1}}> {{
        words = Gather(table, ids)
        projected = MatMul(words, project)
        x = Transpose<perm = [1, 0, 2]>(projected)
        y, last = GRU<hidden_size = {HIDDEN}>(x, w, r, "", lengths)
        by_row = Transpose<perm = [2, 0, 1, 3]>(y)
        states = Reshape(by_row, merge)
        {lines}
    }}"""
    weights = {"table": (50, 40), "project": (40, HIDDEN), "head": (HIDDEN, 2)}
    second = kernel_weights("GRU", HIDDEN, suffix="2")
    return parse(text, weights | kernel_weights("GRU", HIDDEN) | second)


def text_feed(lengths, steps=7, gain_rows=None):
    ids = np.random.default_rng(0).integers(0, 50, (len(lengths), steps))
    gain = signal(gain_rows or len(lengths), steps, 1)
    return {"ids": ids, "lengths": np.int32(lengths), "gain": gain}


@pytest.fixture(params=["with a fallback", "without"])
def any_form(request, monkeypatch):
    limit = 2**40 if request.param == "with a fallback" else -1
    monkeypatch.setattr(groups, "_MOST_BYTES_PACKED_TWICE", limit)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("kind", GATES)
def test_every_kernel_keeps_all_its_outputs(kind, direction):
    feed = functools.partial(layer_feed, directions=2 if direction == "bidirectional" else 1)
    model = layer(kind, direction)
    result = shrunk(model, feed(RAGGED, STEPS))
    cases = [lengths for lengths in EDGE_LENGTHS.values() if len(lengths) < 100]
    assert_same_outputs(model, result, map(feed, cases))
    assert work_share(model, result, feed(RAGGED, STEPS), kind) < 0.4


@pytest.mark.parametrize("opset", [11, 13, 18, 22])
def test_opsets(opset, any_form):
    model = layer("GRU", "reverse", opset)
    result = shrunk(model, layer_feed(RAGGED, STEPS))
    assert_same_outputs(model, result, map(layer_feed, EDGE_LENGTHS.values()))


def test_no_steps_and_no_rows(any_form):
    model = layer("RNN", "forward")  # the other kernels abort on an empty batch
    result = shrunk(model, layer_feed(RAGGED, STEPS))
    assert_same_outputs(model, result, [layer_feed([0] * 20, steps=0), layer_feed([])])


@pytest.mark.parametrize(
    "fault",
    [
        {"lengths": np.int32([8] + [1] * 19)},
        {"lengths": np.int32([-1] + [1] * 19)},
        {"lengths": np.int32([1] * 21)},
        {"x": signal(7, 21, 3)},
        {"h0": signal(1, 21, HIDDEN)},
    ],
)
def test_what_the_kernel_refuses_is_still_refused(fault, any_form):
    model = layer("GRU", "forward")
    for refuser in (model, shrunk(model, layer_feed(RAGGED, STEPS))):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(refuser, layer_feed([1] * 20) | fault)


@functools.cache
def bidirectional_pair():
    model = layer("GRU", "bidirectional")
    return ir.to_proto(model), ir.to_proto(shrunk(model, layer_feed(RAGGED, STEPS, 2)))


@settings(max_examples=15)
@given(random_lengths)
def test_random_lengths(lengths):
    assert_same_outputs(*bidirectional_pair(), [layer_feed(lengths, directions=2)])


ENDINGS = {
    "last state": "out = Squeeze(last, zero)",
    "tags": "logits = MatMul(states, head) shifted = Sigmoid(logits) out = Flatten(shifted)",
    "pooled": "out = ReduceMax<keepdims = 0>(states, one)",
    "weighted": "scaled = Mul(states, gain) out = ReduceSum<keepdims = 0>(scaled, one)",
    "residual": "both = Add(states, projected) out = ReduceMean<keepdims = 0>(both, one)",
    "stacked": f"""
        x2 = Transpose<perm = [1, 0, 2]>(states)
        y2, last2 = GRU<hidden_size = {HIDDEN}, direction = "reverse">(
            x2, w2, r2, "", lengths, last)
        out = Squeeze(last2, zero)""",
    "own shape": """
        size = Shape(states)
        copy = Reshape(states, size)
        steps = Gather(size, one)
        count = Cast<to = 1>(steps)
        total = ReduceSum<keepdims = 0>(copy, one)
        out = Div(total, count)""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_padded_tensor_is_ever_whole(ending, any_form):
    model, feed = around(ENDINGS[ending]), text_feed(RAGGED, STEPS)
    result = shrunk(model, feed)
    assert_same_outputs(model, result, [feed, text_feed(EDGE_LENGTHS["ragged"]), text_feed([3])])
    assert largest_result(result, feed) <= largest_result(model, feed) / 4
    assert work_share(model, result, feed, "GRU") < 0.4


def test_an_operand_that_is_broadcast_only_at_run_time(any_form):
    model = around(ENDINGS["weighted"])
    result = shrunk(model, text_feed(RAGGED, STEPS))
    assert_same_outputs(model, result, [text_feed(EDGE_LENGTHS["ragged"], gain_rows=1)])


@pytest.mark.parametrize(
    "ending",
    [
        "shares = Softmax<axis = 0>(states) out = ReduceSum<keepdims = 0>(shares, one)",
        """centre = ReduceMean(states, zero) apart = Sub(states, centre)
           out = ReduceMax<keepdims = 0>(apart, one)""",
        "rows = Squeeze(last, zero) out = Gemm<transB = 1>(rows, rows)",
        f"""centre = ReduceMean(last, one) start = Sub(last, centre)
           y2, last2 = GRU<hidden_size = {HIDDEN}>(x, w2, r2, "", lengths, start)
           out = Squeeze(last2, zero)""",
    ],
)
def test_groups_end_where_rows_meet(ending):
    model, feed = around(ending), text_feed(RAGGED, STEPS)
    assert_same_outputs(model, shrunk(model, feed), [feed, text_feed(EDGE_LENGTHS["ragged"])])


def test_kernels_with_other_lengths_get_groups_of_their_own():
    model = around(f"""
        other = Sign(lengths)
        y2, last2 = GRU<hidden_size = {HIDDEN}>(x, w2, r2, "", other)
        both = Add(last, last2)
        out = Squeeze(both, zero)""")
    feed = text_feed(RAGGED, STEPS)
    result, notes = shrink(model, feed)
    assert len(notes) == 2
    assert_same_outputs(model, result, [feed])
    assert work_share(model, result, feed, "GRU") < 0.25


def test_an_embedding_that_is_an_output_too():
    model = around("out = Squeeze(last, zero)", "float[B, N] out, float[B, T, N] projected")
    feed = text_feed(RAGGED, STEPS)
    assert_same_outputs(model, shrunk(model, feed), [feed])


def test_a_kernel_inside_a_branch():
    text = f"""
    g (float[T, B, 3] x, int32[B] lengths, float[1, B, {HIDDEN}] h0) => (float[1, B, H] out) {{
        total = ReduceSum<keepdims = 0>(lengths)
        any = Cast<to = 9>(total)
        out = If(any) <
            then_branch = yes () => (float[1, B, H] h) {{
                y, h = GRU<hidden_size = {HIDDEN}>(x, w, r, "", lengths, h0)
            }},
            else_branch = no () => (float[1, B, H] same) {{ same = Identity(h0) }}>
    }}"""
    model, feed = parse(text, kernel_weights("GRU", 3)), layer_feed(RAGGED, STEPS)
    result = shrunk(model, feed)
    assert_same_outputs(model, result, [feed, layer_feed(EDGE_LENGTHS["all zero"])])
    assert work_share(model, result, feed, "GRU") < 0.4


def test_fixed_sizes_need_no_if():
    text = f"""g (float[20, 64, 3] x, int32[64] lengths) => (float[1, 64, H] h) {{
        y, h = GRU<hidden_size = {HIDDEN}>(x, w, r, "", lengths)
    }}"""
    model, feed = parse(text, kernel_weights("GRU", 3)), layer_feed(RAGGED, STEPS)
    del feed["h0"]
    result = shrunk(model, feed)
    assert "If" not in {node.op_type for node in result.graph}
    assert_same_outputs(model, result, [feed])


def test_a_result_is_not_rewritten_again(any_form):
    feed = layer_feed(RAGGED, STEPS)
    assert shrink(shrunk(layer("GRU", "forward"), feed), feed)[1] == []


@pytest.mark.parametrize(
    ("opset", "lengths", "reason"), [(10, RAGGED, "needs opset 11"), (18, [5], "too few rows")]
)
def test_says_why_it_leaves_a_kernel(opset, lengths, reason):
    model = layer("GRU", "forward", opset)
    result, (note,) = shrink(model, layer_feed(lengths, STEPS))
    assert reason in note
    assert ir.to_proto(result) == ir.to_proto(model)


def test_steps_that_were_resized_by_an_inexact_scale():
    text = f"""g (float[T, B, 3] x, int32[B] lengths) => (float[1, B, {HIDDEN}] h)
    <float[3] scales = {{1.3, 1, 1}}> {{
        longer = Resize(x, "", scales)
        "", h = GRU<hidden_size = {HIDDEN}>(longer, w, r, "", lengths) }}"""
    model = parse(text, kernel_weights("GRU", 3))
    feeds = [{"x": signal(steps, 64, 3), "lengths": np.int32(RAGGED)} for steps in (STEPS, 31)]
    assert_same_outputs(model, shrunk(model, feeds[0]), feeds)
