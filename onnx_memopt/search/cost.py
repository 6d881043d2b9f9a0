"""The cost of a recipe, and how a goal ranks costs."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass

from onnx_memopt.goal import Goal
from onnx_memopt.limits import RESOLUTION
from onnx_memopt.search.analysed import AnalysedModel
from onnx_memopt.target.estimate import Estimate, Wrap
from onnx_memopt.units import MIB

LEAST_GAIN_BYTES = 4 * MIB
"""What control flow must save. It is the most by which the estimate misses on a tiny model."""


@dataclass(frozen=True)
class Cost:
    peak_bytes: int
    """On the stock runtime, over loading and several runs, slack included."""
    time_ratios: tuple[float, ...] = (1.0,)
    """Shares of the original's time: at the target size, and then at each further one."""
    small_time_ratio: float = 1.0


@dataclass(frozen=True)
class Miss:
    """A cost that the runtime did not bear out."""

    estimated: Cost
    measured: Cost
    least_bytes: int
    """The part of every peak that no tile changes."""

    def corrected(self, cost: Cost) -> Cost:
        """Another recipe's cost. Time is lost on each trip, so larger tiles lose less of it."""
        was, now = self.estimated, self.measured
        tile_bytes = (max(each.peak_bytes - self.least_bytes, 1) for each in (was, cost))
        share = min(operator.truediv(*tile_bytes), 1)
        errors = map(operator.sub, now.time_ratios, was.time_ratios)
        return Cost(
            int(cost.peak_bytes * max(now.peak_bytes / was.peak_bytes * (1 + RESOLUTION), 1)),
            tuple(
                ratio + share * max(e, 0)
                for ratio, e in zip(cost.time_ratios, errors, strict=False)
            ),
            cost.small_time_ratio,
        )


@dataclass(frozen=True)
class Objective:
    """Orders costs by a goal."""

    goal: Goal
    miss: Miss | None = None

    def rank(self, cost: Cost) -> tuple[float, ...]:
        """Lower is better. The limit on time comes first, and then the budget or the trade."""
        goal, cost = self.goal, self.miss.corrected(cost) if self.miss else cost
        excess, time = (
            max(max(cost.time_ratios) - goal.max_slowdown, 0),
            math.prod(cost.time_ratios),
        )
        if goal.budget_bytes is not None:
            return excess, max(cost.peak_bytes, goal.budget_bytes), time
        return excess, cost.peak_bytes * time**goal.time_exponent

    def is_met(self, cost: Cost) -> bool:
        """Whether the cost is within the limit and the budget."""
        excess, peak_bytes, *_ = self.rank(cost)
        return not excess and peak_bytes <= (self.goal.budget_bytes or math.inf)


def cost_of(analysed: AnalysedModel, wrap: Wrap | None, original: AnalysedModel) -> Cost:
    """The one cost function: of a rewritten model, in a wrap or not."""

    def ratio(now: Estimate | None, was: Estimate | None) -> float:
        if not (now and was and was.seconds):
            return 1.0
        return (now.wrapped_seconds if wrap else now.seconds) / was.seconds

    estimate = analysed.estimate
    return Cost(
        estimate.wrapped_peak_bytes(wrap) if wrap else estimate.peak_bytes,
        tuple(map(ratio, analysed.estimates, original.estimates)),
        ratio(analysed.small, original.small),
    )
