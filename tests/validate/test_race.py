import itertools
import math

import pytest

from onnx_memopt.modelio import load_model
from onnx_memopt.validate.bench import Bench
from onnx_memopt.validate.job import Settings
from onnx_memopt.validate.race import run_race
from tests.files import proto
from tests.helpers import signal


def clock(*seconds, cold=50.0):
    """The times of a model's runs: two cold ones, and then `seconds` over and over."""
    return itertools.chain([cold, cold], itertools.cycle(seconds)).__next__


def test_slow_models_run_three_warm_pairs():
    race = run_race(clock(4.0), clock(6.0, 5.0, 8.0, cold=1.0), limit=1.1)
    assert (race.low, race.ratio, race.high, race.pairs) == (1.25, 1.5, 2.0, 3)
    assert (race.original_seconds, race.other_seconds) == (4.0, 6.0)


@pytest.mark.parametrize(("seconds", "pairs"), [(1 / 64, 64), (1e-6, 500)])
def test_fast_models_run_for_two_seconds_or_until_there_are_ample_pairs(seconds, pairs):
    assert run_race(clock(seconds), clock(seconds), limit=1.1).pairs == pairs


def test_a_race_goes_on_until_an_outlier_no_longer_hides_the_verdict():
    race = run_race(clock(0.5), clock(1.0, *[0.5] * 99), limit=1.1)
    assert (race.pairs, race.high) == (8, 1.0)


def test_a_race_that_stays_too_close_to_call_ends_after_twenty_seconds():
    race = run_race(clock(0.5), clock(0.25, 0.75), limit=1.1)
    assert race.pairs == 20 and race.low < 1.1 < race.high


def test_two_files_race_in_a_child_unless_one_does_not_run(tmp_path):
    bench = Bench(tmp_path, Settings())
    fixed = proto("g (float[1, 8] x) => (float[1, 8] y) { y = Neg(x) }", {})
    good, bad = (bench.stage_model(load_model(model)) for model in (proto(), fixed))
    trial = bench.stage_feed({"x": signal(2, 8)})
    race = bench.race(good, good, trial, math.inf)
    assert 0 < race.low <= race.ratio <= race.high and race.pairs >= 3
    assert bench.race(good, bad, trial, math.inf) is None
