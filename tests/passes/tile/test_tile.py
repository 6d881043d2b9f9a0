"""What the pass finds by itself."""

import numpy as np
import onnx_ir as ir
import pytest

from onnx_memopt import optimize
from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.modelio import to_proto
from onnx_memopt.passes import TilePass
from onnx_memopt.target.timeline import build_timeline
from tests.helpers import assert_same_outputs, parse, signal
from tests.profiling import most_in_use
from tests.tiling import count_scans, forced_tilings

MLP = {"up": (8, 512), "down": (512, 8)}
BLOCK = "wide = MatMul(x, up) h = Tanh(wide) y = MatMul(h, down)"
ROWS = [{"x": signal(count, 8)} for count in (4096, 2053, 1, 0)]


def shapes_of(feed):
    return {name: array.shape for name, array in feed.items()}


def alive(model, feed):
    return build_timeline(model.graph, infer_shapes(model, Sizes(shapes_of(feed)))).peak_bytes


def squeezed(model, feeds, *, shrinks):
    result = model.clone()
    TilePass(shapes=shapes_of(feeds[0]), budget="1MiB", max_slowdown=100)(result)
    assert_same_outputs(model, result, feeds)
    assert alive(result, feeds[0]) * shrinks <= alive(model, feeds[0])
    return result


def rows_model(nodes=BLOCK, weights=MLP, **options):
    return parse(f"g (float[N, 8] x) => (float[N, 8] y) {{ {nodes} }}", weights, **options)


@pytest.mark.parametrize("opset", [11, 12, 13, 18, 21])
def test_rows_are_split_in_every_opset(opset):
    squeezed(rows_model(opset=opset), ROWS, shrinks=4)


def test_an_old_opset_is_reported_and_left():
    tile = TilePass(shapes={"x": (65536, 8)})
    assert not tile(rows_model(opset=10)).modified
    assert tile.notes == ["needs opset 11; the model has 10"]


def test_a_larger_input_gets_more_tiles_not_larger_ones():
    result = squeezed(rows_model(), ROWS, shrinks=4)
    larger = {"x": signal(4 * 4096, 8)}
    assert alive(result, larger) <= 1.1 * alive(result, ROWS[0]) + 2 * larger["x"].nbytes


def test_a_small_model_is_left_alone():
    assert not TilePass(shapes={"x": (64, 8)})(rows_model()).modified


def test_no_slowdown_allows_no_loop_that_repeats_work():
    text = """g (float[1, 1, H, W] x) => (float[1, 1, H, W] y) {
        a = Conv(x, stem) b = Conv<pads = [9, 9, 9, 9]>(a, broad) y = Conv(b, head) }"""
    weights = {"stem": (32, 1, 1, 1), "broad": (32, 32, 19, 19), "head": (1, 32, 1, 1)}
    for max_slowdown in (1, 1.5):
        tile = TilePass(shapes={"x": (1, 1, 512, 512)}, max_slowdown=max_slowdown)
        assert tile(parse(text, weights)).modified == (max_slowdown > 1)


def test_a_budget_that_is_met_already_changes_nothing():
    assert not TilePass(shapes={"x": (65536, 8)}, budget="4GiB")(rows_model()).modified


def test_a_gpu_gets_larger_tiles():
    def peak(provider):
        model = rows_model()
        assert TilePass(shapes={"x": (2**21, 8)}, provider=provider, max_slowdown=1.3)(
            model
        ).modified
        return alive(model, {"x": np.broadcast_to(np.float32(0), (2**21, 8))})

    assert peak("cuda") > peak("cpu")


def test_the_same_input_gives_the_same_bytes():
    first, second = (to_proto(squeezed(rows_model(), ROWS[:1], shrinks=4)) for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()


def test_what_stands_in_the_way_is_named():
    model = rows_model("wide = MatMul(x, up) h = Hardmax<axis = 0>(wide) y = MatMul(h, down)")
    tile = TilePass(shapes={"x": (65536, 8)})
    assert not tile(model).modified
    report = optimize(model, shapes={"x": (65536, 8)}, verify=False, measure=False).report
    assert any(text.startswith("wide (128 MiB") for text in report.obstacles)


def test_an_axis_may_broadcast_at_run_time():
    text = """g (float[N, 8] x, float[M, 1] gate) => (float[?, 8] y) {
        wide = MatMul(x, up) gated = Mul(wide, gate) y = MatMul(gated, down) }"""
    sizes = ((4096, 4096), (4099, 1), (1, 4099), (0, 1))
    squeezed(
        parse(text, MLP), [{"x": signal(n, 8), "gate": signal(m, 1)} for n, m in sizes], shrinks=4
    )


def test_a_mask_is_made_for_each_tile():
    text = """g (float[B, T, 8] x) => (float[B, T, 8] y) <int64 zero = {0}, int64 one = {1},
        int64[1] last = {1}, float none = {-10000}> {
        shape = Shape(x) length = Gather(shape, one) keys = Range(zero, length, one)
        rows = Unsqueeze(keys, last) gap = Sub(rows, keys) real = Cast<to = 1>(gap)
        seen = GreaterOrEqual(rows, keys) slope = Mul(real, rate) mask = Where(seen, slope, none)
        k = Transpose<perm = [0, 2, 1]>(x) scores = MatMul(x, k) masked = Add(scores, mask)
        p = Softmax(masked) h = MatMul(p, x)
        k2 = Transpose<perm = [0, 2, 1]>(h) scores2 = MatMul(h, k2) masked2 = Add(scores2, mask)
        p2 = Softmax(masked2) y = MatMul(p2, h) }"""
    model = parse(text, {"rate": np.array(-0.01, np.float32)})
    feeds = [{"x": signal(*size, 8) / 2} for size in ((1, 1024), (2, 521), (1, 1), (1, 0))]
    assert alive(squeezed(model, feeds, shrinks=4), feeds[0]) < 1024 * 1024 * 4


def test_a_batch_loop_gets_loops_inside():
    text = """g (float[B, T, 2] x) => (float[B, T, 2] y) {
        q = MatMul(x, up) k = Transpose<perm = [0, 2, 1]>(q) scores = MatMul(q, k)
        p = Softmax(scores) h = MatMul(p, q) y = MatMul(h, down) }"""
    model = parse(text, {"up": np.full((2, 128), 0.05, np.float32), "down": (128, 2)})
    result = squeezed(
        model, [{"x": signal(*s, 2)} for s in ((4, 1024), (3, 701), (1, 1))], shrinks=8
    )
    (outer,) = (node for node in result.graph if node.op_type == "Scan")
    assert any(node.op_type == "Scan" for node in outer.attributes["body"].as_graph())


def test_a_cheap_input_of_a_statistic_is_made_twice():
    text = """g (float[1, 1, T] x) => (float[1, 1, T] y) {
        wide = Conv<pads = [2, 2]>(x, stem) normed = InstanceNormalization(wide, gain, bias)
        y = Conv(normed, head) }"""
    model = parse(text, {"stem": (64, 1, 5), "gain": (64,), "bias": (64,), "head": (1, 64, 1)})
    # Far from zero, a sum of squares would lose the variance.
    feeds = [{"x": signal(1, 1, length) + 30} for length in (32768, 20011, 3)]
    assert count_scans(squeezed(model, feeds, shrinks=4)) == 2


def test_a_length_may_depend_on_the_data():
    text = """g (float[N, 8] x) => (float[?, 8] y) <int64 zero = {0}, float half = {0}> {
        first = Gather<axis = 1>(x, zero) keep = Greater(first, half)
        rows = Compress<axis = 0>(x, keep)
        wide = MatMul(rows, up) h = Tanh(wide) y = MatMul(h, down) }"""
    model = parse(text, MLP)
    assert [v.name for v in infer_shapes(model, Sizes({"x": (4096, 8)})).unsized] == ["rows"]
    result = model.clone()
    sizes = Sizes({"x": (4096, 8)}, observed={"rows": (2048, 8)})
    assert TilePass.for_goal(Goal(sizes, budget_bytes=1, max_slowdown=100))(result).modified
    assert_same_outputs(model, result, ROWS[:3])


@pytest.mark.parametrize(
    "nodes",
    [
        """s = ReduceSum<keepdims = 0>(x) c = Less(s, limit) y = If(c) <
            then_branch = t () => (float[N, 8] a) { w = MatMul(x, up) a = MatMul(w, down) },
            else_branch = e () => (float[N, 8] b) { b = Neg(x) }>""",
        """y = Loop(two, "", x) <body = b (int64 i, bool on, float[N, 8] s)
            => (bool go, float[N, 8] t) {
            go = Identity(on) w = MatMul(s, up) h = Tanh(w) t = MatMul(h, down) }>""",
        """y = Scan(x, steps) <num_scan_inputs = 1, body = b (float[N, 8] s, float k)
            => (float[N, 8] t) {
            w = MatMul(s, up) h = Mul(w, k) t = MatMul(h, down) }>""",
    ],
    ids=["If", "Loop", "Scan"],
)
def test_existing_bodies_are_tiled(nodes):
    more = {"limit": np.array(1e9, np.float32), "two": np.array(2), "steps": np.float32([1, 2])}
    squeezed(rows_model(nodes, MLP | more), ROWS[:3], shrinks=3)


def test_local_functions_are_tiled():
    text = f"""g (float[N, 8] x) => (float[N, 8] y) {{ y = local.Block(x, up, down) }}
        <domain: "local", opset_import: ["": 18]> Block (x, up, down) => (y) {{ {BLOCK} }}"""
    model, result = parse(text, MLP), parse(text, MLP)
    TilePass(shapes={"x": (4096, 8)}, budget="1MiB", max_slowdown=100)(result)
    assert count_scans(result) >= 1
    assert_same_outputs(model, result, ROWS)


@pytest.mark.parametrize(
    "call",
    [
        "Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(x, x, x)",
        'com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x, "", mask)',
        "com.microsoft.Attention<num_heads = 2>(x, w, bias, mask)",
        "com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, bias)",
    ],
)
def test_fused_attention_is_cut_by_rows(call):
    text = f"g (float[B, T, 8] x, int32[B, T] mask) => (float[B, T, 8] y) {{ y = {call} }}"
    feeds = [
        {"x": signal(b, t, 8), "mask": np.tile(np.arange(t) <= 0.8 * t, (b, 1)).astype(np.int32)}
        for b, t in ((1, 1024), (2, 521), (1, 1))
    ]
    squeezed(parse(text, {"w": (8, 24), "bias": (24,)}, opset=23), feeds, shrinks=4)


def test_a_stale_declared_shape_is_not_believed():
    model = rows_model()
    for node in list(model.graph)[:2]:
        node.outputs[0].shape, node.outputs[0].dtype = ir.Shape([2, 512]), ir.DataType.FLOAT
    ((tiled, _),) = forced_tilings(model, ROWS[0], units=100)
    assert_same_outputs(rows_model(), tiled, ROWS)


def biased_layers(count):
    """Attention layers that share one bias, which depends on more than distance."""
    layers = "".join(
        f"""k{i} = Transpose<perm = [0, 2, 1]>(x{i}) s{i} = MatMul(x{i}, k{i})
        b{i} = Add(s{i}, bias) p{i} = Softmax(b{i}) x{i + 1} = MatMul(p{i}, x{i}) """
        for i in range(count)
    )
    return parse(
        f"""g (float[4, N, 8] x0) => (float[4, N, 8] x{count})
        <int64 zero = {{0}}, int64 one = {{1}}, int64 last = {{15}}, int64[1] inner = {{1}},
        float low = {{-9}}> {{
        shape = Shape(x0) n = Gather(shape, one) at = Range(zero, n, one)
        twice = Add(at, at) column = Unsqueeze(twice, inner)
        gap = Sub(at, column) far = Abs(gap) bucket = Min(far, last)
        found = Gather(table, bucket) heads = Transpose<perm = [2, 0, 1]>(found)
        is_past = LessOrEqual(gap, zero) bias = Where(is_past, heads, low) {layers} }}""",
        {"table": (16, 4)},
    )


def test_a_bias_that_layers_share_is_never_whole():
    feeds = [{"x0": signal(4, length, 8)} for length in (1024, 131, 1)]
    result = squeezed(biased_layers(3), feeds, shrinks=16)
    assert "Where" not in {node.op_type for node in result.graph}


def test_no_unread_shape_keeps_a_joined_result_alive():
    nodes = """a = MatMul(x, up) b = Tanh(a) c = MatMul(b, down) s = Shape(c)
        d = CumSum<reverse = 1>(c, zero) y = Reshape(d, s)"""
    result = squeezed(rows_model(nodes, MLP | {"zero": np.array(0)}), ROWS[:3], shrinks=4)
    assert all(node.outputs[0].uses() for node in result.graph if node.op_type == "Shape")


def test_a_tile_is_normalised_in_two_buffers():
    model = parse(
        """g (float[1, 1, T] x) => (float[1, 1, T] y) { wide = Conv(x, up)
            normed = InstanceNormalization(wide, gain, bias) h = Sin(normed) y = Conv(h, down) }""",
        {"up": (128, 1, 1), "gain": (128,), "bias": (128,), "down": (1, 128, 1)},
    )
    feed, tile_bytes = {"x": signal(1, 1, 8192)}, 128 * 2048 * 4
    tilings = forced_tilings(model, feed, seed_index=1, units=2048)
    result = next(result for result, region in tilings if len(region.stages) == 2)
    assert_same_outputs(model, result, [feed])
    assert most_in_use(result, feed) < 2.5 * tile_bytes
