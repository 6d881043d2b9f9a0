"""The time of one model as a share of another's, from runs by turns, with an interval."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx_memopt.validate.job import Timing

WARM_UP_RUNS = 2
"""Runs that are not timed: they touch fresh pages, which favours the leaner model."""
CONFIRMING_PAIRS = 3
"""Pairs that confirm a breach. Equal models rank so clearly only once in 20 races."""

_SIGN_TEST_PAIRS = 5
"""The fewest whose extremes bound their median at 95%."""
_NORMAL_QUANTILE_95 = 1.645
_USUAL_SECONDS, _MOST_SECONDS = 1.5, 6.0
"""What a race may add to the command: as a rule, and while a breach is in doubt."""


@dataclass(frozen=True)
class Race:
    """The other model's time as a share of the original's."""

    ratio: float
    low: float
    """A lower bound at 95%. It leaves out the time that the other model waited for a core."""
    high: float
    original_seconds: float
    other_seconds: float
    pairs: int


def run_race(
    time_original: Callable[[], Timing] | None,
    time_other: Callable[[], Timing],
    limit: float,
    earlier: tuple[Sequence[Timing], Sequence[Timing]],
    least_pairs: int = 1,
) -> Race:
    """Time pairs of warm runs while they are cheap, or while the ratio is above `limit`.

    Each function runs its model once, and `earlier` has the runs that warmed each. Without
    `time_original`, the original's earlier runs stand for it.
    """
    original: list[Timing] = []
    other: list[Timing] = []
    while True:
        original += [time_original()] if time_original else []
        other.append(time_other())
        race, pairs = _estimate(original, other, earlier), len(other)
        is_breach = race.ratio > limit
        if pairs < max(least_pairs, CONFIRMING_PAIRS * is_breach):
            continue
        allowed_seconds = _MOST_SECONDS if is_breach and race.low <= limit else _USUAL_SECONDS
        spent_seconds = sum(run.spent_seconds for run in original + other)
        if spent_seconds * (pairs + 1) / pairs > allowed_seconds:
            return race


def _estimate(
    original: list[Timing], other: list[Timing], earlier: tuple[Sequence[Timing], Sequence[Timing]]
) -> Race:
    pairs = len(original)
    if pairs < CONFIRMING_PAIRS:
        # Fresh pages and other load only add time, so the best run is the nearest to the truth.
        original, other = [*earlier[0], *original], [*earlier[1], *other]
        before, after = (min(run.seconds for run in side) for side in (original, other))
        ratios = [after / before]
    else:
        before, after = (statistics.median(r.seconds for r in side) for side in (original, other))
        ratios = sorted(b.seconds / a.seconds for a, b in zip(original, other, strict=True))
    if pairs < _SIGN_TEST_PAIRS:
        low = min(run.unhindered_seconds for run in other) / max(run.seconds for run in original)
        high = max(run.seconds for run in other) / min(run.seconds for run in original)
    else:
        outliers = int((pairs - _NORMAL_QUANTILE_95 * math.sqrt(pairs) - 1) / 2)
        lows = (b.unhindered_seconds / a.seconds for a, b in zip(original, other, strict=True))
        low, high = sorted(lows)[outliers], ratios[-1 - outliers]
    return Race(statistics.median(ratios), low, high, before, after, pairs)
