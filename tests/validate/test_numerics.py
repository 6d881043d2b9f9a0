import numpy as np
import pytest

from onnx_memopt.errors import InputError
from onnx_memopt.validate.numerics import Tolerance, differences


def difference(wanted, got):
    return differences({"y": wanted}, {"y": got})["y"]


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


@pytest.mark.parametrize(
    ("wanted", "got", "passes"),
    [
        (floats(100, 0), floats(100, 0.009), True),
        (floats(100, 0), floats(100, 0.011), False),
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
    assert [small.passes(Tolerance(), noise) for noise in (0.0005, 0.001)] == [False, True]
    assert not gross.passes(Tolerance(), noise=1)
    assert difference(floats(1e-7), floats(-1e-7)).passes(Tolerance(), noise=1e-7)


def test_given_tolerances_replace_the_automatic_ones():
    found = difference(floats(10, 0), floats(10, 1e-5))
    assert not found.passes(Tolerance(rtol=0), noise=1)
    assert found.passes(Tolerance(rtol=2e-6)) and found.passes(Tolerance(atol=2e-5))
    with pytest.raises(InputError, match="rtol must be"):
        Tolerance(rtol=float("nan"))
