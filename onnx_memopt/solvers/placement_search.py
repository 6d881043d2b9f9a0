"""Branch-and-bound placement, by omnimalloc's solver.

Its public allocator only descends from a greedy answer. Aiming straight at a height prunes far
better, and takes the compiled entry point, which is why the package's version is pinned.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from omnimalloc._cpp import Allocation, Partition, try_solve_many

# Sort keys: lifetime (W), area (A), and the load of the busiest step that a block spans (T).
_ORDERINGS = ("TWA", "TAW", "WAT")
# Rounds of (share of the gap above the lower bound to aim at, search steps). The short ones come
# first, so that a time limit leaves a good answer.
_ROUNDS = ((0, 2_000), (0.5, 2_000), (0, 100_000), (0.5, 8_000), (0.75, 8_000))
# A step costs more in a larger problem, which therefore gets fewer.
_TYPICAL_BLOCKS = 400
# The solver looks at the clock only now and then.
_STOPPING_SECONDS = 0.25


def search_below(
    blocks: Sequence[tuple[int, int, int]],
    height: int,
    bound: int,
    good_enough: int,
    deadline: float,
) -> list[int] | None:
    """Offsets for (size, first, last) blocks that end below `height`, or None if none is found.

    `deadline` is on the clock of `time.monotonic`.
    """
    problem = Partition.from_allocations(
        [Allocation(i, size, first, last + 1) for i, (size, first, last) in enumerate(blocks)]
    )
    orderings = [problem.reorder(keys) for keys in _ORDERINGS]
    best = None
    for share, steps in _ROUNDS:
        below = bound + int((height - bound) * share) + 1
        for ordering in orderings:
            seconds_left = deadline - time.monotonic() - _STOPPING_SECONDS
            if seconds_left <= 0 or height <= good_enough:
                return best
            found = try_solve_many(
                [ordering.with_bound(below)],
                below,
                steps * _TYPICAL_BLOCKS // max(len(blocks), _TYPICAL_BLOCKS),
                canonical=True,
                dominance=True,
                floor_inference=True,
                monotonic_floor=True,
                decompose=True,
                timeout=seconds_left,
                num_threads=1,
            )
            if found is not None:
                by_block = {placed.id: placed.offset or 0 for placed in found.allocations}
                best, height = [by_block[index] for index in range(len(blocks))], found.peak
                break
    return best
