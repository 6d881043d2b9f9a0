import itertools
import random

import pytest

from onnx_memopt.solvers.planner import Offer, OfferProblem, Shared, frontier


def random_problem(seed):
    rng = random.Random(seed)
    count = rng.randint(1, 9)
    shared = [
        Shared(
            [rng.choice([0, 0, 30]) for _ in range(count)],
            rng.sample(range(count), min(count, 2)),
            seconds=0,
        )
        for _ in range(rng.randint(0, 2))
    ]
    offers = []
    for _ in range(rng.randint(0, 9)):
        steps = range(*sorted(rng.sample(range(count + 1), 2)))
        replaces = frozenset(i for i in range(len(shared)) if rng.random() < 0.7)
        offers.append(Offer(steps, rng.randint(1, 80), rng.randint(1, 20), replaces))
    return OfferProblem([rng.randint(1, 100) for _ in range(count)], offers, shared)


def outcome(problem, indices):
    """The time and the peak of a set of offers; None if two of them overlap."""
    taken = [problem.offers[index] for index in indices]
    cover = {step: offer for offer in taken for step in offer.steps}
    if len(cover) < sum(len(offer.steps) for offer in taken):
        return None
    staying = [
        shared
        for number, shared in enumerate(problem.shared)
        if not all(step in cover and number in cover[step].replaces for step in shared.readers)
    ]
    peak = max(
        (cover[step].peak_bytes if step in cover else nbytes)
        + sum(shared.step_bytes[step] for shared in staying)
        for step, nbytes in enumerate(problem.step_bytes)
    )
    return sum(offer.added_seconds for offer in taken), peak


@pytest.mark.parametrize("seed", range(20))
def test_the_frontier_is_that_of_brute_force(seed):
    for problem in map(random_problem, range(20 * seed, 20 * seed + 20)):
        indices = range(len(problem.offers))
        subsets = (s for n in range(len(indices) + 1) for s in itertools.combinations(indices, n))
        every = set(filter(None, (outcome(problem, subset) for subset in subsets)))
        best = {
            a for a in every if not any(b != a and b[0] <= a[0] and b[1] <= a[1] for b in every)
        }
        found = frontier(problem)
        assert [(choice.added_seconds, choice.peak_bytes) for choice in found] == sorted(best)
        assert [outcome(problem, choice.offers) for choice in found] == sorted(best)


def test_an_offer_that_saves_time_is_taken_only_where_memory_is_high():
    offers = [Offer(range(1), 5, -1), Offer(range(1, 2), 50, 1)]
    leanest = frontier(OfferProblem([10, 100], offers))[-1]
    assert (leanest.offers, leanest.peak_bytes) == ((1,), 50)


def test_a_shared_tensor_that_goes_is_not_made():
    offers = [Offer(range(step, step + 1), 1, 2, frozenset([0])) for step in (1, 2)]
    problem = OfferProblem([0, 5, 5], offers, [Shared([90, 90, 90], [1, 2], seconds=3)])
    assert [(c.peak_bytes, c.added_seconds) for c in frontier(problem)] == [(95, 0), (1, 1)]


def test_gains_below_the_resolution_are_skipped():
    offers = [Offer(range(1), 1000 - saved, saved) for saved in range(1, 500)]
    peaks = [choice.peak_bytes for choice in frontier(OfferProblem([1000], offers), 0.25)]
    assert peaks == [1000, 749, 561]
