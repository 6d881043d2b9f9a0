import pytest

from onnx_memopt.analysis.sizes import resolve_sizes
from onnx_memopt.goal import Goal, Sizes
from onnx_memopt.target.estimate import estimate_peak
from onnx_memopt.target.scaling import Fit, dimensions, growth, largest_fit, resized
from onnx_memopt.units import MIB
from tests.helpers import parse

ATTENTION = """g(float[batch,sequence,64] x, float[unused] u) => (float[] y) {
    t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x) }"""


def varied(text, weights=None, **dims):
    model = parse(text, weights)
    goal = Goal(resolve_sizes(model, dims=dims))
    return model, goal, {one.label: one for one in dimensions(model, goal.sizes)}


@pytest.mark.parametrize("length", [1, 512])
def test_the_degree_is_that_of_the_fastest_growing_tensor(length):
    model, goal, found = varied(ATTENTION, batch=2, sequence=length, unused=5)
    degrees = {label: growth(model, goal, one).degree for label, one in found.items()}
    assert degrees == {"batch": 1, "sequence": 2, "unused": 0}


@pytest.mark.parametrize("label", ["batch", "sequence"])
@pytest.mark.parametrize("mebibytes", [20, 700])
def test_the_largest_size_fits_and_a_slightly_larger_one_does_not(label, mebibytes):
    model, goal, found = varied(ATTENTION, batch=8, sequence=512, unused=5)
    size = largest_fit(model, goal, found[label], mebibytes * MIB).size

    def peak(size):
        return estimate_peak(model, Goal(resized(model, goal.sizes, found[label], size))).peak_bytes

    assert peak(size) <= mebibytes * MIB < peak(int(size * 1.03) + 1)


def test_no_size_or_every_size_may_fit():
    model, goal, found = varied(ATTENTION, batch=8, sequence=512, unused=5)
    assert largest_fit(model, goal, found["batch"], MIB) == Fit(0)
    assert largest_fit(model, goal, found["unused"], 500 * MIB) == Fit(None)


def test_a_table_of_positions_limits_the_length():
    model, goal, found = varied(
        """g(int64[batch,sequence] position_ids) => (float[] y) { y = Gather(w, position_ids) }""",
        {"w": (300, 8)},
        sequence=100,
    )
    assert largest_fit(model, goal, found["sequence"], 500 * MIB) == Fit(300, is_limit=True)


def test_an_image_keeps_its_multiple():
    model, goal, found = varied(
        "g(float[1,3,height,width] x) => (float[] y) { y = Exp(x) }", height=640, width=640
    )
    assert largest_fit(model, goal, found["height"], 100 * MIB).size % 32 == 0


def test_unnamed_axes_of_several_inputs_move_together():
    model, goal, found = varied(
        "g(float[?,?,4] a, float[?,?,4] b) => (float[] y) { y = Add(a, b) }"
    )
    assert list(found) == ["a[0]", "a[1]"]
    shapes = resized(model, goal.sizes, found["a[1]"], 7).shapes
    assert shapes["a"] == shapes["b"] == (goal.sizes.shapes["a"][0], 7, 4)


def test_a_mask_over_past_and_present_follows_both():
    model, goal, found = varied(
        """g(float[1,sequence,4] x, float[1,past,4] cache, float[1,total,1] mask) => (float[] y) {
            all = Concat<axis=1>(cache, x)  y = Mul(all, mask) }""",
        sequence=3,
        past=10,
    )
    assert list(found) == ["sequence", "past"]
    assert resized(model, goal.sizes, found["past"], 20).shapes["mask"] == (1, 23, 1)


def test_lengths_and_sizes_seen_in_a_run_follow_the_sequence_and_not_the_batch():
    model = parse("g(int64[batch,time] ids, int64[batch] lengths) => (int64[] y) { y = Neg(ids) }")
    sizes = Sizes({"ids": (2, 10), "lengths": (2,)}, {"lengths": (10, 4)}, {"y": (2, 50)})
    batch, time = dimensions(model, sizes)
    longer, wider = resized(model, sizes, time, 20), resized(model, sizes, batch, 3)
    assert (longer.values, longer.observed) == ({"lengths": (20, 8)}, {"y": (2, 100)})
    assert (wider.values, wider.observed) == ({"lengths": (10, 4, 10)}, sizes.observed)
