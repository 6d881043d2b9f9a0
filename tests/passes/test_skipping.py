"""Tiles of attention that skip hidden keys."""

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.emit.skipping import skip_hidden_keys
from onnx_memopt.goal import Goal
from tests.fuzz.differences import sizes_of
from tests.helpers import assert_same_outputs, parse, signal
from tests.profiling import profile
from tests.tiling import forced_tilings

LOWEST = np.finfo(np.float32).min
GUARD = "nan = IsNaN(p) w = Where(nan, zero, p)"


def attention(fill=-np.inf, window=1000, guard=GUARD, scale=0.5, turned=False, is_biased=False):
    turning = "t = Transpose<perm = [0, 1, 3, 2]>(v) raw = MatMul(q, t)"
    text = f"""g (float[B, 2, R, 4] q, float[B, 2, 4, K] k, float[B, 2, K, 4] v,
        int64[R, 1] rows, int64[1, M] places, bool[B, 1, 1, M] real{", float[24] bias" * is_biased})
        => (float[B, 2, R, 4] y)
        <float zero = {{0}}, float scale = {{{scale}}}, int64 window = {{{window}}}> {{
        before = LessOrEqual(places, rows) gap = Sub(rows, places) near = Less(gap, window)
        both = And(before, near) seen = And(both, real) hiding = Where(seen, zero, fill)
        mask = {"Add(hiding, bias)" if is_biased else "Identity(hiding)"}
        {turning if turned else "raw = MatMul(q, k)"}
        scaled = Mul(raw, scale) masked = Add(scaled, mask)
        p = Softmax<axis = -1>(masked) {guard} y = MatMul(w, v) }}"""
    return parse(text, {"fill": np.array(fill, np.float32)})


def feed(rows, past=0, padding=0, batch=2, width=None):
    keys = past + rows
    places = np.arange(keys if width is None else width)[None]
    return {
        "q": signal(batch, 2, rows, 4),
        "k": signal(batch, 2, 4, keys),
        "v": signal(batch, 2, keys, 4),
        "rows": np.arange(past, keys)[:, None],
        "places": places,
        "real": np.tile(places >= padding, (batch, 1, 1, 1)),
    }


def spoilt(name, number):
    made = feed(24)
    made[name][0, 0, -1, -1] = number
    return made


def skipping(model):
    """In tiles of four queries, and how many layers skip."""
    tilings = forced_tilings(model, feed(24), units=4)
    tiled = next(each for each, region in tilings if region.stages[0].units.hint == 24)
    goal = Goal(sizes_of(feed(24)))
    return tiled, skip_hidden_keys(tiled, goal, infer_shapes(tiled, goal.sizes))


@pytest.mark.parametrize(("guard", "turned"), [(GUARD, False), ("w = Cast<to = 1>(p)", True)])
@pytest.mark.parametrize("window", [1000, 5])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -20])
def test_the_outputs_stay(fill, window, guard, turned):
    original = attention(fill, window, guard, turned=turned)
    tiled, count = skipping(original)
    assert count == 1
    feeds = [feed(24), feed(23, past=9), feed(1, past=30), feed(1), feed(0), feed(0, past=3)]
    feeds += [feed(24, padding=7), feed(9, padding=9), feed(9, width=1), feed(5, batch=0)]
    feeds += [spoilt(name, n) for name in "qkv" for n in (np.nan, np.inf, 3e37, -3e37)]
    assert_same_outputs(original, tiled, feeds)


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_a_bias_at_a_hidden_key_still_counts(number):
    original = attention(LOWEST, guard="w = Cast<to = 1>(p)", is_biased=True)
    tiled, count = skipping(original)
    bias = signal(24)
    bias[13] = number
    assert count == 1
    assert_same_outputs(original, tiled, [feed(24) | {"bias": bias}])


@pytest.mark.parametrize(("window", "keys"), [(1000, [4, 8, 12, 16, 20, 24]), (5, [4, *[8] * 5])])
def test_a_tile_reads_only_the_keys_that_it_sees(window, keys):
    kernels = profile(skipping(attention(window=window))[0], feed(24))
    assert "IsNaN" not in {kernel.op_type for kernel in kernels}
    softmaxes = [kernel for kernel in kernels if kernel.op_type == "Softmax"]
    assert [kernel.output_bytes for kernel in softmaxes] == [2 * 2 * 4 * n * 4 for n in keys]


@pytest.mark.parametrize("change", [{"scale": 1e9}, {"guard": "w = Exp(p)"}])
def test_what_could_bring_a_hidden_key_back_is_left_alone(change):
    assert skipping(attention(**change))[1] == 0
