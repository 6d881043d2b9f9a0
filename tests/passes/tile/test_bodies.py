"""Regions that pass through an If, Loop or Scan of the model's own."""

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.passes import TilePass
from tests.fuzz.differences import assert_shapes_hold, load, sizes_of
from tests.helpers import assert_same_outputs, parse, signal
from tests.tiling import forced_tilings

WEIGHTS = {"up": (8, 8), "again": (8, 8), "points": (5, 8)} | {
    "zero": np.array(0, np.float32),
    "none": np.array(0),
    "one": np.array(1),
    "first": np.array([0]),
    "second": np.array([1]),
    "halves": np.array([2, 4]),
    "yes": np.array(True),
}


def model_of(middle, outputs="float[?, ?] y"):
    """`middle` makes `m` from `x` of [T, B, 8] or from `h` of [B, 8]."""
    return parse(
        f"""g (float[T, B, 8] seq, float total) => ({outputs}) {{
            x = MatMul(seq, up)
            start = ReduceSum<keepdims = 0>(seq, first)
            h = Tanh(start)
            steps = Shape<end = 1>(x)
            count = Squeeze(steps, first)
            flag = Greater(total, zero)
            {middle}
            y = Relu(m)
        }}""",
        WEIGHTS,
    )


def branches(then, otherwise="b = Neg(h)"):
    return f"""m = If(flag) <then_branch = p () => (float[B, 8] a) {{ {then} }},
        else_branch = q () => (float[B, 8] b) {{ {otherwise} }}>"""


def loop(cell, going="go = Identity(on)", entered="yes", outputs="last, k, m"):
    return f"""{outputs} = Loop(count, {entered}, h, none) <body = p (
        int64 i, bool on, float[B, 8] s, int64 n
    ) => (bool go, float[B, 8] t, int64 next, float[B, 8] shown) {{
        next = Add(n, one)
        {going}
        row = Gather(x, n)
        mixed = MatMul(s, again)
        {cell}
        shown = Neg(t)
    }}>"""


CELL = "t = Add(row, mixed)"
RANK_3 = "float[?, ?, ?] y"
PASSING = {
    "if": model_of(branches("a = MatMul(h, again)")),
    "lengths in a branch": model_of(
        branches("""size = Shape(h) rows = Shape<end = 1>(h) split = Concat<axis = 0>(rows, halves)
            parts = Reshape(h, split) p = Softmax(parts) back = Reshape(p, size)
            n = Cast<to = 1>(rows) a = Div(back, n)""")
    ),
    "an output that is not cut": model_of(
        """b0, k = If(flag) <then_branch = p () => (float[B, 8] a, float c) {
            a = Sin(h) c = Neg(total)
        }, else_branch = q () => (float[B, 8] b, float d) { b = Cos(h) d = Abs(total) }>
        m = Mul(b0, k)"""
    ),
    "states": model_of(loop(CELL, outputs="m, k, all")),
    "stacked steps": model_of(loop(CELL), RANK_3),
    "a counted condition": model_of(
        "entered = Less(none, count)\n" + loop(CELL, "go = Less(next, count)", "entered"), RANK_3
    ),
    "nested": model_of(
        loop("""t = If(flag) <then_branch = u () => (float[B, 8] a) { a = Add(row, mixed) },
            else_branch = v () => (float[B, 8] b) { b = Mul(row, h) }>"""),
        RANK_3,
    ),
    "distances": model_of(
        """kept, m = Scan<num_scan_inputs = 1, scan_output_axes = [-1], body = p (
            float[B, 8] s, float[8] point) => (float[B, 8] t, float[B] far) {
            t = Identity(s) gap = Sub(s, point) far = ReduceSumSquare<keepdims = 0>(gap, second)
        }>(h, points)"""
    ),
    "a scanned input": model_of(
        f"""last, m = Scan<num_scan_inputs = 1, scan_input_directions = [1], body = p (
            float[B, 8] s, float[B, 8] row) => (float[B, 8] t, float[B, 8] shown) {{
            mixed = MatMul(s, again) {CELL} shown = Neg(t)
        }}>(h, x)""",
        RANK_3,
    ),
}
REFUSED = {
    "a statistic": model_of(branches("mean = ReduceMean(h, first) a = Sub(h, mean)")),
    "a whole reader": model_of(branches("p = Gemm<transA = 1>(h, h) a = MatMul(h, p)")),
    "a count of elements": model_of(branches("n = Size(h) f = Cast<to = 1>(n) a = Div(h, f)")),
    "chance": model_of(branches("r = RandomUniform<shape = [8]>() a = Add(h, r)")),
    "a condition on the rows": model_of(
        loop(CELL, "most = ReduceMax<keepdims = 0>(s) go = Less(most, total)", outputs="m, k, all")
    ),
    "a state that mixes rows": model_of(
        loop("p = Softmax<axis = 0>(mixed) t = Add(row, p)", outputs="m, k, all")
    ),
}


def feed(steps, batch, total=1):
    return {"seq": signal(steps, batch, 8), "total": np.array(total, np.float32)}


def holder(model):
    return next(node for node in model.graph if node.op_type in ("If", "Loop", "Scan"))


def batch_tilings(model):
    """Those around the node with bodies, along the batch."""
    for tiled, region in forced_tilings(model, feed(6, 9), model.graph.index(holder(model))):
        if region.stages[0].units.hint == 9:
            yield tiled, region


@pytest.mark.parametrize("name", PASSING)
def test_the_batch_passes(name):
    model = PASSING[name]
    feeds = [feed(6, 9), feed(3, 13, -1), feed(1, 1), feed(2, 2, -1)]
    feeds += [] if holder(model).op_type == "Scan" else [feed(0, 7)]
    assert_shapes_hold(model, feeds)
    ((tiled, region),) = batch_tilings(model)
    assert {"Tanh", holder(model).op_type, "Relu"} <= {node.op_type for node in region.placements}
    assert not any(node.op_type in ("If", "Loop", "Tanh") for node in tiled.graph)
    assert_same_outputs(model, tiled, feeds)
    assert load(model)[1] or not load(tiled)[1]


@pytest.mark.parametrize("name", REFUSED)
def test_the_batch_does_not_pass(name):
    assert list(batch_tilings(REFUSED[name])) == []


@pytest.mark.parametrize(
    "going",
    [
        "go = Less(next, one)",
        "twice = Add(next, next) go = Less(twice, count)",
        "soon = Add(next, one) go = Less(soon, count)",
        "go = Identity(flag)",
    ],
)
def test_a_loop_that_may_end_early_has_no_proven_trips(going):
    model = model_of(loop(CELL, going), RANK_3)
    stack = holder(model).outputs[-1]
    trips = infer_shapes(model, sizes_of(feed(6, 9))).dims(stack)[0]
    assert [symbol.anchor for symbol in trips.symbols] == [stack]


def test_the_planner_takes_a_region_through_branches():
    model = parse(
        """g (float[N, 8] x, bool flag) => (float[N, 8] y) {
            wide = MatMul(x, up)
            y = If(flag) <
                then_branch = p () => (float[N, 8] a) { h = Tanh(wide) a = MatMul(h, down) },
                else_branch = q () => (float[N, 8] b) { b = MatMul(wide, down) }>
        }""",
        {"up": (8, 1024), "down": (1024, 8)},
    )
    tiled = TilePass(shapes={"x": (16384, 8)})(model.clone()).model
    assert "MatMul" not in {node.op_type for node in tiled.graph}
    feeds = [{"x": signal(3001, 8), "flag": np.array(flag)} for flag in (True, False)]
    assert_same_outputs(model, tiled, feeds)
