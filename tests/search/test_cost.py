"""How a goal orders costs."""

import pytest

from onnx_memopt.options import make_goal
from onnx_memopt.search.cost import Cost, Miss, Objective

COSTS = {
    "original": Cost(1000, (1.0,)),
    "free": Cost(400, (1.0,)),
    "a little slower": Cost(250, (1.11,)),
    "slower": Cost(190, (1.28,)),
    "slowest": Cost(50, (1.51,)),
}


def best(budget=None, limit=None, costs=COSTS, miss=None):
    objective = Objective(make_goal("cpu", budget, limit), miss)
    return min(costs, key=lambda name: objective.rank(costs[name]))


@pytest.mark.parametrize(
    ("budget", "limit", "name"),
    [
        (None, None, "a little slower"),
        (None, 1.1, "free"),
        (None, 1.3, "slower"),
        (None, 2, "slowest"),
        (500, None, "free"),
        (200, None, "slower"),
        (1, None, "slower"),
        (1, 1.1, "free"),
    ],
)
def test_each_goal_has_its_best_cost(budget, limit, name):
    assert best(budget, limit) == name


@pytest.mark.parametrize(("peak", "name"), [(745, "slower"), (755, "original")])
def test_by_default_a_tenth_more_time_must_save_a_quarter(peak, name):
    assert best(costs={"original": Cost(1000), "slower": Cost(peak, (1.1,))}) == name


@pytest.mark.parametrize(
    ("peak", "budget", "name"), [(180, None, "fast"), (190, None, "lean"), (110, 105, "lean")]
)
def test_slow_small_calls_cost_a_bounded_share_of_the_peak(peak, budget, name):
    costs = {"lean": Cost(100, small_time_ratio=30), "fast": Cost(peak)}
    assert best(budget, costs=costs) == name


def test_the_limit_holds_at_every_size():
    costs = {"original": Cost(1000, (1, 1)), "slow step": Cost(100, (0.5, 1.2))}
    assert (best(costs=costs), best(limit=1.1, costs=costs)) == ("slow step", "original")


def test_after_a_miss_in_time_larger_tiles_are_expected_to_lose_less():
    miss = Miss(COSTS["slower"], Cost(190, (1.58,)), least_bytes=100)
    assert miss.corrected(COSTS["free"]).time_ratios == pytest.approx((1.09,))
    assert best(limit=1.25, miss=miss) == "free"


def test_after_a_miss_in_peak_the_budget_takes_a_leaner_cost():
    miss = Miss(COSTS["free"], Cost(600, (1.0,)), least_bytes=100)
    assert best(budget=500, miss=miss) == "a little slower"
