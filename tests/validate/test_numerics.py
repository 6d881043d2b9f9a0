import numpy as np
import pytest

from onnx_memopt.errors import InputError
from onnx_memopt.validate.numerics import Band, Tolerance, differences


def difference(wanted, got):
    return differences({"y": wanted}, {"y": got})["y"]


def noise(error, scale=1):
    return [Band(scale, error, 1e-4)]


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


@pytest.mark.parametrize(
    ("wanted", "got", "passes"),
    [
        (floats(10, 0), floats(10, 0.0009), True),
        (floats(10, 0), floats(10, 0.0011), False),
        (floats(100, 0), floats(100, 0.009), False),
        (floats(1, 0, dtype=np.float16), floats(1, 0.001, dtype=np.float16), True),
        (floats(1, dtype=np.float64), floats(1 + 1e-7, dtype=np.float64), False),
        (np.array([2**62]), np.array([2**62 + 1]), False),
        (np.array([True]), np.array([False]), False),
        (floats(np.nan, -np.inf, 1), floats(np.nan, -np.inf, 1), True),
        (floats(np.inf, 1), floats(np.inf, 2), False),
        (floats(1, 1), floats(1, np.nan), False),
        (floats(np.nan, 1), floats(1, 1), False),
        (floats(0), floats(1e-9), False),
        (floats(), floats(), True),
        (floats(1, 1), floats(1), False),
        (floats(1), floats(1, dtype=np.float64), False),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([floats(1), floats(2)], [floats(1), floats(3)], False),
        ([floats(1)], [floats(1), floats(1)], False),
        ([{"a": 0.5}], [{"a": 0.500001}], True),
        ([{"a": 0.5}], [{"b": 0.5}], False),
        (None, floats(1), False),
    ],
)
def test_the_tolerance_follows_the_type(wanted, got, passes):
    assert difference(wanted, got).passes(Tolerance()) == passes


def test_an_error_in_the_last_element_of_a_large_output_is_found():
    wanted = np.ones(2**20 + 5, np.float32)
    assert difference(wanted, np.append(wanted[:-1], floats(1.5))).relative == 0.5


def test_noise_widens_the_tolerance_but_never_to_the_size_of_the_output():
    small, gross = (difference(floats(1), floats(1 + error)) for error in (0.003, 0.5))
    assert [small.passes(Tolerance(), noise(n)) for n in (0.0005, 0.001)] == [False, True]
    assert not gross.passes(Tolerance(), noise(1))
    assert difference(floats(1e-7), floats(-1e-7)).passes(Tolerance(), noise(1e-7, 1e-7))


def test_given_tolerances_replace_the_automatic_ones():
    found = difference(floats(10, 0), floats(10, 1e-5))
    assert not found.passes(Tolerance(rtol=0), noise(1))
    assert found.passes(Tolerance(rtol=2e-6)) and found.passes(Tolerance(atol=2e-5))
    with pytest.raises(InputError, match="rtol must be"):
        Tolerance(rtol=float("nan"))


RNG = np.random.default_rng(0)
LOGITS = RNG.standard_normal(4000).astype(np.float32)


@pytest.mark.parametrize("sentinel", [-1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("count", [1, 2000, 3999])
@pytest.mark.parametrize("size", [0, 1, 30])
@pytest.mark.parametrize("tolerance", [Tolerance(), Tolerance(rtol=1e-3)])
def test_sentinels_do_not_set_the_scale_for_the_rest(sentinel, count, size, tolerance):
    wanted = size * LOGITS
    wanted[:count] = sentinel
    wrong, rounded = wanted.copy(), np.where(wanted, np.nextafter(wanted, 0), 0)
    wrong[-1] += 0.5
    assert not difference(wanted, wrong).passes(tolerance)
    assert difference(wanted, rounded).passes(tolerance)


def test_small_values_beside_a_mask_keep_their_own_scale():
    wanted = np.append(LOGITS / 1e5, floats(-1e9))
    assert not difference(wanted, wanted + np.float32(1e-6)).passes(Tolerance())


def test_a_ladder_of_large_values_does_not_set_the_scale_either():
    wanted = np.append(LOGITS, floats(*4.0 ** np.arange(15)))
    assert not difference(wanted, np.append(LOGITS + 0.01, wanted[4000:])).passes(Tolerance())


def test_boxes_and_scores_each_have_their_scale():
    wanted = np.append(RNG.uniform(0, 2048, 400), RNG.uniform(0, 1, 8000) ** 9).astype(np.float32)
    is_box = np.arange(wanted.size) < 400
    rounding = np.where(is_box, 1e-6 * np.maximum(wanted, 500), 1e-6).astype(np.float32)
    assert difference(wanted, wanted + rounding).passes(Tolerance())
    assert not difference(wanted, wanted + ~is_box * np.float32(0.01)).passes(Tolerance())


@pytest.mark.parametrize(
    "values",
    [np.append(np.exp(LOGITS - 30), 1), np.append(np.zeros(4000), 1), RNG.standard_t(3, 4000)],
    ids=["a probability map", "one hot", "heavy tails"],
)
def test_sparse_and_heavy_tailed_outputs_pass_with_ordinary_rounding(values):
    wanted = values.astype(np.float32)
    assert difference(wanted, wanted + np.float32(1e-5)).passes(Tolerance())


def test_neither_noise_nor_rtol_excuses_a_label():
    found = difference(np.array([50_000, 7]), np.array([50_000, 8]))
    assert found.changed_labels == 1 and found.passes(Tolerance(atol=1))
    assert not found.passes(Tolerance(), noise(9)) and not found.passes(Tolerance(rtol=0.5))
