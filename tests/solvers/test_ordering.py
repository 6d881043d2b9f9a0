import pytest

from onnx_memopt.solvers.dataflow import FlowStep, depth_first, peak_bytes
from onnx_memopt.solvers.ordering import best_order, separable_parts
from onnx_memopt.solvers.ordering_anchors import Anchoring
from tests.solvers.dataflows import all_orders, flow_of, is_valid, naive_peak, random_flow


def fans(stages, branches, wide=100):
    """Stages of branches that widen and narrow, listed breadth first: the worst order."""
    steps, sizes = [FlowStep((), (0,))], [1]

    def add(reads, size):
        steps.append(FlowStep(tuple(reads), (len(sizes),)))
        sizes.append(size)
        return len(sizes) - 1

    joined = 0
    for _ in range(stages):
        widened = [add([joined], wide + branch) for branch in range(branches)]
        joined = add([add([tensor], 1) for tensor in widened], 1)
    return flow_of(steps, sizes, {joined})


@pytest.mark.parametrize("count", range(2, 11))
def test_equals_brute_force(count):
    for seed in range(30 if count < 9 else 6):
        flow = random_flow(seed, count)
        order = best_order(flow)
        assert is_valid(flow, order)
        least = min(peak_bytes(flow, each) for each in all_orders(flow.producers))
        assert naive_peak(flow, order) == least, seed


def test_the_count_of_bytes_agrees_with_a_naive_one():
    for seed in range(100):
        flow = random_flow(seed, 25)
        assert peak_bytes(flow, range(25)) == naive_peak(flow, range(25))


def test_parts_fill_the_same_positions_in_every_order():
    cuts = 0
    for seed in range(100):
        flow = random_flow(seed, 6)
        parts = separable_parts(flow)
        cuts += len(parts) - 1
        for order in all_orders(flow.producers):
            assert all(sorted(order[part.start : part.stop]) == list(part) for part in parts)
    assert cuts > 20


def test_a_long_separable_flow_gets_the_best_order_of_its_stages():
    stage = fans(1, 3)
    least = min(peak_bytes(stage, order) for order in all_orders(stage.producers))
    flow = fans(500, 3)
    assert peak_bytes(flow, best_order(flow)) == least


def test_too_many_branches_for_the_exact_search_still_run_one_at_a_time():
    flow = fans(1, 200)
    order = best_order(flow)
    assert is_valid(flow, order)
    assert peak_bytes(flow, order) == 299 + 1 + 1


def test_is_never_worse_than_a_known_order():
    for seed in range(5):
        flow = random_flow(seed, 400)
        known = depth_first(reversed(range(400)), flow.producers)
        order = best_order(flow, [known])
        assert is_valid(flow, order)
        assert peak_bytes(flow, order) <= min(peak_bytes(flow, known), peak_bytes(flow, range(400)))


def test_anchors_hold_a_depth_first_executor_to_the_peak():
    for seed in range(40):
        flow = random_flow(seed, 14)
        order = best_order(flow)
        limit = peak_bytes(flow, order)
        anchors = Anchoring(flow, order, limit).few_anchors()
        latest_first = [sorted(each, key=order.index, reverse=True) for each in flow.producers]
        assert peak_bytes(flow, depth_first([*anchors, *order[::-1]], latest_first)) <= limit


def test_no_anchor_is_placed_where_any_walk_will_do():
    flow = fans(3, 2)
    order = best_order(flow)
    assert Anchoring(flow, order, peak_bytes(flow, order) + 2).few_anchors() == []
