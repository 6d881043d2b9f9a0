import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.units import MIB
from tests.helpers import parse

ONE_MIB = Sizes({"x": (256, 1024)})


def estimate(text, weights=None, **goal):
    return estimate_peak(parse(text, weights), Goal(ONE_MIB, **goal))


def test_the_fullest_step_and_its_tensors():
    found = estimate("""g(float[n,m] x) => (float y) {
        a = Exp(x)  b = Concat<axis=0>(a, a, a)  y = ReduceMax<keepdims=0>(b) }""")
    step = found.profile.peak_step
    assert found.activation_bytes == 4 * MIB
    assert found.profile.steps[step].node.op_type == "Concat"
    assert [tensor.value.name for tensor in found.profile.alive_at(step)] == ["b", "a"]


def test_the_parts_add_up_to_the_peak():
    found = estimate(
        "g(float[n,1024] x) => (float[] y) { a = MatMul(x, w)  y = Softmax<axis=0>(a) }",
        {"w": (1024, 1024)},
    )
    assert (found.weight_bytes, found.scratch_bytes) == (4 * MIB, 2 * MIB)
    parts = ("weight", "activation", "scratch", "slack", "pattern", "runtime")
    assert sum(getattr(found, f"{part}_bytes") for part in parts) == found.peak_bytes


@pytest.mark.parametrize(("limit", "mebibytes"), [(10, 4), (1000, 1)])
def test_only_the_branch_that_runs_counts(limit, mebibytes):
    found = estimate(f"""g(float[n,m] x) => (float[] y) {{
        rows = Shape<end=1>(x)  limit = Constant<value=int64{{{limit}}}>()  c = Greater(rows, limit)
        y = If(c) <then_branch=t() => (float[] a) {{ a = Concat<axis=0>(x, x, x, x) }},
                   else_branch=e() => (float[] b) {{ b = Exp(x) }}> }}""")
    assert found.activation_bytes // MIB == mebibytes


def test_a_scan_writes_into_its_output_and_a_loop_joins_a_copy():
    scan = estimate("""g(float[n,m] x) => (float[] y) {
        y = Scan<num_scan_inputs=1, body=b(float[m] r) => (float[m] z) { z = Exp(r) }>(x) }""")
    loop = estimate("""g(float[n,m] x) => (float[] y) {
        s = Shape<end=1>(x)  n = Squeeze(s)
        y = Loop(n, "") <body=b(int64 i, bool c) => (bool d, float[m] z) {
            d = Identity(c)  z = Gather(x, i) }> }""")
    assert (scan.activation_bytes, scan.scratch_bytes) == (MIB, 0)
    assert (loop.activation_bytes // MIB, loop.scratch_bytes) == (1, MIB)


def test_each_level_of_nesting_holds_embedded_weights_again():
    def peak(depth):
        nodes = "y0 = Add(x, w)"
        for level in range(depth):
            nodes = f"""y{level + 1} = If(c) <then_branch=t() => (float[] y{level}) {{ {nodes} }},
                else_branch=e() => (float[] e{level}) {{ e{level} = Neg(x) }}>"""
        model = parse(
            f"g(float[n,m] x, bool c) => (float[] y{depth}) {{ {nodes} }}", {"w": (8, 256, 1024)}
        )
        inner = next(node for node in model.graph.all_nodes() if node.op_type == "Add").graph
        inner.register_initializer(model.graph.initializers.pop("w"))
        return estimate_peak(model, Goal(Sizes({"x": (1, 1), "c": ()}))).load_peak_bytes // MIB

    assert [peak(1) - peak(0), peak(2) - peak(1)] == [8, 16]


def test_a_local_function_is_seen_through():
    found = estimate("""g(float[n,m] x) => (float[] y) { y = local.f(x) }
        <domain: "local", opset_import: ["": 18]>
        f(p) => (q) { wide = Concat<axis=0>(p, p, p)  q = ReduceMax(wide) }""")
    assert found.activation_bytes // MIB == 3


def test_what_cannot_be_sized_is_named():
    found = estimate("g(float[n,m] x) => (int64[] y) { y = NonZero(x) }")
    assert [value.name for value in found.unsized] == ["y"]


@pytest.mark.parametrize(
    "text",
    [
        "g(float[n,m] x) => (float[n,m] x) {}",
        "g(float[n,m] x) => (float[] y) { y = Constant<value=float[2]{1, 2}>() }",
        "g(float[n,m] x) => (float[] y, float[] y) { y = Relu(x) }",
        "g(float[n,m] x) => (float[] y) { a = local.Conv(x) b = local.Gelu() y = local.If(b) }",
        "g(float[n,m] x) => (string[] y) { y = Cast<to=8>(x) }",
        "g(float[n,m] x) => (seq(float[]) y) { y = SplitToSequence(x) }",
        """g(float[n,m] x) => (float[] y) { s = SplitToSequence(x)
           t = SequenceMap<body=b(float[] a) => (float[] c) { c = Relu(a) }>(s)
           y = ConcatFromSequence<axis=0>(t) }""",
    ],
)
def test_an_unusual_model_gets_an_estimate(text):
    assert 10 * MIB < estimate(text).peak_bytes < 20 * MIB


def test_a_gpu_pays_for_whole_regions_and_handles_and_not_for_the_host():
    found = estimate(
        "g(float[n,m] x) => (float[] y) { y = Concat<axis=0>(x, x, x) }", provider="cuda"
    )
    assert (found.runtime_bytes, found.peak_bytes) == (200 * MIB, 204 * MIB)


def test_a_long_chain_does_not_recurse():
    model = parse("g(float[n,m] x) => (float[] y) { y = Sin(x) }")
    value = model.graph.outputs[0]
    for _ in range(3000):
        model.graph.append(node := ir.node("Sin", [value]))
        value = node.outputs[0]
    model.graph.outputs[0] = value
    assert estimate_peak(model, Goal(ONE_MIB)).activation_bytes == 2 * MIB


def test_half_precision_runs_as_single_on_a_cpu():
    text = (
        "g(float16[n,1024] x) => (float16[] y) { a = MatMul(x, w)  b = Sin(a)  y = ReduceMax(b) }"
    )
    weights = {"w": np.ones((1024, 1024), np.float16)}
    cpu, cuda = estimate(text, weights), estimate(text, weights, provider="cuda")
    assert (cuda.weight_bytes, cuda.activation_bytes) == (2 * MIB, MIB)
    assert (cpu.weight_bytes, cpu.activation_bytes) == (4 * MIB, 2 * MIB)


def test_an_argmax_down_long_columns_takes_longer_than_along_rows():
    text = "g(float[n,m] x) => (int64[] y) {{ y = ArgMax<axis={}>(x) }}"
    goal = Goal(Sizes({"x": (2048, 2048)}))
    down, along = (estimate_peak(parse(text.format(axis)), goal).seconds for axis in (0, -1))
    assert down > 4 * along
