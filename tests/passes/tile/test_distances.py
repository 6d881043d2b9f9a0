"""Position biases, computed once for each distance."""

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.passes import TilePass
from onnx_memopt.passes.canonicalise.distances import is_worth_tabulating, tables, tabulate
from tests.fuzz.differences import sizes_of
from tests.helpers import assert_same_outputs, parse, signal, weight
from tests.passes.tile.test_tile import alive, shapes_of
from tests.tiling import forced_tilings

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2},
    int64 top = {7}, int64[1] first = {0}, int64[1] second = {1}, float low = {-10000}>"""
LENGTHS = "ns = Shape(a) ms = Shape(b) n = Squeeze(ns) m = Squeeze(ms)"
RANGES = """i = Range(zero, n, one) j = Range(zero, m, one)
    rows = Unsqueeze(i, second) columns = Unsqueeze(j, first)"""
GAP = f"{RANGES} gap = Sub(columns, rows)"
BUCKETS = """far = Abs(gap) real = Cast<to = 1>(far) root = Sqrt(real) coarse = Cast<to = 7>(root)
    sizes = Shape(coarse) most = ConstantOfShape<value = int64[1] {7}>(sizes)
    near = Min(coarse, most) is_after = Greater(gap, zero) mirrored = Add(near, top)
    bucket = Where(is_after, near, mirrored) found = Gather(table, bucket)"""
FEEDS = [
    {"a": signal(n), "b": signal(m)}
    for n, m in ((70, 96), (131, 37), (1, 9), (9, 1), (1, 1), (0, 5), (5, 0), (0, 0))
]
WEIGHTS = {"table": (15, 2), "mix": (2, 3), "half": weight("half", (15, 2)).astype(np.float16)}


def model_of(nodes, opset=18):
    text = f"g (float[N] a, float[M] b) => (float[] y) {CONSTANTS} {{ {LENGTHS} {nodes} }}"
    return parse(text, WEIGHTS, opset)


def tables_of(model):
    shapes = infer_shapes(model, sizes_of(FEEDS[0]))
    return shapes, list(tables(list(model.graph), shapes))


@pytest.mark.parametrize(
    ("nodes", "last"),
    [
        (f"{GAP} {BUCKETS} y = Identity(found)", "y"),
        (f"{GAP} {BUCKETS} y = Transpose<perm = [2, 0, 1]>(found)", "y"),
        (f"{GAP} {BUCKETS} y = Transpose<perm = [2, 1, 0]>(found)", "y"),
        (f"{GAP} {BUCKETS} wide = MatMul(found, mix) y = Softmax(wide)", "y"),
        (f"{RANGES} gap = Sub(rows, columns) y = Cast<to = 1>(gap)", "y"),
        (f"{RANGES} gap = Less(rows, j) y = Cast<to = 1>(gap)", "y"),
        (f"{RANGES} later = Add(m, rows) gap = Sub(later, j) y = Cast<to = 1>(gap)", "y"),
        (f"{RANGES} falling = Sub(n, rows) gap = Add(falling, j) y = Cast<to = 1>(gap)", "y"),
        (
            f"{RANGES} both = Concat<axis = 0>(ns, ms) all = Expand(rows, both) gap = Sub(all, j)"
            " y = Cast<to = 1>(gap)",
            "y",
        ),
        (
            f"{GAP} starts = Concat<axis = 0>(first, first) ends = Concat<axis = 0>(ns, ms)"
            " all = Slice(gap, starts, ends) y = Cast<to = 1>(all)",
            "y",
        ),
        # A table with exactly one row for each distance.
        (
            f"{GAP} less = Sub(n, one) place = Add(gap, less) both = Concat<axis = 0>(a, b)"
            " end = Add(ns, ms) each = Slice(both, second, end) y = Gather(each, place)",
            "y",
        ),
        # The table ends where a node tells places apart, or parts the two axes.
        (f"{GAP} real = Cast<to = 1>(gap) y = Mul(real, b)", "real"),
        (f"{GAP} real = Cast<to = 1>(gap) y = Softmax(real)", "real"),
        (f"{GAP} real = Cast<to = 1>(gap) y = Trilu(real)", "real"),
        (f"{GAP} real = Cast<to = 1>(gap) y = Slice(real, first, second)", "real"),
        (f"{GAP} {BUCKETS} y = Transpose<perm = [0, 2, 1]>(found)", "found"),
        (f"{GAP} {BUCKETS} h = Gather(half, bucket) e = Exp(h) y = Cast<to = 1>(e)", "h"),
    ],
)
def test_a_table_gives_the_same_values_whole_and_in_tiles(nodes, last):
    model = model_of(nodes)
    result = model.clone()
    shapes, (table,) = tables_of(result)
    assert [value.name for value in table.results()] == [last]
    tabulate(result, shapes, table)
    result.graph.sort()
    assert "gap" not in {value.name for node in result.graph for value in node.outputs}
    assert_same_outputs(model, result, FEEDS, share=1e-6)

    seed = next(index for index, node in enumerate(result.graph) if node.outputs[0].name == last)
    tilings = list(forced_tilings(result, FEEDS[0], seed))
    assert len(tilings) >= 2
    for tiled, _ in tilings:
        assert_same_outputs(model, tiled, FEEDS, share=1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        f"{RANGES} gap = Add(columns, rows)",
        f"{RANGES} double = Mul(rows, two) gap = Sub(columns, double)",
        f"{RANGES} even = Range(zero, m, two) gap = Sub(even, rows)",
        f"{RANGES} given = Cast<to = 7>(b) gap = Sub(given, rows)",
        f"{RANGES} given = Cast<to = 7>(b) moved = Add(j, given) gap = Sub(moved, rows)",
    ],
)
def test_other_positions_have_no_table(nodes):
    assert tables_of(model_of(f"{nodes} y = Cast<to = 1>(gap)"))[1] == []


@pytest.mark.parametrize("order", ["2, 0, 1", "2, 1, 0"])
def test_a_table_is_no_heavier_with_one_row_or_one_column(order):
    model = model_of(f"{GAP} {BUCKETS} y = Transpose<perm = [{order}]>(found)")
    result = model.clone()
    shapes, (table,) = tables_of(result)
    tabulate(result, shapes, table)
    result.graph.sort()
    for n, m in ((1, 50_000), (50_000, 1)):
        feed = {"a": signal(n), "b": signal(m)}
        assert alive(result, feed) <= 1.5 * alive(model, feed)


def test_a_causal_mask_is_cheaper_to_compute_than_to_copy():
    model = model_of(f"{RANGES} seen = Less(j, rows) y = Where(seen, b, low)")
    shapes = infer_shapes(model, sizes_of({"a": signal(4096), "b": signal(4096)}))
    (table,) = tables(list(model.graph), shapes)
    assert not is_worth_tabulating(table, shapes, "cpu")


def test_layers_that_share_a_masked_bias_each_make_their_part():
    layer = """keys{n} = Transpose<perm = [0, 2, 1]>(x{n}) scores{n} = MatMul(x{n}, keys{n})
        biased{n} = Add(scores{n}, bias) shares{n} = Softmax(biased{n})
        x{next} = MatMul(shares{n}, x{n})"""
    text = f"""g (float[2, T, 32] x0, bool[T] mask) => (float[2, T, 32] x2) {CONSTANTS} {{
        shape = Shape(x0) n = Gather(shape, one) m = Identity(n) {GAP} {BUCKETS}
        heads = Transpose<perm = [2, 0, 1]>(found) bias = Where(mask, heads, low)
        {" ".join(layer.format(n=n, next=n + 1) for n in range(2))} }}"""
    model = parse(text, WEIGHTS)
    feeds = [{"x0": signal(2, n, 32) / 8, "mask": np.arange(n) % 5 < 4} for n in (1500, 301, 1)]
    result = model.clone()
    TilePass(shapes=shapes_of(feeds[0]))(result)
    assert_same_outputs(model, result, feeds)
    assert alive(result, feeds[0]) < 2 * 1500 * 1500 * 4 / 2
