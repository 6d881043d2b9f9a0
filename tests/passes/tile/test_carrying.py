"""Loops that accumulate a result, or carry a recurrence's state."""

import numpy as np
import pytest

from tests.helpers import assert_same_outputs, parse, signal
from tests.passes.tile.test_tile import squeezed
from tests.tiling import carried_forms, forced_tilings

RECURRENCE = """g (float[T, 1, 4] x) => (float[T, 1, 1, 1] y, float[1, 1, 32] h) {
    wide = MatMul(x, up) steps, h = LSTM<hidden_size = 32>(wide, w, r) y = MatMul(steps, head) }"""
CELL = {"up": (4, 32), "w": (1, 128, 32), "r": (1, 128, 32), "head": (32, 1)}


def test_messages_are_added_to_their_nodes_a_tile_at_a_time():
    text = """g (float[N, 8] x, int64[E] source, int64[E, 1] target) => (float[N, 64] y) {
        nodes = MatMul(x, up) sent = Gather(nodes, source) message = Tanh(sent)
        y = ScatterND<reduction = "add">(nodes, target, message) }"""
    draw = np.random.default_rng(0).integers
    feeds = [
        {"x": signal(n, 8), "source": draw(n, size=e), "target": draw(n, size=(e, 1))}
        for n, e in ((100, 30_000), (7, 10_001), (3, 0))
    ]
    squeezed(parse(text, {"up": (8, 64)}), feeds, shrinks=4)


def test_a_gram_matrix_is_summed_over_tiles():
    text = """g (float[N, 4] x) => (float[64, 64] y) {
        wide = MatMul(x, up) h = Tanh(wide) y = Gemm<transA = 1>(h, h, bias) }"""
    feeds = [{"x": signal(n, 4)} for n in (30_000, 10_001, 1)]
    squeezed(parse(text, {"up": (4, 64), "bias": (64,)}), feeds, shrinks=4)


def test_a_table_of_all_pairs_is_never_whole():
    text = """g (float[N, 4] x, int64[E, 2] pairs) => (float[E] y) {
        t = Transpose(x) all = MatMul(x, t) table = Tanh(all) y = GatherND(table, pairs) }"""
    draw = np.random.default_rng(0).integers
    feeds = [{"x": signal(n, 4), "pairs": draw(-n, n, (500, 2))} for n in (1500, 1001, 1)]
    squeezed(parse(text), feeds, shrinks=4)


def test_a_recurrence_goes_on_from_tile_to_tile():
    feeds = [{"x": signal(t, 1, 4)} for t in (20_000, 7001, 1)]
    squeezed(parse(RECURRENCE, CELL), feeds, shrinks=4)


@pytest.mark.parametrize("units", [1, 2, 4])
def test_no_tile_splits_a_group_of_channels(units):
    text = "g (float[1, 14, T] x) => (float[] y) { y = Conv<group = 7>(x, w, b) }"
    model, feeds = parse(text, {"w": (14, 2, 3), "b": (14,)}), [{"x": signal(1, 14, 9)}]
    found = forced_tilings(model, feeds[0], units=units)
    (tiled,) = (copy for copy, region in found if carried_forms(region) == {"groups"})
    assert_same_outputs(model, tiled, feeds)
