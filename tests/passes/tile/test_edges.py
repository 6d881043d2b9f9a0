"""Where the runtime departs from the standard, or from what it does at the target size."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.passes.canonicalise.fused_attention import can_spell_out, spell_out
from tests.fuzz.differences import assert_shapes_hold, load, sizes_of
from tests.helpers import assert_same_outputs, parse, run, signal, weight
from tests.tiling import finest_stream, forced_tilings

LOWEST = "mask_filter_value = -3.4028234e38"


def checked_tilings(model, feeds, cuts, share=1e-4, **options):
    tilings = [tiled for tiled, _ in forced_tilings(model, feeds[0], **options)]
    assert len(tilings) == cuts
    for tiled in tilings:
        assert load(model)[1] or not load(tiled)[1]
        assert_same_outputs(model, tiled, feeds, share)
    return tilings


def spelled_out(model, feeds):
    result = model.clone()
    shapes = infer_shapes(result, sizes_of(feeds[0]))
    assert can_spell_out(result.graph[-1], shapes)
    spell_out(result, shapes, result.graph[-1])
    assert_same_outputs(model, result, feeds)
    shapes = infer_shapes(result, sizes_of(feeds[0]))
    assert not any(can_spell_out(node, shapes) for node in result.graph.all_nodes())
    return result


def test_causal_attention_may_get_more_keys_than_queries():
    text = """g (float[B, S, 8] q, float[B, L, 8] k) => (float[B, S, 8] y) {
        y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(q, k, k) }"""
    sizes = ((9, 9), (1, 6), (4, 11), (7, 3))
    spelled_out(parse(text), [{"q": signal(2, s, 8), "k": signal(2, n, 8)} for s, n in sizes])


@pytest.mark.parametrize("options", ["scale = 0.5", f"unidirectional = 1, {LOWEST}"])
@pytest.mark.parametrize(
    "masks",
    [
        [[[1] * 5] * 2, [[0, 0, 1, 1, 1], [0] * 5], [[0], [1]], [[0]]],
        [[5, 3], [0, 9], [5, 4, 2, 1]],
    ],
    ids=["flags", "lengths"],
)
def test_packed_attention_keeps_every_form_of_mask(options, masks):
    axes = ", ".join("?" * np.ndim(masks[0]))
    text = f"""g (float[B, T, 8] x, int32[{axes}] m) => (float[B, T, 8] y) {{
        y = com.microsoft.Attention<num_heads = 2, {options}>(x, w, b, m) }}"""
    feeds = [{"x": signal(2, 5, 8), "m": np.array(mask, np.int32)} for mask in masks]
    spelled_out(parse(text, {"w": (8, 24), "b": (24,)}), feeds)


@pytest.mark.parametrize("width", ["8", "C"])
@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_causal_attention_becomes_standard_operators_in_float32(dtype, width):
    text = f"""g ({dtype}[B, T, {width}] x, int32[B, T] m) => ({dtype}[B, T, {width}] y) {{
        y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x, "", m)
    }}"""
    x, mask = signal(2, 5, 8), np.array([[1] * 5, [0, 0, 1, 1, 1]], np.int32)
    x = x if dtype == "float" else (300 * x).astype(np.float16)  # its scores overflow float16
    result = spelled_out(parse(text), [{"x": x, "m": mask}])
    assert not any(node.domain for node in result.graph)


def test_attention_with_an_attribute_that_is_not_followed_stays():
    text = """g (float[B, T, 8] x) => (float[B, T, 8] y) {
        y = com.microsoft.Attention<num_heads = 2, past_present_share_buffer = 1>(x, w, b) }"""
    model = parse(text, {"w": (8, 24), "b": (24,)})
    assert not can_spell_out(model.graph[0], infer_shapes(model, sizes_of({"x": signal(2, 5, 8)})))


def test_concat_takes_its_shape_from_a_part_that_is_not_empty():
    text = """g (float[?, ?, 3] a, float[?, ?, 3] b) => (float[?, ?, 3] y) {
        c = Concat<axis = 1>(a, b) y = Sin(c) }"""
    sizes = [(6, 2, 6, 4), (0, 0, 5, 2), (1, 0, 5, 2), (5, 2, 7, 0), (2, 0, 5, 0)]
    feeds = [{"a": signal(i, j, 3), "b": signal(m, n, 3)} for i, j, m, n in sizes]
    assert_shapes_hold(parse(text), feeds)
    checked_tilings(parse(text), feeds, 3)


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool", "LpPool"])
def test_a_pool_may_be_longer_than_its_axis(pool):
    text = f"""g (float[B, 2, T] x) => (float[B, 2, ?] y) {{
        y = {pool}<kernel_shape = [5], strides = [3]>(x) }}"""
    feeds = [{"x": signal(3, 2, length)} for length in (60, 1, 2, 3, 4, 5, 8)]
    assert_shapes_hold(parse(text), feeds)
    checked_tilings(parse(text), feeds, 2)


@pytest.mark.parametrize(
    "middle",
    [
        "c = Identity(b)",
        "c = Transpose(b)",
        "c = Concat<axis = 1>(b, x)",
        "w = Cast<to = 1>(b) s = Abs(w) c = Cast<to = 10>(s)",
    ],
)
def test_float16_overflows_at_no_edge(middle):
    text = f"""g (float16[N, 4] x) => (float16[?, ?] y) {{
        a = MatMul(x, up) b = Mul(a, a) {middle} d = Abs(c) y = Sqrt(d) }}"""
    model = parse(text, {"up": weight("up", (4, 4)).astype(np.float16)})
    feeds = [{"x": (signal(rows, 4) * 900).astype(np.float16)} for rows in (9, 1)]
    assert np.isfinite(run(model, feeds[0])[0]).all()
    count = len(model.graph)
    for span in (range(a, b) for a in range(count) for b in range(a + 1, count + 1)):
        tilings = list(forced_tilings(model, feeds[0], span.start, span=span))
        assert tilings or model.graph[span.start].op_type == "Concat"
        for tiled, _ in tilings:
            assert_same_outputs(model, tiled, feeds, share=2e-3)


@pytest.mark.parametrize("also", ["", ", float16[N, 4] a", ", int64[2] s"])
def test_a_cast_of_float16_sees_the_rounding_that_it_saw(also):
    text = f"""g (float16[N, 4] x) => (int32[N, 4] y{also}) {{
        a = Exp(x) y = Cast<to = 6>(a) {"s = Shape(a)" * also.endswith("s")} }}"""
    feeds = [{"x": (signal(rows, 4) + 6).astype(np.float16)} for rows in (99, 1)]
    for span in (range(1), range(3)):
        checked_tilings(parse(text), feeds, 2, share=0, seed_index=0, span=span)


def test_a_cast_to_float32_sees_no_rounding_whoever_else_reads():
    text = """g (float16[N, 4] x) => (float[N, 4] y, int64[2] s) {
        a = Exp(x) b = Cast<to = 1>(a) y = Log(b) s = Shape(a) }"""
    model, feed = parse(text), {"x": (signal(9, 4) + 20).astype(np.float16)}
    assert np.isfinite(run(model, feed)[0]).all()
    for span in (range(1), range(4)):
        checked_tilings(model, [feed], 2, seed_index=0, span=span)


def test_a_float16_kernel_stays_one_without_the_reader_that_kept_it_so():
    text = """g (float16[N, 4] x) => (bool[N, 4] y, int64[2] s) {
        a = Exp(x) b = Max(a, x) c = Exp(x) y = Equal(b, c) s = Shape(b) }"""
    feeds = [{"x": signal(rows, 4).astype(np.float16)} for rows in (99, 1)]
    checked_tilings(parse(text), feeds, 2, seed_index=0)


@pytest.mark.parametrize(("mode", "cuts"), [("nearest", 1), ("linear", 0), ("cubic", 0)])
def test_a_ratio_of_three_is_cut_only_if_nothing_is_weighted(mode, cuts):
    text = f"""g (float[1, 1, 1, T] x) => (float[1, 1, 1, ?] y) {{
        y = Resize<mode = "{mode}">(x, "", s) }}"""
    feeds = [{"x": signal(1, 1, 1, length)} for length in (5000, 70001)]
    checked_tilings(parse(text, {"s": np.float32([1, 1, 1, 3])}), feeds, cuts, units=1000)


def test_an_axis_too_long_for_float32_coordinates_is_resized_whole():
    text = 'g (float[T] x) => (float[?] y) { y = Resize(x, "", s) }'
    feeds = [{"x": np.arange(length, dtype=np.float32) % 7} for length in (2**19, 2**22 + 3)]
    checked_tilings(parse(text, {"s": np.float32([5])}), feeds, 1, units=2**16)


def test_the_mask_of_a_live_dropout_is_read_by_tiles():
    text = """g (float[N, 4] x) => (float[N, 4] y) <float p = {0.5}, bool on = {1}, float z = {0}> {
        h, kept = Dropout(x, p, on) y = Where(kept, z, h) }"""
    feeds = [{"x": signal(rows, 4)} for rows in (9, 1)]
    checked_tilings(parse(text), feeds, 2)


def test_a_type_that_slice_refuses_crosses_no_edge():
    text = "g (float[N, 4] x) => (float[N, 4] y) { b = Cast<to = 17>(x) y = Cast<to = 1>(b) }"
    model, feed = parse(text, opset=21), {"x": signal(9, 4)}
    assert not list(forced_tilings(model, feed, span=range(1, 2)))
    checked_tilings(model, [feed], 2)


@pytest.mark.parametrize("upper", [0, 1])
def test_a_diagonal_may_be_at_the_end_of_int64(upper):
    text = f"g (float[H, W] x, int64 k) => (float[H, W] y) {{ y = Trilu<upper = {upper}>(x, k) }}"
    limits = np.iinfo(np.int64)
    feeds = [{"x": signal(9, 7), "k": np.array(k)} for k in (1, limits.max, limits.min)]
    checked_tilings(parse(text), feeds, 2)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("call", "rows"),
    [
        *((f"y = Reduce{kind}(x, a)", range(12)) for kind in ("Max", "Min", "Mean", "LogSumExp")),
        ("y = InstanceNormalization(x, g, g)", range(12)),
        ("y = GlobalMaxPool(x)", [11]),
        ("y, s, z = DynamicQuantizeLinear(x) ", [11]),
    ],
)
def test_a_statistic_makes_the_same_of_special_values(call, rows, special):
    outputs = "uint8[] y, float s, uint8 z" if "Quant" in call else "float[] y"
    model = parse(
        f"g (float[1, 1, N, 16] x) => ({outputs}) {{ {call} }}", {"a": np.array([2]), "g": (1,)}
    )
    feeds = [{"x": signal(1, 1, 12, 16)} for _ in rows]
    for feed, row in zip(feeds, rows, strict=True):
        feed["x"][:, :, row] = special
    checked_tilings(model, feeds, 2, units=3)


@pytest.mark.parametrize(
    ("kind", "fill", "rows", "special", "cuts"),
    [
        ("Prod", 1e30, 0, 0, 1),
        ("Mean", 5e37, 0, 5e37, 2),
        ("L2", 1e19, 0, 0, 2),
        ("LogSumExp", -200, slice(3, None, 3), -np.inf, 2),
        ("LogSumExp", -np.inf, 0, -np.inf, 2),
    ],
)
def test_a_statistic_overflows_and_underflows_where_the_kernel_does(
    kind, fill, rows, special, cuts
):
    text = f"g (float[N, 16] x) => (float[] y) {{ y = Reduce{kind}(x, a) }}"
    x = np.full((12, 16), fill, np.float32)
    x[rows] = special
    checked_tilings(parse(text, {"a": np.array([0])}), [{"x": x}], cuts, units=3)


@pytest.mark.parametrize("row", [0, 64, 100, -1])
def test_a_row_of_nans_leaves_the_range_that_several_threads_find(row):
    text = "g (float[N, W] x) => (uint8[N, W] y, float s) { y, s, z = DynamicQuantizeLinear(x) }"
    model, x, options = parse(text), signal(1024, 1024), ort.SessionOptions()
    x[row], x[120, :2], options.intra_op_num_threads = np.nan, (-20, 30), 2
    tiled, _ = next(forced_tilings(model, {"x": x}, units=64))
    wanted, got = (
        ort.InferenceSession(ir.to_proto(each).SerializeToString(), options).run(None, {"x": x})
        for each in (model, tiled)
    )
    assert np.isfinite(wanted[1])
    np.testing.assert_equal(got, wanted)


def test_a_frame_that_float32_loses_stays_lost():
    text = 'g (float[1, N, 1] x) => (float[] y) { y = STFT(x, step, "", length) }'
    model = parse(text, {"step": np.array(2205), "length": np.array(2)})
    feeds = [{"x": np.ones((1, 2205 * frames + 2, 1), np.float32)} for frames in (40, 7609, 7608)]
    checked_tilings(model, feeds, 1, units=8)


def test_quantising_nothing_gives_the_same_scale():
    model = parse("g (float[N] x) => (uint8[N] y, float s) { y, s, z = DynamicQuantizeLinear(x) }")
    checked_tilings(model, [{"x": signal(count)} for count in (9, 0)], 1)


def test_steps_of_different_dynamic_sizes_are_compared_in_64_bits():
    text = """g (float[?, ?, ?] x) => (float[?, ?, 1] y) {
        flat = Flatten<axis = 2>(x) y = Reshape(flat, same) }"""
    model = parse(text, {"same": np.array([0, 0, 1])})
    feeds = [{"x": signal(*shape)} for shape in ((6, 3, 4), (5, 2, 7))]
    tilings = list(forced_tilings(model, feeds[0], 0))
    assert any(len(region.placements) == 2 for _, region in tilings)
    for tiled, _ in tilings:
        assert_same_outputs(model, tiled, feeds)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Slice(x, zero, most, zero, most)",
        "e = Add(most, s) y = Slice(x, zero, e)",
        "e = Mul(most, most) y = Slice(x, zero, e)",
        "e = Min(most, s) y = Slice(x, zero, e)",
    ],
)
def test_huge_bounds_wrap_as_on_the_runtime(nodes):
    text = f"g (float[N] x) => (float[?] y) {{ s = Shape(x) {nodes} }}"
    model = parse(text, {"zero": np.array([0]), "most": np.array([2**63 - 1])})
    assert_shapes_hold(model, [{"x": signal(count)} for count in (9, 2, 0)])


def test_a_body_holds_no_weight_that_it_does_not_read():
    text = "g (float[1, 2, T] x) => (float[1, 2, T] y) { y = InstanceNormalization(x, g, b) }"
    (tiled,) = checked_tilings(parse(text, {"g": (2,), "b": (2,)}), [{"x": signal(1, 2, 9)}], 1)
    assert all(v.uses() for graph in tiled.graphs() for v in graph.initializers.values())


@pytest.mark.parametrize("source", ["k", "w"], ids=["input", "weight"])
def test_no_loop_captures_what_the_runtime_quantises_again(source):
    text = f"""g (uint8[N, 4] x, uint8[3, 4] k) => (float[N, 3] y) {{
        a = DequantizeLinear(x, s, z) rows = Reshape(a, same)
        b = DequantizeLinear({source}, s, z) right = Reshape(b, tall) y = MatMul(rows, right) }}"""
    levels = np.arange(36, dtype=np.uint8).reshape(9, 4)
    weights = {"s": np.array(0.1, np.float32), "z": np.array(2, np.uint8), "w": levels[:3]}
    model = parse(text, weights | {"same": np.array([-1, 4]), "tall": np.array([4, 3])})
    last = range(4, 5)
    checked_tilings(model, [{"x": levels, "k": levels[:3]}], 1, span=last)


def test_float16_reaches_a_group_norm_without_overflow():
    text = """g (float16[B, 2, 5] x) => (float16[B, 2, 5] y) {
        squares = Mul(x, x) y = GroupNormalization<num_groups = 1>(squares, g, g) }"""
    model = parse(text, {"g": np.ones(2, np.float16)}, opset=21)
    feeds = [{"x": (signal(6, 2, 5) * 900).astype(np.float16)}]
    assert np.isfinite(run(model, feeds[0])[0]).all()
    checked_tilings(model, feeds, 1, share=2e-3, span=range(1, 2))


def test_carried_float16_rows_leave_their_loop_unrounded():
    text = """g (float16[1, 2, T] x) => (float16[1, 2, T] y) <float16 big = {27648}> {
        a = Conv<pads = [1, 1]>(x, w) b = Mul(a, big) y = Div(b, big) }"""
    model = parse(text, {"w": np.ones((2, 2, 3), np.float16)})
    feed = {"x": (20 * signal(1, 2, 64)).astype(np.float16)}  # `big` is 4,096, so `b` overflows
    tilings = forced_tilings(model, feed, seed_index=0, span=range(2), stream=finest_stream)
    assert np.isfinite(run(model, feed)[0]).all()
    carrying = [tiled for tiled, region in tilings if any(region.stages[0].halo)]
    assert carrying
    assert_same_outputs(model, carrying[0], [feed], 1e-3)
