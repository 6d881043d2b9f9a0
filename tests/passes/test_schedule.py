import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Sizes
from onnx_memopt.graph.dependencies import runtime_order
from onnx_memopt.passes import SchedulePass
from onnx_memopt.passes.schedule import plan_schedule
from onnx_memopt.passes.schedule.anchors import impose, is_anchor
from onnx_memopt.target.timeline import build_timeline
from tests.helpers import assert_same_outputs, parse, signal, weight
from tests.profiling import most_in_use, name_nodes, profile
from tests.solvers.dataflows import all_orders

BRANCHES = Path(__file__).parents[2] / "models" / "branches.onnx"
TOKENS = {"x": signal(2, 128, 16)}
ROWS = {"x": signal(256, 8)}


def scheduled(model, feed):
    result = model.clone()
    shapes = {name: array.shape for name, array in feed.items()}
    assert SchedulePass(shapes=shapes)(result).modified
    return result


def summed_branches(source, count=6):
    """Lines that leave in `total` a sum that the runtime computes all terms of first."""
    lines = [f"sum0 = MatMul({source}, w0)"]
    for i in range(1, count):
        lines += [f"a{i} = MatMul({source}, w{i})", f"b{i} = Sin(a{i})"]
        lines += [f"sum{i} = Max(sum{i - 1}, b{i})"]
    weights = {f"w{i}": (8, 128) for i in range(count)} | {"down": (128, 8)}
    return "\n".join([*lines, f"total = MatMul(sum{count - 1}, down)"]), weights


def random_graph(seed, count):
    """Nodes of different widths that the runtime does not fuse; some overwrite their input."""
    rng = random.Random(seed)
    widths, lines, weights = {"x": 8}, [], {}
    for index in range(count):
        name, a, b = f"v{index}", rng.choice(list(widths)[-3:]), rng.choice(list(widths))
        kind = rng.choice(["MatMul"] * 3 + ["Concat"] * 2 + ["Softmax", "Sin"])
        if any(re.search(rf"{kind}.*\({a}\b", line) for line in lines):
            kind = "MatMul"  # The runtime would merge a repeat.
        if kind == "MatMul":
            widths[name] = rng.choice([4, 32, 200]) + index
            weights[f"w{index}"] = (widths[a], widths[name])
            lines.append(f"{name} = MatMul({a}, w{index})")
        elif kind == "Concat":
            widths[name] = widths[a] + widths[b]
            lines.append(f"{name} = Concat<axis = 1>({a}, {b})")
        else:
            widths[name] = widths[a]
            lines.append(f"{name} = {kind}({a})")
    text = "\n".join(lines)
    ends = [f"float[256, ?] v{i}" for i in range(count) if text.count(f"v{i}") == 1]
    return name_nodes(parse(f"g (float[256, 8] x) => ({', '.join(ends)}) {{{text}}}", weights))


@pytest.mark.parametrize("count", [5, 8, 10])
def test_the_runtime_order_of_the_result_equals_brute_force(count, monkeypatch):
    def peak_in(order):
        with monkeypatch.context() as patch:
            patch.setattr("onnx_memopt.target.program.runtime_order", lambda graph: order)
            return build_timeline(model.graph, shapes).peak_bytes

    improved = 0
    for seed in range(60):
        model = random_graph(seed, count)
        nodes, shapes = list(model.graph), infer_shapes(model, Sizes())
        needs = [[nodes.index(maker) for maker in node.predecessors()] for node in nodes]
        orders = [order for order, _ in zip(all_orders(needs), range(200), strict=False)]
        if len(orders) == 200:
            continue  # The solver's own tests try the bushier graphs.
        least = min(peak_in([nodes[index] for index in order]) for order in orders)
        before = build_timeline(model.graph, shapes)
        schedule = plan_schedule(before, shapes, "cpu", 0)
        assert schedule.peak_bytes == least, seed
        impose(model, model.graph, schedule.order, schedule.anchored)
        assert build_timeline(model.graph, shapes).peak_bytes <= least * 1.01, seed
        improved += least < before.peak_bytes
    assert improved


def test_the_profile_shows_the_planned_order():
    original = ir.load(BRANCHES)
    result = scheduled(original, TOKENS)
    ran = [kernel.name for kernel in profile(result, TOKENS)]
    assert ran == [node.name for node in runtime_order(result.graph)]
    assert ran.index("sum1") < ran.index("expert11")
    assert_same_outputs(original, result, [TOKENS, {"x": signal(3, 7, 16)}])


def test_many_branches_hold_less_by_default_and_no_more_by_priority():
    original = ir.load(BRANCHES)
    result = scheduled(original, TOKENS)
    assert most_in_use(result, TOKENS) < 0.45 * most_in_use(original, TOKENS)
    by_priority = [most_in_use(model, TOKENS, priority_based=True) for model in (original, result)]
    assert by_priority[1] <= by_priority[0] + 1024  # An anchor's own result.


def test_fusions_stay_and_a_fused_last_node_does_not_undo_the_anchors():
    lines = ["sum0 = MatMul(x, w0)"]
    weights = {"w0": (8, 128), "down": (128, 8), "bias": (8,)}
    for i in range(1, 6):
        weights |= {f"w{i}": (8, 128), f"c{i}": (128,)}
        lines += [f"a{i} = MatMul(x, w{i})", f"b{i} = Add(a{i}, c{i})", f"r{i} = Relu(b{i})"]
        lines += [f"s{i} = Sigmoid(r{i})", f"q{i} = Mul(r{i}, s{i})"]
        lines += [f"sum{i} = Max(sum{i - 1}, q{i})"]
    text = "\n".join([*lines, "narrow = MatMul(sum5, down)", "y = Add(narrow, bias)"])
    original = parse(f"g (float[N, 8] x) => (float[N, 8] y) {{{text}}}", weights)
    result = scheduled(original, ROWS)

    kernels = Counter(kernel.op_type for kernel in profile(result, ROWS))
    del kernels["Size"]
    assert kernels == Counter(kernel.op_type for kernel in profile(original, ROWS))
    assert (kernels["FusedGemm"], kernels["QuickGelu"], kernels["Gemm"]) == (5, 5, 1)
    assert most_in_use(result, ROWS) < 0.7 * most_in_use(original, ROWS)


@pytest.mark.parametrize(
    "wrapper",
    [
        """y = Scan<num_scan_inputs = 1, body = b (float[N, 8] part) => (float[N, 8] total) {
            LINES
        }>(x)""",
        """count = Size(x)
        is_full = Cast<to = 9>(count)
        y = If<then_branch = a () => (float[?, ?, ?] total) { part = Neg(x) LINES },
               else_branch = b () => (float[?, ?, ?] same) { same = Identity(x) }>(is_full)""",
    ],
    ids=["Scan", "If"],
)
def test_bodies_are_ordered_too(wrapper):
    lines, weights = summed_branches("part")
    text = wrapper.replace("LINES", lines)
    original = parse(f"g (float[B, N, 8] x) => (float[B, N, 8] y) {{{text}}}", weights)
    feed = {"x": signal(1, 512, 8)}
    result = scheduled(original, feed)
    assert most_in_use(result, feed) < 0.7 * most_in_use(original, feed)
    assert_same_outputs(original, result, [feed, {"x": signal(3, 5, 8)}])


def test_a_body_runs_after_what_it_captures():
    lines, weights = summed_branches("x")
    text = f"""g (float[N, 8] x, bool flag) => (float[N, 8] y) {{
        late = Cos(x)
        {lines}
        y = If<then_branch = a () => (float[N, 8] p) {{ p = Add(total, late) }},
               else_branch = b () => (float[N, 8] q) {{ q = Neg(late) }}>(flag)
    }}"""
    original = parse(text, weights)
    feeds = [ROWS | {"flag": np.array(flag)} for flag in (True, False)]
    assert_same_outputs(original, scheduled(original, feeds[0]), feeds)


def test_a_chain_and_a_result_are_left_as_they_are():
    chain = parse("g (float[N, 8] x) => (float[N, 8] y) { a = Sin(x) y = Cos(a) }")
    for model, feed in ((chain, ROWS), (scheduled(ir.load(BRANCHES), TOKENS), TOKENS)):
        before = ir.to_proto(model)
        schedule = SchedulePass(shapes={"x": feed["x"].shape})
        assert not schedule(model).modified
        assert ir.to_proto(model) == before
        assert not schedule.notes


def test_anchors_that_an_edit_has_stranded_are_placed_again():
    model = scheduled(ir.load(BRANCHES), TOKENS)
    model.graph.append(ir.node("Neg", [model.graph.outputs[0]]))
    model.graph.outputs[0] = model.graph[-1].outputs[0]
    model.graph.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    mended = scheduled(model, TOKENS)
    assert is_anchor(mended.graph[-1])
    assert most_in_use(mended, TOKENS) < 0.45 * most_in_use(model, TOKENS)


@pytest.mark.parametrize("output_type", ["float16", "bfloat16"])
def test_an_output_that_no_anchor_can_hold_gets_none(output_type):
    lines, weights = summed_branches("x")
    cast = f"y = Cast<to = {ir.DataType[output_type.upper()].value}>(total)"
    model = parse(f"g (float[N, 8] x) => ({output_type}[N, 8] y) {{{lines} {cast}}}", weights)
    assert not SchedulePass(shapes={"x": (256, 8)})(model).modified


def test_dequantised_weights_stay_beside_their_readers_or_at_the_head():
    lines, weights = summed_branches("x")
    weights["scale"] = np.array(0.01, np.float32)
    for name in ("w1", "w4"):
        weights[f"q_{name}"] = (weight(name, weights.pop(name)) * 50).astype(np.int8)
    lines = lines.replace("a4 =", "w4 = DequantizeLinear(q_w4, scale)\na4 =")
    text = f"w1 = DequantizeLinear(q_w1, scale)\n{lines}"
    original = name_nodes(parse(f"g (float[N, 8] x) => (float[N, 8] total) {{{text}}}", weights))
    names = [n.name for n in scheduled(original, ROWS).graph if n.op_type != "Flatten"]
    assert names[0] == "w1"
    assert names[names.index("w4") + 1] == "a4"
