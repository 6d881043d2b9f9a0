"""Rolls and wrapped paddings as one Gather, and shifted windows in loops."""

import numpy as np
import pytest

from onnx_memopt.analysis.shapes import infer_shapes
from onnx_memopt.passes.canonicalise.gathers import gather_roll, rolled_source
from tests.fuzz.differences import sizes_of
from tests.helpers import assert_same_outputs, parse, signal
from tests.passes.tile.test_tile import squeezed
from tests.tiling import forced_tilings

FEEDS = [{"x": signal(b, n, 32)} for b, n in ((3, 12), (2, 7), (1, 2), (2, 1), (2, 0), (0, 4))]
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "back": -3, "inner": -2, "end": 2**63 - 1}


def model_of(text, **more):
    return parse(text, {name: np.array([number]) for name, number in NUMBERS.items()} | more)


def joined(parts, names="a, b"):
    model = model_of(
        f"g (float[B, N, 32] x) => (float[] y) {{ {parts} y = Concat<axis = 1>({names}) }}"
    )
    return model, infer_shapes(model, sizes_of(FEEDS[0]))


@pytest.mark.parametrize(
    ("parts", "names"),
    [
        ("a = Slice(x, three, end, one) b = Slice(x, zero, three, one)", "a, b"),
        ("a = Slice(x, back, end, inner) b = Slice(x, zero, back, one, one)", "a, b"),
        ("a = Slice(x, back, end, one) b = Slice(x, zero, three, one)", "a, x, b"),
        ("a = Slice(x, zero, end, one, two) b = Slice(x, one, end, one, two)", "a, b"),
    ],
)
def test_every_axis_of_the_gather_can_be_cut(parts, names):
    (original, _), (model, shapes) = joined(parts, names), joined(parts, names)
    gather_roll(model, shapes, model.graph[-1])
    assert model.graph[-1].op_type == "Gather"
    tilings = [tiled for tiled, _ in forced_tilings(model, FEEDS[0])]
    assert len(tilings) == 3
    for result in (model, *tilings):
        assert_same_outputs(original, result, FEEDS)


@pytest.mark.parametrize(
    "parts",
    [
        "a = Slice(x, three, end, one) n = Neg(x) b = Slice(n, zero, three, one)",
        "a = Slice(x, zero, end, two) b = Slice(x, zero, end, two)",
        "a = Slice(x, zero, end) b = Slice(x, zero, end)",
    ],
)
def test_other_joins_are_no_rolls(parts):
    model, shapes = joined(parts)
    assert rolled_source(model.graph[-1], shapes) is None


def test_a_loop_over_shifted_windows_starts_before_the_shift():
    text = """g (float[1, N, 64] x) => (float[] y) {
        a = Slice(x, three, end, one) b = Slice(x, zero, three, one) r = Concat<axis = 1>(a, b)
        w = Reshape(r, windows) k = Transpose<perm = [0, 2, 1]>(w) s = MatMul(w, k)
        p = Softmax(s) y = ReduceMax(p, two) }"""
    feeds = [{"x": signal(1, 64 * count, 64) / 8} for count in (256, 37, 1)]
    squeezed(model_of(text, windows=np.array([-1, 64, 64])), feeds, shrinks=8)
