"""Two models run by turns, so that the machine's other load falls on both alike."""

from __future__ import annotations

import bisect
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

WARM_UP_RUNS = 2
"""The first two runs of a size touch fresh pages, which flatters the leaner model."""

_LEAST_PAIRS, _AMPLE_PAIRS = 3, 500
_USUAL_SECONDS, _MOST_SECONDS = 2.0, 20.0
_NORMAL_QUANTILE_95 = 1.645


@dataclass(frozen=True)
class Race:
    """The other model's time as a share of the original's."""

    ratio: float
    """The median over the pairs of runs."""
    low: float
    high: float
    """The sign test's 90% interval for that median; for up to seven pairs, their extremes."""
    original_seconds: float
    other_seconds: float
    pairs: int


def run_race(
    time_original: Callable[[], float], time_other: Callable[[], float], limit: float
) -> Race:
    """Each function runs its model once. The race is longer while it is too close to `limit`."""
    for time_one in (time_original, time_other):
        for _ in range(WARM_UP_RUNS):
            time_one()
    original: list[float] = []
    other: list[float] = []
    ratios: list[float] = []
    spent_seconds = 0.0
    while not _is_over(ratios, spent_seconds, limit):
        original.append(time_original())
        other.append(time_other())
        bisect.insort(ratios, other[-1] / original[-1])
        spent_seconds += original[-1] + other[-1]
    ratio, *seconds = map(statistics.median, (ratios, original, other))
    return Race(ratio, *_interval(ratios), seconds[0], seconds[1], len(ratios))


def _is_over(sorted_ratios: list[float], spent_seconds: float, limit: float) -> bool:
    pairs = len(sorted_ratios)
    if pairs < _LEAST_PAIRS:
        return False
    low, high = _interval(sorted_ratios)
    seconds_after_another_pair = spent_seconds * (pairs + 1) / pairs
    if low <= limit <= high:
        return seconds_after_another_pair > _MOST_SECONDS
    return seconds_after_another_pair > _USUAL_SECONDS or pairs >= _AMPLE_PAIRS


def _interval(sorted_ratios: list[float]) -> tuple[float, float]:
    pairs = len(sorted_ratios)
    outliers = max(0, int((pairs - _NORMAL_QUANTILE_95 * math.sqrt(pairs) - 1) / 2))
    return sorted_ratios[outliers], sorted_ratios[-1 - outliers]
