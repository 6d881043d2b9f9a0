"""Loop and Scan nodes that mask their state."""

import functools
import itertools

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import assert_same_outputs, parse, run, signal, weight
from tests.recurrent import (
    EDGE_LENGTHS,
    RAGGED,
    ROWS,
    STEPS,
    largest_result,
    random_lengths,
    shrink,
    shrunk,
    traffic,
    work_share,
)

WEIGHTS = {"u": (3, 6), "w": (6, 6), "r": (6, 6), "head": (6, 2)}
CELL = "from_x = MatMul(now, w) from_h = MatMul(h, r) sum = Add(from_x, from_h) new = Tanh(sum)"
BY_LENGTH = "live = Less(t, lengths)"
BY_MASK = "m = Gather(mask, t) live = Cast<to = 9>(m)"
KEEPS = {
    "where": "next = Where(live, new, h)",
    "where done": "done = Not(live) next = Where(done, h, new)",
    "blend": """on = Cast<to = 1>(live) off = Sub(one, on)
        a = Mul(on, new) b = Mul(off, h) next = Add(a, b)""",
    "blend of two casts": """on = Cast<to = 1>(live) done = Not(live) off = Cast<to = 1>(done)
        a = Mul(new, on) b = Mul(h, off) next = Add(b, a)""",
    "masked change": "on = Cast<to = 1>(live) d = Sub(new, h) a = Mul(d, on) next = Add(h, a)",
    "tiled mask": """size = Shape(new) width = Gather(size, second)
        times = Concat<axis = 0>(second, width) wide = Tile(live, times)
        next = Where(wide, new, h)""",
    "expanded mask": "size = Shape(h) wide = Expand(live, size) next = Where(wide, new, h)",
}
OUTPUTS = {
    "the state": "out = Identity(next)",
    "the state before": "out = Identity(h)",
    "zeros in the padding": "out = Where(live, new, nought)",
    "the input in the padding": "out = Where(live, new, now)",
    "a product with the mask": "keep = Cast<to = 1>(live) p = MatMul(new, head) out = Mul(keep, p)",
    "a projection of the state": "p = MatMul(next, head) out = Sigmoid(p)",
    "shares of the batch": "out = Softmax<axis = 0>(next)",
    "a mask of its own": "again = Less(t, lengths) out = Where(again, new, one)",
}


def loop(keep=KEEPS["where"], out="", live=BY_LENGTH, cell=CELL, opset=18, more=""):
    """A projection of `x`, and a Loop over its steps. `mask` and `lengths` are both at hand."""
    text = f"""
    g (float[T, B, 3] x, int64[C, 1] lengths, float[T, D, 1] mask, float[E, 6] h0, int64 steps)
    => (float[?, 6] last{", float[?, ?, ?] outs" * bool(out)})
    <float one = {{1}}, float nought = {{0}}, int64[1] second = {{1}}, int64[1] first = {{0}},
     int64 unit = {{1}}, bool go = {{1}}> {{
        words = MatMul(x, u)
        {more}
        last{", outs" * bool(out)} = Loop(steps, go, h0) <body = step (
            int64 t, bool going, float[?, 6] h
        ) => (bool goes, float[?, 6] next{", float[?, ?] out" * bool(out)}) {{
            goes = Identity(going)
            now = Gather(words, t)
            {cell} {live} {keep} {out}
        }}>
    }}"""
    return parse(text, WEIGHTS, opset)


def feed_of(lengths, steps=7, mask=None):
    lengths = np.asarray(lengths, np.int64).reshape(-1, 1)
    mask = np.arange(steps)[:, None, None] < lengths if mask is None else mask[..., None]
    return {
        "x": signal(steps, len(lengths), 3),
        "lengths": lengths,
        "mask": np.float32(mask),
        "h0": signal(len(lengths), 6),
        "steps": np.array(steps),
    }


TARGET = feed_of(RAGGED, STEPS)
EDGES = [
    *map(feed_of, EDGE_LENGTHS.values()),
    feed_of([9, -1, 2, 100] * 4),
    feed_of([]),
    feed_of([1] * 12) | {"steps": np.array(0)},
    feed_of([7, 2, 4] * 4) | {"steps": np.array(3)},
]


def assert_shrinks(model, feeds=EDGES, target=TARGET):
    result = shrunk(model, target)
    assert_same_outputs(model, result, [target, *feeds])
    assert work_share(model, result, target, "Tanh") < 0.2
    return result


@pytest.mark.parametrize("live", [BY_LENGTH, BY_MASK], ids=["lengths", "mask"])
@pytest.mark.parametrize("keep", KEEPS)
def test_each_way_of_keeping_a_state(keep, live):
    model = loop(KEEPS[keep], live=live)
    result = assert_shrinks(model)
    assert "MatMul" not in {node.op_type for node in result.graph}, "the projection moves inside"


@pytest.mark.parametrize("keep", ["where", "blend"])
@pytest.mark.parametrize("out", OUTPUTS)
def test_per_step_outputs_keep_their_padding(out, keep):
    assert_shrinks(loop(KEEPS[keep], OUTPUTS[out]))


@pytest.mark.parametrize("out", ["", OUTPUTS["zeros in the padding"]], ids=["last", "all"])
@pytest.mark.parametrize("opset", [11, 12, 13, 21])
def test_opsets(opset, out):
    assert_shrinks(loop(KEEPS["blend"], out, opset=opset))


@pytest.mark.parametrize("out", ["", OUTPUTS["the state"]], ids=["last", "all"])
def test_time_running_backwards(out):
    live = "to_go = Sub(steps, t) back = Sub(to_go, unit) live = Less(back, lengths)"
    assert_shrinks(loop(out=out, live=live))


@functools.cache
def mask_pair(keep, out):
    model = loop(keep, out, live=BY_MASK)
    return ir.to_proto(model), ir.to_proto(shrunk(model, TARGET))


@settings(max_examples=25)
@given(random_lengths, st.integers(0, 2**16), st.sampled_from(["end", "start", "anywhere"]))
def test_random_masks_with_holes(lengths, seed, padding):
    rng = np.random.default_rng(seed)
    starts = {"end": 0, "start": 7 - lengths, "anywhere": rng.integers(0, 7, len(lengths))}[padding]
    step = np.arange(7)[:, None]
    mask = (starts <= step) & (step < starts + lengths) & (rng.random((7, len(lengths))) < 0.8)
    for out in ("", OUTPUTS["zeros in the padding"]):
        assert_same_outputs(*mask_pair(KEEPS["where"], out), [feed_of(lengths, mask=mask)])


def test_a_mask_of_fractions_blends():
    keep = "off = Sub(one, m) a = Mul(m, new) b = Mul(off, h) next = Add(a, b)"
    feed = feed_of(EDGE_LENGTHS["ragged"])
    feed["mask"] *= signal(*feed["mask"].shape)
    assert_same_outputs(*mask_pair(keep, ""), [feed])


@pytest.mark.parametrize("out", ["", OUTPUTS["a product with the mask"]], ids=["last", "all"])
@pytest.mark.parametrize(("name", "number"), [("x", np.nan), ("x", np.inf), ("h0", -np.inf)])
def test_a_blend_lets_through_what_is_not_finite(name, number, out):
    feed = feed_of([7] * 4 + [0] * 20)
    feed[name][..., -1, :] = number
    model, result = mask_pair(KEEPS["blend"], out)
    assert np.isnan(run(model, feed)[0][-1]).any()
    assert_same_outputs(model, result, [feed])


def test_where_ignores_nan_in_the_padding_and_still_shrinks():
    feed = TARGET | {"x": np.where(TARGET["mask"], TARGET["x"], np.float32(np.nan))}
    assert_shrinks(loop(), [], feed)


@pytest.mark.parametrize("out", ["", OUTPUTS["the state"]], ids=["last", "all"])
def test_operands_that_are_broadcast_only_at_run_time(out):
    many, single = feed_of(EDGE_LENGTHS["ragged"]), feed_of([4])
    subsets = [c for n in (1, 2) for c in itertools.combinations(("x", "lengths", "h0"), n)]
    assert_shrinks(loop(out=out), [many | {n: single[n] for n in names} for names in subsets])


def test_the_live_rows_follow_the_rank_table():
    feed = feed_of([4] * 2 + [3] * 6 + [1] * 24, steps=5)
    rows = traffic(shrunk(loop(), TARGET), feed)["Tanh"][:, 0] // 6
    assert rows.tolist() == [32, 8, 8, 2, 2]


def test_the_padded_projection_never_exists():
    assert largest_result(shrunk(loop(), TARGET), TARGET) < STEPS * ROWS * 6 / 4


def test_a_step_that_is_sliced_does_not_copy_all_steps():
    cell = CELL.replace("now", "slab_now")
    sliced = """at = Unsqueeze(t, first) after = Add(at, second)
        slab = Slice(words, at, after, first) slab_now = Squeeze(slab, first)"""
    result = assert_shrinks(loop(cell=f"{sliced} {cell}"))
    assert traffic(result, TARGET)["Gather"][:, 1].max() <= ROWS * 6


ATTENTION = {
    "cell": """query = Unsqueeze(h, second) scores = MatMul(query, keys)
        shares = Softmax(scores) read = MatMul(shares, memory) context = Squeeze(read, second)
        sum = Add(context, now) new = Tanh(sum)""",
    "more": """memory = Transpose<perm = [1, 0, 2]>(words)
        keys = Transpose<perm = [1, 2, 0]>(words)""",
}


@pytest.mark.parametrize("out", ["", OUTPUTS["the state"]], ids=["last", "all"])
def test_attention_over_each_rows_own_memory(out):
    assert_shrinks(loop(out=out, **ATTENTION), map(feed_of, EDGE_LENGTHS.values()))


def scan(axes, direction, out):
    text = f"""
    g (float[X, Y, 3] x, float[X, Y, 1] mask, float[B, 6] h0)
    => (float[B, 6] last{", float[X2, Y2, 6] outs" * out}) <float nought = {{0}}> {{
        words = MatMul(x, u)
        last{", outs" * out} = Scan(h0, words, mask) <
            num_scan_inputs = 2, scan_input_axes = [{axes}, {axes}],
            scan_input_directions = [{direction}, {direction}],
            {f"scan_output_axes = [{axes}], scan_output_directions = [{direction}]," * out}
            body = step (float[B, 6] h, float[B, 6] now, float[B, 1] m)
            => (float[B, 6] next{", float[B, 6] out" * out}) {{
                {CELL} live = Cast<to = 9>(m) next = Where(live, new, h)
                {"out = Where(live, new, nought)" * out}
            }}>
    }}"""
    return parse(text, WEIGHTS)


@pytest.mark.parametrize("out", [False, True])
@pytest.mark.parametrize("direction", [0, 1])
@pytest.mark.parametrize("axis", [0, 1])
def test_scan(axis, direction, out):
    def scanned(feed):
        turned = {name: feed[name].swapaxes(0, axis).copy() for name in ("x", "mask")}
        return turned | {"h0": feed["h0"]}

    feeds = [scanned(feed_of(lengths)) for lengths in EDGE_LENGTHS.values()]
    result = assert_shrinks(scan(axis, direction, out), feeds, scanned(TARGET))
    assert "MatMul" not in {node.op_type for node in result.graph}


WHILE_LOOP = """
g (float[T, B, 3] x, int64[B, 1] lengths, float[B, 6] h0)
=> (float[6, B] last, int64 count, float[6, 6] same, float total)
<int64 zero = {0}, int64 unit = {1}, float nought = {0}, bool go = {1}> {
    words = MatMul(x, u)
    columns = Transpose(h0)
    last, count, left, same, total = Loop("", go, columns, zero, lengths, w, nought) <body = step (
        int64[1] trip, bool going, float[6, B] h, int64 t, int64[B, 1] to_go,
        float[6, 6] v, float so_far
    ) => (bool goes, float[6, B] next, int64 t1, int64[B, 1] fewer, float[6, 6] v1, float more) {
        now = Gather(words, t)
        from_x = Gemm<transB = 1>(v, now)
        from_h = MatMul(r, h)
        sum = Add(from_x, from_h)
        new = Tanh(sum)
        running = Greater(to_go, zero)
        live = Transpose(running)
        next = Where(live, new, h)
        t1 = Add(t, unit)
        fewer = Sub(to_go, unit)
        v1 = Identity(v)
        most = ReduceMax<keepdims = 0>(fewer)
        goes = Greater(most, zero)
        part = ReduceSum<keepdims = 0>(SUMMED)
        more = Add(so_far, part)
    }>
}"""


@pytest.mark.parametrize("summed", ["now", "next"])
def test_a_while_loop_with_counters_totals_and_rows_on_the_last_axis(summed):
    def inputs(feed):
        return {name: feed[name] for name in ("x", "lengths", "h0")}

    model = parse(WHILE_LOOP.replace("SUMMED", summed), WEIGHTS)
    assert_shrinks(model, [inputs(feed_of(n)) for n in EDGE_LENGTHS.values()], inputs(TARGET))


def test_weights_of_the_body_are_stored_once():
    model = loop(
        cell="up = MatMul(h, wide) down = MatMul(up, narrow) " + CELL.replace("(h,", "(down,")
    )
    body = model.graph[-1].attributes["body"].value
    tensors = {"wide": weight("wide", (6, 500)), "narrow": weight("narrow", (500, 6))}
    for node in body:
        if node.op_type == "MatMul" and node.inputs[1].name == "wide":
            node.inputs[1].const_value = ir.tensor(tensors["wide"])
            body.register_initializer(node.inputs[1])
        elif node.op_type == "MatMul" and node.inputs[1].name == "narrow":
            constant = ir.node("Constant", [], {"value": ir.tensor(tensors["narrow"])})
            body.insert_before(node, constant)
            node.replace_input_with(1, constant.outputs[0])
    model = ir.from_proto(ir.to_proto(model))
    stored = ir.to_proto(assert_shrinks(model)).SerializeToString()
    assert [stored.count(tensor.tobytes()) for tensor in tensors.values()] == [1, 1]


def test_weights_stay_within_one_graph_of_their_kernel():
    """Further out, the runtime packs them again on every call."""
    model = loop(
        cell="up = MatMul(h, wide) down = MatMul(up, narrow) " + CELL.replace("(h,", "(down,")
    )
    proto = ir.to_proto(model)
    for name, shape in {"wide": (6, 500), "narrow": (500, 6)}.items():
        proto.graph.initializer.append(ir.to_proto(ir.tensor(weight(name, shape), name=name)))
    result = shrunk(ir.from_proto(proto), TARGET)
    readers = [n for n in result.graph.all_nodes() if (n.outputs[0].name or "").startswith("up")]
    assert len(readers) == 2
    assert all(node.inputs[1].graph is not result.graph for node in readers)
    assert "Reshape" in traffic(result, TARGET)
    assert traffic(result, TARGET)["Reshape"][:, 0].max() < 3000, "the views are folded at load"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (
            {"cell": "mean = ReduceMean(h, first) sum = Sum(now, h, mean) new = Tanh(sum)"},
            "reads finished rows too",
        ),
        ({"cell": "sum = Add(now, h) new = Softmax<axis = 0>(sum)"}, "not known to stay apart"),
        ({"cell": "pairs = Gemm<transB = 1>(h, h) new = MatMul(pairs, now)"}, "finished rows"),
        ({"out": "out = Identity(new)"}, "for finished rows too"),
        ({"live": "top = ReduceMax(h, second) live = Less(top, one)"}, "depends on the state"),
        ({"cell": f"{CELL.replace('new', 'calm')} new = RandomNormalLike(calm)"}, "RandomNormal"),
    ],
)
def test_says_why_finished_rows_still_matter(changes, reason):
    model = loop(**changes)
    result, (note,) = shrink(model, TARGET)
    assert note.startswith("left Loop") and reason in note
    assert ir.to_proto(result) == ir.to_proto(model)


@pytest.mark.parametrize(
    "keep",
    [
        "next = Identity(new)",
        "next = Where(live, new, now)",
        "next = Add(h, new)",
        "z = Sigmoid(sum) off = Sub(one, z) a = Mul(z, new) b = Mul(off, h) next = Add(a, b)",
        "on = Cast<to = 1>(live) a = Mul(on, new) b = Mul(on, h) next = Add(a, b)",
        KEEPS["blend"].replace("Add", "Sub"),
    ],
)
def test_a_loop_that_keeps_no_state_is_none_of_its_business(keep):
    assert shrink(loop(keep), TARGET)[1] == []


def test_a_result_is_not_rewritten_again():
    assert shrink(shrunk(loop(), TARGET), TARGET)[1] == []


def test_steps_too_short_to_bear_the_overhead_run_as_before():
    model = loop()
    result, (note,) = shrink(model, TARGET, max_slowdown=1.1)
    fewest_rows = int(note.split("above ")[1].split()[0])
    small, large = (feed_of([7] + [1] * rows) for rows in (fewest_rows - 1, fewest_rows))
    assert work_share(model, result, small, "Tanh") == 1
    assert work_share(model, result, large, "Tanh") < 0.2


def test_a_large_memory_is_not_copied_at_every_step():
    model = loop(out=OUTPUTS["the state"], **ATTENTION)
    assert "would be slower" in shrink(model, feed_of(RAGGED, 500), max_slowdown=1.1)[1][0]


@pytest.mark.parametrize(("picked", "is_stacked"), [(-1, False), (-2, True)])
def test_states_are_not_stacked_only_for_the_last_to_be_picked(picked, is_stacked):
    model = loop(out=OUTPUTS["the state"])
    index = ir.node("Constant", [], {"value_int": picked})
    pick = ir.node("Gather", [model.graph.outputs.pop(), index.outputs[0]])
    model.graph.extend([index, pick])
    pick.outputs[0].dtype = ir.DataType.FLOAT
    model.graph.outputs.append(pick.outputs[0])
    result = assert_shrinks(model, map(feed_of, EDGE_LENGTHS.values()))
    assert (largest_result(result, TARGET) == STEPS * ROWS * 6) == is_stacked


def test_a_second_loop_reads_the_first_ones_steps():
    second = f"""
        below, layer = Loop(steps, go, h0) <body = lower (int64 t, bool going, float[?, 6] h)
        => (bool goes, float[?, 6] next, float[?, 6] out) {{
            goes = Identity(going) now = Gather(words, t)
            {CELL} {BY_LENGTH} {KEEPS["where"]} {OUTPUTS["zeros in the padding"]}
        }}>"""
    cell = "given = Gather(layer, t) " + CELL.replace("now", "given")
    assert_shrinks(loop(cell=cell, more=second), map(feed_of, EDGE_LENGTHS.values()))
