import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_memopt.solvers import placement
from onnx_memopt.solvers.placement import Block, align, lower_bound, place

spans = st.tuples(st.integers(0, 700), st.integers(0, 12), st.integers(0, 6))
problems = st.lists(spans.map(lambda s: Block(s[0], s[1], s[1] + s[2])), max_size=25)


def assert_valid(blocks, found):
    placed = list(zip(blocks, found.offsets, strict=True))
    for (a, at_a), (b, at_b) in itertools.combinations(placed, 2):
        if a.size and b.size and a.first <= b.last and b.first <= a.last:
            assert at_a + a.size <= at_b or at_b + b.size <= at_a
    assert all(at % 64 == 0 and at + block.size <= found.height for block, at in placed)


def jigsaw(seed, cuts):
    """A rectangle cut into pieces, which therefore fit in its height."""
    rng = random.Random(seed)
    pieces = [(1024, 0, 64)]
    for _ in range(cuts):
        pieces.sort(key=lambda piece: piece[0] * (piece[2] - piece[1]))
        size, start, end = pieces.pop()
        if rng.random() < 0.5 and end - start > 1:
            middle = rng.randrange(start + 1, end)
            pieces += [(size, start, middle), (size, middle, end)]
        else:
            part = rng.randrange(1, size)
            pieces += [(part, start, end), (size - part, start, end)]
    rng.shuffle(pieces)
    return [Block(size * 1024, start, end - 1) for size, start, end in pieces]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(problems)
def test_blocks_that_live_together_never_overlap(blocks):
    found = place(blocks)
    assert_valid(blocks, found)
    alive = [sum(align(b.size) for b in blocks if b.first <= t <= b.last) for t in range(19)]
    assert found.height >= found.lower_bound == max(alive)


def test_a_chain_needs_only_its_two_largest_neighbours():
    sizes = [64, 640, 128, 1280, 64]
    assert place([Block(size, step, step + 1) for step, size in enumerate(sizes)]).height == 1408


def test_further_attempts_come_near_the_bound_and_give_the_same_offsets_each_time(monkeypatch):
    blocks = jigsaw(seed=1, cuts=60)
    found = place(blocks)
    assert_valid(blocks, found)
    assert found.height < 1.1 * lower_bound(blocks) and place(blocks) == found
    attempts = placement._attempts
    monkeypatch.setattr(placement, "_attempts", lambda *args: [next(attempts(*args))])
    assert place(blocks).height > found.height


def test_dense_problems_are_swept(monkeypatch):
    monkeypatch.setattr(placement, "_MOST_PAIR_VISITS", 0)
    for seed in range(10):
        blocks = jigsaw(seed, cuts=40)
        assert_valid(blocks, place(blocks))


def test_twenty_thousand_blocks_that_all_live_together():
    count = 20_000
    found = place([Block(64 * (1 + i % 7), i, 2 * count - i) for i in range(count)])
    assert found.height == found.lower_bound
