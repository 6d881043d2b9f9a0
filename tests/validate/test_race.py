import itertools
import math

import pytest

from onnx_memopt.validate.job import Timing
from onnx_memopt.validate.race import run_race


def clock(*seconds, waited_share=0):
    return (Timing(each, waited_share) for each in itertools.cycle(seconds)).__next__


def race(original, other, limit=1.1, cold=(9.0, 9.0)):
    return run_race(original, other, limit, tuple([Timing(each)] * 2 for each in cold))


def test_slow_models_run_one_warm_pair_and_get_an_interval_that_spans_the_cold_runs():
    found = race(clock(4.0), clock(4.2), cold=(6.0, 5.0))
    assert (found.low, found.ratio, found.high) == pytest.approx((0.7, 1.05, 1.25))
    assert (found.original_seconds, found.other_seconds, found.pairs) == (4.0, 4.2, 1)


def test_a_breach_is_confirmed_by_three_pairs_and_only_if_there_is_a_limit():
    found = race(clock(4.0), clock(6.0, 5.0, 8.0))
    assert (found.low, found.ratio, found.high, found.pairs) == (1.25, 1.5, 2.0, 3)
    assert race(clock(4.0), clock(6.0), limit=math.inf).pairs == 1


@pytest.mark.parametrize("seconds", [4.0, 0.25, 0.01])
def test_one_slow_run_is_no_breach(seconds):
    found = race(clock(seconds), clock(2 * seconds, *[seconds] * 999))
    assert found.low <= 1 == found.ratio


@pytest.mark.parametrize("seconds", [4.0, 0.01])
def test_waiting_for_a_busy_core_is_no_breach(seconds):
    found = race(clock(seconds), clock(2 * seconds, waited_share=0.5))
    assert (found.low, found.ratio) == (1, 2)


def test_fast_models_run_for_a_moment_and_longer_while_a_breach_is_in_doubt():
    assert race(clock(1 / 64), clock(1 / 64)).pairs == 48
    doubtful = race(clock(0.25), clock(0.375, 0.375, 0.125), limit=1.1)
    assert doubtful.pairs > 3 and doubtful.low < 1.1 < doubtful.ratio


def test_an_original_that_had_to_make_room_is_known_by_its_earlier_runs():
    found = run_race(None, clock(4.0), 1.1, ([Timing(8.0), Timing(5.0)], [Timing(6.0)]))
    assert (found.low, found.ratio, found.high) == (0.5, 0.8, 1.2)
