"""Twenty architectures with default flags, to see whether savings hold across kinds of model.

    python -m benchmarks.zoo census_mpnet ...    # or no names, for every model
    python -m benchmarks.census [ARCHITECTURE...] [the flags of benchmarks.run]

Measures as `benchmarks.run` does, and then prints the geometric means. Exits 1 if an architecture
misses its target, or if the means of all twenty miss theirs.
"""

from __future__ import annotations

import sys
from statistics import geometric_mean

from benchmarks import run
from benchmarks.census_models import ARCHITECTURES
from benchmarks.workloads import Workload

MEAN_SHRINK, MEAN_TIME = 13.5, 1.0
CENSUS = {
    name: Workload(f"census_{name}", each.feed, each.shape, each.odd_shape, each.shrink)
    for name, each in ARCHITECTURES.items()
}


def main() -> int:
    results, is_held = run.run_workloads(CENSUS, __doc__)
    if not results:
        return 1
    shrink = geometric_mean(result.shrink for result in results.values())
    slowdown = geometric_mean(result.slowdown for result in results.values())
    worst = min(results, key=lambda name: results[name].shrink)
    print(
        f"\nMean of {len(results)}: {shrink:.1f}x lower ({MEAN_SHRINK}) at {slowdown:.2f} of the "
        f"time ({MEAN_TIME}). Worst: {worst}, {results[worst].shrink:.1f}x."
    )
    are_means_held = len(results) < len(CENSUS) or (shrink >= MEAN_SHRINK and slowdown <= MEAN_TIME)
    return 0 if is_held and are_means_held else 1


if __name__ == "__main__":
    sys.exit(main())
